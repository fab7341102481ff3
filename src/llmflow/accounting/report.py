"""A spend report: what may be asked for, and the rows that answer it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from llmflow.errors import Refusal
from llmflow.store.store import Store
from llmflow.store.totals import DIMENSIONS, Spend

# `fromisoformat` alone also takes week dates, and times with no offset.
_TIME = re.compile(
    r"\d{4}-\d\d-\d\d(?P<time>T(?!24)\d\d:\d\d:\d\d(?:\.\d{1,6}(?P<finer>\d*))?(?:Z|[+-]\d\d:[0-5]\d))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Query:
    start: datetime  # inclusive, in UTC
    end: datetime  # exclusive
    group_by: tuple[str, ...]

    @classmethod
    def parse(cls, start: str, end: str, group_by: str) -> Self:
        """From the text that a user gave. Raises a `Refusal` that names what is wrong."""
        query = cls(_parse_time("from", start), _parse_time("to", end), _parse_dimensions(group_by))
        if query.start >= query.end:
            raise Refusal(400, "from must be before to, which is exclusive")
        return query


@dataclass(frozen=True)
class Report:
    query: Query
    rows: list[tuple[tuple[str, ...], Spend]]


async def spend_report(store: Store, query: Query) -> Report:
    sums = await store.records.spend(query.start.timestamp(), query.end.timestamp(), query.group_by)
    return Report(query, sorted(sums.items()))  # code points sort as their UTF-8 bytes do


def _parse_time(field: str, text: str) -> datetime:
    if match := _TIME.fullmatch(text.upper()):
        with suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(match[0] if match["time"] else f"{match[0]}T00:00:00Z")
            # Records are stamped in microseconds, so a finer bound means the same as the next whole one.
            finer = any(digit != "0" for digit in match["finer"] or "")
            return time.astimezone(UTC) + timedelta(microseconds=finer)
    raise Refusal(
        400, f"{field} must be a date (2026-10-01) or an RFC 3339 time (2026-10-01T08:00:00Z), not {text!r}"
    )


def _parse_dimensions(text: str) -> tuple[str, ...]:
    names = [name for item in text.split(",") if (name := item.strip())]
    for name in names:
        if name not in DIMENSIONS:
            raise Refusal(400, f"cannot group by {name!r}: choose from {', '.join(DIMENSIONS)}")
    return tuple(name for name in DIMENSIONS if name in names)
