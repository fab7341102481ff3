"""The running count of every budget, and the holds that keep concurrent requests from overspending one.

A request's cost is known only when it ends. So before it is sent, the most that it could cost is *held* on
each budget that covers it, and the hold is given back when the true cost is charged.

Example: a budget has 10 GPU-hours left. Three requests that could cost 4 each are sent, since each finds
spent plus held under the limit. A fourth waits until one of them ends, and is refused only if the budget is
then really spent.

Invariant: an account's `held` is the sum of the holds that it covers. A hold is taken only while spent plus
held is under every limit, so no budget is overshot by more than one request.

A grant has an account that never starts a new period. Outside its span it refuses requests, unless another
grant on the same scope is running and covers them.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter

from msgspec import Struct
from msgspec.structs import replace

from llmflow.domain.budgets import (
    Budget,
    BudgetScope,
    Spending,
    each_member,
    inherited_by,
    period_around,
    to_nano,
)
from llmflow.domain.records import Record
from llmflow.domain.times import rfc3339
from llmflow.errors import ApiError

MAX_PAYERS = 50_000  # the most payers whose accounts `AccountsByPayer` caches

# All that decides which budgets cover a request: its org, team, project, owner, key's id, tags and model.
Payer = tuple[str, str, str, str, str, tuple[str, ...], str]
payer_of = attrgetter("org", "team", "project", "owner", "key_id", "tags", "model")


class OverBudget(ApiError):
    """The refusal by a budget that is spent, or by a grant that is not running."""

    budget: Budget


@dataclass(slots=True, eq=False)
class BudgetAccount:
    """One budget's spend in its current period, in nano-GPU-hours."""

    budget: Budget
    period_start: float
    period_end: float
    spent: int
    # Below this, a request needs no further check. It is the limit without any temporary increase, or minus
    # infinity for a grant, whose dates always need checking.
    least_limit: float
    held: int = 0  # This outlasts a period, since a request counts in the period in which it ends.

    def roll(self, now: float) -> bool:
        """Start a new period if the current one is over, and return whether one has been started."""
        if now < self.period_end or self.budget.period == "grant":
            return False
        self.period_start, self.period_end = period_around(self.budget.period, now)
        self.spent = 0
        return True

    def is_running(self, now: float) -> bool:
        return self.budget.period != "grant" or self.period_start <= now < self.period_end

    def spending(self) -> Spending:
        return Spending(self.budget, self.period_start, self.period_end, self.spent, self.held)


Accounts = dict[BudgetScope, tuple[BudgetAccount, ...]]


def open_accounts(spendings: Iterable[Spending]) -> Accounts:
    """Open an account for each budget. Members' own budgets must come before those that they inherit."""
    accounts: Accounts = {}
    for each in spendings:
        _open(accounts, each)
    return accounts


def _open(accounts: Accounts, spending: Spending) -> None:
    budget = spending.budget
    others = accounts.get(scope := (budget.kind, budget.name), ())
    if not (budget.inherited and any(budget.competes_with(other.budget) for other in others)):
        least = -math.inf if budget.period == "grant" else to_nano(budget.max_cost)
        account = BudgetAccount(budget, spending.period_start, spending.period_end, spending.spent, least)
        accounts[scope] = (*others, account)


def _accounts_on(accounts: Accounts, scope: BudgetScope) -> tuple[BudgetAccount, ...]:
    """Return a scope's accounts. A member who has spent nothing yet gets their inherited accounts here."""
    if scope[0] == "member":
        team, _, member = scope[1].partition("/")
        for shared in accounts.get(each_member(team), ()):
            _open(accounts, replace(shared.spending(), budget=inherited_by(shared.budget, member)))
    return accounts.get(scope, ())


def scopes_of(
    org: str, team: str, project: str, owner: str, key_id: str, tags: Iterable[str]
) -> list[BudgetScope]:
    """List every scope that a request falls under, the widest first."""
    scopes = [("org", org), ("team", team)]
    if project:
        scopes.append(("project", f"{team}/{project}"))
    if owner:
        scopes += ("user", owner), ("member", f"{team}/{owner}")
    return [*scopes, ("key", key_id), *(("tag", tag) for tag in tags)]


class AccountsByPayer(dict[Payer, list[BudgetAccount]]):
    """The accounts that cover each payer. They are found once, since a request needs them four times."""

    def __init__(self, accounts: Accounts, renamed: Mapping[str, str]) -> None:
        self._accounts = accounts
        self._renamed = renamed  # A request that began before its team's rename has the former name.

    def __missing__(self, payer: Payer) -> list[BudgetAccount]:
        if len(self) >= MAX_PAYERS:
            self.clear()
        org, team, project, owner, key_id, tags, model = payer
        self[payer] = found = [
            account
            for scope in scopes_of(org, self._renamed.get(team, team), project, owner, key_id, tags)
            for account in _accounts_on(self._accounts, scope)
            if account.budget.model in ("", model)
        ]
        return found

    def charge(self, payer: Payer, cost: int, ended_at: float) -> None:
        """Charge the period in which the request ended, as reports do."""
        for account in self[payer]:
            if ended_at >= account.period_end and not account.roll(ended_at):
                continue
            if ended_at >= account.period_start:
                account.spent += cost


