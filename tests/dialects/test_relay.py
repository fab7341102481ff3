import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmflow.dialects.inference import Inference
from llmflow.dialects.stream import Relay
from llmflow.dialects.usage import usage_of_answer
from llmflow.usage.cost import Tokens
from tests.support.upstream import DONE, delta, event, usage_event


def inference(**changes):
    return Inference({}, "m", estimated_prompt=7, **{"max_tokens": None} | changes)


def relayed(pieces, limit=1000, **changes):
    relay = Relay(inference(**changes), limit)
    passed = b"".join(relay.feed(piece) for piece in pieces)
    return passed, relay.usage(), relay.ended, relay.error, str(relay.fault)


def split(data, cuts):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


def running(index, prompt, completion):
    usage = {"prompt_tokens": prompt, "completion_tokens": completion}
    return event({"choices": [{"index": index}], "usage": usage})


cuts = st.lists(st.integers(0, 2000), max_size=30)
texts = st.text(max_size=8) | st.sampled_from(["usage", "error", "[DONE]", '"usage":{}', "data: x\n\n"])


@given(st.lists(texts, max_size=6), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.booleans(), cuts)
def test_any_split_and_any_line_end_gives_the_same_events(words, line_end, wants_usage, cuts):
    content = b"".join(map(delta, words))
    stream = (content + usage_event() + DONE + delta("late")).replace(b"\n", line_end)

    passed, usage, ended, error, _ = relayed(split(stream, cuts), wants_usage=wants_usage)

    assert passed == content + (usage_event() if wants_usage else b"")
    assert (usage, ended, error) == ((Tokens(100, 10, 40), False), True, None)


FRAGMENTS = [b"\n", b"\r", b"\n\n", b"data:", b" ", b": c", b"[DONE]", b'"usage"', b"{", b"\xff", b"x" * 50]
FRAGMENTS += [delta("a"), running(0, 5, 2), usage_event(), event({"error": "x"}), b'data: {"usage":[1]}\n\n']


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.integers(1, 200), cuts)
def test_even_garbage_reads_the_same_however_it_is_split(fragments, limit, cuts):
    stream = b"".join(fragments)
    whole = relayed([stream], limit)

    assert relayed(fragments, limit) == whole
    assert relayed(split(stream, cuts), limit) == whole
    assert relayed(split(stream, range(len(stream))), limit) == whole
    assert whole[0] == b"" or whole[0].endswith(b"\n\n")


def test_running_usage_is_hidden_from_a_client_that_did_not_ask():
    passed, *_ = relayed([running(0, 5, 1), DONE])

    assert passed == event({"choices": [{"index": 0}]})


@pytest.mark.parametrize(("choices", "prompt"), [(2, 5), (1, 10)])
def test_running_counts_are_per_choice_and_a_prompt_counts_once(choices, prompt):
    pieces = [running(0, 5, 1), running(1, 5, 1), running(0, 5, 2), running(99, 5, 50)]

    _, usage, *_ = relayed(pieces, choices=choices, sequences=2)

    assert usage == (Tokens(prompt, 3), True)


def test_an_early_total_is_not_taken_for_the_last():
    _, usage, *_ = relayed([usage_event(), delta("a"), delta("b")])

    assert usage == (Tokens(100, 12, 40), True)


@pytest.mark.parametrize(("max_tokens", "output"), [(None, 2000), (1500, 1500)])
def test_events_of_many_tokens_are_not_estimated_at_one(max_tokens, output):
    _, usage, *_ = relayed([delta("a"), delta("b")], tokens_per_event=1000, max_tokens=max_tokens)

    assert usage == (Tokens(7, output), True)


def test_an_error_is_an_error_whatever_else_its_event_holds():
    passed, _, ended, error, _ = relayed([event({"choices": 5, "error": "x"}), DONE])

    assert (passed, ended, error) == (b"", True, b'{"choices":5,"error":"x"}')


def test_a_stream_without_usage_is_estimated():
    assert relayed([delta("a"), b": comment\n\n", delta("b"), DONE])[1] == (Tokens(7, 2), True)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"usage": {"prompt_tokens": 3, "prompt_tokens_details": None}}, (Tokens(3), False)),
        (
            {"usage": {"prompt_tokens": 3, "prompt_tokens_details": {"cached_tokens": 9}}},
            (Tokens(3, 0, 3), False),
        ),
        ({"usage": {"prompt_tokens": 3}, "usAge": {"prompt_tokens": 0}, "x": "\ud800"}, (Tokens(3), False)),
        ({"choices": [{"usage": {"prompt_tokens": 0}}]}, (Tokens(7, 4), True)),
        ({"usage": {"prompt_tokens": -3}}, (Tokens(7, 4), True)),
        ({"usage": {"prompt_tokens": 2**31}}, (Tokens(7, 4), True)),
        ({"usage": {"prompt_tokens": True}}, (Tokens(7, 4), True)),
    ],
)
def test_reported_usage_is_checked(answer, expected):
    assert usage_of_answer(json.dumps(answer).encode(), inference(max_tokens=4), 50) == expected
