"""A server with test handlers, and a raw client whose answers h11 judges."""

import asyncio
import json
import socket
import struct
from dataclasses import dataclass

import h11

from llmflow.errors import ApiError
from llmflow.http.connection import Connection, ServerLimits
from llmflow.http.server import Server
from tests.support.clock import until

BODY_LIMIT = 1 << 20
MEGABYTE = b"x" * (1 << 20)
CHUNKED = b"Transfer-Encoding: chunked\r\n"


def head(target=b"/echo", headers=b"", method=b"POST", version=b"1.1"):
    return b"%b %b HTTP/%b\r\nHost: h\r\n%b\r\n" % (method, target, version, headers)


def get(target=b"/echo", headers=b"", version=b"1.1"):
    return head(target, headers, b"GET", version)


def length(size):
    return b"Content-Length: %d\r\n" % size


def post(body, target=b"/echo", headers=b""):
    return head(target, headers + length(len(body))) + body


def chunks(*parts):
    return b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in parts)


def interrupt_at(exchange, due, message):
    exchange.deadline.set(due, lambda: exchange.interrupt(ApiError(502, message)))


async def turns(count=20):
    """Turn the loop, before asserting that something has not happened."""
    for _ in range(count):
        await asyncio.sleep(0)


class Watched(Connection):
    """Tells a test how far the server has got."""

    bytes_read = 0
    saw_eof = False

    def connection_made(self, transport):
        self.transport = transport
        self.client_port = transport.get_extra_info("peername")[1]
        super().connection_made(transport)

    def data_received(self, data):
        self.bytes_read += len(data)
        super().data_received(data)

    def eof_received(self):
        self.saw_eof = True
        return super().eof_received()


class Site:
    """The last segment of a path names the handler. `/held/...` first waits for `release`."""

    def __init__(self, clock):
        self.clock = clock
        self.exchanges = []
        self.interruptions = []
        self.release = asyncio.Event()
        self.peers = []

    async def start(self, handler=None, host="127.0.0.1", max_connections=1000, **limits):
        self.server = Server(handler or self._handle, ServerLimits(**limits), self.clock, lambda: b"id-1")
        self.server.accounts.max_connections = max_connections
        await self.server.start(host, 0)
        return self

    async def connect(self):
        sock = socket.socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)  # so that a megabyte never fits
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, ("127.0.0.1", self.server.port))
        port = sock.getsockname()[1]
        (connection,) = await until(lambda: [c for c in self.server.connections if c.client_port == port])
        self.peers.append(Peer(sock, connection, self.server))
        return self.peers[-1]

    async def exchange(self):
        return (await until(lambda: self.exchanges))[-1]

    async def _handle(self, exchange):
        self.exchanges.append(exchange)
        if exchange.path.startswith("/held/"):
            await self.release.wait()
        await getattr(self, exchange.path.rpartition("/")[2] or "describe")(exchange)

    async def echo(self, exchange):
        exchange.respond(200, b"", await exchange.read(BODY_LIMIT))

    async def describe(self, exchange):
        await exchange.read(BODY_LIMIT)
        seen = {name.decode(): value.decode() for name, value in exchange.headers.items()}
        seen |= {"path": exchange.path, "query": exchange.query.decode(), "peer": exchange.peer}
        exchange.respond(200, b"", json.dumps(seen).encode())

    async def big(self, exchange):
        exchange.respond(200, b"", MEGABYTE)

    async def empty(self, exchange):
        exchange.respond(204, b"", b"dropped")

    async def refuse(self, exchange):
        raise ApiError(401, "no key")

    async def stream(self, exchange):
        exchange.start(200, b"", b"one ")
        exchange.write(b"")
        exchange.write(b"two ")
        exchange.end(b"three")

    async def wait(self, exchange):
        """Interruptible. The test may write to the exchange; `release` ends the answer."""
        await exchange.read(BODY_LIMIT)
        try:
            exchange.allow_interruption()
            await self.release.wait()
        except (asyncio.CancelledError, ApiError):
            self.interruptions.append(exchange.interruption.status)
            raise
        if exchange.started:
            exchange.end()
        else:
            exchange.respond(200, b"", b"released")


@dataclass
class Answer:
    status: int
    headers: dict
    body: bytes = b""

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def message(self):
        return self.json["error"]["message"]

    @property
    def closes(self):
        return self.headers.get("connection") == "close"


class Peer:
    def __init__(self, sock, connection, server):
        self.sock = sock
        self.connection = connection  # the server's end
        self.unread = b""
        self._server = server
        self._loop = asyncio.get_running_loop()
        self._sent = 0

    @property
    def dropped(self):
        return self.connection not in self._server.connections

    async def push(self, data):
        self._sent += len(data)
        await self._loop.sock_sendall(self.sock, data)

    async def send(self, *pieces):
        """The server gets each piece in a read of its own, and reacts before the next."""
        for piece in pieces:
            await self.push(piece)
            await turns(3)
            await until(lambda: self.connection.bytes_read >= self._sent or self.dropped)
            await turns(3)

    async def ask(self, request, method="GET"):
        await self.push(request)
        return await self.answer(method)

    async def receive(self):
        async with asyncio.timeout(20):
            return await self._loop.sock_recv(self.sock, 1 << 16)

    async def take(self, size):
        """Move `size` more bytes off the socket, as a slow reader does."""
        size += len(self.unread)
        while len(self.unread) < size:
            data = await self.receive()
            assert data
            self.unread += data

    async def answer(self, method="GET"):
        """The next answer, which may be an interim one. Raises `h11.RemoteProtocolError` if it is cut."""
        judge = h11.Connection(h11.CLIENT)
        judge.send(h11.Request(method=method, target="/", headers=[("Host", "h")]))
        judge.send(h11.EndOfMessage())
        if self.unread:
            judge.receive_data(self.unread)
        answer = None
        while True:
            event = judge.next_event()
            if event is h11.NEED_DATA:
                judge.receive_data(await self.receive())
            elif isinstance(event, h11.Data):
                answer.body += event.data
            elif isinstance(event, h11.Response | h11.InformationalResponse):
                answer = Answer(event.status_code, {n.decode(): v.decode() for n, v in event.headers})
            if isinstance(event, h11.EndOfMessage | h11.InformationalResponse):
                self.unread = judge.trailing_data[0]
                return answer

    async def rest(self):
        """All that comes before the server closes."""
        while data := await self.receive():
            self.unread += data
        return self.unread

    async def half_close(self):
        self.sock.shutdown(socket.SHUT_WR)
        await until(lambda: self.connection.saw_eof)

    def close(self):
        self.sock.close()

    def reset(self):
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.sock.close()
