"""Closes borrowing requests, so that the guaranteed requests which wait in an engine can start.

vLLM admits waiting requests by priority, but never displaces a running request for a waiting one. So once a
guaranteed request has waited in an engine for `reclaim_after`, the gateway closes a borrower there:

1. The engine must be out of slots or short of KV cache. An engine that is only busy with prefills is left
   alone, and so is an engine that preempts by itself: with the plug-in, or with `preemption_slots` free.
2. The victims belong to other organisations that run more than their reservation. The first choice is a
   request that is not streaming, has not been reclaimed before, and has done the least work.
3. One victim is closed for each slot needed, or enough victims to make room for the prompt in the KV cache.
   If all candidates together would not do, none is closed, and the guaranteed request moves to another
   engine.
4. A victim returns to the head of its organisation's queue, and its client sees one whole answer, later. Only
   a stream under way gets an error. The lost work is charged to nobody.

Example: an engine has four slots, all running requests of Z, which has no share. B's guaranteed request
arrives at 10.0 s and waits in vLLM. At 10.5 s the gauges still show 4 running and 1 waiting, so Z's youngest
request is closed and queued again. vLLM gives the freed slot to B, whose priority is the best in its waiting
queue.

A request is normally reclaimed only once, because it gets its organisation's next free within-share seat. The
exception: it is borrowing again, and the waiting guaranteed requests need every borrower on that engine.
A request that is larger than its reservation always borrows. It is refused at its `MAX_RECLAIMS`th reclaim.

A borrower that has only waited in an engine is also called back, which loses no work. It is resent at a
better priority when a within-share seat frees, or queued again when vLLM's waiting queue is longer than
necessary.

The gauges tell how many requests wait, but not which, and requests that are sent together can reach the
engine in any order. So a victim may really be waiting, while a borrower that seems to wait has its slot. No
reading would show that closing the victim has freed nothing. When victims are closed for slots, the
borrowers that seem to wait are therefore called back with them. Such a borrower counts as reclaimed only if
it may have run, and so may lose work.

Background jobs, the lines of batches, are the first victims, whatever their organisation and whatever the
pool's `reclaim`. They alone are also closed for a request that is not guaranteed, after the same wait, and
when other requests have taken their engine past its `max_inflight`. They are reclaimed any number of times.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from llmflow.errors import ApiError
from llmflow.scheduler import handover, routing
from llmflow.scheduler.dispatcher import Dispatcher
from llmflow.scheduler.engine import Dispatch, Engine
from llmflow.scheduler.gauges import FULL_CACHE, Gauges
from llmflow.scheduler.job import REFUSE, REQUEUE, TRANSITIONS, Job, Order
from llmflow.scheduler.pool import EngineGroup
from llmflow.scheduler.queue import WaitingJobs
from llmflow.scheduler.reservations import Reservation

# An organisation whose guaranteed requests each wait briefly, but without a break, is short of seats too.
SHORTAGE_FACTOR = 4  # times `reclaim_after`
# Other requests keep filling the KV cache during the prefill, so this much of their growth is freed as well.
GROWTH_SECONDS = 1.0
CALL_BACK_AFTER = 1.0  # seconds; a borrower that has been estimated to wait this long surely does wait
MAX_RECLAIMS = 3  # of one request, which would probably go on losing its work
RECLAIMED_RETRY_SECONDS = 30
# A guaranteed request may change engines this often, since an engine's borrowers can be gone when it arrives.
MAX_MOVES = 4
MOVING_SECONDS = 0.1  # lets a moved request reach its new engine before a borrower is closed for it there


class Reclaimer:
    """Calls requests back from the engines."""

    def __init__(self, dispatcher: Dispatcher, waiting: WaitingJobs) -> None:
        self._dispatcher = dispatcher
        self._waiting = waiting

    def review(self, engine: Engine, now: float) -> list[Order]:
        """Act on a fresh reading: promote borrowers, reclaim, and shorten the engine's waiting queue."""
        orders = []
        for reservation, group in {each.reservation: each.job.group for each in engine.queue.waiting}.items():
            orders += self.promote(group, reservation, now)
        orders += self._reclaim(engine, now)
        while engine.background and (surplus := _past_max_inflight(engine)):
            orders += self._announce_and_close(surplus, now)
        # The concurrency limit is found by overshooting it. The surplus comes back, where it can be
        # reordered. Each replica may see another replica's request last, so remote requests are passed over.
        ours = (each for each in engine.surplus_waiters() if not each.remote)
        for borrower in list(takewhile(lambda each: _can_be_called_back(each, now), ours)):
            orders.append(self._requeue(borrower.job, now))
        return orders

    def promote(self, group: EngineGroup, reservation: Reservation, now: float) -> list[Order]:
        """Give free within-share seats to borrowers that were reclaimed before, then to waiting borrowers."""
        for borrower in [
            each for each in self._dispatcher.borrowing_again if each.reservation is reservation
        ]:
            fits = not borrower.waiting_in_engine and reservation.fits_within_share(borrower.seats)
            if fits and not _needed_as_victim(borrower):
                self._dispatcher.reclassify(borrower, within_share=True)
        if not reservation.not_running or not reservation.fits_within_share(1):
            return []
        orders = []
        for engine in group.engines:
            stuck = [
                each
                for each in engine.queue.waiting
                if each.reservation is reservation and _can_be_called_back(each, now)
            ]
            engines = [engine] if engine in group.usable else group.usable
            for borrower in stuck if engines else ():
                if borrower.waiting_in_engine and reservation.fits_within_share(borrower.seats):
                    orders += self._resend(borrower.job, engines, now)
        return orders

    def close(self, victim: Dispatch, now: float) -> list[Order]:
        """Take a borrower's seats. A remote job gets no order: its replica closes it and counts the loss."""
        job: Job = victim.job
        if not job.remote and not _has_only_waited(victim):
            account = job.reservation.account
            account.reclaims += 1
            account.lost_seat_seconds += _work_done(victim, now) * victim.seats / victim.sequences
            job.reclaims += not victim.streaming
        if victim.streaming:
            reason = "the stream was cut, because its borrowed seat was taken back: send it again"
            order = self._refuse(job, ApiError(503, reason, retry_after=1), now)
        elif job.reclaims >= MAX_RECLAIMS and not (job.remote or job.background):
            reason = (
                f"the request's borrowed seats were taken back {MAX_RECLAIMS} times, and it is not charged: "
                "send it later, or in parts that fit your organisation's reservation"
            )
            order = self._refuse(job, ApiError(429, reason, retry_after=RECLAIMED_RETRY_SECONDS), now)
        else:
            order = self._requeue(job, now)
        return [] if job.remote else [order]

    def _reclaim(self, engine: Engine, now: float) -> list[Order]:
        _record_waits(engine, now)
        victims, helped, stranded = _plan(engine, now)
        if victims and engine.out_of_slots:
            engine.reclaim_cooldown.begin(engine.concurrency.peak, now)
            engine.queue.closed_for_slots += sum(each.running for each in victims)
            victims = [*_waiters_that_may_be_running(victims, engine, helped), *victims]
        elif victims:  # the victims' KV cache goes to fewer, longer prompts
            engine.shrink(
                sum(each.running for each in victims) - sum(each.waiting_sequences for each in helped)
            )
        for waiter in helped:
            waiter.reclaim_at = now + waiter.reservation.rules.reclaim_after
        orders = []
        for victim in victims:
            orders += self._announce_and_close(victim, now)
        for waiter in stranded:
            orders += self._move(waiter, now)
        return orders

    def _announce_and_close(self, victim: Dispatch, now: float) -> list[Order]:
        if (listener := self._dispatcher.listener) is not None:
            listener.reclaimed(victim.job, victim.engine)
        return self.close(victim, now)

    def _move(self, waiter: Dispatch, now: float) -> list[Order]:
        """Resend a guaranteed request to an engine that can free a slot for it, if there is one."""
        job: Job = waiter.job
        movable = waiter.waiting_in_engine and not waiter.streaming and job.moves < MAX_MOVES
        if not (movable and job.reservation.guarantees(0)):
            return []
        others = [engine for engine in handover.lasting(job.group.usable, job) if engine is not waiter.engine]
        if not (better := [engine for engine in others if routing.can_free_a_slot(engine, job.reservation)]):
            return []
        job.moves += 1
        orders = self._resend(job, better, now)
        assert job.dispatch is not None
        job.dispatch.reclaim_at = min(job.dispatch.reclaim_at, now + MOVING_SECONDS)  # it has waited already
        return orders

    def _refuse(self, job: Job, error: ApiError, now: float) -> Order:
        self._dispatcher.release(job, now)
        job.state = TRANSITIONS[job.state, "refuse"]
        return REFUSE, job, error

    def _requeue(self, job: Job, now: float) -> Order:
        self._dispatcher.release(job, now)
        self._waiting.add(job, now)
        return REQUEUE, job, None

    def _resend(self, job: Job, engines: Sequence[Engine], now: float) -> list[Order]:
        """vLLM can neither change a waiting request's priority, nor hand the request to another engine."""
        self._dispatcher.release(job, now)
        return [(REQUEUE, job, None), self._dispatcher.dispatch(job, engines, now)]


