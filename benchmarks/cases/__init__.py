"""The cases of `benchmarks.guarantee`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    case: str
    figure: str
    control: str  # with priorities only
    ours: str
    target: str = ""
    met: bool | None = None  # None for a case that is published without a target
