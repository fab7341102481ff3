"""However the bytes fall into reads, they mean the same."""

import itertools
import random

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmflow.http.reader import KnownHeads, RequestReader
from tests.http.wire import CHUNKED, chunks, get, head, post

LIMIT = 200
UPGRADE = b"Connection: upgrade\r\nUpgrade: h2c\r\n"


def split(data, cuts):
    edges = sorted({0, len(data), *(cut % len(data) for cut in cuts)})
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def every_split(data):
    yield from (split(data, [cut]) for cut in range(len(data)))
    yield split(data, range(len(data)))


def read(pieces):
    """Each request's path and body, then the status and words of the fault, if any."""
    reader, seen = RequestReader(LIMIT, KnownHeads()), []
    for piece in pieces:
        reader.feed(piece)
        while (request := reader.request) and request.complete:
            seen.append((request.head.path, bytes(request.body)))
            reader.next()
        if request and (fault := request.head_fault or request.body_fault):
            return [*seen, (fault.status, fault.message)]
    return seen


def padded(template, size):
    return template.replace(b"~", b"x" * (size - len(template) + 1))


HEADS = [
    get(b"/echo?~"),
    get(headers=b"A: ~\r\n"),
    get(headers=b"~: v\r\n"),
    get(headers=b"a:\r\n" * 30 + b"A:~\r\n"),
    get(headers=b"A:" + b" " * 100 + b"~\r\n"),
]
BEFORE = [b"", b"\r\n", post(b"b" * 300), head(headers=CHUNKED) + chunks(b"b" * 300, b"")]


@pytest.mark.parametrize("before", BEFORE, ids=["first", "blank line", "length", "chunks"])
@pytest.mark.parametrize("template", HEADS, ids=["target", "value", "name", "short lines", "white space"])
def test_the_header_limit_counts_the_bytes_as_sent(template, before):
    earlier = read([before])
    for pieces in every_split(before + padded(template, LIMIT) + get(b"/next")):
        assert read(pieces) == [*earlier, ("/echo", b""), ("/next", b"")]
    for pieces in every_split(before + padded(template, LIMIT + 1)):
        assert read(pieces) == [*earlier, (431, "request headers too large (max_header_bytes is 200)")]


@pytest.mark.parametrize(
    ("before", "template", "after", "what"),
    [
        (b"", b"1;~\r\n", b"x\r\n0\r\n\r\n", "chunk header"),
        (b"1\r\nx\r\n0\r\n", b"A: b\r\nC: ~\r\n\r\n", b"", "trailers"),
    ],
)
def test_a_chunks_size_line_and_the_trailers_have_the_same_limit(before, template, after, what):
    start = head(headers=CHUNKED) + before
    for pieces in every_split(start + padded(template, LIMIT) + after):
        assert read(pieces) == [("/echo", b"x")]
    for pieces in every_split(start + padded(template, LIMIT + 1) + after):
        assert read(pieces) == [(431, f"request {what} too large (max_header_bytes is 200)")]


def written_by_h11(parts, chunked, upgrade):
    headers = [("Host", "h"), *([("Connection", "upgrade"), ("Upgrade", "h2c")] if upgrade else [])]
    headers += [
        ("Transfer-Encoding", "chunked") if chunked else ("Content-Length", str(sum(map(len, parts))))
    ]
    events = [
        h11.Request(method="POST", target="/echo", headers=headers),
        *(h11.Data(data=part) for part in parts),
        h11.EndOfMessage(headers=[("Sum", "1")] if chunked else []),
    ]
    writer = h11.Connection(h11.CLIENT)
    return b"".join(writer.send(event) for event in events)


lookalikes = st.sampled_from([b"\r\n", b"\r\n\r\n", b"0\r\n\r\n", get(), b"x" * 300])
bodies = st.lists(lookalikes | st.binary(min_size=1), max_size=4)
requests = st.lists(st.tuples(bodies, st.booleans(), st.booleans()), min_size=1, max_size=4)
cuts = st.lists(st.integers(0, 5000), max_size=20)


@given(requests, cuts)
def test_what_h11_writes_is_read_back(requests, cuts):
    stream = b"".join(written_by_h11(*request) for request in requests)
    assert read(split(stream, cuts)) == [("/echo", b"".join(parts)) for parts, _, _ in requests]


