"""Spend by scope, kept per day as records are stored. Reading a budget's spend never touches a record."""

from typing import Any, get_args

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Executable,
    Select,
    bindparam,
    case,
    cast,
    func,
    literal,
    select,
    true,
    union_all,
)
from sqlalchemy.dialects import postgresql, sqlite

from llmflow.store.columns import DAY, UtcDay
from llmflow.store.schema import budgets, daily_by_scope, usage
from llmflow.usage.budget import Budget, Period, Scope, Spending, period_around

_PERIODS: tuple[Period, ...] = get_args(Period)
_BUDGET = [budgets.c[name] for name in Budget.__struct_fields__]
_COST = cast(func.coalesce(func.sum(daily_by_scope.c.cost_nano), 0), BigInteger)


def roll_up(dialect: str) -> Executable:
    """Adds the records with an id above the parameter `after` to every scope that they fall under."""
    if dialect == "sqlite":
        tags = func.json_each(usage.c.tags).table_valued("value")
    else:
        tags = func.unnest(usage.c.tags).table_valued("value").render_derived()
    scopes = union_all(
        _fresh("org", usage.c.org),
        _fresh("team", usage.c.team),
        _fresh("project", usage.c.team + "/" + usage.c.project).where(usage.c.project != ""),
        _fresh("user", usage.c.owner).where(usage.c.owner != ""),
        _fresh("key", usage.c.key_id),
        _fresh("tag", tags.c.value).join_from(usage, tags, true()),
    ).subquery()
    groups = [scopes.c[name] for name in ("day", "kind", "name", "model")]
    sums = (
        select(*groups, cast(func.sum(scopes.c.cost), BigInteger)).where(scopes.c.cost > 0).group_by(*groups)
    )
    insert = sqlite.insert(daily_by_scope) if dialect == "sqlite" else postgresql.insert(daily_by_scope)
    return insert.from_select(list(daily_by_scope.c), sums).on_conflict_do_update(
        index_elements=list(daily_by_scope.primary_key),
        set_={"cost_nano": daily_by_scope.c.cost_nano + insert.excluded.cost_nano},
    )


def _fresh(kind: str, name: ColumnElement[Any]) -> Select[int, str, Any, Any, Any]:
    return select(
        UtcDay(usage.c.ts).label("day"),
        literal(kind).label("kind"),
        name.label("name"),
        usage.c.model,
        usage.c.cost_nano.label("cost"),
    ).where(usage.c.id > bindparam("after"))


def spendings(connection: Connection, now: float, only: Scope | None = None) -> list[Spending]:
    """The budgets, of all scopes or of one, each with the stored spend of its current period."""
    periods = {period: period_around(period, now) for period in _PERIODS}
    first_day, end_day = (
        case({period: int(edges[side] // DAY) for period, edges in periods.items()}, value=budgets.c.period)
        for side in (0, 1)
    )
    spent = select(_COST).where(
        daily_by_scope.c.kind == budgets.c.kind,
        daily_by_scope.c.name == budgets.c.name,
        daily_by_scope.c.day >= first_day,
        daily_by_scope.c.day < end_day,
        (budgets.c.model == "") | (budgets.c.model == daily_by_scope.c.model),
    )
    query = select(spent.scalar_subquery(), *_BUDGET)
    if only is not None:
        query = query.where(budgets.c.kind == only[0], budgets.c.name == only[1])
    found = []
    for cost, *fields in connection.execute(query):
        budget = Budget(**dict(zip(Budget.__struct_fields__, fields, strict=True)))
        found.append(Spending(budget, *periods[budget.period], cost))
    return found


def spent_by_period(connection: Connection, scope: Scope, now: float) -> dict[Period, int]:
    """Nano-GPU-hours, whether or not the scope has a budget."""
    spent = {}
    for period in _PERIODS:
        start, end = period_around(period, now)
        query = select(_COST).where(
            daily_by_scope.c.kind == scope[0],
            daily_by_scope.c.name == scope[1],
            daily_by_scope.c.day >= int(start // DAY),
            daily_by_scope.c.day < int(end // DAY),
        )
        spent[period] = connection.execute(query).scalar_one()
    return spent
