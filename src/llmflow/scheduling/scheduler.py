"""Every decision about a request, from its arrival to its end. The server and the simulator both run this.

Each method takes an event and the time, and returns the orders that follow, to be carried out in turn.

Invariants, besides the zones': a request waits only while it is no owner's and no engine has room for it,
or while seats are gathered for a larger one ahead of it, or while its hold cannot be taken; and each seat is
released once.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence

from llmflow.config.settings import Settings
from llmflow.errors import Refusal
from llmflow.scheduling import reclaim, routing
from llmflow.scheduling.claim import Action, Claim, Order
from llmflow.scheduling.fair_tree import borrowing_priority, within_share_priority
from llmflow.scheduling.lending import Lending
from llmflow.scheduling.load import Load, loads_by_model
from llmflow.scheduling.memory import WaitingMemory
from llmflow.scheduling.parking import Parking
from llmflow.scheduling.pool import Pool, Standing
from llmflow.scheduling.zone import Stake, Zone
from llmflow.usage.decay import PastUsage, decayed

LOOK_SECONDS = 0.25  # between readings of a busy engine's gauges
LEAST_LOOK_SECONDS = 0.025  # so that owners who arrived together are helped together
PROMOTE_AFTER = 1.0  # a borrower lined this long is surely not running, so resending it loses nothing
MAX_MOVES = 2  # of an owner, between engines
RETRY_SECONDS = 5  # what a client is told when the queue has no place for it


class Scheduler:
    def __init__(self, settings: Settings, now: float) -> None:
        self.loads = loads = loads_by_model(settings)
        self.weights = {team: w for org in settings.orgs.values() for team, w in org.weights.items()}
        self.lending = Lending({org.name: float(1 - org.lend) for org in settings.orgs.values()})
        self.pools = {
            name: Pool(name, settings, loads, self.weights, self.lending.pool(name), now)
            for name in settings.pools
        }
        self.memory = WaitingMemory(settings.limits.max_waiting_bytes)
        self._zones = {model: zone for pool in self.pools.values() for model, zone in pool.zone_of.items()}
        self._fitness = {load: (True, False) for of_model in loads.values() for load in of_model}
        self.engines = list(self._fitness)
        self._backlogged: dict[Zone, None] = {}
        self._parking = Parking()
        self._turns = itertools.count(1)
        self._half_life = settings.half_life
        self._idle_look = settings.health.interval

    # A request's life

    def claim(
        self, model: str, org: str, team: str, key: str, sequences: int, prompt: int, batch: bool, now: float
    ) -> Claim:
        """A claim that holds nothing yet. `prompt` is in tokens, over all its sequences."""
        zone = self._zones[model]
        stake = zone.stakes.get(org) or zone.stake(zone.pool.fair_share.account(org))
        seat_tokens = zone.pool.settings.seat_tokens
        seats = sequences * max(1, math.ceil(prompt / sequences / seat_tokens)) if seat_tokens else sequences
        return Claim(stake, stake.account.team(team), key, sequences, seats, prompt, batch, now)

    def arrive(self, claim: Claim, now: float) -> list[Order]:
        """Send, queue or refuse it. Whichever it is, it must `leave` in the end."""
        stake = claim.stake
        clear = claim.obstacle() is None
        if clear and stake.owns(claim.seats):
            self.lending.owners.add(claim)
            return [self._send(claim, stake.zone.usable, now)]
        account, pool = stake.account, stake.zone.pool.settings
        if pool.borrow == "shareholders" and not account.share:
            reason = f"pool {pool.name} serves only the organisations that have a share of it"
            return [Order(Action.REFUSE, claim, Refusal(403, reason))]
        if clear and not self._backlogged and (loads := _with_room(claim)):
            return [self._send(claim, loads, now)]

        self._enqueue(claim, now)
        orders = self._dispatch(now)
        if claim.queued_at is None:
            return orders
        if pool.borrow == "spare" and not account.share and claim.parked_for is None:
            reason = f"pool {pool.name} is full, and lends only its spare seats to those without a share"
            orders.append(self._turn_away(claim, reason, now))
        elif account.waiting > pool.max_queue:
            reason = f"{account.org} already has {pool.max_queue} requests waiting for this pool (max_queue)"
            orders.append(self._turn_away(claim, reason, now))
        while (excess := self.memory.excess()) is not None:
            reason = f"the requests that {excess.stake.account.org} has waiting fill max_waiting_bytes"
            orders.append(self._turn_away(excess, reason, now))
        if orders and orders[-1].refusal is not None:  # seats may have been gathering for it
            orders += self._dispatch(now)
        return orders

    def output(self, claim: Claim, now: float) -> None:
        """Its client is being sent the first of its answer."""
        if not claim.started:
            self.lending.waited(claim, now, started=True)
        claim.started = True
        if claim.lined and claim.load is not None:
            claim.load.line.admit(claim, 1, now)
            self.lending.update(now)

    def retry(self, claim: Claim, tried: Sequence[Load], now: float) -> list[Order]:
        """An engine failed it. It has had its turn, so it goes to an untried one without waiting for room."""
        self._release(claim, now)
        self._review(now)
        sent = self._send(claim, routing.untried(claim.stake.zone.loads, tried, now), now)
        return [sent, *self._dispatch(now)]

    def put_back(self, claim: Claim, now: float) -> list[Order]:
        """It had waited, and then no engine could be reached. It waits again, for one to come back."""
        self._release(claim, now)
        self._review(now)
        self._enqueue(claim, now)
        return self._dispatch(now)

    def leave(self, claim: Claim, now: float, cost: int = 0, tokens: int = 0) -> list[Order]:
        """It has ended, wherever it was. Its charge counts in who goes next.

        Its hold is given back, so its budgets must have been charged first.
        """
        if claim.left:
            raise RuntimeError("a claim left twice")
        claim.left = True
        if not claim.started:
            self.lending.left(claim, now)
        if claim.hold is not None:
            claim.hold.give_back()
        claim.stake.zone.pool.charge(claim.stake.account, claim.team, cost, tokens, now)
        orders: list[Order] = []
        if claim.load is not None:
            self._release(claim, now)
            if self._backlogged:
                claim.stake.zone.note_end(claim.stake)
            if claim.within_share and (claim.stake.reclaimed or claim.stake.lined):
                orders = self._pass_on_seats(claim.stake, now)
        elif claim.queued_at is not None:
            self._dequeue(claim, now)
        if self._parking.lines:
            orders += self._unpark(now)
        return orders + self._dispatch(now) if self._backlogged else orders

    # An engine's life

    def review(self, now: float) -> list[Order]:
        """Take up any change in the engines' health."""
        return self._dispatch(now) if self._review(now) else []

    def wants_gauges(self, load: Load, now: float) -> bool:
        """A reading costs the engine 67 KB, so it is taken often only while a decision may hang on it."""
        room = load.room
        busy = load.borrowers or load.line.waiting or self._backlogged or load.seats >= 0.75 * load.part
        often = busy and room.size < math.inf
        return now >= room.read_at + (LOOK_SECONDS / 2 if often else self._idle_look)

    def next_look(self, load: Load, now: float) -> float:
        """The seconds until `look` should be called again."""
        due = (
            claim.reclaim_at - now for claim in load.line.waiting if claim.owner and claim.reclaim_at > now
        )
        return max(LEAST_LOOK_SECONDS, min([LOOK_SECONDS, *due]))

    def look(self, load: Load, now: float) -> list[Order]:
        """Act on an engine's latest reading: help those in its line, and fill what room there is."""
        self.lending.update(now)
        self._review(now)
        load.wariness.lapse(load.room.ends_per_second, now)
        orders: list[Order] = []
        if now - load.room.read_at <= 2 * LOOK_SECONDS:  # nothing is closed on an old reading
            for stake in dict.fromkeys(claim.stake for claim in load.line.waiting):
                orders += self._pass_on_seats(stake, now)
            orders += self._reclaim(load, now)
            orders += self._trim(load, now)
        return orders + self._unpark(now) + self._dispatch(now)  # time, too, can free a hold

    # Usage

    def restore(self, history: Iterable[PastUsage], unix_time: float, now: float) -> None:
        """Take up the usage from before a restart. It went on decaying while the gateway was down."""
        for past in history:
            if (pool := self.pools.get(past.pool)) is not None:
                left = decayed(1.0, unix_time - past.at, self._half_life)
                account = pool.fair_share.account(past.org)
                pool.charge(account, account.team(past.team), past.cost * left, past.tokens * left, now)

    def standings(self, now: float) -> dict[str, list[Standing]]:
        return {name: pool.standings(now) for name, pool in self.pools.items()}

    # The queue

    def _enqueue(self, claim: Claim, now: float) -> None:
        if claim.hold is not None:
            claim.hold.give_back()
        claim.queued_at = now
        claim.stake.account.waiting += 1
        self.memory.add(claim)
        self._join_queue(claim)

    def _dequeue(self, claim: Claim, now: float) -> None:
        assert claim.queued_at is not None
        claim.queued_for += now - claim.queued_at
        claim.queued_at = None
        claim.stake.account.waiting -= 1
        self.memory.remove(claim)
        if claim.parked_for is None:
            self._leave_queue(claim)
        else:
            self._parking.remove(claim)

    def _join_queue(self, claim: Claim) -> None:
        stake = claim.stake
        stake.queue.add(claim)
        stake.zone.backlogged[stake] = self._backlogged[stake.zone] = None

    def _leave_queue(self, claim: Claim) -> None:
        stake, zone = claim.stake, claim.stake.zone
        stake.queue.remove(claim)
        if not stake.queue.count:
            del zone.backlogged[stake]
            if not zone.backlogged:
                del self._backlogged[zone]

    def _unpark(self, now: float) -> list[Order]:
        orders = []
        for claim in self._parking.freed():
            self._join_queue(claim)
            orders += self._dispatch(now)
        return orders

    def _turn_away(self, claim: Claim, reason: str, now: float) -> Order:
        self._dequeue(claim, now)
        return Order(Action.REFUSE, claim, Refusal(429, reason, retry_after=RETRY_SECONDS))

    def _dispatch(self, now: float) -> list[Order]:
        orders = []
        gathering: set[Load] = set()
        while (claim := self._next_owner()) or (claim := self._next_for_room(gathering)):
            owner = claim.stake.owns(claim.seats)
            loads = claim.stake.zone.usable if owner else _with_room(claim, gathering)
            if isinstance(obstacle := claim.obstacle(), Refusal):
                self._dequeue(claim, now)
                orders.append(Order(Action.REFUSE, claim, obstacle))
            elif obstacle is not None:
                self._leave_queue(claim)
                self._parking.add(claim, obstacle)
            elif loads:
                self._dequeue(claim, now)
                orders.append(self._send(claim, loads, now))
            else:
                gathering.update(claim.stake.zone.usable)
        return orders

    def _next_owner(self) -> Claim | None:
        for zone in self._backlogged:
            for stake in () if zone.down else zone.backlogged:
                if stake.held < stake.reserved and stake.owns((claim := stake.queue.first()).seats):
                    return claim
        return None

    def _next_for_room(self, gathering: Collection[Load]) -> Claim | None:
        claims = [
            zone.next_stake().queue.first()
            for zone in self._backlogged
            if not zone.down and any(load.open and load not in gathering for load in zone.usable)
        ]
        return claims[0] if len(claims) == 1 else min(claims, key=_across_zones, default=None)

    # Seats

    def _send(self, claim: Claim, loads: Sequence[Load], now: float) -> Order:
        stake, seats = claim.stake, claim.seats
        claim.within_share = within_share = stake.fits_within_share(seats)
        claim.owner = within_share and stake.held + seats <= stake.reserved
        claim.load = load = routing.soonest(loads, claim) if claim.owner else routing.least_loaded(loads)
        if within_share:
            waits = not claim.owner and (claim.queued_for > 0 or not load.line.vacant)
            claim.priority = within_share_priority(batch=claim.batch, waits=waits)
        else:
            claim.priority = _priority(claim)
            if claim.reclaims:
                stake.reclaimed[claim] = None
        claim.turn = claim.team.turns[claim.key] = next(self._turns)
        claim.sent_at, claim.reclaim_at = now, now + stake.zone.pool.settings.reclaim_after
        claim.first_since = None
        claim.preempted = claim.may_have_run = claim.ending = False
        if claim.hold is not None:
            claim.hold.take()
        stake.hold(claim, seats)
        load.add(claim, now)
        self.lending.update(now, stake.meter)
        return Order(Action.SEND, claim)

    def _release(self, claim: Claim, now: float) -> None:
        load, claim.load = claim.load, None
        assert load is not None
        load.remove(claim, now)
        claim.stake.hold(claim, -claim.seats)
        self.lending.update(now, claim.stake.meter)
        if claim.reclaims:
            claim.stake.reclaimed.pop(claim, None)

    def _resend(self, claim: Claim, loads: Sequence[Load], now: float) -> list[Order]:
        """vLLM cannot change a waiting request's priority, nor hand it to another engine."""
        self._release(claim, now)
        return [Order(Action.RECALL, claim), self._send(claim, loads, now)]

    def _pass_on_seats(self, stake: Stake, now: float) -> list[Order]:
        """Free within-share seats go to borrowers that were once closed, then to those stuck in a line."""
        for claim in list(stake.reclaimed):
            if claim.load is not None and not claim.lined and stake.fits_within_share(claim.seats):
                stake.hold(claim, -claim.seats)
                claim.within_share = True  # it runs on at its old priority, but is safe from reclaim
                stake.hold(claim, claim.seats)
                del stake.reclaimed[claim], claim.load.borrowers[claim]
        if not stake.lined or not stake.fits_within_share(1):
            return []
        orders = []
        for load in stake.zone.loads:
            for claim in [
                claim for claim in load.line.waiting if claim.stake is stake and _is_stuck(claim, now)
            ]:
                if claim.lined and stake.fits_within_share(claim.seats):
                    orders += self._resend(
                        claim, [load] if load in stake.zone.usable else stake.zone.usable, now
                    )
        return orders

    def _reclaim(self, load: Load, now: float) -> list[Order]:
        reclaim.note_waits(load, now)
        plan = reclaim.plan(load, now)
        if plan.victims and load.out_of_slots:
            load.wariness.reclaimed(load.room.peak, now)
        elif plan.victims:  # their cache goes to fewer, longer prompts
            load.shrink(sum(v.running for v in plan.victims) - sum(o.unstarted for o in plan.helped))
        orders = []
        for owner in plan.helped:
            owner.reclaim_at = now + owner.stake.zone.pool.settings.reclaim_after
        for victim in plan.victims:
            account = victim.stake.account
            account.reclaims += 1
            account.lost_seat_seconds += reclaim.work_done(victim, now) * victim.seats / victim.sequences
            self._release(victim, now)
            if victim.started:
                reason = "the stream was cut, because its borrowed seat was taken back: send it again"
                orders.append(Order(Action.REFUSE, victim, Refusal(503, reason, retry_after=1)))
            else:
                victim.reclaims += 1
                self._enqueue(victim, now)
                orders.append(Order(Action.RECALL, victim))
        for owner in plan.stranded:
            if owner.lined and not owner.started and owner.moves < MAX_MOVES and owner.stake.owns(0):
                others = [other for other in owner.stake.zone.usable if other is not load]
                if better := [other for other in others if routing.gives_way(other, owner)]:
                    owner.moves += 1
                    orders += self._resend(owner, better, now)
        return orders

    def _trim(self, load: Load, now: float) -> list[Order]:
        """Room is found by overshooting it. What that left in the line comes back, to be put in order."""
        orders = []
        while load.overfull and _is_stuck(claim := load.line.waiting[-1], now):
            self._release(claim, now)
            self._enqueue(claim, now)
            orders.append(Order(Action.RECALL, claim))
        return orders

    def _review(self, now: float) -> bool:
        fitness = {load: (load.health.available(now), load.health.down(now)) for load in self.engines}
        changed = [load for load in self.engines if fitness[load] != self._fitness[load]]
        self._fitness = fitness
        for load in changed:
            load.room.peak = 0  # it may come back with fewer slots
        if changed:
            for pool in self.pools.values():
                pool.reserve(now)
        return bool(changed)


