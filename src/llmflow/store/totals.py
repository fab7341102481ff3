"""Sums of records. Whole UTC days come from running totals; records are read only at a range's ends."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Executable,
    Integer,
    Select,
    Table,
    bindparam,
    cast,
    func,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite

from llmflow.store.columns import DAY, UtcDay
from llmflow.store.schema import DAILY_TOTALS, FIGURES, usage

# What records can be grouped by, in the order of a report's columns, and the column that holds it.
DIMENSIONS = {
    "org": "org",
    "team": "team",
    "project": "project",
    "key": "key_id",
    "model": "model",
    "pool": "pool",
    "tag": "tags",
}


class Spend(NamedTuple):
    requests: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    cost: int  # nano-GPU-hours
    estimated_requests: int


def _sum(column: ColumnElement[Any]) -> ColumnElement[int]:
    return cast(func.sum(column), BigInteger)  # PostgreSQL's sum of integers is a decimal


_FIGURES_OF_RECORDS = (
    func.count(),
    _sum(usage.c.prompt_tokens),
    _sum(usage.c.completion_tokens),
    _sum(usage.c.cached_tokens),
    _sum(usage.c.cost_nano),
    _sum(cast(usage.c.estimated, Integer)),
)


def roll_ups(dialect: str) -> list[Executable]:
    """Statements that add the records with an id above the parameter `after` to the daily totals."""
    return [_roll_up(table, dialect) for table in DAILY_TOTALS]


def _roll_up(table: Table, dialect: str) -> Executable:
    groups = [UtcDay(usage.c.ts) if c.name == "day" else usage.c[c.name] for c in table.primary_key]
    fresh = select(*groups, *_FIGURES_OF_RECORDS).where(usage.c.id > bindparam("after")).group_by(*groups)
    insert = sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)
    return insert.from_select(list(table.c), fresh).on_conflict_do_update(
        index_elements=list(table.primary_key),
        set_={name: table.c[name] + insert.excluded[name] for name in FIGURES},
    )


def spend(
    connection: Connection, start: float, end: float, group_by: Sequence[str]
) -> dict[tuple[str, ...], Spend]:
    """The sums of the records with start <= ended_at < end, by their values for `group_by`."""
    sums: dict[tuple[str, ...], Spend] = {}
    for query in _queries(start, end, [DIMENSIONS[name] for name in group_by]):
        for row in connection.execute(query):
            figures = Spend._make(row[len(group_by) :])
            if not figures.requests:  # with no grouping, a sum over nothing is still a row
                continue
            for group in _groups(row[: len(group_by)], group_by):
                earlier = sums.get(group)
                sums[group] = Spend._make(map(int.__add__, earlier, figures)) if earlier else figures
    return sums


def _groups(values: Sequence[Any], group_by: Sequence[str]) -> list[tuple[str, ...]]:
    """A request counts once under each of its tags, and under '' if it has none."""
    if "tag" not in group_by:
        return [tuple(values)]
    at = group_by.index("tag")
    return [(*values[:at], tag, *values[at + 1 :]) for tag in set(values[at]) or [""]]


def _queries(start: float, end: float, columns: Sequence[str]) -> Iterator[Select[Any]]:
    first_day, end_day = math.ceil(start / DAY), math.floor(end / DAY)
    if first_day >= end_day:
        yield _from_records(start, end, columns)
        return
    yield _from_totals(first_day, end_day, columns)
    if start < first_day * DAY:
        yield _from_records(start, first_day * DAY, columns)
    if end_day * DAY < end:
        yield _from_records(end_day * DAY, end, columns)


def _from_records(start: float, end: float, columns: Sequence[str]) -> Select[Any]:
    groups = [usage.c[name] for name in columns]
    return (
        select(*groups, *_FIGURES_OF_RECORDS).where(usage.c.ts >= start, usage.c.ts < end).group_by(*groups)
    )


def _from_totals(first_day: int, end_day: int, columns: Sequence[str]) -> Select[Any]:
    table = next(table for table in DAILY_TOTALS if all(name in table.c for name in columns))
    groups = [table.c[name] for name in columns]
    return (
        select(*groups, *(_sum(table.c[name]) for name in FIGURES))
        .where(table.c.day >= first_day, table.c.day < end_day)
        .group_by(*groups)
    )
