"""The tables as they are today. A change here needs a step in `migrations`.

Tables and columns that v0.2.0 also has keep its names, and its rule that absent text is ''.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    Table,
    Text,
)

from llmflow.store.columns import Instant, Tags

# What totals and reports add up.
FIGURES = (
    "requests",
    "prompt_tokens",
    "completion_tokens",
    "cached_tokens",
    "cost_nano",
    "estimated_requests",
)

metadata = MetaData()


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _daily_totals(name: str, *dimensions: Column[Any]) -> Table:
    return Table(
        name,
        metadata,
        *_required(Integer, "day"),
        *dimensions,
        *_required(BigInteger, *FIGURES),
        PrimaryKeyConstraint("day", *(column.name for column in dimensions)),
        sqlite_with_rowid=False,  # rows lie in the order of their days, so a month is read in one sweep
    )


schema_version = Table("llmflow_schema_version", metadata, *_required(Integer, "version"))

orgs = Table(
    "llmflow_orgs",
    metadata,
    Column("name", Text, primary_key=True),
    *_required(Instant, "created_at"),
    *_required(Boolean, "disabled"),
)

teams = Table(
    "llmflow_teams",
    metadata,
    Column("name", Text, primary_key=True),
    Column("org", Text, ForeignKey(orgs.c.name), nullable=False),
    *_required(Instant, "created_at"),
    *_required(Boolean, "disabled"),
)

projects = Table(
    "llmflow_projects",
    metadata,
    Column("team", Text, ForeignKey(teams.c.name), primary_key=True),
    Column("name", Text, primary_key=True),
    *_required(Instant, "created_at"),
    *_required(Boolean, "disabled"),
)

keys = Table(
    "llmflow_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("hash", LargeBinary, nullable=False, unique=True),
    Column("team", Text, ForeignKey(teams.c.name), nullable=False),
    *_required(Text, "project", "owner", "name"),
    *_required(Tags, "tags"),
    *_required(BigInteger, "rpm", "tpm", "max_inflight"),
    *_required(Instant, "created_at"),
    *_required(Boolean, "revoked"),
    Index("llmflow_keys_by_team", "team"),
)

# No foreign keys: a record is history, and stays true whatever becomes of its key or its team.
usage = Table(
    "llmflow_usage",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("request_id", Text, nullable=False, unique=True),
    *_required(Instant, "ts"),
    *_required(Text, "org", "team", "project", "key_id", "owner", "model", "pool", "upstream"),
    *_required(Tags, "tags"),
    *_required(BigInteger, "prompt_tokens", "completion_tokens", "cached_tokens"),
    *_required(BigInteger, "input_price_nano", "output_price_nano", "cached_price_nano", "cost_nano"),
    *_required(BigInteger, "latency_ms"),
    *_required(Integer, "status", "priority"),
    *_required(Boolean, "borrowing", "stream", "estimated"),
    # One absurd figure must not overflow the 64-bit sums that it would share with honest ones.
    CheckConstraint(
        f"prompt_tokens <= {10**12} AND completion_tokens <= {10**12} AND cached_tokens <= {10**12}"
        f" AND cost_nano <= {10**15}",
        name="llmflow_usage_is_plausible",
    ),
    Index("llmflow_usage_by_time", "ts"),
)

# Two grains, the coarser first: with many keys, a day has nearly as many rows by key as it has records.
DAILY_TOTALS = (
    _daily_totals("llmflow_daily_by_project", *_required(Text, "org", "team", "project", "model", "pool")),
    _daily_totals(
        "llmflow_daily_by_key",
        *_required(Text, "org", "team", "project", "model", "pool", "key_id", "owner"),
        *_required(Tags, "tags"),
    ),
)

past_usage = Table(
    "llmflow_past_usage",
    metadata,
    Column("pool", Text, primary_key=True),
    Column("org", Text, primary_key=True),
    *_required(Double, "cost_nano", "tokens"),
    *_required(Instant, "decayed_to"),
)
