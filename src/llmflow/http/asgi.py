"""Runs an ASGI application on our server, for everything that is not inference."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from llmflow.http.exchange import Exchange
from llmflow.http.server import Handler

Message = MutableMapping[str, Any]
Application = Callable[
    [Message, Callable[[], Awaitable[Message]], Callable[[Message], Awaitable[None]]], Awaitable[None]
]


def asgi_handler(application: Application, max_body_bytes: int) -> Handler:
    """The body is read when the application asks for it, and the answer is sent when it is whole."""

    async def handle(exchange: Exchange) -> None:
        head: Message = {}
        parts: list[bytes] = []

        async def receive() -> Message:
            return {"type": "http.request", "body": await exchange.read(max_body_bytes), "more_body": False}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                head.update(message)
            else:
                parts.append(message.get("body", b""))

        await application(_scope(exchange), receive, send)
        headers = b"".join(
            b"%b: %b\r\n" % (name, value) for name, value in head["headers"] if name != b"content-length"
        )
        exchange.respond(head["status"], headers, b"".join(parts))

    return handle


def _scope(exchange: Exchange) -> Message:
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "method": "GET" if exchange.method == "HEAD" else exchange.method,  # the exchange drops the body
        "scheme": "http",
        "path": exchange.path,
        "query_string": exchange.query,
        "headers": list(exchange.headers.items()),
        "client": (exchange.peer, 0),
    }
