"""What a client is sent: the engine's answer or an error, in the form that is still possible.

A stream that waits gets heartbeats, and the first heartbeat fixes its status at 200. From then on, headers
can go only as a comment, and a whole answer or an error only as an event.
"""

from collections.abc import Callable

from llmflow.apis.error_format import ErrorFormat
from llmflow.apis.openai import DONE
from llmflow.apis.streams import data_event
from llmflow.errors import CLIENT_LEFT, ApiError
from llmflow.gateway.attempt import Attempt
from llmflow.http.exchange import JSON, Exchange

HEARTBEAT = b": keep-alive\n\n"
_UNBUFFERED = b"X-Accel-Buffering: no\r\n"
_EVENT_STREAM = b"Content-Type: text/event-stream\r\nCache-Control: no-cache\r\n" + _UNBUFFERED


def send_heartbeat(exchange: Exchange) -> None:
    if exchange.started:
        exchange.write(HEARTBEAT)
    else:
        exchange.start(200, _EVENT_STREAM, HEARTBEAT)


def begin_stream(exchange: Exchange, attempt: Attempt, our_headers: bytes, events: bytes) -> None:
    if exchange.started:
        exchange.write(_as_comment(our_headers) + events)
    else:
        exchange.start(200, our_headers + attempt.headers + _UNBUFFERED, events)


def send_answer(
    exchange: Exchange, attempt: Attempt, our_headers: bytes, error_format: Callable[[], ErrorFormat]
) -> None:
    """Send the engine's answer, or the end of its stream."""
    status, body, relay = attempt.status, attempt.body, attempt.relay
    if relay is not None:
        if attempt.relayed_at is None:
            begin_stream(exchange, attempt, our_headers, b"")
        # The engine's own error event might not make an SDK raise.
        exchange.end(error_format().upstream_event(status, relay.error) if relay.error else relay.last_event)
    elif exchange.status:
        whole = bytes(body)
        last = data_event(whole) + DONE if status < 300 else error_format().upstream_event(status, whole)
        exchange.end(_as_comment(our_headers) + last)
    elif status >= 400 and (reworded := error_format().upstream_body(status, bytes(body))):
        exchange.respond(status, our_headers + JSON, reworded)
    else:
        exchange.respond(status, our_headers + attempt.headers, body)


def send_error(exchange: Exchange, error: ApiError, error_format: Callable[[], ErrorFormat]) -> None:
    exchange.error = error
    if error.status == CLIENT_LEFT:
        return
    if exchange.started:
        exchange.end(_as_comment(error.headers) + error_format().event(error))
    else:
        exchange.refuse(error)


def _as_comment(headers: bytes) -> bytes:
    return b"".join(b": %b\n" % line for line in headers.splitlines()) + b"\n" if headers else b""
