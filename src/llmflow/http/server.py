"""An HTTP/1.1 server: a listener, the set of its connections, and its shutdown.

It exists because an ASGI server adds several times nginx's latency. A handler here can answer from a socket's
callback, with no task switch.
"""

import asyncio
import math
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from email.utils import formatdate

from llmflow.clock import Clock
from llmflow.errors import ApiError, shutting_down
from llmflow.fairness.accounts import SPARE_PART, Accounts
from llmflow.http.acceptor import Acceptor
from llmflow.http.connection import Connection, ServerLimits
from llmflow.http.exchange import Exchange, Handler
from llmflow.http.forwarded import Proxies
from llmflow.http.reader import KnownHeads
from llmflow.http.tls import Tls

# After the grace period, how long interrupted handlers have to tell their clients why.
CUT_OFF_SECONDS = 1.0
# What the kernel may hold unsent for one client. Left to itself it holds megabytes and asks for more only
# when a third has gone, so that a slow reader would look stalled.
KERNEL_UNSENT_BYTES = 128 << 10
ACCEPTED_AT_ONCE = 64  # about 5 ms of work
LINUX_NOTSENT_LOWAT = 25  # A Python that was built against old headers, as conda's is, has no name for it.


class DateHeader:
    """The `Date` header, which is formatted only once a second."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._second, self._line = -math.inf, b""

    def line(self) -> bytes:
        now = self._clock.time()
        if not 0.0 <= now - self._second < 1.0:
            self._second, self._line = now // 1, b"Date: %b\r\n" % formatdate(now, usegmt=True).encode()
        return self._line


class Server:
    """Runs `handler` once for each request. An `ApiError` that the handler raises becomes the answer.

    `new_id` makes the id that each answer carries as `X-Request-Id`; by default there is none.
    `error_body` formats an error for a path, which is empty if the request failed before its path was known.
    `on_end`, if set, is given each exchange that has ended, and the time at which it began.
    `on_refusal` is given only those whose answer was an `ApiError`.
    """

    _acceptor: Acceptor

    def __init__(
        self,
        handler: Handler,
        limits: ServerLimits,
        clock: Clock,
        new_id: Callable[[], bytes] = bytes,
        error_body: Callable[[str, ApiError], bytes] = lambda path, error: error.body(),
    ) -> None:
        self.accounts = Accounts(clock.monotonic)  # Several servers may be given the same.
        self.handler = handler
        self.limits = limits
        self.clock = clock
        self.new_id = new_id
        self.error_body = error_body
        self.on_refusal: Callable[[Exchange], None] | None = None
        self.on_end: Callable[[Exchange, float], None] | None = None
        self.tls: ssl.SSLContext | None = None
        self.proxies: Proxies | None = None
        self.port = 0
        self.stopping = False
        self.connections: set[Connection] = set()
        self.known_heads = KnownHeads()
        self._emptied = asyncio.Event()
        self.date_header: Callable[[], bytes] = DateHeader(clock).line

    async def start(self, host: str, port: int) -> None:
        """Listen. An empty host is every interface; port 0 is any free port, which `port` then holds."""
        sock = await bind(host, port)
        with suppress(OSError):  # Not every kernel has the option. Connections inherit it.
            option = getattr(socket, "TCP_NOTSENT_LOWAT", LINUX_NOTSENT_LOWAT)
            sock.setsockopt(socket.IPPROTO_TCP, option, KERNEL_UNSENT_BYTES)
        self.port = sock.getsockname()[1]
        self._acceptor = Acceptor(sock, self._accept, self._batch, self.clock)

    async def close(self, grace: float = 0.0) -> bool:
        """Stop accepting, let answers finish for `grace`, then cut them. True if none had to be cut."""
        self.stopping = True
        self._acceptor.stop()
        for connection in list(self.connections):
            connection.close_when_answered()
        await self._acceptor.finished()
        if await self._empties_within(grace):
            return True
        drained = not any(connection.answering for connection in self.connections)
        for connection in list(self.connections):
            connection.cut(shutting_down())
        if not await self._empties_within(CUT_OFF_SECONDS if grace else 0.0):
            for connection in list(self.connections):
                connection.abort()
            await self._empties_within(CUT_OFF_SECONDS)
        return drained

    def add(self, connection: Connection) -> None:
        self.connections.add(connection)
        if self.stopping:
            connection.close_when_answered()

    def remove(self, connection: Connection) -> None:
        self.connections.discard(connection)
        connection.account.close()
        if self.stopping and not self.connections:
            self._emptied.set()

    def _batch(self) -> int:
        """New connections must fit among the anonymous ones that are kept, with those of the last batch."""
        return max(1, int(min(ACCEPTED_AT_ONCE, self.accounts.max_connections * SPARE_PART / 3)))

    def _accept(self) -> asyncio.Protocol:
        return Connection(self) if self.tls is None else Tls(self.tls, Connection(self))

    async def _empties_within(self, seconds: float) -> bool:
        await asyncio.sleep(0)  # Closed transports report on the loop's next iteration.
        if self.connections and seconds:
            self._emptied.clear()
            timer = self.clock.call_later(seconds, self._emptied.set)
            await self._emptied.wait()
            timer.cancel()
        return not self.connections


async def bind(host: str, port: int) -> socket.socket:
    """Bind one socket, so that port 0 means one port. A name with both kinds of address gets its IPv4 one."""
    if not host:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(("", port), family=family, dualstack_ipv6=both)
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return socket.create_server(address, family=family)