@given(requests, st.integers(0, 5000), st.sampled_from(b"\r\n\0 :;0fx\xff"))
def test_a_damaged_stream_reads_the_same_whole_and_byte_by_byte(requests, place, byte):
    stream = bytearray(b"".join(written_by_h11(*request) for request in requests))
    stream[place % len(stream)] = byte
    assert read(split(bytes(stream), range(len(stream)))) == read([bytes(stream)])


GOOD = [
    (post(b"a\r\n\r\nb"), 200, b"a\r\n\r\nb"),
    (b"\r\n" + get(b"/stream"), 200, b"one two three"),
    (get(b"/empty"), 204, b""),
    (head(headers=CHUNKED) + b"1;x=y\r\nc\r\n0\r\nSum: 1\r\n\r\n", 200, b"c"),
    (post(b"d", headers=UPGRADE), 200, b"d"),
    (head(headers=UPGRADE + CHUNKED) + chunks(b"e", b"f", b""), 200, b"ef"),
    (padded(HEADS[1], LIMIT), 200, b""),
]
LAST = [
    (get(headers=b"Connection: close\r\n"), 200),
    (padded(HEADS[1], LIMIT + 1), 431),
    (head(headers=CHUNKED) + b"1\r\nxx\r\n", 400),
    (get(headers=b"Expect: more\r\n"), 417),
]


@pytest.mark.parametrize("seed", range(20))
async def test_any_split_gets_the_same_answers(serve, seed):
    chance = random.Random(seed)
    good, (last, last_status) = chance.choices(GOOD, k=6), chance.choice(LAST)
    stream = b"".join(request for request, _, _ in good) + last
    peer = await (await serve(max_header_bytes=LIMIT)).connect()
    pieces = split(stream, chance.sample(range(len(stream)), chance.choice([0, 3, 30, 300])))
    await peer.send(*pieces)
    for _, status, body in good:
        answer = await peer.answer()
        assert (answer.status, answer.body, answer.closes) == (status, body, False)
    answer = await peer.answer()
    assert (answer.status, answer.closes) == (last_status, True)
    assert await peer.rest() == b""


def requests_in(*pieces):
    reader, seen = RequestReader(LIMIT, KnownHeads()), []
    for piece in pieces:
        reader.feed(piece)
        while (request := reader.request) and request.complete:
            seen.append(request)
            reader.next()
    fault = reader.request and (reader.request.head_fault or reader.request.body_fault)
    return seen, fault and fault.message


@given(st.integers(0, 200), st.integers(0, 2), st.text("019 \t\r\n+-:a", max_size=3), st.integers(0, 12))
def test_a_head_like_the_last_one_reads_as_it_would_alone(at, cut, noise, length):
    def request(body):
        return b"POST /a?b HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\nKey: k\r\n\r\n%b" % (len(body), body)

    second = request(b"x" * length)
    second = second[:at] + noise.encode() + second[at + cut :]

    (_, *after_its_like), fault = requests_in(request(b"first"), second)

    assert (after_its_like, fault) == requests_in(second)


@pytest.mark.parametrize(
    "digits", [b"05", b"5 ", b" 5", b"+5", b"", b"5\r\nContent-Length: 5", b"0" * 20 + b"5"]
)
def test_an_odd_length_in_a_known_head_reads_as_it_would_alone(digits):
    template = b"POST / HTTP/1.1\r\nHost: h\r\nContent-Length: %b\r\n\r\nhello"

    (_, *after_its_like), fault = requests_in(template % b"5", template % digits)

    assert (after_its_like, fault) == requests_in(template % digits)


def test_a_longer_length_can_take_a_known_head_over_the_limit():
    fits = padded(b"POST / HTTP/1.1\r\nHost: h\r\nA: ~\r\nContent-Length: 0\r\n\r\n", LIMIT)

    assert read([fits, fits.replace(b": 0", b": 00")])[1][0] == 431


def test_connections_share_a_head_only_if_it_is_the_same_and_only_while_they_last():
    def reading(key, body):
        reader = RequestReader(LIMIT, heads)
        reader.feed(post(body, headers=b"Key: %b\r\n" % key))
        return reader

    heads = KnownHeads()
    readers = [reading(b"a", b"short"), reading(b"a", b"somewhat longer"), reading(b"b", b"short")]

    first, same, other = (reader.request for reader in readers)
    assert (first.body, same.body) == (b"short", b"somewhat longer")
    assert first.head is same.head
    assert (same.head.headers[b"key"], other.head.headers[b"key"]) == (b"a", b"b")
    readers.clear()
    assert not heads
