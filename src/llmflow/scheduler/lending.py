"""Meters the lending report: each organisation's reserved, used, lent and borrowed seats, and its waits.

Borrowed seats come from the idle reservations, in proportion to their size. Any borrowing beyond those is
*spare*: the engines run more than the pool's capacity. For example, if A has 6 idle seats, B has 2, and Z
borrows 4 for one second, then A has lent 3 seat-seconds and B has lent 1.

Seats are integrated exactly, and a change costs the same however many organisations there are. What an
organisation lends depends on all the others. So the pool integrates what a single idle seat lends, and each
organisation multiplies that figure by its own idle seats when its counts next change.

Invariant, in each pool and over any period: the sum of `borrowed` equals the sum of `lent` and `spare`.
"""

from dataclasses import dataclass, field
from typing import Protocol

ON_TIME_SECONDS = 1.0  # the guarantee: a request should start within this time


@dataclass(slots=True)
class WaitTotals:
    """How long some requests waited to start."""

    requests: int = 0
    on_time: int = 0  # those that started within `ON_TIME_SECONDS`
    gave_up: int = 0  # those that never started
    seconds: float = 0.0
    longest: float = 0.0

    def add(self, other: "WaitTotals") -> None:
        self.requests += other.requests
        self.on_time += other.on_time
        self.gave_up += other.gave_up
        self.seconds += other.seconds
        self.longest = max(self.longest, other.longest)


@dataclass(slots=True)
class LendingTotals:
    """One organisation's figures in one pool. The first five are in seat-seconds."""

    reserved: float = 0.0
    used: float = 0.0
    lent: float = 0.0
    borrowed: float = 0.0
    spare: float = 0.0  # the part of `borrowed` that nobody lent
    owner: WaitTotals = field(default_factory=WaitTotals)  # requests that were guaranteed on arrival
    queued: WaitTotals = field(default_factory=WaitTotals)  # other requests that came within the share

    def add(self, other: "LendingTotals") -> None:
        self.reserved += other.reserved
        self.used += other.used
        self.lent += other.lent
        self.borrowed += other.borrowed
        self.spare += other.spare
        self.owner.add(other.owner)
        self.queued.add(other.queued)


class SeatCounts(Protocol):
    """The counts of a `Reservation` that are metered."""

    reserved: int
    held: int
    not_running: int
    background_running: int


@dataclass(slots=True)
class PoolIntegrals:
    """What the meters of one pool share."""

    borrowed: int = 0  # seats in use beyond their organisations' reservations
    offered: int = 0  # idle seats that may be lent
    since: float = 0.0  # how far the integrals go, while seats are borrowed
    lent_per_seat: float = 0.0  # the seconds for which a seat that was always on offer has been lent
    spare_per_seat: float = 0.0  # the seconds for which a seat that was always borrowed was spare


