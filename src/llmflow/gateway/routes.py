"""The client API's routes. Each is found with or without `/v1`, since clients' base URLs differ."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

from llmflow.apis.api import Api
from llmflow.apis.document import encode
from llmflow.apis.registry import APIS, CLOSED_PATHS
from llmflow.errors import ApiError
from llmflow.gateway.batch.routes import BatchApi
from llmflow.gateway.batch.service import Batches
from llmflow.gateway.catalogue import Catalogue
from llmflow.gateway.intake import take_in
from llmflow.gateway.own_usage import OwnUsage
from llmflow.gateway.request import Services
from llmflow.http.cors import Cors
from llmflow.http.exchange import JSON, TEXT, Exchange, Handler, run_steps
from llmflow.http.router import not_found

Route = tuple[tuple[str, ...], Handler]
PrefixHandler = Callable[[str, Exchange], Awaitable[None]]  # is given the rest of the path
GET, POST = ("GET", "HEAD"), ("POST",)

_DESCRIPTION = (
    b"This is llmflow-gateway, an OpenAI-compatible API. With a key, GET /v1/models lists its models.\n"
)
_BASE = re.compile(r"/*(?P<versioned>(?:v1(?:/+|$))*)")


def client_api(gateway: Services, own_usage: OwnUsage, batches: Batches | None) -> Handler:
    """Return the handler of every route that takes a virtual key, for the configuration that is in force."""
    settings, catalogue = gateway.config.settings(), Catalogue(gateway)
    routes: dict[str, Route] = {
        **{api.path: (POST, _inference(gateway, api)) for api in APIS},
        "/v1/models": (GET, catalogue.models),
        "/v1/status": (GET, catalogue.status),
        "/v1/me/usage": (GET, own_usage.serve),
        "/tokenizer_info": (GET, catalogue.tokenizer_info),
        "/": (GET, _describe),
        # The rest are LiteLLM's routes, which its users' tools call.
        "/model/info": (GET, catalogue.model_info),
        "/key/info": (GET, own_usage.key_info),
        "/health": (GET, catalogue.health),
        "/health/liveliness": (GET, _liveness),
        "/health/liveness": (GET, _liveness),
        "/health/readiness": (GET, partial(_readiness, gateway.admission.closed)),
    }
    prefixes: dict[str, PrefixHandler] = {"models/": catalogue.model, "me/requests/": own_usage.request}
    handler = _ClientRouter(routes, prefixes, BatchApi(gateway, batches) if batches else None).route
    return Cors(handler, settings.allowed_origins) if settings.allowed_origins else handler


class _ClientRouter:
    """`/v1` may be missing or repeated, and so may slashes. A redirect would lose the key or the body."""

    def __init__(
        self, routes: dict[str, Route], prefixes: dict[str, PrefixHandler], batch_api: BatchApi | None
    ) -> None:
        self._routes = routes
        self._by_name = {path.removeprefix("/v1").removeprefix("/"): route for path, route in routes.items()}
        self._prefixes = prefixes
        self._batch_api = batch_api

    def route(self, exchange: Exchange) -> Awaitable[None] | None:
        methods, handler = self._routes.get(exchange.path) or self._find_other_spelling(exchange)
        if exchange.method not in methods:
            if exchange.headers.get(b"upgrade", b"").lower() == b"websocket":  # Codex falls back only on 426.
                raise ApiError(426, "the gateway has no WebSocket API: send this request by POST")
            allowed = ", ".join(methods)
            raise ApiError(405, f"this route takes {allowed}", headers=b"Allow: %b\r\n" % allowed.encode())
        return handler(exchange)

    def _find_other_spelling(self, exchange: Exchange) -> Route:
        base = _BASE.match(exchange.path)
        assert base is not None
        rest = exchange.path[base.end() :]
        segments = list(filter(None, rest.split("/")))
        if route := self._by_name.get("/".join(segments)):
            return route
        if segments[:1] in (["files"], ["batches"]):
            if self._batch_api is None:
                raise ApiError(404, "the Batch API is off: an operator can add a batch block to turn it on")
            return (exchange.method,), partial(self._batch_api.serve, segments)
        for beginning, handler in self._prefixes.items():
            if rest.startswith(beginning):  # a model's name may hold slashes
                return GET, partial(handler, rest.removeprefix(beginning))
        for beginning, reason in CLOSED_PATHS.items():
            if f"/v1/{rest}".startswith(beginning):
                raise ApiError(404, f"this route is closed: {reason}")
        if base["versioned"]:
            raise ApiError(404, "the gateway does not serve this route")
        return (exchange.method,), not_found


def _inference(gateway: Services, api: Api) -> Handler:
    def handle(exchange: Exchange) -> None:
        if api.id_header:
            exchange.standing_headers += b"%b: %b\r\n" % (api.id_header, exchange.id)
        run_steps(take_in(gateway, api, exchange))

    return handle


async def _describe(exchange: Exchange) -> None:
    exchange.respond(200, TEXT, _DESCRIPTION)


async def _liveness(exchange: Exchange) -> None:
    exchange.respond(200, JSON, encode("I'm alive!"))  # Probes written for LiteLLM compare this text.


async def _readiness(closed: Callable[[], str | None], exchange: Exchange) -> None:
    if reason := closed():
        raise ApiError(503, reason, retry_after=1)
    exchange.respond(200, JSON, encode({"status": "healthy"}))
