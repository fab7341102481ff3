"""Fills a store with a made-up site. The database generates the records, and the store's SQL sums them."""

import hashlib
import os
import random

from sqlalchemy import Engine, text

from llmflow.store import schema, totals
from llmflow.usage.cost import Prices, Tokens
from llmflow.usage.record import Record

ORGS, TEAMS, PROJECTS, USERS, TAGS, MODELS, KEYS = 10, 500, 2000, 20_000, 50, 3, 100_000
BUDGETS = {"org": ORGS, "team": TEAMS, "project": PROJECTS, "tag": TAGS, "user": 2440, "key": 5000}
DAYS = 28  # slices of the month, each filled in one transaction


def place(k: int) -> dict[str, str]:
    """Where key number `k` is. `_RECORDS` does the same in SQL."""
    names = {"org": f"o{k % ORGS}", "team": f"t{k % TEAMS}", "project": f"p{k % PROJECTS}"}
    return names | {"user": f"u{k % USERS}", "tag": f"g{k % TAGS}", "key": f"k_{10**15 + k}"}


_RECORDS = """
{numbers}
INSERT INTO llmflow_usage (
  request_id, ts, org, team, project, key_id, owner, model, pool, upstream, tags,
  prompt_tokens, completion_tokens, cached_tokens, input_price_nano, output_price_nano, cached_price_nano,
  cost_nano, latency_ms, status, priority, borrowing, stream, estimated)
SELECT 'llmf-seeded00' || (1000000000000000 + n), {ts},
  'o' || (k % {ORGS}), 't' || (k % {TEAMS}), 'p' || (k % {PROJECTS}), 'k_' || (1000000000000000 + k),
  'u' || (k % {USERS}), 'm' || (n % {MODELS}), 'p', 'http://127.0.0.1:8000', {tags},
  1000, 200, 0, 20000000, 200000000, 0, 60000, 900, 200, 0, false, true, false
FROM (SELECT n, n * 7919 % {KEYS} AS k, :start + (n - :first) * :step AS micro FROM numbers) AS generated
"""
_DIALECTS = {
    "sqlite": {
        "numbers": "WITH RECURSIVE numbers(n) AS "
        "(SELECT :first UNION ALL SELECT n + 1 FROM numbers WHERE n < :last)",
        "ts": "micro",
        "tags": f"json_array('g' || (k % {TAGS}))",
    },
    "postgresql": {
        "numbers": "WITH numbers(n) AS (SELECT generate_series(CAST(:first AS bigint), :last))",
        "ts": "to_timestamp(micro / 1e6)",
        "tags": f"ARRAY['g' || (k % {TAGS})]",
    },
}


def site(engine: Engine, now: float) -> None:
    places = [place(k) for k in range(KEYS)]
    live = {"created_at": now, "disabled": False}
    key = {
        "name": "",
        "rpm": 0,
        "tpm": 0,
        "max_inflight": 0,
        "created_at": now,
        "revoked": False,
        "models": (),
    }
    amounts = {"model": "", "max_cost": 1e6, "soft_limit": 9e5, "temp_increase": 0, "alert_to": ()}
    tables = {
        schema.orgs: [{"name": p["org"], **live} for p in places[:ORGS]],
        schema.teams: [{"name": p["team"], "org": p["org"], **live} for p in places[:TEAMS]],
        schema.projects: [{"name": p["project"], "team": p["team"], **live} for p in places[:PROJECTS]],
        schema.users: [{"name": p["user"], **live} for p in places[:USERS]],
        schema.keys: [
            {"id": p["key"], "hash": hashlib.sha256(p["key"].encode()).digest(), "tags": (p["tag"],), **key}
            | {"team": p["team"], "project": p["project"], "owner": p["user"]}
            for p in places
        ],
        schema.budgets: [
            {"kind": kind, "name": f"{p['team']}/{p[kind]}" if kind == "project" else p[kind], **amounts}
            | {"period": ("month", "week", "day")[n % 3]}
            for kind, count in BUDGETS.items()
            for n, p in enumerate(places[:count])
        ],
    }
    with engine.begin() as connection:
        for table, rows in tables.items():
            connection.execute(table.insert(), rows)


def month(engine: Engine, numbers: range, start: float, end: float) -> None:
    """Spreads records evenly over the period, the keys and the models."""
    dialect = engine.dialect.name
    sizes = {name: value for name, value in globals().items() if name.isupper()}
    insert = text(_RECORDS.format(**_DIALECTS[dialect], **sizes))
    step, size = int((end - start) * 1e6) // len(numbers), -(-len(numbers) // DAYS)
    for offset in range(0, len(numbers), size):
        part = numbers[offset : offset + size]
        with engine.begin() as connection:
            if dialect == "postgresql":
                connection.execute(text("SET LOCAL statement_timeout = 0; SET LOCAL work_mem = '256MB'"))
            else:
                connection.execute(text("PRAGMA cache_size = -500000"))
            after = connection.scalar(text("SELECT coalesce(max(id), 0) FROM llmflow_usage"))
            edges = {
                "first": part[0],
                "last": part[-1],
                "start": int(start * 1e6) + offset * step,
                "step": step,
            }
            connection.execute(insert, edges)
            for roll_up in totals.roll_ups(dialect):
                connection.execute(roll_up, {"after": after})
    if dialect == "postgresql":
        with engine.begin() as connection:
            connection.execute(text("SET LOCAL statement_timeout = 0; ANALYZE"))  # as autovacuum would have


def batch(now: float) -> list[Record]:
    """256 records, each of a different key: the most work that a batch can be."""
    return [
        Record(
            request_id="llmf-" + os.urandom(12).hex(),
            ended_at=now,
            **{name: p[name] for name in ("org", "team", "project")},
            key_id=p["key"],
            owner=p["user"],
            tags=(p["tag"],),
            model="m0",
            pool="p",
            upstream="http://127.0.0.1:8000",
            tokens=Tokens(1000, 200),
            prices=Prices(20_000_000, 200_000_000),
            cost=60_000,
            estimated=False,
            status=200,
            latency_ms=900,
            priority=0,
            borrowing=False,
            stream=True,
        )
        for p in map(place, random.sample(range(KEYS), 256))
    ]