def _past_max_inflight(engine: Engine) -> Dispatch | None:
    """Return the youngest background job, if its engine would be at `max_inflight` even without it."""
    youngest = next(reversed(engine.background))
    surplus = engine.queue.sequences - youngest.sequences >= engine.max_inflight
    return youngest if surplus and not youngest.engine_done else None


def _needed_as_victim(borrower: Dispatch) -> bool:
    """Whether the guaranteed requests that wait in the borrower's engine need every borrower there."""
    engine = borrower.engine
    return len(engine.borrowers) <= sum(each.guaranteed for each in engine.queue.waiting)


def _has_only_waited(dispatch: Dispatch) -> bool:
    """Whether this is a borrower that, by the estimate, has done nothing but wait in its engine."""
    touched = dispatch.streaming or dispatch.may_have_run or dispatch.engine_done
    # With `preemption_slots`, a prompt takes many steps, and the estimate cannot tell those from a wait.
    touched = touched or dispatch.engine.headroom is not None
    return dispatch.waiting_in_engine and not (dispatch.within_share or touched)


def _can_be_called_back(dispatch: Dispatch, now: float) -> bool:
    """Whether this is a local borrower that has surely done nothing but wait in its engine."""
    return not dispatch.remote and now - dispatch.sent_at >= CALL_BACK_AFTER and _has_only_waited(dispatch)


