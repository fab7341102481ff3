"""One client's HTTP/1.1 connection: its requests in turn, with their deadlines and flow control."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, cast

from llmflow.clock import Clock, Deadline
from llmflow.errors import CLIENT_LEFT, ApiError
from llmflow.fairness.accounts import CONNECTION_BYTES, Account, Accounts
from llmflow.fairness.tenants import ANONYMOUS
from llmflow.http.exchange import LARGE_READ_BYTES, UNCOUNTED_BYTES, Exchange, Handler, Producer, as_answer
from llmflow.http.forwarded import Proxies
from llmflow.http.reader import IncomingRequest, KnownHeads, RequestHead, RequestReader
from llmflow.http.tls import SESSION_BYTES

# What is read ahead of the handler: a body that it has not asked for, and pipelined requests. Past this,
# the socket is not read until the handler catches up. Nothing is refused.
READ_AHEAD_BYTES = 256 << 10
WRITE_BUFFER_BYTES = 64 << 10  # Past this, writing pauses until all is sent, since only then is it freed.
# What a paused connection probably has in the kernel's buffers, which count against a cgroup's memory.
PAUSED_BYTES = 256 << 10


@dataclass(frozen=True, kw_only=True)
class ServerLimits:
    max_header_bytes: int = 64 << 10
    read_header_timeout: float = 10.0
    read_timeout: float = 60.0
    write_timeout: float = 60.0
    idle_timeout: float = 120.0


class ConnectionOwner(Protocol):
    """What a connection needs of its server. `llmflow.http.server.Server` explains the members."""

    accounts: Accounts
    handler: Handler
    limits: ServerLimits
    clock: Clock
    new_id: Callable[[], bytes]
    error_body: Callable[[str, ApiError], bytes]
    on_refusal: Callable[[Exchange], None] | None
    on_end: Callable[[Exchange, float], None] | None
    tls: ssl.SSLContext | None
    proxies: Proxies | None
    known_heads: KnownHeads
    date_header: Callable[[], bytes]

    def add(self, connection: "Connection") -> None: ...
    def remove(self, connection: "Connection") -> None: ...


class Connection(asyncio.Protocol):
    """One client's connection. Its requests are handled one at a time, in order."""

    __slots__ = (
        "_awaited_body", "_awaits_turn", "_began", "_client_done", "_closing", "_exchange", "_held",
        "_limits", "_lost", "_next_id", "_now", "_reader", "_server", "_step_due", "_task", "_timing_head",
        "_unsent", "_unused", "_write_deadline", "account", "date_header", "deadline", "error_body", "peer",
        "producer", "reading", "secure", "transport", "writing_paused", "written",
    )  # fmt: skip

    transport: asyncio.Transport
    account: Account

    def __init__(self, server: ConnectionOwner) -> None:
        self.peer = ""
        self.secure = server.tls is not None
        self.deadline = Deadline(server.clock)  # for whatever is awaited now: a head, a body or the handler
        self.date_header: Callable[[], bytes] = server.date_header
        self.error_body = server.error_body
        self.written = 0  # bytes; only its growth while writing is paused is ever used
        self.writing_paused = False
        self.producer: Producer | None = None
        self._server = server
        self._limits = server.limits
        self._now = server.clock.monotonic
        self._reader = RequestReader(server.limits.max_header_bytes, server.known_heads)
        self._write_deadline: Deadline | None = None
        self._exchange: Exchange | None = None
        self._began = 0.0
        self._task: asyncio.Task[None] | None = None
        self._awaited_body: tuple[int, Callable[[], object]] | None = None  # its limit, and whom to tell
        self._step_due = False
        self._next_id = server.new_id()  # made between requests, when nobody is waiting for it
        self._held = 0  # bytes that the handler keeps in memory
        self._unsent = 0  # bytes written since writing was paused
        self._awaits_turn = False  # Reading is paused until the tenant's next turn on the loop.
        self._unused = True
        self._timing_head = False
        self.reading = True
        self._client_done = False
        self._closing = False
        self._lost = False

    # The transport's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        address = transport.get_extra_info("peername") or ("",)
        self.peer = address[0].removeprefix("::ffff:")  # as a dual-stack listener shows an IPv4 client
        self.deadline.set(self._now() + self._limits.read_header_timeout, self._close)
        self.transport.set_write_buffer_limits(WRITE_BUFFER_BYTES, 0)
        self.account = Account(self._server.accounts, self.peer, self._evict)
        if self.secure:
            self._count_memory()
        self._server.add(self)

    def data_received(self, data: bytes) -> None:
        started = self._now()
        self._reader.feed(data)
        self._advance()
        time = self.account.group.time
        time.spend(self._now() - started)
        if time.used_up or len(data) >= LARGE_READ_BYTES:
            self._read_the_rest_in_turn(time.used_up)
        if self._server.accounts.exceeded:
            self._server.accounts.enforce()

    def eof_received(self) -> bool:
        """A client that stops sending has left, though a handler that cannot be interrupted still answers."""
        self._client_done = True
        if self._closing:
            self._close()
        else:
            if self._exchange is not None:
                self._exchange.interrupt(_client_left())
            self._advance()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = self._closing = True
        self.deadline.close()
        if self._write_deadline is not None:
            self._write_deadline.close()
        if self._exchange is None:
            self._server.remove(self)
        else:
            self.cut(_client_left())
        self._reader.stop()

    def pause_writing(self) -> None:
        self.writing_paused = True
        self.count_unsent(WRITE_BUFFER_BYTES + PAUSED_BYTES)
        self._watch_writing()
        if self.producer is not None:
            self.producer.pause()

    def resume_writing(self) -> None:
        self.writing_paused = False
        self.count_unsent(-self._unsent)
        if self.producer is not None:
            self.producer.resume()
        if not self._closing:
            if self._write_deadline is not None:
                self._write_deadline.clear()
            if self._exchange is None:
                self._await_request()

    # For the exchange

    def await_body(self, limit: int, then: Callable[[], object]) -> None:
        """Call `then` once the body is whole, faulty or over `limit`.

        `read_timeout` starts now, since any delay so far was the server's.
        """
        self._awaited_body = limit, then
        self.deadline.set(self._now() + self._limits.read_timeout, self._body_timed_out)
        self.regulate_reading()

    def regulate_reading(self) -> None:
        """Stop reading the socket while too much is ahead of the handler, and start again afterwards."""
        reader, request = self._reader, self._reader.request
        ahead = len(reader.unparsed) + (0 if request is None else len(request.body))
        if not (ahead or reader.head_bytes or self._awaits_turn) and self.reading:
            return
        wanted = not self._awaits_turn and (
            self._closing
            or (not reader.behind and (ahead <= READ_AHEAD_BYTES or self._awaited_body is not None))
        )
        if wanted != self.reading and not self.transport.is_closing():
            self.reading = wanted
            if wanted:
                self.transport.resume_reading()
            else:
                self.transport.pause_reading()
        self._count_memory()

    def await_turn(self, then: Callable[[], object]) -> None:
        """Continue the handler by calling `then` in its tenant's next turn on the loop."""
        assert self._exchange is not None
        self.account.in_turn(partial(self._continue, self._exchange, then))

    def hold(self, size: int) -> None:
        """Count bytes that the handler keeps until it ends, or raise `ApiError` if they are not to be had."""
        self._held += size
        self._count_memory()
        if size > 0 and self.account.must_give_way:
            self.hold(-size)
            raise self._server.accounts.refusal(self.account.group, "memory")

    def count_unsent(self, size: int) -> None:
        """Count bytes that are written while writing is paused."""
        self._unsent += size
        self._count_memory()

    def resume_after(self, awaitable: Awaitable[None], then: Callable[[], object]) -> None:
        """Await `awaitable` in a task, and continue the handler by calling `then`."""
        self._task = asyncio.create_task(self._await_in_turns(awaitable, then))

    def release(self) -> None:
        """End the exchange, and go on to the next request or close."""
        exchange, server = self._exchange, self._server
        assert exchange is not None
        self._exchange = self._task = self._awaited_body = self.producer = exchange.on_interrupt = None
        if exchange.on_release is not None:
            exchange.on_release()
            exchange.on_release = None
        if self._lost:
            self.deadline.close()  # The handler may have set it since the connection was lost.
            server.remove(self)
        elif exchange.finished and exchange.keep_alive:
            self._next_id = server.new_id()
            self._reader.next()
            self._await_request()
        else:
            self.deadline.clear()
            self._hang_up()  # An unfinished answer gets no terminator, so the client sees that it is cut.
        if self._held or self.account.memory > CONNECTION_BYTES:
            self._held = 0
            self._count_memory()
        if exchange.error is not None and server.on_refusal is not None:
            server.on_refusal(exchange)
        if server.on_end is not None:
            server.on_end(exchange, self._began)

    # For the server

    @property
    def answering(self) -> bool:
        """Whether closing now would cost the client an answer."""
        return self._exchange is not None or (not self._lost and self.transport.get_write_buffer_size() > 0)

    def close_when_answered(self) -> None:
        if self._exchange is not None:
            self._exchange.keep_alive = False
        elif not self._closing:
            self._hang_up()

    def cut(self, reason: ApiError) -> None:
        """Interrupt the handler, even if it is still waiting for the body."""
        self._reader.fail(reason)
        if self._exchange is not None:
            self._exchange.interrupt(reason)
        self._offer_body()

    def abort(self) -> None:
        self.transport.abort()
        if self._task is not None:
            self._task.cancel()

    # Sharing the gateway

    def _count_memory(self) -> None:
        """A body that is arriving is not counted twice: its handler has counted it from its head."""
        reader = self._reader
        body = len(reader.request.body) if reader.request else 0
        size = reader.head_bytes + len(reader.unparsed) + max(body, self._held) + self._unsent
        if not (self.reading or self._closing):
            size += PAUSED_BYTES
        if self.secure:
            size += SESSION_BYTES
        self.account.resize(size if size > UNCOUNTED_BYTES else 0)

    def _read_the_rest_in_turn(self, used_up: bool) -> None:
        """Pause the socket until its tenant's next turn on the loop, if more of a body is to come.

        A body of at most `READ_AHEAD_BYTES` is paused only if the tenant has `used_up` its present turn.
        """
        request = self._reader.request
        more_to_come = self._closing or (
            request is not None
            and request.body
            and not request.complete
            and (used_up or not 0 < request.length <= READ_AHEAD_BYTES)
        )
        if more_to_come and not self._awaits_turn:
            self._awaits_turn = True
            self.regulate_reading()
            self.account.read_in_turn(self._read_on)

    def _read_on(self) -> None:
        self._awaits_turn = False
        self.regulate_reading()

    def _evict(self, reason: ApiError, close: bool) -> None:
        """Give way to other tenants. A request is refused first, and its connection closed if need be."""
        exchange = self._exchange
        close = close or exchange is None or self.writing_paused
        self._reader.discard(reason)
        if exchange is not None:
            exchange.keep_alive = False
            self.cut(reason)
        if close:
            self._refuse_at_once(reason)
            self.account.close()
            self._close()
            asyncio.get_running_loop().call_soon(self.transport.abort)  # if the kernel will not take the rest
        else:
            self._held = 0
            self._count_memory()
            self.account.rest()

    def _refuse_at_once(self, reason: ApiError) -> None:
        """Tell a client why it is dropped, unless it is idle, or its request may still take effect."""
        exchange, request = self._exchange, self._reader.request
        if self._closing or self.writing_paused:
            return
        if exchange is None and (self._unused or request is not None):
            exchange = Exchange(self, IncomingRequest(RequestHead()), self._next_id)
            exchange.refuse(reason)
            if self._server.on_end is not None:
                self._server.on_end(exchange, self._now())
        elif (
            exchange
            and not exchange.started
            and (exchange.on_interrupt or not (request and request.complete))
        ):
            exchange.refuse(reason)

    # One request after another

    def _await_request(self) -> None:
        if self.writing_paused:
            self.deadline.clear()  # A client that is still reading its answer is not idle.
            return
        self.deadline.set(self._now() + self._limits.idle_timeout, self._close)
        self.account.rest()
        reader = self._reader
        if reader.request is not None or reader.in_head or self._client_done or not self.reading:
            self._step_soon()  # Not at once: a run of pipelined requests would recurse, and hold the loop.

    def _advance(self) -> None:
        """Act on what the reader has."""
        if self._closing:
            return
        reader = self._reader
        if reader.behind:
            self._step_soon()
        elif self._client_done:
            reader.fail(ApiError(400, "the connection was closed in the middle of the request"))
        if self._exchange is not None:
            self._offer_body()
        elif self.writing_paused or (self._step_due and not reader.behind):
            pass  # `resume_writing` or the next step comes back here.
        elif reader.request is not None:
            # A connection's first request is looked at, since its key would give it turns of its own.
            if self.account.tenant[0] == ANONYMOUS and self.account.group.time.used_up and not self._unused:
                self._step_soon()
            else:
                self._begin(reader.request)
        elif self._client_done:
            self._close()
        elif reader.in_head and not self._timing_head:
            self._timing_head = True
            self.deadline.set(self._now() + self._limits.read_header_timeout, self._head_timed_out)
        self.regulate_reading()

    def _step_soon(self) -> None:
        if not self._step_due:
            self._step_due = True
            self.account.in_turn(self._step)

    def _step(self) -> None:
        self._step_due = False
        if self._reader.behind:
            self._reader.catch_up()
        self._advance()

    def _begin(self, request: IncomingRequest) -> None:
        server, account = self._server, self.account
        self._timing_head = self._unused = account.identified = False
        self.deadline.clear()
        self._exchange = exchange = Exchange(self, request, self._next_id)
        if server.on_end is not None:
            self._began = self._now()
        if server.proxies is not None:
            server.proxies.see_through(exchange)
        if self._client_done:
            exchange.interruption = _client_left()
        try:
            if request.head_fault is not None:
                raise request.head_fault
            if (coroutine := server.handler(exchange)) is not None:
                self.resume_after(coroutine, partial(_coroutine_returned, exchange))
        except Exception as error:
            self._fail(exchange, error)
        if not account.identified:  # Behind a proxy, the connection's last request was somebody else's.
            account.charge_to((ANONYMOUS, exchange.peer))
            if self._exchange is None and not self.writing_paused:
                account.rest()

    def _offer_body(self) -> None:
        exchange, request = self._exchange, self._reader.request
        if self._awaited_body is None or exchange is None or request is None:
            return
        limit, then = self._awaited_body
        if request.complete or request.body_fault is not None or len(request.body) > limit:
            self._awaited_body = None
            self.deadline.clear()
            self._continue(exchange, then)

    def _continue(self, exchange: Exchange, then: Callable[[], object]) -> None:
        try:
            then()
        except Exception as error:
            self._fail(exchange, error)

    async def _await_in_turns(self, awaitable: Awaitable[None], then: Callable[[], object]) -> None:
        await self.account.in_turns(self._await(awaitable, then))

    async def _await(self, awaitable: Awaitable[None], then: Callable[[], object]) -> None:
        exchange = self._exchange
        assert exchange is not None
        try:
            await awaitable
            self._task = None
            then()
        except asyncio.CancelledError:
            self._fail(exchange, exchange.interruption or _client_left())
        except Exception as error:
            self._fail(exchange, error)

    def _fail(self, exchange: Exchange, error: Exception) -> None:
        answer = as_answer(error, exchange.id)
        if exchange is self._exchange:
            if not exchange.started and answer.status != CLIENT_LEFT:
                exchange.refuse(answer)
            self.release()

    # Deadlines and closing

    def _head_timed_out(self) -> None:
        self._reader.fail(ApiError(408, "timed out reading the request's headers (read_header_timeout)"))
        self._advance()

    def _body_timed_out(self) -> None:
        self._reader.fail(ApiError(408, "timed out reading the request's body (read_timeout)"))
        self._advance()

    def _watch_writing(self) -> None:
        """Drop a client that takes nothing for `write_timeout`. A slow one may take as long as it needs."""
        taken = self.written - self.transport.get_write_buffer_size()

        def check() -> None:
            unsent = self.transport.get_write_buffer_size()
            if self.written - unsent > taken:
                self._watch_writing()
            elif unsent:
                self.transport.abort()

        self._write_deadline = self._write_deadline or Deadline(self._server.clock)
        self._write_deadline.set(self._now() + self._limits.write_timeout, check)

    def _hang_up(self) -> None:
        request = self._reader.request
        more_to_come = self._reader.unparsed or (request is not None and not request.complete)
        if more_to_come and not self._client_done:
            self._linger()
        else:
            self._close()

    def _linger(self) -> None:
        """Discard what the client still sends: closing on unread bytes resets, and destroys the answer."""
        self._stop_reading()
        self.regulate_reading()
        if self.transport.can_write_eof() and not self.transport.is_closing():
            self.transport.write_eof()
        self.deadline.set(self._now() + self._limits.read_timeout, self._close)

    def _stop_reading(self) -> None:
        self._closing = True
        self._reader.stop()
        if self._exchange is None:
            self._reader.request = None  # with what had come of its body
        if not self.writing_paused:
            self.account.rest()

    def _close(self) -> None:
        self._stop_reading()
        if not self.transport.is_closing():
            if self.transport.get_write_buffer_size():
                self._watch_writing()
            self.transport.close()


def _coroutine_returned(exchange: Exchange) -> None:
    if not exchange.started:
        raise exchange.interruption or RuntimeError("the handler returned without an answer")
    exchange.release()


def _client_left() -> ApiError:
    return ApiError(CLIENT_LEFT, "the client left")
