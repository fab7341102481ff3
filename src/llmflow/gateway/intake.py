"""Takes an inference request in: finds its key, reads its body and parses it. `request` does the rest.

The steps are a generator, which yields only when it really has to wait: for the store, for its turn on the
loop, for more of the body or for a child process. The usual request never waits, so it runs from the socket's
callback to the engine with no task and no `await`, without having a path of its own.

A step refuses by raising `ApiError`, which the HTTP server turns into the answer.
"""

from collections.abc import Callable

from llmflow.apis.api import Api
from llmflow.apis.document import Body
from llmflow.apis.parsed_request import ParsedRequest
from llmflow.domain.keys import Key
from llmflow.gateway.parser import parse_if_cheap
from llmflow.gateway.profiles import KeyProfile
from llmflow.gateway.replicas.coordinator import KEY_FULL_PAUSES, Coordinator
from llmflow.gateway.request import InferenceRequest, Services
from llmflow.http.compression import inflate
from llmflow.http.exchange import LARGE_READ_BYTES, Exchange, Steps


def take_in(
    gateway: Services,
    api: Api,
    exchange: Exchange,
    background: bool = False,
    on_send: Callable[[], object] | None = None,
) -> Steps[None]:
    """Return the steps up to the request's admission. `InferenceRequest` explains the arguments."""
    now = gateway.clock.monotonic
    coordinator = None if background else gateway.coordinator  # A key's limits do not apply to a batch.

    began, lookup_seconds = now(), 0.0
    if (key := gateway.authenticator.cached_key(exchange, began)) is None:
        key = yield from exchange.wait_for(gateway.authenticator.client(exchange))
        lookup_seconds = now() - began
    exchange.subject = key
    tenant = key.org, key.id
    if not exchange.take_turn(tenant):
        yield from exchange.wait_for_turn(tenant)

    # A large body is refused unread if the key alone rules it out. A small body comes with its head, and a
    # front end's limits are those of the person whom the body names.
    if exchange.body_may_exceed(LARGE_READ_BYTES) and key.front_end is None and not background:
        if coordinator is not None and coordinator.key_is_full(key):
            yield from exchange.wait_for(_pause_while_full(gateway, coordinator, key))
        exchange.on_release = gateway.admission.precheck(gateway.profiles.of(key), api.scheduled, now())
    limit = gateway.config.current.limits.max_body_bytes
    while (body := exchange.take_body(limit)) is None:
        yield from exchange.wait_for_body(limit)
        yield from exchange.wait_for_turn(tenant)

    if b"content-encoding" in exchange.headers:
        body = yield from exchange.wait_for(_inflate(exchange, body, limit))
    if key.front_end is not None:  # The end user's payer decides which cache salt the body is given.
        exchange.subject = key = yield from exchange.wait_for(_end_user(gateway, api, exchange, key, body))

    arrived_at, profile = now(), gateway.profiles.of(key)
    if (parsed := parse_if_cheap(api, body, profile.cache_scope, profile.settings)) is None:
        parsed = yield from exchange.wait_for(_parse_in_child(gateway, api, exchange, profile, body))
        profile = gateway.profiles.of(key)  # A reload may come during any wait.
    if coordinator is not None and coordinator.key_is_full(key):
        yield from exchange.wait_for(_pause_while_full(gateway, coordinator, key))
        profile = gateway.profiles.of(key)

    if exchange.on_release is not None:  # The request is no longer one whose body is being read.
        exchange.on_release()
        exchange.on_release = None
    InferenceRequest(
        gateway, api, exchange, profile, parsed, arrived_at, lookup_seconds, background, on_send
    ).admit()


async def _pause_while_full(gateway: Services, coordinator: Coordinator, key: Key) -> None:
    for pause in KEY_FULL_PAUSES:
        if coordinator.key_is_full(key):
            await gateway.clock.sleep(pause)


async def _inflate(exchange: Exchange, body: Body, limit: int) -> Body:
    exchange.allow_interruption()
    return await inflate(bytes(body), exchange.headers[b"content-encoding"], limit, exchange.hold)


async def _end_user(gateway: Services, api: Api, exchange: Exchange, key: Key, body: Body) -> Key:
    """Return a front end's key as it applies to the person whom the request names, if it names one."""
    exchange.allow_interruption()
    front_end = key.front_end
    assert front_end is not None
    if front_end.header:
        name: str | None = exchange.headers.get(front_end.header.encode(), b"").decode("latin-1")
    else:
        name = (await gateway.parser.parse(api, body, None, gateway.config.settings())).end_user
    person = front_end.person(name)
    return key if person is None else await gateway.authenticator.end_user(key, person)


async def _parse_in_child(
    gateway: Services, api: Api, exchange: Exchange, profile: KeyProfile, body: Body
) -> ParsedRequest:
    exchange.allow_interruption()
    return await gateway.parser.parse(api, body, profile.cache_scope, profile.settings)
