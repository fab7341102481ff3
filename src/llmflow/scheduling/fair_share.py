"""Who holds a pool's seats, and at what priority the next request goes.

Invariant: an organisation's within-share seats never exceed its reservation.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from msgspec import Struct

from llmflow.scheduling import fair_tree
from llmflow.scheduling.reservations import apportion
from llmflow.usage.decay import decayed

# Usage is kept as of one moment for the whole pool, so a charge touches one account and equal accounts
# stay equal. That moment is moved up before the weight of a new charge grows past 2 to this power.
_REBASE_HALF_LIVES = 16


class Seats(Struct, eq=False, gc=False):
    """What one request holds."""

    org: str
    count: int
    tokens: int
    priority: int
    borrowing: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Standing:
    """An organisation's place in a pool. `inflight` and `borrowing` count requests."""

    org: str
    share: float
    reserved: int
    inflight: int
    borrowing: int
    inflight_tokens: int
    usage: float
    level_fairshare: float
    rank: int


@dataclass(slots=True)
class _Account:
    share: float = 0.0
    reserved: int = 0
    within_share: int = 0
    usage: float = 0.0
    holders: set[Seats] = field(default_factory=set)


class FairShare:
    """One pool. An organisation that was given no share only borrows."""

    def __init__(self, capacity: int, shares: Mapping[str, Fraction], half_life: float, now: float) -> None:
        reserved = apportion(capacity, shares)
        self._accounts = {org: _Account(float(share), reserved[org]) for org, share in shares.items()}
        self._half_life = half_life
        self._usage_as_of = now

    def take(self, org: str, count: int, *, batch: bool, tokens: int) -> Seats:
        """Seat a request of `count` sequences. It is within share only if they all fit."""
        account = self._account(org)
        # Only within-share seats count here. If borrowed ones did too, an organisation with a steady
        # backlog would never be under its reservation again.
        borrowing = account.within_share + count > account.reserved
        if not borrowing:
            account.within_share += count
        priority = fair_tree.priority(batch=batch, borrowing_rank=self._rank(account) if borrowing else None)
        seats = Seats(org, count, tokens, priority, borrowing)
        account.holders.add(seats)
        return seats

    def release(self, seats: Seats) -> None:
        account = self._accounts[seats.org]
        account.holders.remove(seats)  # a second release raises
        if not seats.borrowing:
            account.within_share -= seats.count

    def charge(self, org: str, amount: float, now: float) -> None:
        if now - self._usage_as_of > _REBASE_HALF_LIVES * self._half_life:
            self._rebase(now)
        self._account(org).usage += amount / decayed(1.0, now - self._usage_as_of, self._half_life)

    def standings(self, now: float) -> list[Standing]:
        self._rebase(now)
        all_shares = sum(account.share for account in self._accounts.values())
        all_usage = sum(account.usage for account in self._accounts.values())
        return [
            Standing(
                org=org,
                share=account.share,
                reserved=account.reserved,
                inflight=len(account.holders),
                borrowing=sum(seats.borrowing for seats in account.holders),
                inflight_tokens=sum(seats.tokens for seats in account.holders),
                usage=account.usage,
                level_fairshare=fair_tree.level_fairshare(
                    account.share, account.usage, all_shares, all_usage
                ),
                rank=self._rank(account),
            )
            for org, account in sorted(self._accounts.items())
        ]

    def _account(self, org: str) -> _Account:
        return self._accounts.get(org) or self._accounts.setdefault(org, _Account())

    def _rank(self, account: _Account) -> int:
        siblings = [(sibling.share, sibling.usage) for sibling in self._accounts.values()]
        return fair_tree.rank(account.share, account.usage, siblings)

    def _rebase(self, now: float) -> None:
        for account in self._accounts.values():
            account.usage = decayed(account.usage, now - self._usage_as_of, self._half_life)
        self._usage_as_of = now
