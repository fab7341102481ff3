"""Gets an admitted call its answer, from one upstream or the next."""

import logging
from collections.abc import Callable, Sequence

from llmflow.config.settings import Settings
from llmflow.dialects.sse import data_event
from llmflow.dialects.stream import DONE
from llmflow.dialects.usage import NOTHING, BadAnswer, TooLarge, Usage
from llmflow.errors import CLIENT_LEFT, Refusal
from llmflow.http.client import ConnectionFailed, TransportError
from llmflow.http.exchange import Exchange
from llmflow.proxy.admission import Ticket
from llmflow.proxy.attempt import UNSERVED, Attempt
from llmflow.proxy.meters import Meters
from llmflow.scheduling.routing import least_in_flight
from llmflow.upstreams.upstream import Upstream

log = logging.getLogger(__name__)

UNREADABLE = "upstream response unreadable or too large"
_ACCEPT = {kind: b"Accept: %b\r\n" % kind for kind in (b"application/json", b"text/event-stream")}


class Delivery:
    """`fetch` runs up to the answer's last bytes, and `finish` sends them or the reason there are none."""

    def __init__(
        self, exchange: Exchange, ticket: Ticket, settings: Settings, meters: Meters, now: Callable[[], float]
    ) -> None:
        self.refusal: Refusal | None = None  # set if the call ends without an upstream's answer
        self._exchange = exchange
        self._ticket = ticket
        self._settings = settings
        self._meters = meters
        self._now = now
        self._attempt: Attempt | None = None
        self._overhead = 0.0

    @property
    def status(self) -> int:
        if self.refusal is not None:
            return self.refusal.status
        return self._attempt.status if self._attempt else 500

    @property
    def usage(self) -> Usage:
        return self._attempt.usage() if self._attempt else NOTHING

    @property
    def upstream(self) -> str:
        return self._attempt.upstream.origin.address if self._attempt else ""

    async def fetch(self, upstreams: Sequence[Upstream], overhead: float) -> None:
        call, priority = self._ticket.call, self._ticket.seats.priority
        body = call.inference.body(call.model.upstream_model, priority)
        theirs = b"Content-Type: application/json\r\nX-Vllm-Priority: %d\r\nX-Request-Id: %b\r\n%b" % (
            priority,
            call.id,
            _ACCEPT.get(self._exchange.headers.get(b"accept", b""), b""),
        )
        started = self._now()
        self._overhead = overhead + started - call.arrived_at
        try:
            await self._try_each(upstreams, theirs, body)
        finally:
            self._meters.overhead.observe(self._overhead)
            self._meters.upstream.observe(self._now() - started)

    def finish(self) -> None:
        exchange, attempt, refusal = self._exchange, self._attempt, self.refusal
        if refusal is not None:
            if refusal.status == CLIENT_LEFT:
                return
            if exchange.started:
                exchange.end(data_event(refusal.body()))
            else:
                exchange.refuse(refusal)
        elif attempt is not None:
            if attempt.relay is None:
                exchange.respond(attempt.status, attempt.headers, attempt.body)
                return
            if not exchange.started:
                attempt.start_stream(b"")
            exchange.end(DONE if attempt.relay.error is None else data_event(attempt.relay.error))

    def _our_headers(self) -> bytes:
        ticket = self._ticket
        headers = b"X-Llmflow-Priority: %d\r\n" % ticket.seats.priority
        if self._settings.expose_overhead_header:
            headers += b"X-Llmflow-Overhead-Ms: %.3f\r\n" % (self._overhead * 1000)
        return headers + ticket.key_use.headers(ticket.call.key, self._now())

    async def _try_each(self, upstreams: Sequence[Upstream], theirs: bytes, body: bytes) -> None:
        """Retries only work that is known not to be running, so a timeout is final."""
        call = self._ticket.call
        path = call.dialect.path.encode()
        tried: list[Upstream] = []
        suspects: list[Upstream] = []
        server_error: Attempt | None = None
        while len(tried) <= self._settings.retries:
            now = self._now()
            upstream = least_in_flight(upstreams, tried, now)
            if upstream is None:
                break
            if tried:
                self._meters.retries[call.model.name] += 1
            tried.append(upstream)
            attempt = self._attempt = Attempt(upstream, self._exchange, call, self._settings.limits)
            head = upstream.origin.head(b"POST", path) + upstream.authorization + theirs
            try:
                await attempt.run(head, body, now, self._our_headers)
            except TooLarge as error:
                raise Refusal(502, f"{UNREADABLE}: {error}") from None
            except (TransportError, BadAnswer) as error:
                self._warn(
                    upstream, error.detail if isinstance(error, TransportError) else f"bad answer: {error}"
                )
                failure = Refusal(502, f"{UNREADABLE if attempt.status else UNSERVED}: {error}")
                if isinstance(error, ConnectionFailed):
                    upstream.health.unreachable(self._now())
                else:
                    suspects.append(upstream)
            else:
                if attempt.status < 500:
                    self._served(attempt, suspects, body)
                    return
                self._warn(upstream, f"status {attempt.status}")
                suspects.append(upstream)
                server_error = attempt
            upstream.health.failed_last = True
            if self._exchange.started:
                server_error = attempt if server_error is attempt else None
                break

        if len(suspects) == 1:  # a request that several upstreams failed is itself the likelier cause
            self._blame(suspects, body)
        if server_error is None:
            raise failure
        self._attempt = server_error

    def _served(self, attempt: Attempt, suspects: list[Upstream], body: bytes) -> None:
        if attempt.status < 300:
            attempt.upstream.health.answered()
        elif attempt.status == 401:
            self._warn(attempt.upstream, "status 401: it does not accept the key in key_file")
        self._blame(suspects, body)

    def _blame(self, suspects: list[Upstream], body: bytes) -> None:
        for upstream in suspects:
            upstream.health.failed(hash(body), self._now())

    def _warn(self, upstream: Upstream, cause: str) -> None:
        fields = {
            "request_id": self._exchange.id.decode(),
            "upstream": upstream.origin.address,
            "cause": cause,
        }
        log.warning("upstream failed a request", extra=fields)