def _with_room(claim: Claim, gathering: Collection[Load] = ()) -> list[Load]:
    zone = claim.stake.zone
    if zone.sparing and not zone.lends(claim):
        return []
    # Its priority matters only beside the rest of a list, and a rank is dear to work out.
    lists = any(load.line.lined > len(load.line.waiting) for load in zone.usable)
    priority = _priority(claim) if lists else 0
    return [
        load for load in zone.usable if load.has_room(claim.sequences, priority) and load not in gathering
    ]


def _priority(claim: Claim) -> int:
    """Of one that is no owner's, and has to wait."""
    stake = claim.stake
    if stake.fits_within_share(claim.seats):
        return within_share_priority(batch=claim.batch, waits=True)
    return borrowing_priority(batch=claim.batch, rank=stake.zone.pool.fair_share.rank(stake.account))


def _across_zones(claim: Claim) -> tuple[int, int, bool, float]:
    """Zones that share an engine may be of different pools, whose usage cannot be compared."""
    stake, zone = claim.stake, claim.stake.zone
    tier = zone.precedence(zone.lined, stake)[0]
    return tier, zone.pool.fair_share.rank(stake.account), claim.batch, claim.arrived_at


def _is_stuck(claim: Claim, now: float) -> bool:
    untouched = claim.lined and not (claim.started or claim.may_have_run or claim.ending)
    return untouched and not claim.within_share and now - claim.sent_at >= PROMOTE_AFTER
