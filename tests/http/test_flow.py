"""Pipelining, read-ahead and back-pressure."""

import asyncio

import pytest

from llmflow.http.connection import READ_AHEAD_BYTES
from llmflow.http.reader import LINES_PER_STEP, KnownHeads, RequestReader
from tests.http.wire import MEGABYTE, get, head, length, post, turns
from tests.support.clock import until

ONE_READ = 256 << 10


class Producer:
    def __init__(self):
        self.calls = []

    def pause(self):
        self.calls.append("pause")

    def resume(self):
        self.calls.append("resume")


async def test_pipelined_requests_run_one_at_a_time_and_in_order(site, peer):
    await peer.send(post(b"1", b"/held/echo") + get(b"/stream") + post(b"3"))
    assert len(site.exchanges) == 1
    site.release.set()
    assert [(await peer.answer()).body for _ in range(3)] == [b"1", b"one two three", b"3"]


async def test_a_fault_in_a_later_request_waits_its_turn(site, peer):
    await peer.send(get(b"/wait") + post(b"2") + b"nonsense\r\n\r\n" + post(b"never"))
    site.release.set()
    assert [(await peer.answer()).body for _ in range(2)] == [b"released", b"2"]
    assert (await peer.answer()).status == 400
    assert await peer.rest() == b""


@pytest.mark.parametrize(
    ("stream", "bodies"),
    [
        (post(MEGABYTE, b"/held/echo"), [MEGABYTE]),
        (get(b"/held/echo") + post(b"y" * 10_000) * 200, [b""] + [b"y" * 10_000] * 200),
    ],
    ids=["a body", "requests"],
)
async def test_read_ahead_is_bounded_and_loses_nothing(site, peer, stream, bodies):
    sending = asyncio.create_task(peer.push(stream))
    await until(lambda: not peer.connection.transport.is_reading())
    await turns()
    assert peer.connection.bytes_read <= READ_AHEAD_BYTES + ONE_READ + 100
    site.release.set()
    assert [(await peer.answer()).body for _ in bodies] == bodies
    await sending


async def test_a_client_that_pipelines_and_never_reads_costs_one_answer(site, peer, clock):
    await peer.send(get(b"/big") * 100)
    await turns(200)
    assert len(site.exchanges) == 1
    for _ in range(3):  # the kernel may still take a little in the first periods
        clock.advance(60)
        await turns()
    assert peer.dropped
    assert len(site.exchanges) == 1


async def test_pipelining_goes_on_when_the_client_reads(peer):
    await peer.send(get(b"/big") * 3 + head(headers=length(4)) + b"la")
    assert [(await peer.answer()).body == MEGABYTE for _ in range(3)] == [True] * 3
    assert (await peer.ask(b"st")).body == b"last"


@pytest.mark.parametrize("already_full", [False, True])
async def test_a_producer_is_paused_while_the_client_is_behind(site, peer, already_full):
    await peer.send(get(b"/wait"))
    exchange, producer = await site.exchange(), Producer()
    exchange.start(200, b"", MEGABYTE if already_full else b"")
    exchange.throttle(producer)
    if not already_full:
        assert producer.calls == []
        exchange.write(MEGABYTE)
    await until(lambda: producer.calls == ["pause"])
    await peer.take(len(MEGABYTE))
    assert producer.calls == ["pause", "resume"]
    site.release.set()
    assert (await peer.answer()).body == MEGABYTE

    await peer.ask(get(b"/big"))
    assert producer.calls == ["pause", "resume"]  # it ended with its exchange


def in_tiny_chunks(body):
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body)
    return head(headers=b"Transfer-Encoding: chunked\r\n") + chunks + b"0\r\n\r\n"


def test_a_reader_stops_after_its_turn_of_chunks():
    reader = RequestReader(1000, KnownHeads())
    reader.feed(in_tiny_chunks(b"x" * LINES_PER_STEP))
    assert reader.behind
    assert len(reader.request.body) == LINES_PER_STEP // 2


async def test_tiny_chunks_are_read_over_many_turns_even_if_their_client_has_finished_sending(peer):
    body = bytes(range(256)) * 40
    await peer.push(in_tiny_chunks(body) * 2)
    await peer.half_close()
    assert [(await peer.answer()).body for _ in range(2)] == [body, body]
