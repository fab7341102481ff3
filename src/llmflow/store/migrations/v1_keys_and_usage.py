"""The tenancy tree, keys, usage records and their running sums."""

from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

if TYPE_CHECKING:
    from alembic.operations import Operations

_INSTANT = sa.DateTime(timezone=True).with_variant(sa.BigInteger, "sqlite")
_TAGS = sa.ARRAY(sa.Text).with_variant(sa.Text, "sqlite")


def upgrade(op: "Operations") -> None:
    op.bulk_insert(
        op.create_table("llmflow_schema_version", *_required(sa.Integer, "version")), [{"version": 0}]
    )
    _tenancy(op)
    _usage(op)
    _sums(op)


def _tenancy(op: "Operations") -> None:
    op.create_table(
        "llmflow_orgs",
        sa.Column("name", sa.Text, primary_key=True),
        *_required(_INSTANT, "created_at"),
        *_required(sa.Boolean, "disabled"),
    )
    op.create_table(
        "llmflow_teams",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("org", sa.Text, sa.ForeignKey("llmflow_orgs.name"), nullable=False),
        *_required(_INSTANT, "created_at"),
        *_required(sa.Boolean, "disabled"),
    )
    op.create_table(
        "llmflow_projects",
        sa.Column("team", sa.Text, sa.ForeignKey("llmflow_teams.name"), primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        *_required(_INSTANT, "created_at"),
        *_required(sa.Boolean, "disabled"),
    )
    op.create_table(
        "llmflow_keys",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("hash", sa.LargeBinary, nullable=False, unique=True),
        sa.Column("team", sa.Text, sa.ForeignKey("llmflow_teams.name"), nullable=False),
        *_required(sa.Text, "project", "owner", "name"),
        *_required(_TAGS, "tags"),
        *_required(sa.BigInteger, "rpm", "tpm", "max_inflight"),
        *_required(_INSTANT, "created_at"),
        *_required(sa.Boolean, "revoked"),
    )
    op.create_index("llmflow_keys_by_team", "llmflow_keys", ["team"])


def _usage(op: "Operations") -> None:
    op.create_table(
        "llmflow_usage",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("request_id", sa.Text, nullable=False, unique=True),
        *_required(_INSTANT, "ts"),
        *_required(sa.Text, "org", "team", "project", "key_id", "owner", "model", "pool", "upstream"),
        *_required(_TAGS, "tags"),
        *_required(sa.BigInteger, "prompt_tokens", "completion_tokens", "cached_tokens"),
        *_required(sa.BigInteger, "input_price_nano", "output_price_nano", "cached_price_nano", "cost_nano"),
        *_required(sa.BigInteger, "latency_ms"),
        *_required(sa.Integer, "status", "priority"),
        *_required(sa.Boolean, "borrowing", "stream", "estimated"),
        sa.CheckConstraint(
            f"prompt_tokens <= {10**12} AND completion_tokens <= {10**12} AND cached_tokens <= {10**12}"
            f" AND cost_nano <= {10**15}",
            name="llmflow_usage_is_plausible",
        ),
    )
    op.create_index("llmflow_usage_by_time", "llmflow_usage", ["ts"])


def _sums(op: "Operations") -> None:
    by_project = ("org", "team", "project", "model", "pool")
    for name, dimensions in {
        "llmflow_daily_by_project": _required(sa.Text, *by_project),
        "llmflow_daily_by_key": _required(sa.Text, *by_project, "key_id", "owner") + _required(_TAGS, "tags"),
    }.items():
        op.create_table(
            name,
            *_required(sa.Integer, "day"),
            *dimensions,
            *_required(sa.BigInteger, "requests", "prompt_tokens", "completion_tokens", "cached_tokens"),
            *_required(sa.BigInteger, "cost_nano", "estimated_requests"),
            sa.PrimaryKeyConstraint("day", *(column.name for column in dimensions)),
            sqlite_with_rowid=False,
        )
    op.create_table(
        "llmflow_past_usage",
        sa.Column("pool", sa.Text, primary_key=True),
        sa.Column("org", sa.Text, primary_key=True),
        *_required(sa.Double, "cost_nano", "tokens"),
        *_required(_INSTANT, "decayed_to"),
    )


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]
