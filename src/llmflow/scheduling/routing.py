"""Which of its model's engines a request goes to. A tie goes to the first in the configuration."""

from collections.abc import Sequence
from itertools import islice

from llmflow.scheduling.claim import Claim
from llmflow.scheduling.load import Load
from llmflow.scheduling.reclaim import yielding


def least_loaded(loads: Sequence[Load]) -> Load:
    return loads[0] if len(loads) == 1 else min(loads, key=_busyness)


def soonest(loads: Sequence[Load], owner: Claim) -> Load:
    """For an owner: a vacancy, else where a borrower can give way, else where slots free fastest."""
    if len(loads) == 1:
        return loads[0]
    least = least_loaded(loads)
    if least.line.vacant:
        return least
    by_wait = sorted(loads, key=_wait_for_a_slot)
    return next((load for load in by_wait if gives_way(load, owner)), by_wait[0])


def gives_way(load: Load, owner: Claim) -> bool:
    """Whether it has a vacancy, or a borrower for this owner besides those for the owners ahead."""
    return load.line.vacant or any(islice(yielding(load, owner), _owners_lined(load), None))


def untried(loads: Sequence[Load], tried: Sequence[Load], now: float) -> list[Load]:
    """The best for a retry. An engine that fails quickly always looks idle, so a good last answer counts."""

    def fitness(load: Load) -> tuple[bool, bool, bool]:
        return load.health.available(now), not load.health.failed_last, load.open

    left = [load for load in loads if load not in tried]
    best = max(map(fitness, left), default=None)
    return [load for load in left if fitness(load) == best]


def _busyness(load: Load) -> tuple[bool, int, int]:
    return not load.line.vacant, load.line.lined, load.line.sequences


def _owners_lined(load: Load) -> int:
    return sum(claim.unstarted for claim in load.line.waiting if claim.owner)


def _wait_for_a_slot(load: Load) -> tuple[int, float]:
    return _owners_lined(load), -load.room.ends_per_second
