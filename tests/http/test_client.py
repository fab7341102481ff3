"""The client, against a server whose every byte the test writes."""

import asyncio
import socket
import ssl
import struct

import h11
import pytest
import trustme

from llmflow.http.client import (
    MAX_HEAD_BYTES,
    ClientConnection,
    ConnectionFailed,
    Origin,
    StaleConnection,
    TransportError,
)
from tests.http.wire import CHUNKED, MEGABYTE, chunks, length, turns
from tests.support.clock import until

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + length(5) + b"\r\nhello"
STREAM = OK + CHUNKED + b"\r\n"


class Far(asyncio.Protocol):
    """The server's end of a connection."""

    def __init__(self, accepted):
        self._accepted = accepted
        self.received = b""
        self.closed = False

    def connection_made(self, transport):
        self.transport = transport
        self.write = transport.write
        self._accepted.append(self)

    def data_received(self, data):
        self.received += data

    def connection_lost(self, exc):
        self.closed = True

    def reset(self):
        sock = self.transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()


class Recorder:
    def __init__(self):
        self.status = self.headers = None
        self.body = b""
        self.endings = []

    def on_head(self, status, headers):
        assert self.status is None
        self.status, self.headers = status, headers

    def on_body(self, data):
        self.body += data

    def on_end(self):
        self.endings.append("end")

    def on_error(self, error):
        self.endings.append(error)

    async def ending(self):
        await until(lambda: self.endings)
        await turns()
        (ending,) = self.endings
        return ending


class Link:
    """One connection, from both ends."""

    def __init__(self, origin, connection, far):
        self.origin, self.connection, self.far = origin, connection, far

    def send(self, body=b"", recorder=None):
        recorder = recorder or Recorder()
        self.connection.send(self.origin.head(b"POST", b"/v1/x"), body, recorder)
        return recorder

    async def ask(self, *pieces, recorder=None):
        self.far.received = b""
        recorder = self.send(recorder=recorder)
        await until(lambda: self.far.received)
        for piece in pieces:
            self.far.write(piece)
            await turns(4)
        return recorder

    async def closed(self):
        await until(lambda: self.far.closed)
        return self.origin.idle_connection() is None


class Scripted:
    async def start(self, clock, tls, ca_pem, scheme):
        self.accepted = []
        self.listener = await asyncio.get_running_loop().create_server(
            lambda: Far(self.accepted), "127.0.0.1", 0, ssl=tls
        )
        self.port = self.listener.sockets[0].getsockname()[1]
        self.origin = Origin(f"{scheme}://127.0.0.1:{self.port}/base", clock, ca_pem)
        return self

    async def link(self):
        count = len(self.accepted)
        connection = await self.origin.connect()
        await until(lambda: len(self.accepted) > count)
        return Link(self.origin, connection, self.accepted[-1])


@pytest.fixture
async def script(clock, tidy):
    servers = []

    async def start(tls=None, ca_pem=None, scheme=None):
        servers.append(await Scripted().start(clock, tls, ca_pem, scheme or ("https" if tls else "http")))
        return servers[-1]

    yield start
    for server in servers:
        server.listener.close()
        server.origin.close()
        for far in server.accepted:
            far.transport.abort()


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