class Ledger:
    """Every budget's account, and every hold that is taken. `time` gives the Unix time."""

    def __init__(self, time: Callable[[], float]) -> None:
        self.time = time
        self.accounts: Accounts = {}
        self.by_payer = AccountsByPayer(self.accounts, {})
        self.holds: set[Hold] = set()  # even those under no budget, since a new budget counts work in flight

    def replace(
        self,
        stored: Accounts,
        unstored: Iterable[Record],
        only: BudgetScope | None = None,
        renamed: Mapping[str, str] | None = None,
    ) -> None:
        """Adopt a reading of the store, of all scopes or of one, and add the records that the store lacks.

        `only` cannot be a member's scope. `renamed` gives teams' current names by their former names.
        """
        by_payer = AccountsByPayer(stored, renamed or {})
        for record in unstored:
            by_payer.charge(payer_of(record), record.cost, record.ended_at)
        for hold in self.holds:
            for account in by_payer[hold.payer]:
                account.held += hold.nano
        if only is None:
            self.accounts, self.by_payer = stored, by_payer
        else:
            self.accounts.pop(only, None)
            self.accounts.update(stored)
            self.by_payer.clear()

    def charge(self, record: Record) -> None:
        self.by_payer.charge(payer_of(record), record.cost, record.ended_at)

    def spendings(self, now: float, scopes: Iterable[BudgetScope] | None = None) -> Iterator[Spending]:
        for scope in self.accounts if scopes is None else scopes:
            for account in _accounts_on(self.accounts, scope):
                account.roll(now)
                yield account.spending()


class Hold(Struct, eq=False):
    """An amount to set aside on all of a payer's budgets. Do not change `nano` in a taken hold."""

    ledger: Ledger
    payer: Payer
    nano: int

    def blocking_budget(self) -> ApiError | str | None:
        """Return a refusal if a budget is spent, else the name of a budget whose rest is held, or None."""
        accounts = self.ledger.by_payer[self.payer]
        for account in accounts:
            if account.spent + account.held >= account.least_limit:
                return _blocking(accounts, self.nano, self.ledger.time())
        return None

    def take(self) -> None:
        """Set the amount aside. A second call, as when a request moves to another engine, does nothing."""
        ledger, nano = self.ledger, self.nano
        if self not in ledger.holds:
            ledger.holds.add(self)
            for account in ledger.by_payer[self.payer]:
                account.held += nano

    def give_back(self) -> None:
        ledger, nano = self.ledger, self.nano
        if self in ledger.holds:
            ledger.holds.remove(self)
            for account in ledger.by_payer[self.payer]:
                account.held -= nano


def _blocking(accounts: Sequence[BudgetAccount], nano: int, now: float) -> ApiError | str | None:
    refusals: list[tuple[float, str, Budget]] = []  # each with the time at which it ends
    all_held = None
    for account in accounts:
        account.roll(now)
        budget, limit = account.budget, account.budget.limit(now)
        if not account.is_running(now):
            grants = _grants_beside(budget, accounts)
            if account is grants[0] and not any(each.is_running(now) for each in grants):
                refusals.append((*_outside(grants, now), budget))
        elif account.spent >= limit:
            refusals.append((*_exhausted(account, accounts), budget))
        elif account.spent + account.held >= limit and nano:
            all_held = all_held or f"the budget of {budget}"
    # The refusal that lasts longest decides how long the client must wait.
    return _refusal(*max(refusals, key=itemgetter(0)), now) if refusals else all_held


def _grants_beside(grant: Budget, accounts: Sequence[BudgetAccount]) -> list[BudgetAccount]:
    """Return the accounts of the grants on this grant's scope."""
    alike = attrgetter("kind", "name", "period")
    return [each for each in accounts if alike(each.budget) == alike(grant)]


def _outside(grants: Sequence[BudgetAccount], now: float) -> tuple[float, str]:
    """Refuse a request at a time when none of its scope's grants is running."""
    if coming := [each.budget for each in grants if each.period_start > now]:
        first = min(coming, key=attrgetter("starts_at"))
        return first.starts_at, f"no grant is running ({first}); one starts at {rfc3339(first.starts_at)}"
    last = max((each.budget for each in grants), key=attrgetter("ends_at"))
    return math.inf, f"no grant is running ({last}); the last ended at {rfc3339(last.ends_at)}"


def _exhausted(account: BudgetAccount, accounts: Sequence[BudgetAccount]) -> tuple[float, str]:
    budget, end = account.budget, account.period_end
    if budget.period != "grant":
        return end, f"budget exhausted for this period ({budget}); it resets at {rfc3339(end)}"
    starts = (each.period_start for each in _grants_beside(budget, accounts) if each.period_end > end)
    until = max(end, min(starts, default=math.inf))
    then = "does not renew" if until == math.inf else f"another follows at {rfc3339(until)}"
    return until, f"grant exhausted ({budget}); it ends at {rfc3339(end)}, and {then}"


def _refusal(until: float, message: str, budget: Budget, now: float) -> ApiError:
    # OpenAI's SDKs ignore a long Retry-After and try again at once, unless they are told not to.
    headers, wait = b"x-should-retry: false\r\n", None
    if until != math.inf:
        headers, wait = b"X-Llmflow-Budget-Reset: %b\r\n%b" % (rfc3339(until).encode(), headers), until - now
    refusal = OverBudget(429, message, kind="insufficient_quota", retry_after=wait, headers=headers)
    refusal.budget = budget
    return refusal
