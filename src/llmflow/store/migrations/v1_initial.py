"""The tenancy tree, users, keys, budgets, usage records and their running sums."""

from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

if TYPE_CHECKING:
    from alembic.operations import Operations

# Text sorts byte by byte, as in SQLite, whatever the server's locale.
_TEXT = sa.Text(collation="C").with_variant(sa.Text, "sqlite")
_INSTANT = sa.DateTime(timezone=True).with_variant(sa.BigInteger, "sqlite")
_TAGS = sa.ARRAY(sa.Text(collation="C")).with_variant(sa.Text, "sqlite")


def upgrade(op: "Operations") -> None:
    op.bulk_insert(
        op.create_table("llmflow_schema_version", *_required(sa.Integer, "version")), [{"version": 0}]
    )
    _tenancy(op)
    _administration(op)
    _budgets(op)
    _usage(op)
    _sums(op)
    _lending(op)


def _tenancy(op: "Operations") -> None:
    op.create_table(
        "llmflow_orgs",
        sa.Column("name", _TEXT, primary_key=True),
        *_required(_INSTANT, "created_at"),
        *_required(sa.Boolean, "disabled"),
    )
    op.create_table(
        "llmflow_teams",
        sa.Column("name", _TEXT, primary_key=True),
        sa.Column("org", _TEXT, sa.ForeignKey("llmflow_orgs.name"), nullable=False),
        *_required(_INSTANT, "created_at"),
        *_required(sa.Boolean, "disabled"),
    )
    op.create_table(
        "llmflow_projects",
        sa.Column("team", _TEXT, sa.ForeignKey("llmflow_teams.name"), primary_key=True),
        sa.Column("name", _TEXT, primary_key=True),
        *_required(_INSTANT, "created_at"),
        *_required(sa.Boolean, "disabled"),
    )
    op.create_table(
        "llmflow_keys",
        sa.Column("id", _TEXT, primary_key=True),
        sa.Column("hash", sa.LargeBinary, nullable=False, unique=True),
        sa.Column("team", _TEXT, sa.ForeignKey("llmflow_teams.name"), nullable=False),
        *_required(_TEXT, "project", "owner", "obtained_by", "name"),
        *_required(_TAGS, "tags"),
        *_required(sa.BigInteger, "rpm", "tpm", "max_inflight"),
        *_required(_INSTANT, "created_at"),
        *_required(sa.Boolean, "revoked"),
        *_required(_TAGS, "models"),
        sa.Column("expires_at", _INSTANT),
        sa.Column("last_used_at", _INSTANT),
        sa.Column("previous_hash", sa.LargeBinary, unique=True),
        sa.Column("previous_expires_at", _INSTANT),
    )
    op.create_index("llmflow_keys_by_team", "llmflow_keys", ["team"])
    op.create_index("llmflow_keys_by_owner", "llmflow_keys", ["owner"])


def _administration(op: "Operations") -> None:
    op.create_table(
        "llmflow_team_models",
        sa.Column("team", _TEXT, sa.ForeignKey("llmflow_teams.name"), primary_key=True),
        sa.Column("model", _TEXT, primary_key=True),
    )
    op.create_table(
        "llmflow_team_ceilings",
        sa.Column("team", _TEXT, sa.ForeignKey("llmflow_teams.name"), primary_key=True),
        *_required(sa.BigInteger, "rpm", "tpm", "max_inflight", "max_keys"),
        *_required(_TAGS, "tags"),
    )
    op.create_table(
        "llmflow_raised_weights",
        sa.Column("team", _TEXT, sa.ForeignKey("llmflow_teams.name"), primary_key=True),
        *_required(sa.Double, "weight"),
        *_required(_INSTANT, "expires_at"),
    )
    op.create_table(
        "llmflow_users",
        sa.Column("name", _TEXT, primary_key=True),
        *_required(_INSTANT, "created_at"),
        *_required(sa.Boolean, "disabled"),
    )
    op.create_table(
        "llmflow_user_tokens",
        sa.Column("id", _TEXT, primary_key=True),
        sa.Column("hash", sa.LargeBinary, nullable=False, unique=True),
        sa.Column("username", _TEXT, sa.ForeignKey("llmflow_users.name"), nullable=False),
        *_required(_INSTANT, "created_at"),
        *_required(sa.Boolean, "revoked"),
    )
    op.create_index("llmflow_user_tokens_by_user", "llmflow_user_tokens", ["username"])
    op.create_table(
        "llmflow_bindings",
        sa.Column("username", _TEXT, sa.ForeignKey("llmflow_users.name"), primary_key=True),
        *(sa.Column(name, _TEXT, primary_key=True) for name in ("role", "org", "team")),
    )
    op.create_table(
        "llmflow_audit",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        *_required(_INSTANT, "ts"),
        *_required(_TEXT, "actor", "action", "target", "org", "team", "owner", "details"),
    )


def _budgets(op: "Operations") -> None:
    op.create_table(
        "llmflow_budget_limits",
        *(sa.Column(name, _TEXT, primary_key=True) for name in ("kind", "name", "model", "period")),
        *_required(sa.Double, "max_cost", "soft_limit", "temp_increase"),
        sa.Column("temp_expiry", _INSTANT),
        *_required(_TAGS, "alert_to"),
        sa.Column("soft_alerted", _INSTANT),
    )
    op.create_table(
        "llmflow_alert_outbox",
        sa.Column("id", _TEXT, primary_key=True),
        sa.Column("channel", _TEXT, primary_key=True),
        *_required(_TEXT, "payload"),
        *_required(_TAGS, "recipients"),
        *_required(_INSTANT, "created_at", "due_at"),
        *_required(sa.Integer, "attempts"),
    )


def _usage(op: "Operations") -> None:
    op.create_table(
        "llmflow_usage",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("request_id", _TEXT, nullable=False, unique=True),
        *_required(_INSTANT, "ts"),
        *_required(_TEXT, "org", "team", "project", "key_id", "owner", "model", "pool", "upstream"),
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
        "llmflow_daily_by_project": _required(_TEXT, *by_project),
        "llmflow_daily_by_key": _required(_TEXT, "owner", *by_project, "key_id") + _required(_TAGS, "tags"),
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
        "llmflow_period_totals",
        *_required(_TEXT, "period"),
        *_required(sa.Integer, "first_day"),
        *_required(_TEXT, "kind", "name", "model"),
        *_required(sa.BigInteger, "cost_nano"),
        sa.PrimaryKeyConstraint("period", "first_day", "kind", "name", "model"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "llmflow_past_usage",
        sa.Column("team", _TEXT, primary_key=True),
        sa.Column("pool", _TEXT, primary_key=True),
        sa.Column("org", _TEXT, primary_key=True),
        *_required(sa.Double, "cost_nano", "tokens"),
        *_required(_INSTANT, "decayed_to"),
    )


def _lending(op: "Operations") -> None:
    op.create_table(
        "llmflow_lending",
        *_required(sa.Integer, "day"),
        *_required(_TEXT, "sheet", "pool", "org"),
        *_required(sa.Double, "reserved", "used", "lent", "borrowed", "spare"),
        *_required(sa.BigInteger, "owner_requests", "owner_prompt", "owner_gave_up"),
        *_required(sa.Double, "owner_seconds", "owner_longest"),
        *_required(sa.BigInteger, "queued_requests", "queued_prompt", "queued_gave_up"),
        *_required(sa.Double, "queued_seconds", "queued_longest"),
        sa.PrimaryKeyConstraint("day", "sheet", "pool", "org"),
        sqlite_with_rowid=False,
    )


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]
