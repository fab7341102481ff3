"""Keeps made-up requests in flight on one engine while it reads the engine's metrics.

Other traffic would be delayed by the load and would skew the figures. So, unless `allow_busy` is set, the
generator refuses an engine that is busy, and stops as soon as the engine holds more than was sent to it.
"""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from http import HTTPStatus
from typing import Any

from llmflow.errors import OperatorError
from llmflow.gateway.engines.client import EngineError, NoMetrics, VllmClient
from llmflow.gateway.engines.metrics import EngineMetrics
from llmflow.tasks import task_scope
from llmflow.tools.calibrate.plan import RequestShape
from llmflow.tools.calibrate.pricing import TimedLoad
from llmflow.tools.calibrate.search import summarise_trial
from llmflow.tools.synthetic_load import BACKGROUND_PRIORITY, COMPLETIONS, EMBEDDINGS, random_prompt

FAST_POLL_SECONDS = 0.1  # a few of the engine's steps, so that a peak is seen
SLOW_POLL_SECONDS = 0.5  # while throughput is timed, since a reading costs the engine time
IDLE_READINGS = 5  # taken over two seconds, to see that the engine is idle before any load
DRAIN_SECONDS = 60.0  # a closed request stays until its step ends, and a CPU's step can be very long
# This many readings in a row must show other traffic, since data-parallel ranks report at different moments.
BUSY_READINGS = 3

# A function of the readings so far, which returns true when the load can stop.
StopCondition = Callable[[Sequence[EngineMetrics]], bool]


class LoadGenerator:
    """Sends work to one engine. `model` is the name under which the engine serves it."""

    def __init__(self, client: VllmClient, model: str, *, allow_busy: bool) -> None:
        self._client = client
        self._clock = client.clock
        self._model = model
        self._allow_busy = allow_busy

    async def read_metrics(self) -> EngineMetrics:
        try:
            return await self._client.metrics()
        except NoMetrics as error:
            remedy = "start it without --disable-log-stats, and let that path through any proxy"
            raise OperatorError(f"{error}; {remedy}") from None

    async def complete(self, prompt: list[int], output_tokens: int) -> None:
        await self._post(COMPLETIONS, prompt=prompt, max_tokens=output_tokens, ignore_eos=True)

    async def embed(self, inputs: list[list[int]]) -> None:
        await self._post(EMBEDDINGS, input=inputs, encoding_format="base64")

    async def engine_generates(self) -> bool:
        """Return true if the engine generates text, and false if it embeds. Only a request can tell."""
        for generates in True, False:
            prompt = random_prompt(1)
            try:
                await (self.complete(prompt, 1) if generates else self.embed([prompt]))
            except EngineError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
            else:
                return generates
        raise OperatorError(f"{self._client.url} serves neither {COMPLETIONS} nor {EMBEDDINGS}")

    async def check_idle(self) -> None:
        """Raise `OperatorError` if the engine does any work in the next two seconds."""
        first = await self.read_metrics()
        for _ in range(0 if self._allow_busy else IDLE_READINGS - 1):
            await self._clock.sleep(SLOW_POLL_SECONDS)
            latest = await self.read_metrics()
            # The counter shows what the gauges miss: short requests, and embeddings, which never "run".
            if first.sequences or latest.sequences or latest.prompt_tokens != first.prompt_tokens:
                raise self._busy_error("is serving other requests")

    async def run_trial(
        self, size: int, shape: RequestShape, stop: StopCondition = lambda _: False
    ) -> list[EngineMetrics]:
        """Keep `size` requests in flight, and return the readings. The first is from before the load.

        Each of `size` loops sends one request after another. The trial ends when every loop has had an
        answer, or at `stop`. It ends early if the engine cannot sustain the load: the engine preempts a
        request, or answers one before all have run together.
        """
        answered: set[int] = set()

        async def sender(number: int) -> None:
            while True:
                await self.complete(random_prompt(shape.prompt), shape.output)
                answered.add(number)

        def decided(readings: Sequence[EngineMetrics]) -> bool:
            trial = summarise_trial(size, readings)
            fell_short = bool(trial.preemptions or (answered and not trial.all_ran))
            return fell_short or len(answered) == size or stop(readings)

        before = await self._wait_until_empty()
        return await self._poll_during(before, size, map(sender, range(size)), FAST_POLL_SECONDS, decided)

    async def time_load(
        self, batches: Sequence[int], send: Callable[[int], Awaitable[None]], seconds: float
    ) -> TimedLoad:
        """Send every batch again and again for `seconds`, all at once, and let the last requests finish.

        `batches` are numbers of sequences, and `send` makes one request with that many.
        """
        before = await self._wait_until_empty()
        sequences = 0
        start = end = self._clock.monotonic()

        async def sender(batch: int) -> None:
            nonlocal sequences, end
            while end - start < seconds:
                await send(batch)
                sequences += batch
                end = self._clock.monotonic()

        readings = await self._poll_during(before, sum(batches), map(sender, batches), SLOW_POLL_SECONDS)
        return TimedLoad(sequences, end - start, readings[-1].cached_tokens - before.cached_tokens)

    async def _poll_during(
        self,
        before: EngineMetrics,
        size: int,
        senders: Iterable[Coroutine[Any, Any, None]],
        interval: float,
        stop: StopCondition = lambda _: False,
    ) -> list[EngineMetrics]:
        readings = [before]
        async with task_scope(senders) as tasks:
            while True:
                await self._clock.sleep(interval)
                ended = [task.result() for task in tasks if task.done()]  # raises what a sender raised
                readings.append(await self.read_metrics())
                if not self._allow_busy and all(each.sequences > size for each in readings[-BUSY_READINGS:]):
                    raise self._busy_error("began to serve other requests")
                if len(ended) == len(tasks) or stop(readings):
                    return readings

    async def _wait_until_empty(self) -> EngineMetrics:
        """Return a reading that has nothing of the previous load left in it."""
        if self._allow_busy:  # a busy engine may never be empty
            await self._clock.sleep(SLOW_POLL_SECONDS)
            return await self.read_metrics()
        deadline = self._clock.monotonic() + DRAIN_SECONDS
        while (reading := await self.read_metrics()).sequences:
            if self._clock.monotonic() > deadline:
                raise self._busy_error(f"still has requests {DRAIN_SECONDS:g} s after ours were closed")
            await self._clock.sleep(FAST_POLL_SECONDS)
        return reading

    async def _post(self, path: str, **fields: object) -> None:
        body = {"model": self._model, "priority": BACKGROUND_PRIORITY, **fields}
        self._client.require_ok(path, await self._client.post(path, body))

    def _busy_error(self, problem: str) -> OperatorError:
        return OperatorError(
            f"{self._client.url} {problem}, which the load would delay and which would skew the figures; "
            "stop them, or add --allow-busy"
        )
