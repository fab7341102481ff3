"""One try at one upstream. A stream's events go from its socket to the client's inside the callback."""

import asyncio
from collections.abc import Callable

from llmflow.config.settings import Limits
from llmflow.dialects.stream import Relay
from llmflow.dialects.usage import NOTHING, TooLarge, Usage, estimate
from llmflow.http.client import ClientConnection, StaleConnection, TransportError
from llmflow.http.exchange import JSON, Exchange
from llmflow.proxy.admission import Call
from llmflow.upstreams.upstream import Upstream

UNSERVED = "no upstream could serve the request"


class Attempt:
    """Nothing reaches the client before a stream's first output, so until then another upstream can be tried.

    vLLM answers 200 while a request is still in its queue, which makes the head alone worth nothing.
    """

    _ended: asyncio.Future[Exception | None]

    def __init__(self, upstream: Upstream, exchange: Exchange, call: Call, limits: Limits) -> None:
        self.upstream = upstream
        self.status = 0
        self.headers = b""  # for the client: the upstream's that we pass on, and ours
        self.body = bytearray()  # of an answer that is not streamed
        self.relay: Relay | None = None  # of one that is
        self._exchange = exchange
        self._call = call
        self._limits = limits
        self._our_headers = b""
        self._connection: ClientConnection | None = None
        self._sent = False
        self._usage: Usage | None = None

    async def run(self, head: bytes, body: bytes, now: float, our_headers: Callable[[], bytes]) -> None:
        """Returns with the upstream's whole answer, or with a stream sent up to its last word."""
        origin = self.upstream.origin
        self.upstream.inflight += 1
        try:
            self._connection = origin.idle_connection() or await origin.connect()
            self._connection.send(head, body, self)
            # All that can wait is done from here on, while the engine is already at work.
            self._sent = True
            self._our_headers = our_headers()
            self._await_head(now)
            error = await self._ending()
            if isinstance(error, StaleConnection):
                self._connection = await origin.connect()
                self._connection.send(head, body, self)
                self._sent = True
                error = await self._ending()
        finally:
            self.upstream.inflight -= 1
            self._exchange.throttle(None)
            if self._connection is not None:
                self._connection.close()
        if error is not None:
            raise error

    def usage(self) -> Usage:
        """The best that is known of what the engine did, however the attempt ended."""
        if self._usage is not None:
            return self._usage
        if self.relay is not None and self._exchange.started:
            return self.relay.usage()
        return estimate(self._call.inference) if self._sent and self.status < 300 else NOTHING

    def _ending(self) -> asyncio.Future[Exception | None]:
        self._ended = asyncio.Future()
        return self._ended

    def _await_head(self, now: float) -> None:
        due = now + self._limits.upstream_header_timeout
        if due < self._call.arrived_at + self._limits.max_request_duration:
            self._exchange.interrupt_at(due, 502, UNSERVED + ": upstream_header_timeout has passed")
        else:
            self._allow_full_duration()

    def _allow_full_duration(self) -> None:
        due = self._call.arrived_at + self._limits.max_request_duration
        self._exchange.interrupt_at(due, 502, UNSERVED + ": max_request_duration has passed")

    # The upstream connection's callbacks

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self._allow_full_duration()
        self.status = status
        content_type = headers.get(b"content-type")
        self.headers = self._our_headers
        if content_type:
            self.headers += b"Content-Type: %b\r\n" % content_type
        if b"cache-control" in headers:
            self.headers += b"Cache-Control: %b\r\n" % headers[b"cache-control"]
        if status == 200 and content_type and content_type[:17].lower() == b"text/event-stream":
            self.relay = self._call.dialect.relay(self._call.inference, self._limits.max_response_bytes)
            self._exchange.throttle(self._connection)

    def on_body(self, data: bytes) -> None:
        relay = self.relay
        if relay is None:
            self.body += data
            if len(self.body) > self._limits.max_response_bytes:
                raise TooLarge("it is larger than max_response_bytes")
            return
        events = relay.feed(data)
        if events:
            if self._exchange.started:
                self._exchange.write(events)
            else:
                self.start_stream(events)
        if relay.ended:
            self._stream_ended(relay)

    def on_end(self) -> None:
        self._connection = None
        if self.relay is not None:
            self.on_error(TransportError("the stream ended before [DONE]"))
            return
        if self.status < 300:
            self._usage = self._call.dialect.usage(self._call.inference, self.body)
        self._end(None)

    def on_error(self, error: Exception) -> None:
        self._connection = None
        if not isinstance(error, TooLarge) and not self._exchange.started:
            self._sent = False  # the engine lost the work, and nobody saw any of it
        self._end(error)

    def start_stream(self, events: bytes) -> None:
        self._exchange.start(200, self.headers + b"X-Accel-Buffering: no\r\n", events)

    def _stream_ended(self, relay: Relay) -> None:
        if relay.fault is not None:
            raise relay.fault
        if self._connection is not None:
            self._connection.let_go()
            self._connection = None
        if relay.error is None:
            self._usage = relay.usage()
        else:
            self.status = relay.error_status
            if not self._exchange.started:  # it can still be an ordinary error, with its true status
                self.relay, self.headers, self.body = None, self._our_headers + JSON, bytearray(relay.error)
        self._end(None)

    def _end(self, error: Exception | None) -> None:
        if not self._ended.done():
            self._ended.set_result(error)
