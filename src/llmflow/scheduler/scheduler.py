"""Every decision about a request, from its arrival to its end.

Each method takes an event and the time, and returns the orders that follow. The usual life of a request is
`Association.job`, `submit`, `output` if it streams, and `finish`. In the background, each engine's gauges
are read whenever `wants_gauges` says so, and `tick` then acts on the reading.

A guaranteed job is dispatched at once. Any other job is dispatched when an engine is below its concurrency
limit, and is queued until then. A background job never counts against its organisation's reservation, and
gives way to every other job.

Invariants: each seat is released exactly once. A job waits only for one of these reasons:
- it is not guaranteed, and no engine accepts it, by its concurrency limit, its headroom and its pacing;
- free seats are being saved up for a larger job ahead of it;
- its hold cannot be taken;
- or none of its engines takes connections, or its only engine is still starting.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import final

from llmflow.config.settings import Settings
from llmflow.domain.cost import PastUsage, decayed
from llmflow.errors import ApiError, no_such_model
from llmflow.scheduler import routing
from llmflow.scheduler.dispatcher import Dispatcher
from llmflow.scheduler.engine import Engine, engines_by_model
from llmflow.scheduler.fairshare import BORROWING
from llmflow.scheduler.job import REFUSE, TRANSITIONS, Association, Job, Order, SchedulerListener
from llmflow.scheduler.lending import LendingMeter
from llmflow.scheduler.pool import EngineGroup, OrgStatus, Pool, Unavailable
from llmflow.scheduler.queue import WaitingJobs
from llmflow.scheduler.reclaim import Reclaimer
from llmflow.scheduler.reservations import BORROWED, GUARANTEED, Reservation

TICK_SECONDS = 0.25  # between readings of a busy engine's gauges
MIN_TICK_SECONDS = 0.025  # so that guaranteed requests which arrived together are helped together
RETRY_SECONDS = 5  # the `Retry-After` of a request that the queue refuses


@final
class Scheduler:
    """The pools, engines and jobs of one gateway."""

    def __init__(self, settings: Settings, now: float) -> None:
        self.engines: list[Engine] = []  # the retired ones too, until `forget`
        self.every_pool: dict[str, Pool] = {}  # a removed pool keeps its usage, in case it returns
        self.generation = 0  # counts the calls of `configure`, each of which replaces every reservation
        self.lending = LendingMeter()
        self.waiting = WaitingJobs(settings.team_weights(), settings.limits.max_waiting_bytes)
        self.memory = self.waiting.memory
        self.dispatcher = Dispatcher(self.lending, self.waiting)
        self.reclaimer = Reclaimer(self.dispatcher, self.waiting)
        self.closed: Collection[str] = ()  # the models that take no new job: retired, or under maintenance
        self.awaited: Collection[str] = ()  # the models for which an engine is starting; `configure` reads it
        self._listener: SchedulerListener | None = None
        self._drained: Collection[str] = ()
        self._health: dict[Engine, tuple[bool, bool, bool]] = {}  # as of the latest review
        self.configure(settings, now)

    # The configuration

    def configure(self, settings: Settings, now: float) -> list[Order]:
        """Apply new settings, except the teams' weights. Every job keeps its seats or its place."""
        self.generation += 1
        self.engines_by_model = by_model = engines_by_model(settings, self.engines)
        configured = dict.fromkeys(engine for engines in by_model.values() for engine in engines)
        self.engines[:] = [*configured, *(engine for engine in self.engines if engine not in configured)]
        for engine in self.engines:
            engine.capacity_share, engine.retired = 0.0, engine not in configured
        self._mark_drained()
        for name in settings.pools:
            if name not in self.every_pool:
                self.every_pool[name] = Pool(name, self.lending, now)
        for pool in self.every_pool.values():
            pool.configure(settings, by_model, self.engines, now)
        self.pools = {name: self.every_pool[name] for name in settings.pools}
        for engine in self.engines:  # an engine in several pools keeps to the lowest rate
            rates = [
                pool.settings.prefill_rate for pool in self.pools.values() if engine in pool.whole.engines
            ]
            engine.configure(min(filter(None, rates), default=None), now)
        self._groups = {
            model: group for pool in self.pools.values() for model, group in pool.group_of.items()
        }
        for model in self._groups.keys() & self.awaited:
            self._groups[model].awaits_engine = True
        self.memory.limit = settings.limits.max_waiting_bytes
        self._served_names = {model.name: model.upstream_model for model in settings.models.values()}
        self._half_life = settings.half_life
        self._idle_tick = settings.health.interval

        for engine in self.engines:
            for dispatch in engine.dispatches:
                self.regroup(dispatch.job)
        self.waiting.regroup(self.regroup)
        self.lending.update_all(now)
        self._review_health(now)
        return self.dispatch_queued(now)

    def regroup(self, job: Job) -> None:
        """Move a job to its engine group under the present configuration."""
        group = self._groups.get(job.model) or self.every_pool[job.group.rules.name].removed
        self.dispatcher.move(job, group)

    @property
    def weights(self) -> Mapping[str, float]:
        return self.waiting.weights

    def set_weights(self, weights: Mapping[str, float], renamed: Mapping[str, str] | None = None) -> None:
        """Replace the teams' weights. A team that is absent weighs 1. A `renamed` team keeps its usage."""
        self.waiting.weights = weights
        for former, current in (renamed or {}).items():
            for pool in self.pools.values():
                pool.fair_share.rename_team(former, current)

    def listen(self, listener: SchedulerListener) -> None:
        """Make this scheduler one replica among several (see `replication.py`)."""
        self._listener = self.dispatcher.listener = self.waiting.listener = listener

    def drain(self, urls: Collection[str], now: float) -> list[Order]:
        """Give the engines at these URLs no new request, and return every other engine to service."""
        self._drained = urls
        self._mark_drained()
        return self.review(now)

    def _mark_drained(self) -> None:
        for engine in self.engines:
            by_itself = engine.registered is not None and engine.registered.draining
            engine.health.drained = by_itself or engine.upstream.base_url in self._drained

    def forget(self, engine: Engine) -> None:
        """Drop a retired engine whose last request has ended."""
        self.engines.remove(engine)
        del self._health[engine]
        self.dispatcher.affinity.forget(engine)

    # The life of a job

    def association(self, model: str, org: str, team: str, sender: str) -> Association:
        """Return a sender's association with a configured model, valid until the next `configure`."""
        group = self._groups[model]
        reservation = group.reservation(org)
        return Association(model, group, reservation, reservation.account.team(team), sender)

    def submit(self, job: Job, now: float, budget_checked: bool = False) -> list[Order]:
        """Dispatch, queue or refuse a new job. In every case the caller must `finish` the job in the end.

        `budget_checked` says that the job's `blocking_budget` has only just returned None.
        """
        group, account = job.group, job.reservation.account
        if (job.model in self.closed or not (group.serving and account.share)) and (
            refusal := self.refusal(job)
        ):
            return [self._refuse(job, refusal, now)]
        if budget_checked or job.blocking_budget() is None:
            entitlement = job.reservation.entitlement(job.seats)
            if entitlement is GUARANTEED:
                job.arrived_guaranteed = True
                return [self.dispatcher.dispatch(job, group.usable, now, entitlement)]
            if not self.waiting.queues and (engines := routing.accepting_engines(job)):
                return [self.dispatcher.dispatch(job, engines, now, entitlement)]
        self.waiting.add(job, now)
        orders = self.dispatch_queued(now)
        if (
            job.queued_at is not None
            and not job.background
            and (refusals := self._enforce_queue_limits(job, now))
        ):
            orders += refusals + self.dispatch_queued(now)  # seats may have been saved up for a refused job
        return orders

    def refusal(self, job: Job) -> ApiError | None:
        """Return why `submit` would refuse a new job, however short the queue is."""
        return Unavailable() if job.model in self.closed else job.group.refusal(job.reservation.account)

    def would_take(self, job: Job, now: float, *, at_once: bool) -> bool:
        """Whether a new job has a working engine, and the right and the budget to use it.

        With `at_once`, the job must also not have to wait. Fallbacks use this method to choose a model.
        """
        group, reservation, blocker = job.group, job.reservation, job.blocking_budget()
        if isinstance(blocker, ApiError) or not group.available(now) or job.model in self.closed:
            return False
        borrow = "all" if reservation.account.share else group.rules.borrow
        if borrow == "all" and not at_once:
            return True
        if blocker is not None or borrow == "shareholders":
            return False
        return reservation.guarantees(job.seats) or (
            not self.waiting.has_foreground(group) and bool(routing.accepting_engines(job))
        )

    @staticmethod
    def inherit_wait(job: Job, finished: Job) -> None:
        """Copy the time spent waiting from a finished job to the fallback's job that replaces it."""
        job.queued_for, job.waited_for_budget = finished.queued_for, finished.waited_for_budget

    def output(self, job: Job, now: float) -> None:
        """Report that the client is being sent the first output of a stream."""
        job.state = TRANSITIONS[job.state, "output"]
        dispatch = job.dispatch
        assert dispatch is not None
        if not job.wait_counted:
            self._count_wait(job, now, True)
        dispatch.streaming, dispatch.first_output_at = True, now
        if dispatch.waiting_in_engine:
            dispatch.engine.queue.start(dispatch, 1, now)
            self.lending.update_outdated(now)
        if self._listener is not None and not job.remote:
            self._listener.job_changed(job)

    @staticmethod
    def engine_done(job: Job, done: bool = True) -> None:
        """Report that the engine has answered or failed, so that the job is not reclaimed any more.

        Call this method before `retry` or `requeue`, or if `finish` will not follow at once. `done=False`
        withdraws the report, for a request that is sent again on a fresh connection.
        """
        if job.dispatch is not None:
            job.dispatch.engine_done = done

    def retry(self, job: Job, tried: Collection[Engine], now: float) -> list[Order]:
        """Move a job that an engine has failed to an untried engine, regardless of the concurrency limits.

        A borrowing job that would take a slot which is kept for owners goes to the head of its queue instead.
        """
        self.dispatcher.release(job, now)
        self._review_health(now)
        untried = routing.untried(job.group.serving, tried, now)
        if engines := [engine for engine in untried if routing.has_slots(engine, job)]:
            order = self.dispatcher.dispatch(job, engines, now)
        elif untried:
            job.failed_on = frozenset(tried)
            self.waiting.add(job, now)
            return self.dispatch_queued(now)
        else:
            order = self._refuse(job, job.group.refusal(job.reservation.account) or _all_tried(), now)
        return [order, *self.dispatch_queued(now)]

    def requeue(self, job: Job, now: float) -> list[Order]:
        """Put a dispatched job back at the head of its queue, as when no engine could be reached."""
        self.dispatcher.release(job, now)
        self._review_health(now)
        self.waiting.add(job, now)
        return self.dispatch_queued(now)

    def finish(
        self,
        job: Job,
        now: float,
        cost: int = 0,
        tokens: int = 0,
        engine_done: bool = False,
        served: bool = True,
    ) -> list[Order]:
        """End a job in any state, charge its usage, and dispatch whatever can go in its place.

        The job's hold is given back, so its budgets must have been charged first. `engine_done` saves a call
        of the method of that name. `served` is False if no engine did any work for the job, which the lending
        report then counts as never started.
        """
        job.state = TRANSITIONS[job.state, "finish"]
        dispatch, reservation, waiting = job.dispatch, job.reservation, self.waiting
        if dispatch is not None and engine_done:
            dispatch.engine_done = True
        if not job.wait_counted:
            if not served:
                self._count_wait(job, now, False)
            elif (
                dispatch is not None
                and not job.stream
                and (dispatch.preempted or not dispatch.waiting_in_engine)
            ):
                self._count_wait(job, dispatch.running_since, True)
            else:  # if an answer came all the same, the request started at some time before now
                self._count_wait(job, now, dispatch is not None and dispatch.engine_done)
        if job.hold is not None:
            job.hold.give_back()
        job.holder = None  # or the job and its holder would keep each other alive until a garbage collection
        job.group.fair_share.charge(reservation.account, job.team, cost, tokens, now)
        orders: list[Order] = []
        if dispatch is not None:
            self.dispatcher.release(job, now)
            if waiting.queues:
                job.group.count_end(reservation)
            if dispatch.within_share and (reservation.not_running or self.dispatcher.borrowing_again):
                orders = self.reclaimer.promote(job.group, reservation, now)
        elif job.queued_at is not None:
            waiting.remove(job, now)
        return orders + self.dispatch_waiting(now) if waiting.queues or waiting.budget_waiters else orders

    def engines_for_tokenizer(
        self, model: str, org: str, tried: Collection[Engine], now: float
    ) -> list[Engine]:
        """Return at least one engine for a request that does not run the model, or raise `ApiError`.

        Such a request takes no seat and has no job. In the queue it would wait for a slot that it does not
        need, and at an engine it would distort the estimate of vLLM's queue.
        """
        if (group := self._groups.get(model)) is None:
            raise no_such_model()
        if refusal := group.refusal(group.reservation(org).account):
            raise refusal
        if model in self.closed or not group.serving:
            raise Unavailable
        if not (engines := routing.untried(group.serving, tried, now)):
            raise _all_tried()
        return engines

    # The queue

    def dispatch_waiting(self, now: float) -> list[Order]:
        """Dispatch every job that can go now, including those that were waiting for a budget."""
        orders = []
        for _ in self.waiting.unblock() if self.waiting.budget_waiters else ():
            orders += self.dispatch_queued(now)
        return orders + self.dispatch_queued(now)

    def dispatch_queued(self, now: float) -> list[Order]:
        """Dispatch queued jobs, in their order, until no further job can go."""
        orders = []
        set_aside: set[Engine] = set()  # engines whose free seats are being saved up for a large job
        skipped: set[Reservation] = set()  # free seats would not help their next jobs, which hold up nobody
        while job := self.waiting.next(set_aside, skipped):
            group, entitlement = job.group, job.reservation.entitlement(job.seats)
            blocker = job.blocking_budget() if group.serving else group.refusal(job.reservation.account)
            if isinstance(blocker, ApiError):
                order = self._refuse(job, blocker, now)
            elif blocker is not None:
                self.waiting.block(job, blocker)
                continue
            elif (
                engines := group.usable
                if entitlement is GUARANTEED
                else routing.accepting_engines(job, set_aside)
            ):
                self.waiting.remove(job, now)
                order = self.dispatcher.dispatch(job, engines, now, entitlement)
            elif entitlement is BORROWED and not job.background and (refusal := _too_large(job)):
                order = self._refuse(job, refusal, now)  # A reload or a failure came while the job waited.
            elif (entitlement is BORROWED and routing.too_large_to_borrow(job)) or (
                group.rules.prefill_rate and routing.accepting_engines(job, set_aside, paced=False)
            ):
                skipped.add(job.reservation)
                continue
            else:
                set_aside.update(group.usable)
                continue
            if not job.remote:
                orders.append(order)
            elif self._listener is not None and job.dispatch is not None:
                self._listener.granted(job, job.dispatch.engine)
        return orders

    # The engines

    def review(self, now: float) -> list[Order]:
        """React to any change in the engines' health."""
        return self.dispatch_queued(now) if self._review_health(now) else []

    def can_serve(self, model: str, now: float) -> bool:
        """Whether some engine of the model works, is not drained, and has the model."""
        return any(
            engine.health.available(now) and self._served_names[model] not in engine.health.lacking
            for engine in self.engines_by_model.get(model, ())
        )

    def serving(self, model: str) -> Sequence[Engine]:
        """Return the engines that may be sent the model's requests, if only as a last resort."""
        return group.serving if (group := self._groups.get(model)) else ()

    def stranded(self, now: float) -> list[EngineGroup]:
        """Return the groups that have jobs queued, but no available engine."""
        return [group for group in self.waiting.queues if not group.available(now)]

    def wants_gauges(self, engine: Engine, now: float) -> bool:
        """Whether to read the gauges now. A reading is 67 KB, so only a busy engine is read often."""
        busy = (
            engine.borrowers
            or engine.queue.waiting
            or self.waiting.queues
            or engine.seats >= 0.75 * engine.capacity_share
        )
        often = busy and engine.concurrency.limit < math.inf
        return now >= engine.concurrency.read_at + (TICK_SECONDS / 2 if often else self._idle_tick)

    def next_tick(self, engine: Engine, now: float) -> float:
        """Return the seconds until `tick` should be called again."""
        due = [
            each.reclaim_at - now
            for each in engine.queue.waiting
            if each.reclaim_at > now and (each.guaranteed or (engine.background and not each.job.background))
        ]
        return max(MIN_TICK_SECONDS, min([TICK_SECONDS, *due]))

    def tick(self, engine: Engine, now: float) -> list[Order]:
        """Act on an engine's latest reading: reclaim seats, and dispatch up to the new concurrency limit."""
        self.lending.update_outdated(now)
        self._review_health(now)
        engine.update_time_left(now)
        if engine.pacer is not None:
            engine.update_pacer(now)
        in_cooldown = engine.reclaim_cooldown.slots
        engine.reclaim_cooldown.expire(engine.concurrency.ends_per_second, now)
        orders: list[Order] = []
        if now - engine.concurrency.read_at <= 2 * TICK_SECONDS:  # nothing is closed on an old reading
            orders = self.reclaimer.review(engine, now)
        orders += self.dispatch_waiting(now)  # a budget's new period can unblock jobs, with no other event
        if self._listener is not None and in_cooldown and not engine.reclaim_cooldown.slots:
            self._listener.cooldown_ended(engine)
        return orders

    # Usage and figures

    def restore(
        self, history: Iterable[PastUsage], unix_time: float, now: float, *, replace: bool = False
    ) -> None:
        """Add the stored usage, which went on decaying while the gateway was down.

        With `replace`, and for a replica, `history` includes what has been counted, and takes its place.
        """
        for known in self.every_pool.values() if replace or self._listener is not None else ():
            known.fair_share.clear_usage()
        for past in history:
            if (pool := self.pools.get(past.pool)) is not None:
                left = decayed(1.0, unix_time - past.at, self._half_life)
                account = pool.fair_share.account(past.org)
                pool.fair_share.charge(
                    account, account.team(past.team), past.cost * left, past.tokens * left, now
                )

    def org_statuses(self, now: float) -> dict[str, list[OrgStatus]]:
        return {name: pool.org_statuses(now) for name, pool in self.pools.items()}

    def jobs_by_model(self) -> Counter[str]:
        """Count the jobs that are queued or in flight."""
        queued = (
            job for queues in self.waiting.queues.values() for queue in queues.values() for job in queue
        )
        in_flight = (dispatch.job for engine in self.engines for dispatch in engine.dispatches)
        return Counter(job.model for jobs in (queued, in_flight) for job in jobs)

    def waits_by_model(self) -> dict[str, list[float]]:
        """Return the time at which each queued job began to wait. Nobody waits for a background job."""
        waits = defaultdict(list)
        for queues in self.waiting.queues.values():
            for job in (job for queue in queues.values() for job in queue if not job.background):
                waits[job.model].append(job.queued_at or 0.0)
        return waits

    def longest_guaranteed_waits(self, now: float) -> dict[tuple[str, str], float]:
        """Return the age of the oldest job that arrived guaranteed and has not run, by pool and organisation.

        A wait for a budget does not count, since it is not a wait for a seat.
        """
        jobs = [
            job
            for queues in self.waiting.queues.values()
            for each in queues.values()
            for job in each.returned
        ]
        for engine in self.engines:
            jobs += [
                each.job for each in engine.queue.waiting if each.waiting_in_engine and not each.preempted
            ]
        longest: dict[tuple[str, str], float] = {}
        for job in jobs:
            if job.arrived_guaranteed and not job.wait_counted:
                scope = job.group.rules.name, job.reservation.account.org
                longest[scope] = max(longest.get(scope, 0.0), now - job.arrived_at)
        return longest

    def _count_wait(self, job: Job, until: float, started: bool) -> None:
        """Give the lending report the job's wait, unless the job was only ever a borrower."""
        job.wait_counted = True
        if job.arrived_guaranteed:
            counts = True
        elif job.dispatch is not None:
            counts = job.priority < BORROWING
        else:  # the job left unsent; if it was refused on arrival, it never waited
            waited = job.queued_at is not None or job.queued_for > 0
            counts = waited and job.reservation.fits_within_share(job.seats)
        if counts:
            job.reservation.meter.count_wait(until - job.arrived_at, job.arrived_guaranteed, started)

    def _enforce_queue_limits(self, newcomer: Job, now: float) -> list[Order]:
        account, rules, orders = newcomer.reservation.account, newcomer.group.rules, []

        def refuse(job: Job, reason: str) -> None:
            orders.append(self._refuse(job, ApiError(429, reason, retry_after=RETRY_SECONDS), now))

        if refusal := _too_large(newcomer):
            orders.append(self._refuse(newcomer, refusal, now))
        elif rules.borrow == "spare" and not account.share and newcomer.waits_for is None:
            refuse(
                newcomer,
                f"pool {rules.name} is full, and lends only its spare seats to those without a share",
            )
        elif account.waiting > rules.max_queue:
            refuse(
                newcomer,
                f"{account.org} already has {rules.max_queue} requests waiting for this pool (max_queue)",
            )
        while (job := self.memory.job_to_evict()) is not None:
            refuse(job, f"the requests that {job.reservation.account.org} has waiting fill max_waiting_bytes")
        return orders

    def _refuse(self, job: Job, error: ApiError, now: float) -> Order:
        if job.queued_at is not None:
            self.waiting.remove(job, now)
        job.state = TRANSITIONS[job.state, "refuse"]
        return REFUSE, job, error

    def _review_health(self, now: float) -> bool:
        """Apportion the seats again if any engine's health has changed, and return whether it has."""
        health = {
            engine: (engine.health.working(now), engine.health.down(now), engine.health.takes_requests)
            for engine in self.engines
        }
        changed = [engine for engine in self.engines if health[engine] != self._health.get(engine)]
        self._health = health
        for engine in changed:
            engine.concurrency.peak = 0  # the engine may come back with fewer slots
        if changed:
            for pool in self.pools.values():
                pool.apportion_seats(now)
            self.lending.update_all(now)
        return bool(changed)


def _too_large(job: Job) -> ApiError | None:
    """Return the refusal of a job that fits neither its reservation nor the slots that an engine lends."""
    group, reserved = job.group, min(each.reserved for each in job.reservation.chain)
    if job.seats <= reserved or not routing.too_large_to_borrow(job):
        return None
    lent = max(0, *(engine.lendable_slots for engine in group.usable))
    advice = "send fewer prompts at once, or a lower n" if job.slots > 1 else "ask an operator"
    reason = (
        f"this request needs {job.seats} seats, but {job.reservation.account.org} has {reserved} for this "
        f"model, and an engine lends at most {lent} slots (preemption_slots): {advice}"
    )
    if len(group.usable) < len(group.engines):  # The reservation grows again when the engines return.
        return ApiError(503, reason, retry_after=RETRY_SECONDS)
    return ApiError(400, reason)


def _all_tried() -> ApiError:
    return ApiError(502, "no upstream could serve the request: every engine of this model has been tried")
