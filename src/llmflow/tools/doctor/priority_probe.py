"""Finds out whether an engine schedules by priority, and how many slots it has. vLLM publishes neither.

A *slot* is room for one running sequence, and a *rank* is one of the engine's data-parallel schedulers.

A trial fills the engine with short *fillers* at a very low priority, and queues one *laggard* behind them at
an even lower priority. Then it sends two *urgent* requests, the second once the first has been answered.

- In order of arrival, the laggard would be answered no later than the first urgent request. So if both urgent
  requests overtake the laggard, the engine schedules by priority, however late each answer is noticed.
- If vLLM's waiting queue advanced several times while the first urgent request waited, and the laggard was
  not overtaken, the engine serves in order of arrival. Guaranteed requests from a running gateway can also
  advance the queue, so this must be seen in two trials.
- Otherwise the fillers were too few to hold anything up, and the next trial has more.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from itertools import pairwise
from typing import Literal

from llmflow.gateway.engines.client import Answer
from llmflow.scheduler.gauges import Gauges
from llmflow.tasks import task_scope
from llmflow.tools.doctor.probe_target import URGENT, ProbeTarget
from llmflow.tools.synthetic_load import BACKGROUND_PRIORITY, COMPLETIONS, EMBEDDINGS, random_prompt

# vLLM serves the lowest priority first, so both of these are behind `URGENT`.
FILLER = BACKGROUND_PRIORITY
LAGGARD = FILLER + 1

FILLER_SECONDS = 0.4  # a filler's time in its slot: several readings, but no real delay for others
POLL_SECONDS = 0.05
FIRST_FILLERS = 32
MAX_FILLERS = {COMPLETIONS: 8192, EMBEDDINGS: 2048}
MAX_SINGLE_FILLERS = 2048  # each has a connection of its own, on an engine that refuses `n`
FILLERS_PER_SLOT = 8
MAX_TRIALS = 8
MIN_QUEUE_ADVANCES = 3  # The queue may advance once or twice before the urgent request has joined it.
TIMING_TOKENS = 4  # generated to learn how long the engine's step takes


Policy = Literal["priority", "fcfs"]


@dataclass
class ProbeResult:
    """What the probe has found so far. It is filled in as the probe goes, so a deadline loses nothing."""

    policy: Policy | None = None
    slots: int | None = None  # of one rank; None unless the engine was seen to run out of slots


class PriorityProbe:
    """The probe of one engine. Call `find_route`, then `run`, and read the result from `found`."""

    def __init__(self, target: ProbeTarget) -> None:
        self.found = ProbeResult()
        self._target = target
        self._client = target.client
        self._path = COMPLETIONS
        self._takes_n = True  # Up to release 0.34, vLLM's Rust HTTP server refuses `n`.
        self._peak = 0  # the most sequences seen running on the probed rank

    async def find_route(self) -> tuple[str, bytes] | None:
        """Return the route that the engine serves, and one answer from it. None for a reranker, say."""
        for path in (COMPLETIONS, EMBEDDINGS):
            self._path = path
            answer = await self._post(URGENT, 1, 1)
            if answer.status == HTTPStatus.OK:
                return self._path, answer.body
            if answer.status != HTTPStatus.NOT_FOUND:
                self._client.require_ok(self._path, answer)
        return None

    async def run(self) -> None:
        """Run trials until the policy is known or the trials run out. The caller sets the deadline."""
        tokens, fillers, suspected = await self._filler_tokens(), FIRST_FILLERS, False
        if self._path == COMPLETIONS:
            self._takes_n = (await self._post(URGENT, 2, 1)).status == HTTPStatus.OK
        most = MAX_FILLERS[self._path] if self._takes_n else MAX_SINGLE_FILLERS
        for _ in range(MAX_TRIALS):
            policy = await self._trial(fillers, tokens)
            if policy == "priority" or (policy and suspected):
                self.found.policy = policy
                return
            if policy:
                suspected = True
            else:
                fillers = min(max(FILLERS_PER_SLOT * self._peak, 2 * fillers), most)

    async def _filler_tokens(self) -> int:
        """Return a filler's length: for a completion, as many tokens as take `FILLER_SECONDS`."""
        if self._path == EMBEDDINGS:
            return min(128, self._target.context)
        clock = self._client.clock
        began = clock.monotonic()
        await self._send(URGENT, 1, TIMING_TOKENS)
        step = max((clock.monotonic() - began) / TIMING_TOKENS, 0.002)
        return min(max(TIMING_TOKENS, round(FILLER_SECONDS / step)), self._target.context - 1)

    async def _trial(self, fillers: int, tokens: int) -> Policy | None:
        """Return the policy that one trial points to, or None if it shows nothing."""
        readings: list[Gauges] = []

        async def read() -> None:
            readings.append(await self._target.gauges())
            await self._client.clock.sleep(POLL_SECONDS)

        async with task_scope([self._send(FILLER, fillers, tokens)]) as (filling,):
            while not (filling.done() or (readings and readings[-1].waiting)):
                await read()
            async with task_scope([self._send(LAGGARD, 1, 1)]) as (laggard,):
                await read()  # by then the laggard has arrived
                first = len(readings)
                await self._send_urgent(read)
                waiting = [each.waiting for each in readings[first:-1]]  # the last may be after the answer
                await self._send_urgent(read)
                overtaken = not laggard.done()
                for task in (filling, laggard):
                    if task.done():
                        task.result()
        self._estimate_slots(readings)
        if overtaken:
            return "priority"
        advances = sum(later < earlier for earlier, later in pairwise(waiting))
        return (
            "fcfs"
            if advances >= MIN_QUEUE_ADVANCES and fillers >= (MIN_QUEUE_ADVANCES + 1) * self._peak
            else None
        )

    async def _send_urgent(self, read: Callable[[], Awaitable[None]]) -> None:
        """Send an urgent request, and call `read` over and over until it is answered."""

        async def keep_reading() -> None:
            while True:
                await read()

        async with task_scope([self._send(URGENT, 1, 1), keep_reading()]) as tasks:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()

    def _estimate_slots(self, readings: list[Gauges]) -> None:
        """The slots are the most sequences seen running, if others twice had to wait at that number."""
        if (peak := max(each.running for each in readings)) > self._peak:
            self._peak, self.found.slots = peak, None
        # With a full KV cache, the peak says nothing about slots. An embedding never shows as running.
        full = [r for r in readings if r.waiting and r.running == self._peak and r.kv_usage < 0.9]
        if self._path == COMPLETIONS and self._peak and len(full) > 1:
            self.found.slots = self._peak

    async def _send(self, priority: int, sequences: int, tokens: int) -> None:
        sizes = [sequences] if self._takes_n else [1] * sequences
        async with task_scope(self._post(priority, size, tokens) for size in sizes) as requests:
            for request in requests:
                self._client.require_ok(self._path, await request)

    async def _post(self, priority: int, sequences: int, tokens: int) -> Answer:
        if self._path == EMBEDDINGS:
            inputs = [random_prompt(tokens) for _ in range(sequences)]
            return await self._target.post(EMBEDDINGS, priority, input=inputs, encoding_format="base64")
        return await self._target.post(
            COMPLETIONS,
            priority,
            prompt=random_prompt(1),
            n=sequences,
            max_tokens=tokens,
            ignore_eos=True,
            temperature=1,  # a model's own default may be 0, with which `n` is refused
        )
