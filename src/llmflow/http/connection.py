"""A client's connection: its requests one at a time and in order, its deadlines and its flow control."""

import asyncio
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from llmflow.clock import Alarm
from llmflow.errors import CLIENT_LEFT, Refusal
from llmflow.http.exchange import Exchange, Producer
from llmflow.http.request import Request, RequestReader

if TYPE_CHECKING:
    from llmflow.http.server import Server

log = logging.getLogger(__name__)

# What is read ahead of the handler: bodies that it has not asked for, and pipelined requests. Past
# either, the socket is not read until the handler catches up. Nothing is refused.
READ_AHEAD_BYTES = 256 << 10
READ_AHEAD_REQUESTS = 16


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, server: "Server") -> None:
        self.peer = ""
        self.alarm = Alarm(server.clock)  # for whatever is awaited now: a head, a body or the handler
        self.date_header = server.date_header
        self._server = server
        self._limits = server.limits
        self._now = server.clock.monotonic
        self._loop = asyncio.get_running_loop()
        self._reader = RequestReader(server.limits.max_header_bytes)
        self._write_alarm = Alarm(server.clock)
        self._exchange: Exchange | None = None
        self._task: asyncio.Task[None] | None = None
        self._body_waiter: asyncio.Future[None] | None = None
        self._producer: Producer | None = None
        self._timing_head = False
        self._reading = True
        self._writing = True
        self._client_done = False
        self._closing = False
        self._lost = False

    # The transport's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.peer = (transport.get_extra_info("peername") or ("",))[0]
        self.alarm.set(self._now() + self._limits.read_header_timeout, self._close)
        self._server.add(self)

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        self._advance()

    def eof_received(self) -> bool:
        """A client that stops sending has left, except for a handler that runs to its end regardless."""
        self._client_done = True
        if self._closing:
            self._close()
            return True
        if self._reader.in_message:
            self._reader.fail(Refusal(400, "the connection was closed in the middle of the request"))
        self.interrupt(_client_left())
        self._advance()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = self._closing = True
        self.alarm.close()
        self._write_alarm.close()
        self._reader.fail(_client_left())
        self.interrupt(_client_left())
        self._wake_reader()
        if self._task is None:
            self._server.remove(self)

    def pause_writing(self) -> None:
        self._writing = False
        self._watch_writing()
        if self._producer is not None:
            self._producer.pause()

    def resume_writing(self) -> None:
        self._writing = True
        if self._producer is not None:
            self._producer.resume()
        if not self._closing:
            self._write_alarm.clear()
            self._advance()

    # For the exchange

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    async def more_body(self) -> None:
        self._body_waiter = self._loop.create_future()
        self.regulate_reading()
        try:
            await self._body_waiter
        finally:
            self._body_waiter = None

    def regulate_reading(self) -> None:
        arrived = self._reader.arrived
        wanted = (
            self._closing
            or (self._body_waiter is not None and not arrived[0].complete)
            or (len(arrived) <= READ_AHEAD_REQUESTS and _buffered(arrived) <= READ_AHEAD_BYTES)
        )
        if wanted != self._reading and not self._transport.is_closing():
            self._reading = wanted
            if wanted:
                self._transport.resume_reading()
            else:
                self._transport.pause_reading()

    def throttle(self, producer: Producer | None) -> None:
        self._producer = producer
        if producer is not None and not self._writing:
            producer.pause()

    def interrupt(self, reason: Refusal) -> None:
        exchange = self._exchange
        if exchange is not None and exchange.interruption is None and not exchange.finished:
            exchange.interruption = reason
            if exchange.interruptible and self._task is not None:
                self._task.cancel()

    # For the server

    def finish(self) -> None:
        """Close after the answer under way, if there is one."""
        if self._exchange is None:
            self._close()
        else:
            self._exchange.keep_alive = False

    def abort(self) -> None:
        self._transport.abort()
        if self._task is not None:
            self._task.cancel()

    # One request after another

    def _advance(self) -> None:
        if self._closing:
            return
        reader = self._reader
        if self._exchange is not None:
            self._wake_reader()
        elif not self._writing:
            pass  # the client has not read the last answer; `resume_writing` comes back here
        elif reader.arrived:
            self._begin(reader.arrived[0])
        elif self._client_done:
            self._close()
        elif reader.in_head and not self._timing_head:
            self._timing_head = True
            self._time_out_in(self._limits.read_header_timeout, "headers (read_header_timeout)")
        self.regulate_reading()

    def _begin(self, request: Request) -> None:
        self._timing_head = False
        if request.complete:
            self.alarm.clear()
        else:
            self._time_out_in(self._limits.read_timeout, "body (read_timeout)")
        self._exchange = exchange = Exchange(self, request, self._server.new_id())
        if self._client_done:
            exchange.interruption = _client_left()
        self._task = self._loop.create_task(self._serve(exchange, request))

    async def _serve(self, exchange: Exchange, request: Request) -> None:
        try:
            if request.fault is not None:
                raise request.fault
            await self._server.handler(exchange)
        except Refusal as refusal:
            self._answer(exchange, refusal)
        except asyncio.CancelledError:
            if exchange.interruption is None:
                raise
            self._answer(exchange, exchange.interruption)
        except Exception:
            log.exception("request failed", extra={"request_id": exchange.id.decode()})
            self._answer(exchange, Refusal(500, "internal error: the gateway's log has this request's id"))
        finally:
            self._end(exchange, request)

    def _answer(self, exchange: Exchange, refusal: Refusal) -> None:
        if not exchange.started and refusal.status != CLIENT_LEFT:
            exchange.refuse(refusal)

    def _end(self, exchange: Exchange, request: Request) -> None:
        self._exchange = self._task = self._producer = None
        self._reader.arrived.popleft()
        if self._lost:
            self._server.remove(self)
        elif not exchange.finished:
            self._close()  # without its terminator, so that the client sees the answer is cut
        elif exchange.keep_alive:
            self.alarm.set(self._now() + self._limits.idle_timeout, self._close)
            self._advance()
        elif self._client_done or (request.complete and not request.keep_alive) or self._server.stopping:
            self._close()
        else:
            self._linger()

    def _wake_reader(self) -> None:
        if self._body_waiter is not None and not self._body_waiter.done():
            self._body_waiter.set_result(None)

    # Deadlines and closing

    def _time_out_in(self, seconds: float, what: str) -> None:
        def time_out() -> None:
            if self._exchange is None or not self._reader.arrived[0].complete:
                self._reader.fail(Refusal(408, f"timed out reading the request's {what}"))
                self._advance()

        self.alarm.set(self._now() + seconds, time_out)

    def _watch_writing(self) -> None:
        """Drop a client that takes nothing for `write_timeout`. A slow one may take as long as it needs."""
        unsent = self._transport.get_write_buffer_size()

        def check() -> None:
            if self._transport.get_write_buffer_size() < unsent:
                self._watch_writing()
            else:
                self._transport.abort()

        self._write_alarm.set(self._now() + self._limits.write_timeout, check)

    def _linger(self) -> None:
        """Discard what the client still sends: closing on unread bytes resets, and destroys the answer."""
        self._closing = True
        self._reader.stop()
        self._reader.arrived.clear()
        self.regulate_reading()
        if self._transport.can_write_eof() and not self._transport.is_closing():
            self._transport.write_eof()
        self.alarm.set(self._now() + self._limits.read_timeout, self._close)

    def _close(self) -> None:
        self._closing = True
        self._reader.stop()
        if not self._transport.is_closing():
            if self._transport.get_write_buffer_size():
                self._watch_writing()
            self._transport.close()


def _buffered(requests: Iterable[Request]) -> int:
    total = 0
    for request in requests:
        total += len(request.body)
    return total


def _client_left() -> Refusal:
    return Refusal(CLIENT_LEFT, "the client left")
