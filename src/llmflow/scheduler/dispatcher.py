"""Gives a job its engine, its priority and its seats, and releases the seats again.

Every count of seats in flight changes here and nowhere else: the team's, the reservations', the engine's and
the lending meter's.
"""

from collections.abc import Sequence

from llmflow.scheduler import handover, routing
from llmflow.scheduler.affinity import Affinity
from llmflow.scheduler.engine import Dispatch, Engine
from llmflow.scheduler.estimator import RACE_SECONDS
from llmflow.scheduler.fairshare import MAX_KEYS, borrowing_priority, within_share_priority
from llmflow.scheduler.job import SEND, TRANSITIONS, Job, Order, SchedulerListener
from llmflow.scheduler.lending import LendingMeter
from llmflow.scheduler.pool import EngineGroup
from llmflow.scheduler.queue import WaitingJobs
from llmflow.scheduler.reservations import BORROWED, GUARANTEED, Entitlement


class Dispatcher:
    """Begins and ends dispatches. Its callers decide when."""

    def __init__(self, lending: LendingMeter, waiting: WaitingJobs) -> None:
        self.affinity = Affinity()
        self.borrowing_again: dict[Dispatch, None] = {}  # of local jobs that have been reclaimed before
        self.listener: SchedulerListener | None = None
        self._lending = lending
        self._waiting = waiting
        self._dispatches = 0

    def dispatch(
        self, job: Job, engines: Sequence[Engine], now: float, entitlement: Entitlement | None = None
    ) -> Order:
        """Dispatch a job to the best of `engines`, and take its hold. Pass `entitlement` if it is known."""
        entitlement = entitlement or job.reservation.entitlement(job.seats)
        guaranteed, within_share = entitlement is GUARANTEED, entitlement is not BORROWED
        if job.group.ending:
            engines = handover.lasting(engines, job)
        cached = 0  # the prompt tokens that the engine probably need not compute
        if job.prompt is not None:
            match = self.affinity.find(job.prompt)
            engine = routing.by_prefix_affinity(engines, job, guaranteed, match)
            self.affinity.remember(match.marks, engine)
            if engine.pacer is not None and engine is match.engine:
                cached = job.prompt_tokens * match.known // len(job.prompt.text)
        else:
            engine = engines[0] if len(engines) == 1 else routing.by_load(engines, job, guaranteed)
        if within_share:
            waits = not guaranteed and (job.queued_for > 0 or not engine.queue.has_free_slot)
            priority = within_share_priority(batch=job.batch, waits=waits)
        else:
            rank = job.group.fair_share.rank(job.reservation.account)
            priority = borrowing_priority(batch=job.batch, rank=rank, background=job.background)
        if job.hold is not None:
            job.hold.take()
        self.place(job, engine, priority, guaranteed, within_share, now, now, cached)
        return SEND, job, None

    def place(
        self,
        job: Job,
        engine: Engine,
        priority: int,
        guaranteed: bool,
        within_share: bool,
        sent_at: float,
        now: float,
        cached_tokens: int = 0,
    ) -> None:
        """Count a job's seats on an engine, as this scheduler or another replica has decided."""
        job.state = TRANSITIONS[job.state, "dispatch"]
        reservation, team, seats = job.reservation, job.team, job.seats
        self._dispatches = job.dispatch_order = team.last_dispatch[job.key] = order = self._dispatches + 1
        if len(team.last_dispatch) > MAX_KEYS:
            team.forget_oldest_keys()
        job.priority = priority
        job.dispatch = dispatch = Dispatch(
            job=job,
            engine=engine,
            reservation=reservation,
            sequences=job.sequences,
            seats=seats,
            priority=priority,
            order=order,
            sent_at=sent_at,
            guaranteed=guaranteed,
            within_share=within_share,
            remote=job.remote,
            reclaim_at=sent_at + reservation.rules.reclaim_after,
        )
        team.held += seats
        reservation.count_held(seats, within_share)
        engine.add(dispatch)
        if engine.pacer is not None:
            engine.pacer.add(reservation.account.org, job.prompt_tokens - cached_tokens, seats * within_share)
        if not job.remote:
            if job.reclaims and not (within_share or job.background):
                self.borrowing_again[dispatch] = None
            if self.listener is not None:
                self.listener.job_changed(job)
        elif dispatch.waiting_sequences and not guaranteed:
            # If a local guaranteed request was sent at about the same time, nobody knows which runs.
            # Wrongly assuming that the guaranteed request runs would mean that nothing is reclaimed for it.
            # The opposite mistake only closes a borrower that has done no work.
            engine.queue.overtake(dispatch, sent_at - RACE_SECONDS, now)
        reservation.meter.update(now)
        if self._lending.outdated:
            self._lending.update_outdated(now)

    def release(self, job: Job, now: float) -> None:
        """End a job's dispatch. The caller then dispatches, queues, refuses or finishes the job."""
        dispatch, job.dispatch = job.dispatch, None
        assert dispatch is not None
        engine, reservation = dispatch.engine, job.reservation
        engine.remove(dispatch, now)
        frees_a_slot = engine.reclaim_cooldown.slots and dispatch.guaranteed and dispatch.engine_done
        if frees_a_slot and reservation not in self._waiting.queues.get(job.group, ()):
            engine.reclaim_cooldown.keep_slots(job.sequences, now)
        job.team.held -= job.seats
        reservation.count_held(-job.seats, dispatch.within_share)
        if self.borrowing_again:
            self.borrowing_again.pop(dispatch, None)
        reservation.meter.update(now)
        if self._lending.outdated:
            self._lending.update_outdated(now)

    def reclassify(self, dispatch: Dispatch, *, within_share: bool) -> None:
        """Change whether a request can be reclaimed. The request runs on at its old priority."""
        dispatch.reservation.count_held(-dispatch.seats, dispatch.within_share)
        dispatch.reservation.count_held(dispatch.seats, within_share)
        dispatch.within_share = within_share
        if within_share:
            self.borrowing_again.pop(dispatch, None)
            del dispatch.engine.borrowers[dispatch]
        else:
            dispatch.guaranteed = False
            dispatch.engine.borrowers[dispatch] = None
        if self.listener is not None and not dispatch.remote:
            self.listener.job_changed(dispatch.job)

    def move(self, job: Job, group: EngineGroup) -> None:
        """Move a job, with any seats that it holds, to its group under a new configuration."""
        old_team, old_reservation = job.team, job.reservation
        job.group, job.reservation = group, group.reservation(old_reservation.account.org)
        if job.background:
            job.reservation = job.reservation.background
        job.team = job.reservation.account.team(old_team.name)
        if (dispatch := job.dispatch) is not None:  # the old reservation is discarded, but a team lasts
            old_team.held -= job.seats
            job.team.held += job.seats
            dispatch.reservation = job.reservation
            job.reservation.count_held(job.seats, dispatch.within_share)
            job.reservation.count_not_running(job.seats - dispatch.running_seats)
