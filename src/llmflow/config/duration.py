"""Durations in Go's syntax, such as "1h30m" or "250ms"."""

import re
from fractions import Fraction

from llmflow.config.diagnostics import Invalid

_SECOND = 10**9
_NANOSECONDS = {
    "ns": 1,
    "us": 10**3,
    "\N{MICRO SIGN}s": 10**3,
    "\N{GREEK SMALL LETTER MU}s": 10**3,
    "ms": 10**6,
    "s": _SECOND,
    "m": 60 * _SECOND,
    "h": 3600 * _SECOND,
}
_TERM = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_NANOSECONDS)})")
_DURATION = re.compile(rf"[+-]?(?:0|(?:{_TERM.pattern})+)")
_MAX_LENGTH = 100


def seconds(text: str) -> float:
    if len(text) > _MAX_LENGTH or not _DURATION.fullmatch(text):
        raise Invalid('a duration is required, such as "30s", "250ms" or "1h30m"; a day is "24h"')
    total = sum(int(Fraction(number) * _NANOSECONDS[unit]) for number, unit in _TERM.findall(text))
    if text.startswith("-") or total == 0:
        raise Invalid("the duration must be positive")
    if total >= 2**63:
        raise Invalid("the duration must be under 292 years")
    return total / _SECOND
