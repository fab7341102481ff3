"""The seat time that organisations reserved, used, lent and borrowed, stored by UTC day.

Each gateway keeps a day's running sums under an id of its own, and every write replaces all the rows with
that id. So a write can be repeated, after a lost reply for instance, without counting anything twice. A day's
total is the sum over the ids.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, fields
from typing import NamedTuple

from sqlalchemy import Connection, select

from llmflow.scheduler.lending import LendingTotals, WaitTotals
from llmflow.store.db.bulk import insert_new
from llmflow.store.db.database import ROWS_PER_FETCH
from llmflow.store.db.schema import lending

_FIELDS_OF_WAITS = len(fields(WaitTotals))


class DailySums(NamedTuple):
    """What one gateway process has counted so far on one day."""

    day: int  # counted from 1970-01-01
    id: str
    sums: Mapping[tuple[str, str], LendingTotals]  # by pool and organisation


class LendingRow(NamedTuple):
    """What one gateway process counted on one day, for one organisation in one pool."""

    day: int
    pool: str
    org: str
    sums: LendingTotals


def write(connection: Connection, days: Iterable[DailySums]) -> None:
    """Store the sums, replacing what was stored for the same day and id."""
    for daily in days:
        connection.execute(lending.delete().filter_by(day=daily.day, sheet=daily.id))
        rows = [(daily.day, daily.id, *scope, *_figures(sums)) for scope, sums in daily.sums.items()]
        insert_new(connection, list(lending.c), rows, unique=len(lending.primary_key))


def read(connection: Connection, first_day: int, end_day: int) -> Iterator[LendingRow]:
    """Yield the rows from `first_day` until before `end_day`, in the order of their days."""
    query = select(lending).where(lending.c.day >= first_day, lending.c.day < end_day).order_by(lending.c.day)
    with connection.execute(query.execution_options(yield_per=ROWS_PER_FETCH)) as rows:
        for day, _, pool, org, reserved, used, lent, borrowed, spare, *waits in rows:
            guaranteed, queued = WaitTotals(*waits[:_FIELDS_OF_WAITS]), WaitTotals(*waits[_FIELDS_OF_WAITS:])
            yield LendingRow(
                day, pool, org, LendingTotals(reserved, used, lent, borrowed, spare, guaranteed, queued)
            )


def _figures(sums: LendingTotals) -> tuple[float, ...]:
    *seats, guaranteed, queued = astuple(sums)
    return *seats, *guaranteed, *queued
