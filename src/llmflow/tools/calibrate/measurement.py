"""A calibration from start to end: check every engine, say what is coming, then measure all of them at once.

An engine that generates is measured in three steps. Requests with one-token prompts, which need almost no KV
cache, count its slots. Trials with requests of the chosen shape find the concurrency that it sustains. Then,
if its GPUs are known, timed loads give the cost of each kind of token.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from llmflow.clock import Clock
from llmflow.errors import OperatorError
from llmflow.gateway.engines.client import VllmClient
from llmflow.tasks import task_scope
from llmflow.tools.calibrate import search
from llmflow.tools.calibrate.load_generator import LoadGenerator
from llmflow.tools.calibrate.plan import CalibrationOptions, EngineToMeasure, RequestShape, choose_shape
from llmflow.tools.calibrate.pricing import EngineSpeed, TimedLoad, embedding_speed, generation_speed
from llmflow.tools.calibrate.results import Calibration, EngineResult, conclude
from llmflow.tools.calibrate.search import Bottleneck, Trial
from llmflow.tools.synthetic_load import BACKGROUND_PRIORITY, random_prompt

ANSWER_SECONDS = 30.0  # for calls that need no GPU; an overloaded vLLM's HTTP server is slow
FIRST_SLOT_TRIAL = 16  # requests; each further trial has four times as many
SLOT_TRIAL_TOKENS = 1024  # of output: so many that no request ends before the last has arrived
TIMING_SECONDS = 5.0
EMBEDDING_REQUESTS = 8  # at once; more inputs go in batches, or HTTP would be what is measured


class EngineMeasurement:
    """The measurement of one engine. Call `inspect`, then `measure`, then `close`."""

    def __init__(
        self, target: EngineToMeasure, options: CalibrationOptions, clock: Clock, say: Callable[[str], None]
    ) -> None:
        self.target = target
        # The most sequences that the engine may be sent at once, and the setting that says so.
        self.concurrency_cap = min(
            options.max_concurrency, target.upstream.max_inflight or options.max_concurrency
        )
        is_configured = self.concurrency_cap == target.upstream.max_inflight
        self._cap_name: Bottleneck = "max_inflight" if is_configured else "max_concurrency"
        self._options = options
        self._say = say
        self._client = VllmClient(
            target.url, target.upstream.key, target.upstream.ca_pem, clock, ANSWER_SECONDS
        )
        self._load = LoadGenerator(self._client, target.served_name, allow_busy=options.allow_busy)

    def close(self) -> None:
        self._client.close()

    async def inspect(self) -> RequestShape:
        """Check the engine with no more load than one token, and return the shape to measure it with."""
        context = await self._context_length()
        await self._load.check_idle()
        generates = await self._load.engine_generates()
        return choose_shape(self.target, self._options, generates=generates, context=context)

    async def measure(self, shape: RequestShape) -> EngineResult:
        if not shape.output:
            return await self._measure_embeddings(shape)
        result = await self._find_concurrency(shape, await self._count_slots())
        if self.target.gpus:
            return replace(result, speed=await self._time_tokens(shape, result.concurrency))
        return result

    async def _context_length(self) -> int:
        """Return the most tokens in a sequence. Asking also checks the key and the model's name."""
        url, name, cards = self.target.url, self.target.served_name, await self._client.models()
        if name not in [card.id for card in cards]:
            served = self._client.quotable(", ".join(card.id for card in cards))
            raise OperatorError(
                f'{url} does not serve "{name}"; set upstream_model to what it serves: {served}'
            )
        if not (lengths := [card.max_model_len for card in cards if card.max_model_len]):
            raise OperatorError(f"{url} does not look like vLLM: /v1/models gives no max_model_len")
        return min(lengths)

    async def _count_slots(self) -> int | None:
        """Return the engine's slots, or None if its KV cache or the concurrency cap is reached first."""
        shape = RequestShape(1, min(SLOT_TRIAL_TOKENS, await self._context_length() - 1))
        size = min(FIRST_SLOT_TRIAL, self.concurrency_cap)
        while True:
            self._report(f"counting slots with {size} one-token prompts")
            readings = await self._load.run_trial(size, shape, partial(search.slot_trial_is_decided, size))
            if size == self.concurrency_cap or not search.summarise_trial(size, readings).sustained:
                return search.observed_slots(readings)
            size = min(4 * size, self.concurrency_cap)

    async def _find_concurrency(self, shape: RequestShape, slots: int | None) -> EngineResult:
        engine = await self._load.read_metrics()
        ceiling = min(slots or self.concurrency_cap, self.concurrency_cap)
        trials: list[Trial] = []
        size: int | None = search.first_size(shape, engine, ceiling)
        while size:
            self._report(f"trying {size} at once")
            trials.append(trial := search.summarise_trial(size, await self._load.run_trial(size, shape)))
            self._report(
                f"{trial.running} of {size} ran together, KV {trial.kv_usage:.0%} full, "
                f"{trial.preemptions} preempted"
            )
            size = search.next_size(trials, ceiling)
        if not (best := search.best_trial(trials)):
            raise OperatorError(
                f"{self.target.url} was not seen to run even one request undisturbed; "
                "if they end between two readings, raise --output-tokens"
            )
        return EngineResult(
            target=self.target,
            shape=shape,
            concurrency=best.sent,
            bound=search.bottleneck(trials, slots) or self._cap_name,
            slots=slots,
            kv_tokens=engine.gauges.kv_tokens or None,
            kv_usage=best.kv_usage,
            block_size=engine.block_size,
            ranks=len(engine.by_rank),
        )

    async def _time_tokens(self, shape: RequestShape, concurrency: int) -> EngineSpeed:
        async def time(what: str, size: int, prompt: list[int] | None, output: int) -> TimedLoad:
            self._report(f"timing {what}, {size} at once")
            return await self._load.time_load(
                [1] * size,
                lambda _: self._load.complete(prompt or random_prompt(shape.prompt), output),
                TIMING_SECONDS,
            )

        # A request that stops at its first token ends in one step, so a second batch must be waiting.
        flood = min(2 * concurrency, self.concurrency_cap)
        prompts = await time("prompts", flood, None, 1)
        whole = await time("whole requests", concurrency, None, shape.output)
        await self._load.complete(repeated := random_prompt(shape.prompt), 1)
        repeats = await time("cached prompts", flood, repeated, 1)
        return generation_speed(shape, prompts=prompts, whole=whole, repeats=repeats)

    async def _measure_embeddings(self, shape: RequestShape) -> EngineResult:
        """Double the load until throughput levels off. The gauges never show an embedding as running."""

        async def embed(inputs: int) -> None:
            await self._load.embed([random_prompt(shape.prompt) for _ in range(inputs)])

        rates: dict[int, float] = {}
        size = 1
        while size not in rates and not search.has_levelled(list(rates.values())):
            batches = [
                len(range(sender, size, EMBEDDING_REQUESTS))
                for sender in range(min(size, EMBEDDING_REQUESTS))
            ]
            rates[size] = (await self._load.time_load(batches, embed, TIMING_SECONDS)).rate
            self._report(f"{size} at once: {rates[size]:.1f} inputs a second")
            size = min(2 * size, self.concurrency_cap)
        concurrency = search.knee(rates)
        return EngineResult(
            target=self.target,
            shape=shape,
            concurrency=concurrency,
            bound=self._cap_name if concurrency == self.concurrency_cap else "throughput",
            speed=embedding_speed(shape, max(rates.values())),
        )

    def _report(self, message: str) -> None:
        self._say(f"{self.target.url}: {message}")


