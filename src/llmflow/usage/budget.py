"""A cap on the GPU-hours of one scope, per period of the UTC calendar."""

import calendar
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from llmflow.usage.cost import NANO

DAY = 86_400

BudgetKind = Literal["org", "team", "project", "key", "user", "tag"]
Period = Literal["day", "week", "month"]
Scope = tuple[str, str]  # a kind and a name; a project's name is `team/project`, and a key's is its id


class Budget(Struct, frozen=True, gc=False, kw_only=True):
    """Amounts are GPU-hours, as they were given. Times are Unix seconds."""

    kind: BudgetKind
    name: str
    model: str = ""  # empty for all models
    period: Period
    max_cost: float
    soft_limit: float = 0.0  # 0 for none
    temp_increase: float = 0.0
    temp_expiry: float | None = None
    alert_to: tuple[str, ...] = ()  # mail addresses, besides those of the configuration
    soft_alerted: float | None = None  # the start of the period that was last alerted

    def limit(self, now: float) -> int:
        """Nano-GPU-hours, with the temporary increase while that lasts."""
        increased = self.temp_expiry is not None and now < self.temp_expiry
        return nano(self.max_cost) + (nano(self.temp_increase) if increased else 0)

    def __str__(self) -> str:
        return f"{self.kind} {self.name}" + (f", model {self.model}" if self.model else "")


class Spending(Struct, frozen=True, gc=False):
    """What has been spent under a budget in one period."""

    budget: Budget
    period_start: float
    period_end: float
    spent: int  # nano-GPU-hours
    held: int = 0  # by this gateway's requests in flight


def nano(gpu_hours: float) -> int:
    """By way of the decimal that was written, so that 0.1 is exactly 100,000,000."""
    return round(Decimal(repr(gpu_hours)) * NANO)


def period_around(period: Period, now: float) -> tuple[float, float]:
    """When it starts and when the next one does. Weeks start on Monday."""
    midnight, today = now // DAY * DAY, datetime.fromtimestamp(now // DAY * DAY, UTC)
    if period == "day":
        return midnight, midnight + DAY
    if period == "week":
        start = midnight - today.weekday() * DAY
        return start, start + 7 * DAY
    start = midnight - (today.day - 1) * DAY
    return start, start + calendar.monthrange(today.year, today.month)[1] * DAY
