"""What of an upstream's stream goes to the client, and what the stream used."""

import re

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from llmflow.dialects.document import NULL, decode_leniently, decode_object, encode
from llmflow.dialects.inference import Inference
from llmflow.dialects.sse import EventSplitter, data_event, data_of
from llmflow.dialects.usage import BadAnswer, Usage, estimate, reported_tokens
from llmflow.errors import Refusal
from llmflow.usage.cost import Tokens

DONE = b"data: [DONE]\n\n"
_STATUS = re.compile(rb'"code":\s*([45]\d\d)\b')


class _Choice(Struct, gc=False):
    index: int = 0


_decode_choices = msgspec.json.Decoder(list[_Choice] | None).decode


def _needs_a_look(event: bytes) -> bool:
    """A quote inside generated text is escaped, so almost no ordinary event holds any of these."""
    # `find`, since `in` first tries its operand as an integer, which costs as much as the search.
    return event.find(b'"usage"') >= 0 or event.find(b'"error"') >= 0 or event.find(b"[DONE]") >= 0


def as_error_event(status: int, body: bytes) -> bytes:
    """An upstream's refusal, for a client that has been told 200. SDKs raise only on an `error` object."""
    try:
        error = decode_leniently(decode_object, body).get("error", NULL)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        error = NULL
    if bytes(error).startswith(b"{"):
        return data_event(b" ".join(body.splitlines()))
    return data_event(Refusal(status, f"the upstream answered with status {status}").body())


class Relay:
    """Passes whole events on as they complete, and keeps the stream's last word back.

    The last word is `[DONE]`, an error event or a `BadAnswer`. The caller sends it once the request is
    settled. Whatever follows it is dropped, so an error is never followed by `[DONE]`.
    """

    __slots__ = ("_events", "_final", "_inference", "_running", "_splitter", "ended", "error", "fault")

    def __init__(self, inference: Inference, max_event_bytes: int) -> None:
        self.ended = False
        self.error: bytes | None = None  # the payload of the engine's error event
        self.fault: BadAnswer | None = None
        self._inference = inference
        self._splitter = EventSplitter(max_event_bytes)
        self._events = 0  # since the engine's last count
        self._final: Tokens | None = None
        self._running: dict[int, Tokens] = {}

    def feed(self, data: bytes) -> bytes:
        if self.ended:
            return b""
        if self._splitter.is_one_event(data) and not _needs_a_look(data):
            self._events += 1
            return data
        passed = []
        try:
            for event in self._splitter.feed(data):
                passed.append(self._pass(event))
                if self.ended:
                    break
        except BadAnswer as fault:
            self.ended, self.fault = True, fault
        return b"".join(passed)

    @property
    def error_status(self) -> int:
        found = _STATUS.search(self.error or b"")
        return int(found[1]) if found else 502

    def usage(self) -> Usage:
        """The engine's total, or else its running counts, plus an estimate for the events that came later."""
        uncounted = self._inference.bounded_output(self._events * self._inference.tokens_per_event)
        if self._final is not None:
            tokens = replace(self._final, completion=self._final.completion + uncounted)
            return Usage(tokens, estimated=self._events > 0)
        if not self._running:
            return estimate(self._inference, uncounted)
        prompts = {index // self._inference.choices: tokens for index, tokens in self._running.items()}
        completion = sum(tokens.completion for tokens in self._running.values())
        counted = Tokens(
            sum(tokens.prompt for tokens in prompts.values()),
            completion + uncounted,
            sum(tokens.cached for tokens in prompts.values()),
        )
        whole = self.ended and self.error is None and self.fault is None and not self._events
        return Usage(counted, estimated=not whole)

    def _pass(self, event: bytes) -> bytes:
        payload = data_of(event)
        if payload is None:
            # A comment before the first output would commit us to an upstream that may yet fail.
            return event + b"\n\n" if self._events or self._running else b""
        if payload.strip() == b"[DONE]":
            self.ended = True
            return b""
        if _needs_a_look(payload) and (replacement := self._look(payload)) is not None:
            return replacement
        self._events += 1
        return event + b"\n\n"

    def _look(self, payload: bytes) -> bytes | None:
        """What to send in place of an event that reports usage or an error. None for any other."""
        try:
            chunk = decode_leniently(decode_object, payload)
            if chunk.get("error", NULL) != NULL:
                self.ended, self.error = True, payload
                return b""
            choices = _decode_choices(chunk.get("choices", NULL))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None
        usage = chunk.pop("usage", NULL)
        if usage == NULL:
            return None
        self._note(reported_tokens(usage), choices)
        if self._inference.wants_usage:
            return data_event(payload)
        return data_event(encode(chunk)) if choices else b""

    def _note(self, tokens: Tokens | None, choices: list[_Choice] | None) -> None:
        if tokens is None:
            return
        if not choices:
            self._final, self._events = tokens, 0
        elif 0 <= choices[0].index < self._inference.sequences:
            self._running[choices[0].index] = tokens
            self._final, self._events = None, 0
