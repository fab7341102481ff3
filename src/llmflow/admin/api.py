"""The admin API: an ASGI application for all that is under `/admin/`."""

import math
from dataclasses import asdict

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Match

from llmflow.admin.bodies import MAX_BODY_BYTES
from llmflow.admin.keys import key_routes
from llmflow.clock import Clock
from llmflow.errors import Refusal
from llmflow.http.asgi import asgi_handler
from llmflow.http.exchange import Exchange
from llmflow.http.server import Handler
from llmflow.proxy.authentication import Authenticator
from llmflow.scheduling.pools import Pools
from llmflow.store.errors import NotFound, StoreUnavailable
from llmflow.store.store import Store


def admin_handler(store: Store, authenticator: Authenticator, pools: Pools, clock: Clock) -> Handler:
    api = FastAPI(openapi_url=None, redirect_slashes=False)
    api.include_router(key_routes(store, authenticator.cache, clock), prefix="/admin")
    api.add_exception_handler(HTTPException, _unrouted)
    api.add_exception_handler(Refusal, _refused)
    api.add_exception_handler(NotFound, _refused)
    api.add_exception_handler(StoreUnavailable, _refused)

    @api.get("/admin/fairshare")
    async def fairshare() -> dict[str, list[dict[str, object]]]:
        return {
            pool: [asdict(org) | {"level_fairshare": _level(org.level_fairshare)} for org in standings]
            for pool, standings in pools.standings(clock.monotonic()).items()
        }

    application = asgi_handler(api, MAX_BODY_BYTES)

    async def handle(exchange: Exchange) -> None:
        authenticator.master(exchange.headers.get(b"authorization"), exchange.peer)
        await application(exchange)

    return handle


def _level(level: float) -> str:
    """A string, since JSON has no infinity."""
    return "+Inf" if math.isinf(level) else repr(level).removesuffix(".0")


async def _unrouted(request: Request, error: Exception) -> Response:
    methods = [
        method
        for method in ("GET", "POST", "PUT", "DELETE")
        if any(
            route.matches({**request.scope, "method": method})[0] is Match.FULL
            for route in request.app.routes
        )
    ]
    if methods:
        return Response("method not allowed\n", 405, {"Allow": ", ".join(methods)}, "text/plain")
    return Response("404 page not found\n", 404, media_type="text/plain")


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        refusal = error
    elif isinstance(error, NotFound):
        refusal = Refusal(404, str(error))
    else:
        refusal = Refusal(503, "the store is unreachable", retry_after=1)
    headers = dict(line.split(": ", 1) for line in refusal.headers.decode().splitlines())
    return Response(refusal.body(), refusal.status, headers, "application/json")