async def calibrate(
    pool: str,
    targets: Sequence[EngineToMeasure],
    options: CalibrationOptions,
    clock: Clock,
    say: Callable[[str], None],
) -> Calibration:
    """Measure a pool, and report progress through `say`. Even if cancelled, it leaves no request open."""
    start = clock.monotonic()

    def progress(message: str) -> None:
        say(f"{clock.monotonic() - start:4.0f} s  {message}")

    with ExitStack() as stack:
        engines = [
            stack.enter_context(closing(EngineMeasurement(each, options, clock, progress)))
            for each in targets
        ]
        try:
            async with clock.timeout(options.max_seconds):
                say(f'Checking the engines of pool "{pool}" ...')
                shapes = await _inspect_all(engines)
                say(_announcement(shapes, options))
                async with task_scope(engine.measure(shape) for engine, shape in shapes.items()) as tasks:
                    results = await asyncio.gather(*tasks)
        except TimeoutError:
            raise OperatorError(
                f"not finished after {options.max_seconds:g} s, and every request is closed; "
                "raise --max-seconds, or lower --prompt-tokens or --output-tokens"
            ) from None
    return conclude(pool, results, options)


async def _inspect_all(engines: Sequence[EngineMeasurement]) -> dict[EngineMeasurement, RequestShape]:
    """Inspect every engine before any is loaded, and report all their problems in one error."""
    shapes, problems = {}, []
    async with task_scope(engine.inspect() for engine in engines) as tasks:
        for engine, task in zip(engines, tasks, strict=True):
            try:
                shapes[engine] = await task
            except OperatorError as problem:
                problems.append(str(problem))
    if problems:
        raise OperatorError("\n".join(problems))
    return shapes


def _announcement(shapes: dict[EngineMeasurement, RequestShape], options: CalibrationOptions) -> str:
    lines = [
        f"Filling these engines at priority {BACKGROUND_PRIORITY}, for {options.max_seconds:g} s at most; "
        "Ctrl-C stops."
    ]
    lines += [
        f"  {engine.target.url}: up to {engine.concurrency_cap} at once, of {shape}"
        for engine, shape in shapes.items()
    ]
    return "\n".join(lines)
