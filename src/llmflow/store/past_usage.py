"""Fair-share usage, kept as one decayed sum for each pool and organisation so that a start reads little."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import astuple
from sqlalchemy import Connection, bindparam, select

from llmflow.store.schema import past_usage
from llmflow.usage.decay import PastUsage, decayed
from llmflow.usage.record import Record

_ALL = select(past_usage)
_DELETE = past_usage.delete().where(
    past_usage.c.pool == bindparam("pool"), past_usage.c.org == bindparam("org")
)


def read(connection: Connection) -> list[PastUsage]:
    return sorted((PastUsage(*row) for row in connection.execute(_ALL).all()), key=astuple)


def fold(connection: Connection, records: Iterable[Record], now: float, half_life: float) -> None:
    """Add `records`, of which there is at least one, to the sums.

    All is decayed to the present, not to the latest record. So the order of the records does not
    matter, and one stamped in the future cannot age those that follow it.
    """
    cost: dict[tuple[str, str], float] = defaultdict(float)
    tokens: dict[tuple[str, str], float] = defaultdict(float)
    for record in records:
        scope, left = (record.pool, record.org), decayed(1.0, now - record.ended_at, half_life)
        cost[scope] += record.cost * left
        tokens[scope] += record.tokens.total * left
    for past in read(connection):
        if (scope := (past.pool, past.org)) in cost:
            cost[scope] += decayed(past.cost, now - past.at, half_life)
            tokens[scope] += decayed(past.tokens, now - past.at, half_life)
    rows = [
        {"pool": pool, "org": org, "cost_nano": amount, "tokens": tokens[pool, org], "decayed_to": now}
        for (pool, org), amount in cost.items()
    ]
    connection.execute(_DELETE, rows)
    connection.execute(past_usage.insert(), rows)