def _waiters_that_may_be_running(
    victims: list[Dispatch], engine: Engine, helped: list[Dispatch]
) -> list[Dispatch]:
    """Return the borrowers that seem to wait, but may have the slot that a victim seems to have.

    They can be of any organisation. When only lines of batches are closed, no other request is disturbed.
    """
    only_background = all(victim.job.background for victim in victims)
    return [
        each
        for each in engine.queue.waiting
        if each.waiting_in_engine
        and not (each.within_share or each.preempted or each.streaming or each.engine_done or each in helped)
        and (each.job.background or not only_background)
        and routing.may_be_closed(each)
    ]


def _record_waits(engine: Engine, now: float) -> None:
    waiting = engine.queue.waiting
    if waiting and waiting[0].first_in_queue_since is None:
        waiting[0].first_in_queue_since = now
    for dispatch in waiting:
        if dispatch.guaranteed and dispatch.reservation.short_since is None:
            dispatch.reservation.short_since = now


class _Plan(NamedTuple):
    victims: list[Dispatch]
    helped: list[Dispatch]  # the requests that the victims are closed for
    stranded: list[Dispatch]  # the guaranteed requests for which too little can be closed on this engine


def _plan(engine: Engine, now: float) -> _Plan:
    """Walk vLLM's waiting queue, in the order of admission, up to the last overdue request."""
    plan, gauges, waiting = _Plan([], [], []), engine.concurrency.gauges, engine.queue.waiting
    if gauges is None or not gauges.waiting:
        return plan
    preempts = engine.preempts(gauges)
    owed = [] if preempts else [waiter for waiter in waiting if _is_overdue(waiter, now)]
    overdue = dict.fromkeys(owed, True)  # by waiter, whether any borrower may be closed for it
    # vLLM's own preemption serves every priority, and the plug-in's only 0 and 1.
    if engine.background and (gauges.plugin or not preempts):
        for waiter in waiting:
            if _outwaits_background(waiter, now) and not (preempts and waiter.priority <= 1):
                overdue.setdefault(waiter, False)
    if not overdue:
        return plan
    out_of_slots = engine.out_of_slots
    free_slots = 0 if out_of_slots else engine.queue.sequences  # the latter is as good as unlimited
    free_tokens = (1 - gauges.kv_usage) * gauges.kv_tokens
    needs = {waiter: _cache_needed(waiter, gauges, now, out_of_slots=out_of_slots) for waiter in waiting}
    picker = _VictimPicker(engine, gauges, now)
    if free_tokens < sum(needs[waiter] for waiter in overdue):
        free_tokens -= picker.cache_growth * GROWTH_SECONDS
    for waiter in waiting:
        if not overdue:
            break
        free_slots -= waiter.waiting_sequences
        free_tokens -= needs[waiter]
        if waiter in overdue and (free_slots < 0 or free_tokens < 0):
            victims = picker.pick(waiter, -free_slots, -free_tokens, any_borrower=overdue[waiter])
            if victims is None:  # This request blocks those behind it.
                plan.stranded.extend(each for each in owed if each in overdue)
                break
            plan.victims.extend(victims)
            plan.helped.append(waiter)
            free_slots += sum(victim.running for victim in victims)
            free_tokens += sum(map(picker.cache_freed_by, victims))
        overdue.pop(waiter, None)
    return plan


def _is_overdue(waiter: Dispatch, now: float) -> bool:
    """Whether a borrower should be closed for this waiting request. Each replica looks after its own."""
    reservation = waiter.reservation
    if (
        not waiter.guaranteed
        or waiter.remote
        or waiter.engine_done
        or (waiter.streaming and waiter.preempted)
    ):
        return False
    if reservation.running >= reservation.reserved:
        return False
    since, patience = reservation.short_since, SHORTAGE_FACTOR * reservation.rules.reclaim_after
    return now >= waiter.reclaim_at or (since is not None and now >= since + patience)


