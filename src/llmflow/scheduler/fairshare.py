"""Slurm's Fair Tree for one pool: decayed usage, the ranks that follow, and the priorities sent to vLLM.

An organisation's level fairshare is its fraction of the shares divided by its fraction of the usage. The
highest level has rank 0, and equal levels share a rank. For example, with shares of 0.75 and 0.25 and equal
usage, the levels are 1.5 and 0.5, so the ranks are 0 and 1.

vLLM admits the lowest priority number first. A batch request adds 1 to each of these numbers:

    0                 a guaranteed request, or a within-share request that starts at once
    2                 a within-share request that has to wait
    10 + 10 * rank    a borrowing request

A *background* job, which is a line of the Batch API, comes after all of those, at 110 + rank.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from statistics import median_high

from llmflow.domain.cost import MILLION, NANO, decayed
from llmflow.domain.records import BATCH_PRIORITY

BORROWING = 10  # the best priority of a borrowing request
BACKGROUND = BATCH_PRIORITY  # the best priority of a background job
LAST_RANK = 9  # only for organisations without a share, so that they never tie with a shareholder
MAX_KEYS = 10_000  # that a team remembers; each person behind a front end counts as a key

# All usage in a pool is expressed as of one moment, so a charge touches only one account, and equal accounts
# stay equal. That moment is advanced before the weight of a new charge exceeds 2 to this power.
_REBASE_HALF_LIVES = 16


def within_share_priority(*, batch: bool, waits: bool) -> int:
    """A request that `waits` goes ahead of every borrower, but our plug-in preempts nobody for it."""
    return 2 * waits + batch


def borrowing_priority(*, batch: bool, rank: int, background: bool = False) -> int:
    return BACKGROUND + rank if background else BORROWING + 10 * rank + batch


@dataclass(eq=False, slots=True)
class Team:
    """A team's usage of one pool."""

    name: str
    usage: float = 0.0
    other_usage: float = 0.0  # in the unit that the pool does not use, in case new prices change the unit
    held: int = 0  # seats in flight
    last_dispatch: dict[str, int] = field(default_factory=dict)  # the latest `dispatch_order` of each key

    def forget_oldest_keys(self) -> None:
        """Halve `last_dispatch`. A forgotten key counts as never served, so it still goes before the rest."""
        middle = median_high(self.last_dispatch.values())
        self.last_dispatch = {key: order for key, order in self.last_dispatch.items() if order >= middle}


@dataclass(eq=False, slots=True)
class Account:
    """An organisation's share and usage of one pool. An organisation without a share only borrows."""

    org: str
    share: float = 0.0
    usage: float = 0.0
    teams: dict[str, Team] = field(default_factory=dict)
    waiting: int = 0  # requests that wait in the gateway, without background jobs
    reclaims: int = 0  # how often a request of this organisation has been reclaimed
    lost_seat_seconds: float = 0.0  # the work that the reclaimed requests had done

    def team(self, name: str) -> Team:
        return self.teams.get(name) or self.teams.setdefault(name, Team(name))


class FairShare:
    """The accounts of one pool. Usage is in GPU-hours, or in millions of tokens after `count_tokens`."""

    def __init__(self, shares: Mapping[str, Fraction], half_life: float, now: float) -> None:
        self.accounts = {org: Account(org, float(share)) for org, share in shares.items()}
        self._half_life = half_life
        self._usage_as_of = now
        self._counts_tokens = False

    def configure(self, shares: Mapping[str, Fraction], half_life: float, now: float) -> None:
        """Apply new shares. Past usage is kept, even for an organisation that loses its share."""
        self.decay_to(now)
        self._half_life = half_life
        for org in [*self.accounts, *shares]:
            self.account(org).share = float(shares.get(org, 0))

    def count_tokens(self, counts_tokens: bool) -> None:
        """Choose the unit of usage. Past usage is converted, since both units have been tracked."""
        if counts_tokens == self._counts_tokens:
            return
        self._counts_tokens = counts_tokens
        for account in self.accounts.values():
            for team in account.teams.values():
                team.usage, team.other_usage = team.other_usage, team.usage
            account.usage = sum(team.usage for team in account.teams.values())

    def account(self, org: str) -> Account:
        return self.accounts.get(org) or self.accounts.setdefault(org, Account(org))

    def charge(self, account: Account, team: Team, cost: float, tokens: float, now: float) -> None:
        """Add a finished request's usage. `cost` is in nano-GPU-hours."""
        if now - self._usage_as_of > _REBASE_HALF_LIVES * self._half_life:
            self.decay_to(now)
        remaining = decayed(1.0, now - self._usage_as_of, self._half_life)
        usage, other_usage = cost / NANO / remaining, tokens / MILLION / remaining
        if self._counts_tokens:
            usage, other_usage = other_usage, usage
        account.usage += usage
        team.usage += usage
        team.other_usage += other_usage

    def rename_team(self, former: str, current: str) -> None:
        """Hand a team's usage on to its new name. Requests that are under way keep the former name."""
        for account in self.accounts.values():
            if old := account.teams.get(former):
                new = account.team(current)
                new.usage, new.other_usage = new.usage + old.usage, new.other_usage + old.other_usage
                old.usage = old.other_usage = 0.0

    def rank(self, account: Account) -> int:
        """Return the dense rank of the account's level fairshare. Rank 0 is the most under-served."""
        if not account.share:
            return LAST_RANK
        # The pool's totals cancel out, which leaves usage per share to compare.
        own = account.usage / account.share
        ahead = [
            ratio
            for other in self.accounts.values()
            if other.share and (ratio := other.usage / other.share) < own
        ]
        ahead.sort()
        steps = sum(not math.isclose(a, b) for a, b in zip(ahead, [*ahead[1:], own], strict=False))
        return min(steps, LAST_RANK - 1)

    def level(self, account: Account) -> float:
        """Return the level fairshare. Above 1 the organisation is under-served."""
        if not account.share:
            return 0.0
        all_shares = sum(other.share for other in self.accounts.values())
        all_usage = sum(other.usage for other in self.accounts.values())
        return (account.share / all_shares) * (all_usage / account.usage) if account.usage else math.inf

    def decay_to(self, now: float) -> None:
        """Express all usage as of `now`. Only after this call is `usage` right as an absolute figure."""
        self._scale(decayed(1.0, now - self._usage_as_of, self._half_life))
        self._usage_as_of = now

    def clear_usage(self) -> None:
        self._scale(0.0)

    def _scale(self, factor: float) -> None:
        for account in self.accounts.values():
            account.usage *= factor
            for team in account.teams.values():
                team.usage *= factor
                team.other_usage *= factor
