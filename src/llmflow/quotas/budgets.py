"""Budgets with their spend, and whether they allow a request."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from llmflow.errors import Refusal
from llmflow.tenancy.keys import Key
from llmflow.usage.budget import Budget, Scope, Spending, nano, period_around
from llmflow.usage.record import Record
from llmflow.usage.times import rfc3339


class Account(Struct, gc=False):
    """A budget's running count, which starts again by the clock when its period ends."""

    budget: Budget
    period_start: float
    period_end: float
    spent: int
    least_limit: int  # without any temporary increase: under it, there is nothing more to work out

    def roll(self, now: float) -> None:
        if now >= self.period_end:
            self.period_start, self.period_end = period_around(self.budget.period, now)
            self.spent = 0

    def spending(self, now: float) -> Spending:
        self.roll(now)
        return Spending(self.budget, self.period_start, self.period_end, self.spent)


Accounts = dict[Scope, tuple[Account, ...]]


def open_accounts(spendings: Iterable[Spending]) -> Accounts:
    accounts: Accounts = {}
    for each in spendings:
        budget = each.budget
        account = Account(budget, each.period_start, each.period_end, each.spent, nano(budget.max_cost))
        scope = (budget.kind, budget.name)
        accounts[scope] = (*accounts.get(scope, ()), account)
    return accounts


def scopes_of(payer: Key | Record, key_id: str, tags: Iterable[str]) -> list[Scope]:
    """All that a request falls under, the widest first."""
    scopes = [("org", payer.org), ("team", payer.team)]
    if payer.project:
        scopes.append(("project", f"{payer.team}/{payer.project}"))
    if payer.owner:
        scopes.append(("user", payer.owner))
    scopes.append(("key", key_id))
    for tag in tags:
        scopes.append(("tag", tag))
    return scopes


class Ledger:
    def __init__(self) -> None:
        self._accounts: Accounts = {}

    def replace(self, stored: Accounts, unstored: Iterable[Record], only: Scope | None = None) -> None:
        """Take up a reading of the store, of all scopes or of one, and the records that it lacks."""
        for record in unstored:
            _charge(stored, record)
        if only is None:
            self._accounts = stored
        else:
            self._accounts.pop(only, None)
            self._accounts.update(stored)

    def charge(self, record: Record) -> None:
        if self._accounts:
            _charge(self._accounts, record)

    def check(self, key: Key, tags: Iterable[str], model: str, now: float) -> None:
        """Refuse if a budget is exhausted. Of several, the one that resets last gives the true wait."""
        if not self._accounts:
            return
        worst = None
        for scope in scopes_of(key, key.id, tags):
            for account in self._accounts.get(scope, ()):
                if account.spent >= account.least_limit and account.budget.model in ("", model):
                    account.roll(now)
                    exhausted = account.spent >= account.budget.limit(now)
                    if exhausted and (worst is None or account.period_end > worst.period_end):
                        worst = account
        if worst is not None:
            raise _exhausted(worst, now)

    def spendings(self, now: float, scopes: Iterable[Scope] | None = None) -> Iterator[Spending]:
        for scope in self._accounts if scopes is None else scopes:
            for account in self._accounts.get(scope, ()):
                yield account.spending(now)


def _charge(accounts: Accounts, record: Record) -> None:
    """To the period in which the request ended, which is the rule of reports too."""
    for scope in scopes_of(record, record.key_id, record.tags):
        for account in accounts.get(scope, ()):
            if account.budget.model in ("", record.model):
                account.roll(record.ended_at)
                if record.ended_at >= account.period_start:
                    account.spent += record.cost


def _exhausted(account: Account, now: float) -> Refusal:
    resets = rfc3339(account.period_end)
    return Refusal(
        429,
        f"budget exhausted for this period ({account.budget}); it resets at {resets}",
        kind="insufficient_quota",
        retry_after=account.period_end - now,
        # OpenAI's SDKs ignore a long Retry-After and try again at once, unless they are told not to.
        headers=b"X-Llmflow-Budget-Reset: %b\r\nx-should-retry: false\r\n" % resets.encode(),
    )