def certified(authority, name="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    return context


def pem(authority):
    return authority.cert_pem.bytes().decode()


@pytest.fixture
async def link(script):
    return await (await script()).link()


@pytest.fixture(params=["http", "https"])
async def any_link(request, script, authority):
    server = await (script(certified(authority), pem(authority)) if request.param == "https" else script())
    return await server.link()


async def test_h11_understands_the_request(script):
    server = await script()
    link = await server.link()
    link.send(b"body")
    await until(lambda: link.far.received.endswith(b"body"))
    judge = h11.Connection(h11.SERVER)
    judge.receive_data(link.far.received)
    headers = [("Host", f"127.0.0.1:{server.port}"), ("Content-Length", "4")]
    assert [judge.next_event() for _ in range(3)] == [
        h11.Request(method="POST", target="/base/v1/x", headers=headers),
        h11.Data(data=b"body"),
        h11.EndOfMessage(),
    ]


ANSWERS = {
    "length": (HELLO, 200, b"hello"),
    "chunks": (STREAM + b"2;a=b\r\nhe\r\n3\r\nllo\r\n0\r\nLate: 1\r\n\r\n", 200, b"hello"),
    "interim": (b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nLate: 1\r\n\r\n" + HELLO, 200, b"hello"),
    "no content": (b"HTTP/1.1 204 No Content\r\n\r\n", 204, b""),
    "redirect": (b"HTTP/1.1 307 X\r\nLocation: /other\r\nContent-Length: 0\r\n\r\n", 307, b""),
}


@pytest.mark.parametrize(("answer", "status", "body"), ANSWERS.values(), ids=ANSWERS)
async def test_an_answer_whole_and_then_byte_by_byte_on_one_connection(any_link, answer, status, body):
    for pieces in ([answer], [bytes([byte]) for byte in answer]):
        recorder = await any_link.ask(*pieces)
        assert (await recorder.ending(), recorder.status, recorder.body) == ("end", status, body)
        assert b"late" not in recorder.headers
        assert any_link.origin.idle_connection() is any_link.connection


async def test_headers_are_lower_cased_and_trimmed(link):
    recorder = await link.ask(OK + b"Content-Type:  a/b \r\n" + length(0) + b"\r\n")
    await recorder.ending()
    assert recorder.headers == {b"content-type": b"a/b", b"content-length": b"0"}


async def test_an_answer_without_framing_ends_with_its_connection(any_link):
    recorder = await any_link.ask(OK + b"\r\nhel", b"lo")
    any_link.far.transport.close()
    assert (await recorder.ending(), recorder.body) == ("end", b"hello")
    assert await any_link.closed()


@pytest.mark.parametrize("start", [OK + b"Connection: close\r\n", b"HTTP/1.0 200 OK\r\n"])
async def test_a_connection_that_the_server_will_close_is_not_kept(link, start):
    assert await (await link.ask(start + length(0) + b"\r\n")).ending() == "end"
    assert await link.closed()


@pytest.mark.parametrize(
    ("part", "reset"),
    [(b"HTTP/1.1 2", False), (HELLO[:-1], False), (STREAM + chunks(b"a"), False), (OK + b"\r\nhel", True)],
)
async def test_an_answer_cut_short_is_an_error_and_never_stale(link, part, reset):
    await (await link.ask(HELLO)).ending()
    link.origin.idle_connection()
    recorder = await link.ask(part)
    (link.far.reset if reset else link.far.transport.close)()
    error = await recorder.ending()
    assert (type(error), str(error)) == (TransportError, "the connection closed in the middle of the answer")


@pytest.mark.parametrize(
    "garbage",
    [
        b"SSH-2.0-OpenSSH\r\n",
        b"HTTP/1.1 099 X\r\n\r\nbody",
        b"HTTP/1.1 999 X\r\n\r\n",
        b"HTTP/1.1 101 X\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n",
        OK + length(1) + length(2) + b"\r\n",
        OK + length(1) + CHUNKED + b"\r\n",
        STREAM + b"z\r\n",
    ],
)
async def test_garbage_is_an_error(link, garbage):
    recorder = await link.ask(garbage)
    assert (str(await recorder.ending()), recorder.body) == ("the answer is not valid HTTP", b"")
    assert await link.closed()


@pytest.mark.parametrize(
    "answer",
    [
        OK + b"A: " + MEGABYTE,
        OK + b"A: " + b"x" * MAX_HEAD_BYTES + b"\r\n" + length(0) + b"\r\n",
        b"HTTP/1.1 102 Processing\r\n\r\n" * 10_000,
    ],
    ids=["endless", "whole", "interim"],
)
async def test_an_oversized_head_is_an_error(link, answer):
    recorder = await link.ask(answer)
    assert (str(await recorder.ending()), recorder.status) == ("the answer's headers are too large", None)


async def test_a_large_head_and_body_together_are_not_oversized(link):
    recorder = await link.ask(OK + b"A: " + b"x" * 65_000 + b"\r\n" + length(1 << 20) + b"\r\n" + MEGABYTE)
    assert (await recorder.ending(), recorder.body) == ("end", MEGABYTE)


@pytest.mark.parametrize("extra", [b"x", HELLO])
@pytest.mark.parametrize("together", [False, True])
async def test_bytes_that_nobody_asked_for_end_the_connection(link, extra, together):
    recorder = await link.ask(*([HELLO + extra] if together else [HELLO, extra]))
    assert await link.closed()
    assert (await recorder.ending(), recorder.body) == ("end", b"hello")


async def test_an_answer_before_the_request_is_sent_is_delivered_and_ends_the_connection(link):
    link.far.transport.pause_reading()
    recorder = link.send(MEGABYTE * 16)
    link.far.write(b"HTTP/1.1 413 X\r\nContent-Length: 2\r\n\r\nno")
    assert (await recorder.ending(), recorder.status, recorder.body) == ("end", 413, b"no")
    assert link.origin.idle_connection() is None


async def test_a_server_that_hangs_up_without_reading_is_an_error_at_once(link):
    link.far.transport.pause_reading()
    recorder = link.send(MEGABYTE * 16)
    link.far.transport.write_eof()
    assert type(await recorder.ending()) is TransportError


async def test_an_idle_connection_is_retired_4_s_after_its_last_answer(link, clock):
    await (await link.ask(HELLO)).ending()
    clock.advance(3.9)
    assert link.origin.idle_connection() is link.connection
    recorder = await link.ask()
    clock.advance(1000)
    link.far.write(HELLO)
    assert await recorder.ending() == "end"
    clock.advance(3.9)
    await turns()
    assert not link.far.closed
    clock.advance(0.2)
    assert await link.closed()


async def test_the_connection_used_last_is_used_next(script):
    server = await script()
    links = [await server.link() for _ in range(3)]
    for link in links:
        await (await link.ask(HELLO)).ending()
    links[1].far.transport.close()
    await until(lambda: links[1].far.closed)
    await turns()
    assert [server.origin.idle_connection() for _ in range(3)] == [
        links[2].connection,
        links[0].connection,
        None,
    ]


@pytest.mark.parametrize("noticed", [False, True])
@pytest.mark.parametrize(("reused", "kind"), [(True, StaleConnection), (False, TransportError)])
async def test_a_close_without_a_word_is_stale_only_on_a_reused_connection(link, reused, kind, noticed):
    if reused:
        await (await link.ask(HELLO)).ending()
        link.origin.idle_connection()
    link.far.transport.close()
    if noticed:
        await turns()
    assert type(await link.send().ending()) is kind


async def test_a_paused_connection_holds_the_server_back(any_link):
    recorder = await any_link.ask(STREAM + chunks(b"a"))
    await until(lambda: recorder.body)
    any_link.connection.pause()
    any_link.connection.pause()
    any_link.far.write(chunks(MEGABYTE, b""))
    any_link.far.transport.close()
    await turns()
    assert (recorder.body, recorder.endings) == (b"a", [])
    any_link.connection.resume()
    assert (await recorder.ending(), recorder.body) == ("end", b"a" + MEGABYTE)


async def test_a_connection_paused_by_its_last_bytes_is_ready_for_the_next_request(link):
    recorder = Recorder()
    recorder.on_body = lambda data: link.connection.pause()
    await (await link.ask(HELLO, recorder=recorder)).ending()
    link.connection.pause()  # too late to count
    assert link.origin.idle_connection() is link.connection
    assert await (await link.ask(HELLO)).ending() == "end"


async def test_after_letting_go_the_connection_is_kept_if_the_answer_ends(link):
    recorder = await link.ask(STREAM + chunks(b"a"))
    await until(lambda: recorder.body)
    link.connection.pause()
    link.connection.let_go()
    assert link.origin.idle_connection() is None
    link.far.write(chunks(b"unheard", b""))
    assert await until(link.origin.idle_connection) is link.connection
    assert (recorder.body, recorder.endings) == (b"a", [])


async def test_after_letting_go_an_answer_that_goes_on_is_dropped(link, clock):
    recorder = await link.ask(STREAM)
    link.connection.let_go()
    clock.advance(4)
    assert await link.closed()
    assert recorder.endings == []


async def test_closing_tells_the_server_and_not_the_receiver(any_link):
    recorder = await any_link.ask(STREAM)
    connection = any_link.connection
    connection.close()
    assert await any_link.closed()
    for late in (connection.pause, connection.resume, connection.let_go, connection.close):
        late()
    assert recorder.endings == []


@pytest.mark.parametrize("callback", ["on_head", "on_body", "on_end"])
async def test_what_a_receiver_raises_comes_back_to_it(link, callback):
    error = ValueError("unreadable")

    def fail(*_):
        raise error

    recorder = Recorder()
    setattr(recorder, callback, fail)
    assert await (await link.ask(HELLO, recorder=recorder)).ending() is error


async def test_a_closed_origin_keeps_nothing(script):
    server = await script()
    idle, busy = await server.link(), await server.link()
    await (await idle.ask(HELLO)).ending()
    recorder = await busy.ask(HELLO[:-1])
    server.origin.close()
    busy.far.write(HELLO[-1:])
    assert await recorder.ending() == "end"
    assert await idle.closed()
    assert await busy.closed()


@pytest.mark.parametrize("fault", ["system authorities", "another authority", "another name"])
async def test_a_certificate_that_cannot_be_trusted_is_refused(script, authority, fault):
    trusted = {"system authorities": None, "another authority": pem(trustme.CA())}.get(fault, pem(authority))
    server = await script(
        certified(authority, "other.test" if fault == "another name" else "127.0.0.1"), trusted
    )
    with pytest.raises(ConnectionFailed, match=r"^the TLS handshake failed$") as failure:
        await server.origin.connect()
    assert "CERTIFICATE_VERIFY_FAILED" in failure.value.detail


async def test_a_refused_connection_names_no_server(clock):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionFailed, match=r"^cannot connect$") as failure:
            await Origin(f"http://127.0.0.1:{unheard.getsockname()[1]}", clock).connect()
    assert "refused" in failure.value.detail


async def test_connecting_has_5_s_with_the_handshake(script, clock, authority):
    server = await script(scheme="https", ca_pem=pem(authority))  # it never answers the client's hello
    connecting = asyncio.create_task(server.origin.connect())
    await until(lambda: server.accepted and server.accepted[0].received)
    clock.advance(4.9)
    await turns()
    assert not connecting.done()
    clock.advance(0.2)
    with pytest.raises(ConnectionFailed, match="no connection within 5 s"):
        await connecting
    await until(lambda: server.accepted[0].closed)


def test_upkeep_of_10000_idle_connections_searches_no_list(clock):
    comparisons = 0

    class Counted(ClientConnection):
        __hash__ = ClientConnection.__hash__

        def __eq__(self, other):
            nonlocal comparisons
            comparisons += 1
            return self is other

    origin = Origin("http://127.0.0.1", clock)
    connections = [Counted(origin) for _ in range(10_000)]
    for connection in connections:
        origin.keep(connection)
    for connection in reversed(connections[1:]):
        origin.forget(connection)
    assert comparisons < len(connections)
    assert origin.idle_connection() is connections[0]
    assert origin.idle_connection() is None
