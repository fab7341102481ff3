"""The models that a key may use, as OpenAI's clients ask for them and as LiteLLM's do."""

from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import parse_qs

from llmflow.apis.document import encode
from llmflow.config.settings import Model
from llmflow.domain.times import rfc3339
from llmflow.errors import ApiError, no_such_model
from llmflow.gateway.engines.client import EngineError
from llmflow.gateway.request import Services
from llmflow.http.exchange import JSON, Exchange

MAX_TOKENIZER_INFO_BYTES = 4 << 20  # It has the chat template and every added token, in under 1 MB as a rule.
# The gateway does not know when a model was made. Anthropic's API gives the epoch then, and so does this one.
_CREATED = 0
_ANTHROPIC_FIELDS = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}


@dataclass(frozen=True, slots=True)
class Catalogue:
    """The handlers of `/v1/models`, `/v1/status`, `/tokenizer_info`, and two routes of LiteLLM's."""

    gateway: Services

    async def models(self, exchange: Exchange) -> None:
        entries = [self._entry(exchange, name, model) for name, model in await self._visible(exchange)]
        exchange.respond(200, JSON, encode({"object": "list", "data": entries}))

    async def model(self, name: str, exchange: Exchange) -> None:
        visible = dict(await self._visible(exchange))
        name = name if name in visible else name.strip("/")
        if name not in visible:
            raise no_such_model()
        exchange.respond(200, JSON, encode(self._entry(exchange, name, visible[name])))

    async def tokenizer_info(self, exchange: Exchange) -> None:
        """Pass on what an engine says of its tokenizer. It is limited like the other tokenizer routes."""
        gateway, admission = self.gateway, self.gateway.admission
        key = await gateway.authenticator.client(exchange)
        named = parse_qs(exchange.query.decode(errors="replace")).get("model", [""])[-1]
        profile = gateway.profiles.of(key)
        model, now = profile[named].model, gateway.clock.monotonic()
        client = gateway.upstreams.by_engine[admission.tokenizer_engine(model.name, key.org, (), now)].client
        use = admission.admit(profile, None, 0, now)
        admission.tokenizing[key.org] += 1
        try:
            status, body = await client.get("/tokenizer_info", max_bytes=MAX_TOKENIZER_INFO_BYTES)
        except EngineError:
            status, body = 502, b""
        finally:
            admission.tokenizing[key.org] -= 1
            use.settle(0, 0, gateway.clock.monotonic())
        if status == 404:
            raise ApiError(404, "vLLM serves this route only with --enable-tokenizer-info-endpoint")
        if status != 200:
            raise ApiError(502, "no upstream could serve the request")
        exchange.respond(200, JSON, body)

    async def status(self, exchange: Exchange) -> None:
        key, models = await self.gateway.authenticator.client(exchange), self.gateway.config.settings().models
        statuses = self.gateway.availability.statuses(
            each for each in models.values() if key.allows(each.name)
        )
        entries = [
            {
                "id": each.model,
                "state": each.state,
                "message": each.message,
                "waiting": each.waiting,
                "wait_seconds": each.wait_seconds,
                "retires_at": each.retires_at and rfc3339(each.retires_at),
            }
            for each in statuses
        ]
        planned = [
            {
                "starts_at": rfc3339(work.starts_at),
                "ends_at": rfc3339(work.ends_at),
                "message": work.message,
                "models": covered,
            }
            for work in self.gateway.availability.planned
            if (covered := [each.model for each in statuses if work.covers(each.model)])
        ]
        exchange.respond(200, JSON, encode({"models": entries, "maintenance": planned}))

    async def model_info(self, exchange: Exchange) -> None:
        """Prices are left out, because LiteLLM's clients would show them as dollars."""
        entries = []
        for name, model in await self._visible(exchange):
            info: dict[str, object] = {"id": name}
            if context := self.gateway.upstreams.context_lengths[model.name]:
                info["max_input_tokens"] = context
            entries.append({"model_name": name, "litellm_params": {"model": name}, "model_info": info})
        exchange.respond(200, JSON, encode({"data": entries}))

    async def health(self, exchange: Exchange) -> None:
        """Health is given by model, since the engines' addresses are not a key holder's business."""
        now = self.gateway.clock.monotonic()
        by_health: dict[bool, list[dict[str, str]]] = {True: [], False: []}
        for name, model in await self._visible(exchange):
            if name == model.name:
                by_health[self.gateway.scheduler.can_serve(name, now)].append({"model": name})
        report = {
            "healthy_endpoints": by_health[True],
            "unhealthy_endpoints": by_health[False],
            "healthy_count": len(by_health[True]),
            "unhealthy_count": len(by_health[False]),
        }
        exchange.respond(200, JSON, encode(report))

    async def _visible(self, exchange: Exchange) -> Iterator[tuple[str, Model]]:
        key = await self.gateway.authenticator.client(exchange)
        return (
            (name, model)
            for name, model in self.gateway.config.settings().models_by_name.items()
            if key.allows(model.name)
            and not (model.retires_at and model.retires_at <= self.gateway.clock.time())
        )

    def _entry(self, exchange: Exchange, name: str, model: Model) -> dict[str, object]:
        entry: dict[str, object] = {"id": name, "object": "model", "created": _CREATED, "owned_by": "llmflow"}
        if b"anthropic-version" in exchange.headers:
            entry |= {**_ANTHROPIC_FIELDS, "display_name": name}
        if name != model.name:
            entry["root"] = model.name
        if context := self.gateway.upstreams.context_lengths[model.name]:
            entry |= {"max_model_len": context, "context_length": context}  # vLLM's name, and most clients'
        return entry
