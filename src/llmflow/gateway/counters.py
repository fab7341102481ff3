"""Running counts for `/metrics`, as plain numbers, since prometheus-client's counters each take a lock."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Container, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from llmflow.domain.records import Record


class Histogram:
    """Counts values by the first of `bounds` that they do not exceed. The last count is of the rest."""

    def __init__(self, *bounds: float) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


ByPoolAndOrg = defaultdict[tuple[str, ...], Histogram]
_WAITS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


@dataclass(slots=True)
class Totals:
    """What the ended requests of one team for one model add up to."""

    by_status: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    prompt: int = 0
    completion: int = 0
    cached: int = 0
    cost: int = 0
    estimated: int = 0


class Counters:
    """Every label comes from the configuration or the store, never a client, so series are bounded."""

    def __init__(self) -> None:
        self.totals: defaultdict[tuple[str, str], Totals] = defaultdict(Totals)  # by team and model
        self.cost: defaultdict[tuple[str, ...], int] = defaultdict(int)  # by team and pool
        self.denied: Counter[tuple[str, ...]] = Counter()  # by team and reason
        self.retries: Counter[str] = Counter()  # by model
        self.fallbacks: Counter[tuple[str, ...]] = Counter()  # from which model, to which, and why
        self.overhead = Histogram(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1)
        self.upstream = Histogram(0.01, 0.05, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
        self.queue_wait: ByPoolAndOrg = defaultdict(lambda: Histogram(0, *_WAITS))
        self.first_token: ByPoolAndOrg = defaultdict(lambda: Histogram(*_WAITS))

    def keep_only(self, models: Container[str], pools: Container[str]) -> None:
        """Drop the series of every other model and pool, so that reloads do not make the series grow."""
        _keep(self.totals, 1, models)
        _keep(self.fallbacks, 0, models)
        _keep(self.fallbacks, 1, models)
        _keep(self.cost, 1, pools)
        _keep(self.queue_wait, 0, pools)
        _keep(self.first_token, 0, pools)
        self.retries = Counter({model: count for model, count in self.retries.items() if model in models})

    def count(
        self, record: Record | None, queued_for: float, overhead: float, upstream_seconds: float
    ) -> None:
        """Count an ended request that was sent to an engine. A request for the tokenizer has no record."""
        self.overhead.observe(overhead)
        self.upstream.observe(upstream_seconds)
        if record is None:
            return
        self.queue_wait[record.pool, record.org].observe(queued_for)
        totals, tokens = self.totals[record.team, record.model], record.tokens
        totals.by_status[record.status] += 1
        totals.prompt += tokens.prompt
        totals.completion += tokens.completion
        totals.cached += tokens.cached
        totals.cost += record.cost
        self.cost[record.team, record.pool] += record.cost
        if record.estimated:
            totals.estimated += 1


def _keep(series: MutableMapping[Any, Any], label: int, values: Container[str]) -> None:
    for labels in [labels for labels in series if labels[label] not in values]:
        del series[labels]