@dataclass(slots=True, eq=False)
class OrgMeter:
    """Integrates one organisation's seats in one pool."""

    _pool: PoolIntegrals
    seats: SeatCounts
    unlent: float = 0.0  # the fraction of its idle seats that the organisation does not lend
    totals: LendingTotals = field(default_factory=LendingTotals)

    # The seats, the time and the pool's integrals, as of the latest update
    _reserved: int = 0
    _used: int = 0
    _borrowed: int = 0
    _offered: int = 0
    _since: float = 0.0
    _lent_per_seat: float = 0.0
    _spare_per_seat: float = 0.0

    def update(self, now: float) -> None:
        """Integrate up to `now` with the seats as they were, and continue with the seats as they are."""
        pool, totals, seats = self._pool, self.totals, self.seats
        elapsed, self._since = now - self._since, now
        totals.reserved += self._reserved * elapsed
        totals.used += self._used * elapsed
        if pool.borrowed or pool.lent_per_seat != self._lent_per_seat:
            self._integrate_lending(elapsed, now)

        self._reserved = reserved = seats.reserved
        self._used = used = seats.held - seats.not_running + seats.background_running
        offered = reserved - used
        if offered < 0:
            self._borrowed, self._spare_per_seat, offered = -offered, pool.spare_per_seat, 0
            pool.borrowed, pool.since = pool.borrowed + self._borrowed, now
        elif self.unlent:
            offered -= unlent_seats(self.unlent, offered)
        pool.offered += offered - self._offered
        self._offered = offered

    def _integrate_lending(self, seconds: float, now: float) -> None:
        """Add the organisation's lending and borrowing of the last `seconds`, and reset `_borrowed`."""
        pool, totals = self._pool, self.totals
        if pool.borrowed:
            elapsed, pool.since = now - pool.since, now
            if pool.borrowed < pool.offered:
                pool.lent_per_seat += elapsed * pool.borrowed / pool.offered
            else:
                pool.lent_per_seat += elapsed
                pool.spare_per_seat += elapsed * (pool.borrowed - pool.offered) / pool.borrowed
        if self._borrowed:
            totals.borrowed += self._borrowed * seconds
            totals.spare += self._borrowed * (pool.spare_per_seat - self._spare_per_seat)
            pool.borrowed -= self._borrowed
            self._borrowed = 0
        else:
            totals.lent += self._offered * (pool.lent_per_seat - self._lent_per_seat)
        self._lent_per_seat = pool.lent_per_seat

    def count_wait(self, seconds: float, guaranteed: bool, started: bool) -> None:
        """Count one request's wait, which ended with its start or with its client giving up."""
        waits = self.totals.owner if guaranteed else self.totals.queued
        waits.requests += 1
        waits.seconds += seconds
        if seconds > waits.longest:  # `max` costs three times as much
            waits.longest = seconds
        if not started:
            waits.gave_up += 1
        elif seconds <= ON_TIME_SECONDS:
            waits.on_time += 1


def unlent_seats(fraction: float, idle: int) -> int:
    """Return how many of its idle seats an organisation keeps free, if it keeps this fraction."""
    return int(fraction * idle + 0.5)


class LendingMeter:
    """The meters of every pool and organisation."""

    def __init__(self) -> None:
        # The estimate of vLLM's queue changes the running seats without knowing the time. It puts the meters
        # here, and the scheduler updates them at the end of the event.
        self.outdated: set[OrgMeter] = set()
        self._pools: dict[str, PoolIntegrals] = {}
        self._meters: dict[tuple[str, str], OrgMeter] = {}
        self._reports_seats = True
        self._carried: dict[tuple[str, str], LendingTotals] = {}

    def meter(self, pool: str, org: str, seats: SeatCounts, unlent: float) -> OrgMeter:
        """Return the organisation's meter, which reads `seats` from now on. A meter outlasts a reload."""
        integrals = self._pools.setdefault(pool, PoolIntegrals())
        meter = self._meters.setdefault((pool, org), OrgMeter(integrals, seats))
        meter.seats, meter.unlent = seats, unlent
        return meter

    def update_outdated(self, now: float) -> None:
        while self.outdated:
            self.outdated.pop().update(now)

    def update_all(self, now: float) -> None:
        for meter in self._meters.values():
            meter.update(now)

    def report_seats(self, reports_seats: bool, now: float) -> None:
        """Choose whether the totals include seats from now on, or only waits.

        Every replica meters the seats of the whole site, so only one replica may report them.
        """
        if reports_seats != self._reports_seats:
            self._carried = self.take(now)
            self._reports_seats = reports_seats

    def take(self, now: float) -> dict[tuple[str, str], LendingTotals]:
        """Return the totals since the last call, by pool and organisation. Empty totals are left out."""
        self.update_all(now)
        taken, self._carried = self._carried, {}
        for scope, meter in self._meters.items():
            totals, meter.totals = meter.totals, LendingTotals()
            if not self._reports_seats:
                totals = LendingTotals(owner=totals.owner, queued=totals.queued)
            if totals != meter.totals:
                taken.setdefault(scope, LendingTotals()).add(totals)
        return taken
