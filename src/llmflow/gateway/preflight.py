"""Foresees what a small request would meet on arrival, without sending it or counting anything.

Each step is the call that `InferenceRequest` makes, in the same order, so the refusal is the one that a
client would get. Only the length of the queue is left out, since it changes from one moment to the next.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from llmflow.config.settings import Model
from llmflow.domain.keys import Key
from llmflow.domain.ledger import Hold
from llmflow.errors import ApiError
from llmflow.gateway.request import UNSERVED, Services
from llmflow.scheduler.job import Job
from llmflow.scheduler.pool import Unavailable


class Outlook(NamedTuple):
    """What a request for one model would meet. `step` is the step that refuses it or makes it wait."""

    model: str
    refusal: ApiError | None = None
    step: Literal["", "key", "admission", "engines"] = ""
    note: str = ""  # for a request that is not refused: why it would wait, or get another model
    doubtful: bool = False  # The request would be taken, but may still fail.


class Preflight:
    def __init__(self, gateway: Services) -> None:
        self._gateway = gateway
        self._admit = gateway.admission.rehearsal()

    async def of_stored(self, key: Key) -> list[Outlook]:
        """Return the outlook for each model that a stored key may use."""
        try:
            return list(self.of(await self._gateway.authenticator.by_id(key.id)))
        except ApiError as refusal:
            return [Outlook(name, refusal, "key") for name in self._gateway.config.settings().models]

    def of(self, key: Key) -> Iterator[Outlook]:
        """Yield the outlook for each model that a key may use, supposing that the key itself is accepted."""
        for model in self._gateway.config.settings().models.values():
            if key.allows(model.name):
                yield self._outlook(key, model)

    def _outlook(self, key: Key, model: Model) -> Outlook:
        gateway, job = self._gateway, self._job(key, model.name)
        now = job.arrived_at
        try:
            self._admit(gateway.profiles.of(key), job.blocking_budget(), now)
        except ApiError as error:
            return Outlook(model.name, error, "admission")
        refusal = gateway.scheduler.refusal(job)
        if refusal is None and job.group.available(now):
            return Outlook(model.name)
        if (isinstance(refusal, Unavailable) or not job.group.available(now)) and (
            other := self._fallback(key, model)
        ):
            return Outlook(model.name, None, "engines", f'model "{model.name}" is down, so "{other}" answers')
        if isinstance(refusal, Unavailable):
            refusal = gateway.availability.explain(model, refusal)
        if refusal is not None:
            return Outlook(model.name, refusal, "engines")
        return self._without_working_engine(model, job)

    def _without_working_engine(self, model: Model, job: Job) -> Outlook:
        """The gateway still tries engines that seem broken. Only one that takes no connection must fail."""
        availability = self._gateway.availability
        [status] = availability.statuses([model])
        causes = [engine.health.cause(job.arrived_at) for engine in job.group.serving]
        if status.state == "starting":
            note = f"{status.message}; requests wait for it"
        elif all(cause and cause.kind == "unreachable" for cause in causes):
            unserved = ApiError(502, f"{UNSERVED}: cannot connect")
            return Outlook(model.name, availability.explain(model, unserved), "engines")
        else:
            note = f'the engines of model "{model.name}" are unhealthy, so a request may fail'
        return Outlook(model.name, None, "engines", note, doubtful=True)

    def _fallback(self, key: Key, asked: Model) -> str | None:
        models, scheduler = self._gateway.config.settings().models, self._gateway.scheduler
        for name in asked.fallbacks if "unavailable" in asked.fallback_on else ():
            if name in models and key.allows(name):
                job = self._job(key, name)
                if scheduler.would_take(job, job.arrived_at, at_once=False):
                    return name
        return None

    def _job(self, key: Key, model: str) -> Job:
        gateway = self._gateway
        access = gateway.profiles.of(key)[model]
        hold = Hold(gateway.ledger, access.payer, 0)
        return access.association.job(1, 1, False, gateway.clock.monotonic(), hold=hold)
