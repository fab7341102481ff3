"""Finds out whether vLLM preempts running requests for a prompt that does not fit in the free KV cache.

vLLM does so only with the two flags in `PREEMPTION_FLAGS`, and publishes neither. The flags make no
difference until the cache is nearly full, so the probe must fill it:

1. *Fillers* with long prompts run at a very low priority, until the free cache is half of a *test prompt*.
2. The test prompt is sent at a slightly better priority. With the flags its first chunk fits, so it starts at
   once, and its later chunks preempt a filler. Without the flags it waits while the fillers go on.

The fillers' output slowly uses up the free cache, and vLLM then preempts one of them with or without the
flags. So only what happens before that point counts.

Filling the cache would delay real requests, so the probe needs an idle engine, and gives up as soon as
another request appears. It also evicts the engine's prefix cache.
"""

import asyncio
import math
from contextlib import AsyncExitStack

from llmflow.gateway.engines.metrics import EngineMetrics
from llmflow.tasks import task_scope
from llmflow.tools.doctor.probe_target import ProbeTarget
from llmflow.tools.synthetic_load import BACKGROUND_PRIORITY, random_prompt

POLL_SECONDS = 0.05
IDLE_READINGS = 100  # the requests of an earlier probe take a step or two to leave the gauges
TEST_PROMPT_TOKENS = 8192
FILLER_TOKENS = 16_384  # a longer prompt would cost more for each token
WAITING_STEPS = 24  # a test prompt that has not started after so many steps of the engine is being kept out


class InconclusiveProbe(Exception):
    """The probe could not tell. The text gives the reason, and its "it" is the engine."""


class PreemptionProbe:
    """The probe of one engine. `slots` is its `--max-num-seqs`. The caller of `run` sets the deadline."""

    def __init__(self, target: ProbeTarget, slots: int | None) -> None:
        self._target = target
        self._slots = slots or math.inf
        self._fillers: list[asyncio.Task[bytes]] = []
        self._longest = target.context * 3 // 4  # the rest of the context keeps a filler running

    async def run(self) -> bool:
        """Return whether the engine preempts. Raises `InconclusiveProbe` or `EngineError`."""
        idle = await self._wait_until_idle()
        if not (cache := idle.by_rank[0].kv_tokens):
            raise InconclusiveProbe("it does not state the size of its KV cache")
        tokens = min(TEST_PROMPT_TOKENS, self._longest, cache // 2)
        async with AsyncExitStack() as running:
            full = await self._fill(idle, tokens // 2, running)
            if _free_tokens(full) < max(tokens // 3, WAITING_STEPS * len(self._fillers)):
                raise InconclusiveProbe("its KV cache could not be filled to the right level")
            return await self._starts(tokens, full)

    async def _wait_until_idle(self) -> EngineMetrics:
        for _ in range(IDLE_READINGS):
            if not (reading := await self._target.client.metrics()).sequences:
                return reading
            await self._target.client.clock.sleep(POLL_SECONDS)
        raise InconclusiveProbe("it is busy, and this probe needs it idle or drained")

    async def _fill(self, reading: EngineMetrics, leave_free: int, running: AsyncExitStack) -> EngineMetrics:
        """Start fillers until about `leave_free` tokens of the cache are free, and return that reading."""
        target, longest = self._target, min(FILLER_TOKENS, self._longest)
        while (excess := _free_tokens(reading) - leave_free) > leave_free // 2:
            # The running fillers grow while new ones are computed, so a round fills only half of the rest.
            count, tokens = max(1, excess // longest // 2), min(excess, longest)
            if len(self._fillers) + count >= self._slots:
                raise InconclusiveProbe("it would run out of slots before its KV cache is full")
            requests = (
                target.complete(BACKGROUND_PRIORITY, random_prompt(tokens), target.context - tokens)
                for _ in range(count)
            )
            self._fillers += await running.enter_async_context(task_scope(requests))
            computed = reading.prompt_tokens + count * tokens
            while reading.prompt_tokens < computed:
                reading = await self._read(ours=len(self._fillers))
        return reading

    async def _starts(self, tokens: int, full: EngineMetrics) -> bool:
        """Send the test prompt, and return whether it starts while the fillers still hold the cache."""
        fillers = len(self._fillers)
        request = self._target.complete(BACKGROUND_PRIORITY - 1, random_prompt(tokens), 1)
        async with task_scope([request]) as (test,):
            while True:
                reading = await self._read(ours=fillers + 1)
                gauges, growth = reading.by_rank[0], reading.output_tokens - full.output_tokens
                if test.done():
                    test.result()
                elif gauges.running <= fillers and gauges.waiting and growth >= WAITING_STEPS * fillers:
                    return False
                if growth >= _free_tokens(full):
                    raise InconclusiveProbe("its KV cache filled up faster than its gauges could be read")
                if test.done() or gauges.running > fillers:
                    return True

    async def _read(self, ours: int) -> EngineMetrics:
        """Pause and read the engine. Give up unless it holds all the fillers, and nobody else's requests."""
        await self._target.client.clock.sleep(POLL_SECONDS)
        reading = await self._target.client.metrics()
        if reading.sequences > ours:
            raise InconclusiveProbe("it became busy, and this probe needs it idle or drained")
        for filler in self._fillers:
            if filler.done():
                filler.result()
                raise InconclusiveProbe("its context is too short to keep its KV cache full")
        return reading


def _free_tokens(reading: EngineMetrics) -> int:
    gauges = reading.by_rank[0]
    return round((1 - gauges.kv_usage) * gauges.kv_tokens)
