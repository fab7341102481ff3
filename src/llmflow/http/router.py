"""Picks a handler by path and method."""

from collections.abc import Awaitable, Mapping

from llmflow.http.exchange import TEXT, Exchange, Handler


async def not_found(exchange: Exchange) -> None:
    exchange.respond(404, TEXT, b"404 page not found\n")


class Router:
    """`routes` gives a path its method and its handler, and GET includes HEAD.

    `mounts` gives a handler every path below a prefix. Any other path goes to `otherwise`.
    """

    def __init__(
        self,
        routes: Mapping[str, tuple[str, Handler]],
        mounts: Mapping[str, Handler],
        otherwise: Handler = not_found,
    ) -> None:
        self._routes = {
            path: ((method, "HEAD") if method == "GET" else (method,), handler)
            for path, (method, handler) in routes.items()
        }
        self._mounts = mounts
        self._prefixes = tuple(mounts)
        self._otherwise = otherwise

    def route(self, exchange: Exchange) -> Awaitable[None] | None:
        path = exchange.path
        if path in self._routes:
            methods, handler = self._routes[path]
            return handler(exchange) if exchange.method in methods else _wrong_method(exchange, methods)
        if path.startswith(self._prefixes):
            return self._mounts[next(filter(path.startswith, self._prefixes))](exchange)
        return self._otherwise(exchange)


async def _wrong_method(exchange: Exchange, methods: tuple[str, ...]) -> None:
    exchange.respond(405, TEXT + b"Allow: %b\r\n" % ", ".join(methods).encode(), b"method not allowed\n")
