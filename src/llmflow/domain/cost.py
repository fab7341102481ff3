"""Tokens, their prices, and the decayed usage that fair share is computed from.

Costs are whole nano-GPU-hours, so that sums never drift.
"""

import math
from fractions import Fraction

from msgspec import Struct

NANO = 10**9
MILLION = 10**6


class Tokens(Struct, frozen=True, gc=False):
    """The token counts of a request."""

    prompt: int = 0
    completion: int = 0
    cached: int = 0  # those of `prompt` that the engine had in its prefix cache

    @property
    def total(self) -> int:
        return self.prompt + self.completion


class Prices(Struct, frozen=True, gc=False):
    """A model's prices, in nano-GPU-hours per million tokens."""

    input: int = 0
    output: int = 0
    cached: int = 0

    @property
    def free(self) -> bool:
        return not (self.input or self.output or self.cached)

    def scaled(self, factor: Fraction) -> "Prices":
        """Return these prices times `factor`, each rounded half up."""
        return Prices(
            *(int(each * factor + Fraction(1, 2)) for each in (self.input, self.output, self.cached))
        )

    def cost(self, tokens: Tokens) -> int:
        """Return the cost in nano-GPU-hours, rounded once, half up."""
        exact = (
            (tokens.prompt - tokens.cached) * self.input
            + tokens.cached * self.cached
            + tokens.completion * self.output
        )
        return (exact + MILLION // 2) // MILLION


def decayed(amount: float, elapsed: float, half_life: float) -> float:
    """Return what is left of `amount` after `elapsed` seconds. A negative `elapsed` counts as zero."""
    return amount * math.pow(0.5, elapsed / half_life) if elapsed > 0 else amount


class PastUsage(Struct, frozen=True):
    """An organisation's or a team's decayed usage of a pool, in both units that fair share may use."""

    pool: str
    org: str
    cost: float  # nano-GPU-hours
    tokens: float
    at: float  # the Unix time to which both amounts have been decayed
    team: str = ""