def _outwaits_background(waiter: Dispatch, now: float) -> bool:
    """Whether a background job should be closed for this waiting request."""
    settled = waiter.remote or waiter.engine_done or (waiter.streaming and waiter.preempted)
    return now >= waiter.reclaim_at and not (settled or waiter.job.background)


def _cache_needed(waiter: Dispatch, gauges: Gauges, now: float, *, out_of_slots: bool) -> float:
    """Estimate the tokens of KV cache that a waiting request needs in order to start.

    The prompt's length is guessed from the body's size, and can be far off either way. So the wait itself is
    evidence: a slot alone is tried first, and the estimate doubles, at most twice, while the request stays at
    the head of the queue.
    """
    patience = 2 * waiter.reservation.rules.reclaim_after
    if out_of_slots and gauges.kv_usage < FULL_CACHE and now < waiter.sent_at + patience:
        return 0
    estimate: float = waiter.job.prompt_tokens * waiter.waiting_sequences / waiter.sequences
    if estimate >= gauges.kv_tokens:  # vLLM would have refused such a prompt, so the guess is worthless
        return 0
    since = waiter.first_in_queue_since
    doublings = 0 if since is None else min(2, (now - since) // patience)  # no token is shorter than a byte
    return float(min(estimate * 2.0**doublings, (estimate + gauges.kv_tokens) / 2))


class _VictimPicker:
    """Chooses the victims on one engine, for one waiting request after another."""

    def __init__(self, engine: Engine, gauges: Gauges, now: float) -> None:
        self._engine = engine
        self._now = now
        self._candidates: dict[Reservation, list[Dispatch]] = {}  # for each claimant, the cheapest first
        self._seats_taken: Counter[Reservation] = Counter()
        self._taken: set[Dispatch] = set()
        # The KV cache in use is modelled as the prompts, plus output that grew at one rate for all sequences.
        used = gauges.kv_usage * gauges.kv_tokens
        prompts = sum(map(_running_prompt_tokens, engine.queue.running))
        work = sum(_work_done(dispatch, now) for dispatch in engine.queue.running)
        self._per_prompt_token = min(1.0, used / prompts) if prompts else 0.0
        self._per_second = max(0.0, used - prompts) / work if work else 0.0

    @property
    def cache_growth(self) -> float:
        """How fast the running sequences fill the KV cache, in tokens a second."""
        return self._per_second * (self._engine.queue.sequences - self._engine.queue.waiting_sequences)

    def cache_freed_by(self, victim: Dispatch) -> float:
        prompt = _running_prompt_tokens(victim) * self._per_prompt_token
        return prompt + _work_done(victim, self._now) * self._per_second

    def pick(
        self, waiter: Dispatch, slots: int, tokens: float, *, any_borrower: bool
    ) -> list[Dispatch] | None:
        """Return the cheapest victims that free this much, or None, taking nobody, if all would not do.

        Without `any_borrower`, only background jobs are considered.
        """
        claimant = waiter.reservation
        if claimant not in self._candidates:
            borrowers = routing.displaceable_borrowers(self._engine, claimant)
            self._candidates[claimant] = sorted(borrowers, key=self._loss)
        chosen: list[Dispatch] = []
        seats_taken = self._seats_taken.copy()
        for victim in self._candidates[claimant]:
            reservation = victim.reservation
            if not (any_borrower or victim.job.background):
                break
            if (
                victim in self._taken
                or reservation.running - seats_taken[reservation] <= reservation.reserved
            ):
                continue
            chosen.append(victim)
            seats_taken[reservation] += victim.running_seats
            slots -= victim.running
            tokens -= self.cache_freed_by(victim)
            if slots <= 0 and tokens <= 0:
                break
        # One slot is enough to start a request of many sequences, but its whole prompt must fit.
        if not chosen or tokens > 0 or slots >= waiter.waiting_sequences:
            return None
        self._taken.update(chosen)
        self._seats_taken = seats_taken
        return chosen

    def _loss(self, victim: Dispatch) -> tuple[bool, bool, int, float]:
        job: Job = victim.job
        return not job.background, victim.streaming, job.reclaims, _work_done(victim, self._now)


def _work_done(dispatch: Dispatch, now: float) -> float:
    """Return the work in sequence-seconds."""
    return (now - dispatch.running_since) * dispatch.running


def _running_prompt_tokens(dispatch: Dispatch) -> float:
    job: Job = dispatch.job
    return job.prompt_tokens * dispatch.running / dispatch.sequences
