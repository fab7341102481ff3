"""The life of an inference request: authenticate, read, rewrite, admit, wait, deliver, settle."""

import asyncio
from dataclasses import dataclass

from llmflow.clock import Clock
from llmflow.config.settings import Settings
from llmflow.dialects.document import encode
from llmflow.dialects.isolation import Isolation
from llmflow.dialects.openai import Dialect
from llmflow.errors import Refusal
from llmflow.http.exchange import JSON, Exchange
from llmflow.proxy.authentication import Authenticator
from llmflow.proxy.delivery import Courier, Delivery
from llmflow.proxy.reply import Reply
from llmflow.proxy.running import Running
from llmflow.proxy.ticket import Call
from llmflow.tenancy.keys import Key
from llmflow.tenancy.tags import request_tags


@dataclass(frozen=True, slots=True, kw_only=True)
class Proxy:
    settings: Settings
    authenticator: Authenticator
    isolation: Isolation
    courier: Courier
    running: Running
    clock: Clock

    async def infer(self, dialect: Dialect, exchange: Exchange) -> None:
        now = self.clock.monotonic
        began = now()
        key = await self.authenticator.client(exchange.headers.get(b"authorization"), exchange.peer)
        authenticating = now() - began
        call = self._understand(
            dialect, exchange, key, await exchange.read(self.settings.limits.max_body_bytes)
        )
        exchange.allow_interruption()

        admission, reply = self.courier.admission, Reply(exchange)
        ticket = admission.admit(call)
        delivery = Delivery(self.courier, reply, ticket, authenticating)
        self.running[delivery] = ticket
        try:
            if call.inference.stream:
                reply.keep_alive(self.settings.limits.heartbeat_interval, self.clock)
            try:
                await delivery.fetch()
            except Refusal as refusal:
                delivery.refusal = refusal
            except asyncio.CancelledError:
                if exchange.interruption is None:
                    raise
                delivery.refusal = exchange.interruption
            delivery.finish()
        except Exception:
            delivery.refusal = Refusal(500, "internal error")  # for the record; the server answers
            raise
        finally:
            # No socket is polled after the answer ends, so its client's next request finds all settled.
            del self.running[delivery]
            reply.close()
            admission.settle(ticket, delivery.status, delivery.usage, delivery.upstream)

    async def list_models(self, exchange: Exchange) -> None:
        key = await self.authenticator.client(exchange.headers.get(b"authorization"), exchange.peer)
        names = filter(key.allows, self.settings.models)
        models = [{"id": name, "object": "model", "owned_by": "llmflow"} for name in names]
        exchange.respond(200, JSON, encode({"object": "list", "data": models}))

    def _understand(self, dialect: Dialect, exchange: Exchange, key: Key, body: bytes) -> Call:
        arrived_at = self.clock.monotonic()
        settings = self.settings
        if exchange.headers.get(b"content-encoding", b"").lower() not in (b"", b"identity"):
            raise Refusal(415, "compressed request bodies are not accepted: send no Content-Encoding")
        inference = dialect.parse(body, self.isolation.scope(key), settings.limits.max_sequences)
        model = settings.models.get(inference.model)
        if model is None or not key.allows(model.name):
            raise Refusal(404, "the model does not exist", kind="model_not_found")
        inference.context = self.courier.fleet.contexts[model.name] or inference.context
        tags = key.tags
        if settings.tags is not None and (
            header := exchange.headers.get(settings.tags.header.lower().encode())
        ):
            tags = request_tags(key, header, settings.tags.allowed)
        return Call(exchange.id, key, model, dialect, inference, tags, len(body), arrived_at)
