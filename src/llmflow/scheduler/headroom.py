"""Keeps the slots and the KV cache free that a stock vLLM needs in order to preempt for a guaranteed request.

vLLM preempts only for a request that is already running. With `--no-scheduler-reserve-full-isl` and
`--long-prefill-token-threshold`, a request starts running as soon as it has a slot, and KV cache for one
small chunk. Its later chunks then preempt the requests with the worst priority, which pause and lose no
output. `preemption_slots` says that an engine was started like this, and gives its number of slots.

Slots. Borrowers may hold only the slots beyond the engine's share of the capacity. Within-share requests
never hold more than the capacity, so each of them finds a slot on some engine.

KV cache. Such an engine admits far more than its cache can hold, and its requests then keep preempting each
other. So a request that is not guaranteed is sent only if it passes two tests:

- Now: its prompt fits beside what the gauge shows, and beside the prompts that the gauge does not show yet.
  A little is left over, for growing answers and for a guaranteed request's first chunk.
- Later: it still fits once the running requests have reached their typical age. In a steady load the old
  requests balance the young ones, and this test changes nothing. The test matters when many requests begin
  together, as they all grow and none ends.

Example: 100 requests with prompts of 1,000 tokens began 10 s ago, and the gauge shows 150,000 tokens. Their
organisation's running requests are typically 50 s old. So each will grow for another 40 s, by 2,000 tokens,
and the forecast is 350,000. The engine is sent another request only if its cache can hold about that much.

A wrong forecast costs some throughput or a pause. The guarantee does not depend on the forecast.
"""

import math
from collections import defaultdict
from collections.abc import Collection

from llmflow.scheduler.estimator import EngineRequest
from llmflow.scheduler.gauges import Gauges

# vLLM admits a guaranteed request only once its first chunk fits, and in a fuller cache that takes seconds.
MAX_USAGE = 0.97
MAX_FORECAST = 1.05  # above 1, so that chance variation in the ages leaves no cache unused
# These speeds of one sequence are usual on a GPU. They only estimate what the gauges cannot show yet.
OUTPUT_TOKENS_PER_SECOND = 50.0
PROMPT_TOKENS_PER_SECOND = 10_000.0
FIRST_TYPICAL_AGE = 45.0  # seconds; assumed until a request of the organisation has ended
FORGETTING = 0.99  # so that about the last hundred requests count


class _Durations:
    """How long one organisation's recent requests took."""

    def __init__(self) -> None:
        self.typical_age = FIRST_TYPICAL_AGE  # the mean age of the running requests, in a steady load
        self._sum = self._squares = 0.0

    def add(self, seconds: float) -> None:
        self._sum = self._sum * FORGETTING + seconds
        self._squares = self._squares * FORGETTING + seconds * seconds
        if self._sum:  # a long request is running more of the time, so it weighs more
            self.typical_age = self._squares / self._sum / 2


class Headroom:
    """One engine's `preemption_slots`, and the tokens of KV cache that it can still be sent."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.prompts_ahead = 0.0  # the tokens that a guaranteed prompt would share the next steps with
        self._cache_tokens = self._free_now = self._free_later = math.inf
        self._output_rate = OUTPUT_TOKENS_PER_SECOND
        self._durations: defaultdict[str, _Durations] = defaultdict(_Durations)  # by organisation

    def cache_fits(self, prompt_tokens: int, freed: int = 0) -> bool:
        """Whether the prompt would fit, with `freed` more tokens free."""
        if prompt_tokens >= self._cache_tokens:  # vLLM would refuse such a prompt, so the estimate is wrong
            prompt_tokens = 0
        return prompt_tokens <= freed + min(self._free_now, self._free_later)

    def add(self, request: EngineRequest) -> None:
        prompt = request.job.prompt_tokens
        self.prompts_ahead += prompt
        self._free_now -= prompt
        self._free_later -= prompt + self._growth(request, 0.0)

    def remove(self, request: EngineRequest, now: float, *, answered: bool) -> None:
        """Count the request's prompt as free. Its output makes up for others' growth since the reading."""
        prompt = request.job.prompt_tokens
        self._free_now += prompt
        self._free_later += prompt + self._growth(request, 0.0)
        if answered:
            self._durations[request.reservation.account.org].add(now - request.sent_at)

    def observe(self, gauges: Gauges | None, requests: Collection[EngineRequest], now: float) -> None:
        """Start again from a reading. If the cache's size is not known, every prompt fits."""
        self.prompts_ahead = sum(_uncomputed(each, now) for each in requests if not each.waiting_in_engine)
        if gauges is None or not gauges.kv_tokens:
            self._cache_tokens = self._free_now = self._free_later = math.inf
            return
        used = gauges.kv_usage * gauges.kv_tokens
        work = sum((now - each.sent_at) * each.running for each in requests)
        self._output_rate = min(OUTPUT_TOKENS_PER_SECOND, used / work if used and work else math.inf)
        used += self.prompts_ahead + sum(
            each.job.prompt_tokens for each in requests if each.waiting_in_engine
        )
        growth = sum(self._growth(each, now - each.sent_at) for each in requests)
        self._cache_tokens = gauges.kv_tokens
        self._free_now = MAX_USAGE * gauges.kv_tokens - used
        self._free_later = MAX_FORECAST * gauges.kv_tokens - used - growth

    def _growth(self, request: EngineRequest, age: float) -> float:
        """Return the tokens that a request gains until its typical age. Negative if it is older."""
        typical = self._output_rate * self._durations[request.reservation.account.org].typical_age
        if (asked := request.job.tokens - request.job.prompt_tokens) > 0:
            typical = min(typical, asked)
        return (typical - self._output_rate * age) * (request.sequences - request.finished_sequences)


def _uncomputed(request: EngineRequest, now: float) -> float:
    """Estimate the tokens of a running request's prompt that have no KV cache yet."""
    if request.streaming:
        return 0.0
    return max(
        0.0, float(request.job.prompt_tokens) - (now - request.running_since) * PROMPT_TOKENS_PER_SECOND
    )
