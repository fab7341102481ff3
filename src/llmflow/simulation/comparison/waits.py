"""Quantiles of any number of waits in bounded memory, with those that never ended kept in view."""

import math
from collections import Counter
from dataclasses import dataclass, field

from llmflow.simulation.comparison.results import Wait

_GROWTH = 1.01  # from one bin to the next
_SHORTEST = 1e-4
_NOTICEABLE = 5  # bins


@dataclass
class Waits:
    ended: Counter[int] = field(default_factory=Counter)
    unended: Counter[int] = field(default_factory=Counter)  # by how long they have lasted so far
    refused: int = 0  # longer than any

    def add(self, seconds: float, *, ended: bool = True) -> None:
        index = math.log(max(seconds, _SHORTEST), _GROWTH)
        if ended:
            self.ended[round(index)] += 1
        else:
            self.unended[math.floor(index)] += 1  # so that it stays a lower bound

    def merge(self, other: "Waits") -> None:
        self.ended += other.ended
        self.unended += other.unended
        self.refused += other.refused

    def quantile(self, part: float) -> Wait | None:
        """It lies between its value if the unended all ended now, and its value if none ever did."""
        rank = math.ceil(part * (self.ended.total() + self.unended.total() + self.refused))
        if not rank:
            return None
        least, most = _at_rank(self.ended + self.unended, rank), _at_rank(self.ended, rank)
        if least is None:
            return Wait(None)
        return Wait(round(_GROWTH**least, 4), at_least=most is None or most > least + _NOTICEABLE)


def _at_rank(bins: Counter[int], rank: int) -> int | None:
    for index in sorted(bins):
        rank -= bins[index]
        if rank <= 0:
            return index
    return None
