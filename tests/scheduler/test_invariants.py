"""The scheduler's invariants, through any order of events and any readings, true or not."""

import sys
from collections import Counter
from dataclasses import replace
from fractions import Fraction

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from llmflow.config.settings import Limits
from llmflow.scheduler import routing
from llmflow.scheduler.fairshare import BACKGROUND
from llmflow.scheduler.gauges import Gauges
from llmflow.scheduler.job import Action, JobState
from tests.scheduler.site import SHARES, Site

LAYOUTS = [
    {"m": [0]},
    {"m": [0, 1]},
    {"m": [0], "n": [1]},
    {"m": [0, 1], "n": [1]},
    {"m": [0, 1], "n": [1, 2]},
]
ANY = st.integers(0, 999)
SITES = {
    "models": st.sampled_from(LAYOUTS),
    "capacity": st.sampled_from([4, 7]),
    "max_inflight": st.sampled_from([None, None, 4]),
    "reclaim": st.sampled_from(["unsent", "all"]),
    "lend": st.sampled_from([1, 1, Fraction(1, 2)]),
    "slots": st.sampled_from([None, None, 9]),
    "prefill_rate": st.sampled_from([None, None, 40]),
}


def worst_priority(job):
    return 119 if job.background else 101


class Scheduling(RuleBasedStateMachine):
    """Keeps its own account of where each request is, from the orders alone.

    tests/gateway/replicas/test_invariants.py runs the same rules on several replicas, through the hooks
    below.
    """

    site = None
    steady = False  # the configuration and the engines' health never change
    exact = True  # this scheduler alone gives out the seats

    @initialize(**SITES)
    def build(self, **options):
        self.new_site(**options)

    def new_site(self, lend, **options):
        limits = Limits(max_waiting_bytes=30)
        self.site = Site(orgs={"A": {"lend": lend}}, limits=limits, max_queue=12, **options)
        self.scheduler = self.site.scheduler
        self.waiting, self.in_flight = [], []
        self.lends_all = lend == 1 and not (options.get("slots") or options.get("prefill_rate"))

    def new_job(self, model, org, team, key, *arguments, **options):
        return self.scheduler.association(model, org, team, key).job(*arguments, self.site.now, **options)

    def finish(self, job, now, tokens=0, engine_done=False):
        return self.scheduler.finish(job, now, 0, tokens, engine_done)

    def configure(self, settings, now):
        return self.scheduler.configure(settings, now)

    def remote_jobs(self):
        return []

    def sent(self):
        """The jobs that have reached their engines."""
        return self.in_flight

    def sequences_at(self, engine):
        return sum(job.sequences for job in self.in_flight if job.engine is engine)

    def happen(self, event, *arguments, seconds=0.02, may_exceed=False):
        """`may_exceed` is for events that can put an organisation over its reservation, such as a reload."""
        self.site.now += seconds
        protected = {job for job in self.sent() if job.dispatch is not None and job.dispatch.within_share}
        begun = {job for job in self.in_flight if job.state is JobState.STREAMING}
        reclaims = {job: job.reclaims for job in self.in_flight}
        within_before = self.within_share()
        orders = event(*arguments, self.site.now)
        refused = []
        for action, job, error in orders:
            if action is Action.SEND:
                assert job.engine is None or job.engine in job.group.serving
                assert job in self.waiting
                self.waiting.remove(job)
                self.in_flight.append(job)
            elif action is Action.REQUEUE:
                assert job not in begun, "its client would see the answer twice"
                self.in_flight.remove(job)
                self.waiting.append(job)
            else:
                assert job not in protected
                assert not (job.background and error.status == 429), "the queue's limits spare it"
                (self.in_flight if job in self.in_flight else self.waiting).remove(job)
                refused.append(job)
        assert all(job.reclaims == reclaims[job] for job in protected)
        for reservation, seats in () if may_exceed else self.within_share().items():
            assert seats <= max(reservation.reserved, within_before[reservation])
        for action, job, _ in orders if self.exact or not may_exceed else ():
            if action is Action.SEND and job.dispatch and job.dispatch.within_share:
                assert all(self.within_share()[each] <= each.reserved for each in job.reservation.chain)
        for job in refused:
            self.happen(lambda now, job=job: self.finish(job, now))

    def dispatches(self):
        return [job.dispatch for job in self.in_flight + self.remote_jobs() if job.dispatch]

    def queued(self):
        return self.waiting + [job for job in self.remote_jobs() if job.queued_at is not None]

    def within_share(self):
        return self.seats(each for each in self.dispatches() if each.within_share)

    def seats(self, dispatches, count="seats"):
        seats = Counter()
        for dispatch in dispatches:
            seats.update(dict.fromkeys(dispatch.reservation.chain, getattr(dispatch, count)))
        return seats

    def pick(self, among, number):
        return among[number % len(among)]

    @rule(
        org=st.sampled_from("AABZ"),
        model=ANY,
        who=st.integers(0, 3),
        sequences=st.sampled_from([1, 1, 1, 1, 2, 9]),
        count=st.sampled_from([1, 1, 6]),
        batch=st.booleans(),
        background=st.sampled_from([False, False, True]),
    )
    def submit(self, org, model, who, sequences, count, batch, background=False):
        name = self.pick(list(self.site.settings.models), model)
        for _ in range(count):
            what = name, org, f"t{who % 2}", f"k{who}", sequences, 10, batch
            job = self.new_job(*what, size=1 + who, stream=who % 2 == 0, background=background)
            self.waiting.append(job)
            self.happen(self.scheduler.submit, job)

    @precondition(lambda self: self.sent())
    @rule(number=ANY, tokens=ANY)
    def end(self, number, tokens):
        self.in_flight.remove(job := self.pick(self.sent(), number))
        self.happen(lambda now: self.finish(job, now, tokens, engine_done=True))

    @precondition(lambda self: self.waiting)
    @rule(number=ANY)
    def cancel(self, number):
        self.waiting.remove(job := self.pick(self.waiting, number))
        self.happen(self.finish, job)

    @precondition(lambda self: self.sent())
    @rule(number=ANY)
    def output(self, number):
        if not (job := self.pick(self.sent(), number)).background:
            self.scheduler.output(job, self.site.now)

    @precondition(lambda self: self.sent())
    @rule(number=ANY)
    def fail(self, number):
        job = self.pick(self.sent(), number)
        if set(job.group.serving) - {job.engine} and job.state is not JobState.STREAMING:
            self.in_flight.remove(job)
            self.waiting.append(job)
            failed = job.engine
            self.happen(self.scheduler.retry, job, [failed])
            if job.engine is None:  # only a borrower may have to queue, for a slot that can be lent
                assert any(engine.headroom for engine in job.group.serving)
                assert not job.reservation.guarantees(job.seats)
            else:
                assert job.engine is not failed or job.group.usable == [failed]

    @precondition(lambda self: not self.steady)
    @rule(
        models=st.sampled_from(LAYOUTS),
        capacity=st.sampled_from([4, 7]),
        max_inflight=st.sampled_from([None, 4]),
        swap=st.booleans(),
    )
    def reload(self, models, capacity, max_inflight, swap):
        old = self.site.settings
        a, b = (SHARES[org] for org in ("BA" if swap else "AB"))
        self.site.settings = replace(
            old,
            orgs={**old.orgs, "A": replace(old.orgs["A"], share=a), "B": replace(old.orgs["B"], share=b)},
            pools={"p": replace(old.pools["p"], capacity=capacity)},
            models=Site(models=models, max_inflight=max_inflight).settings.models,
        )
        self.happen(self.configure, self.site.settings, may_exceed=True)

    @precondition(lambda self: not self.steady)
    @rule(urls=st.sampled_from([(), (), ("http://0",), ("http://1",)]))
    def drain(self, urls):
        self.happen(self.scheduler.drain, urls)

    @precondition(lambda self: not self.steady)
    @rule(number=ANY, well=st.booleans())
    def probe(self, number, well):
        self.pick(self.site.engines, number).health.probed(well=well)
        self.happen(self.scheduler.review)

    @rule(
        number=ANY,
        slots=st.sampled_from([2, 4, 4, 7]),
        foreign=st.sampled_from([0, 0, 0, 3, -5]),
        kv_usage=st.sampled_from([0.1, 0.99]),
        plugin=st.sampled_from([False, False, False, True]),
        preemptions=st.integers(0, 3),
        seconds=st.sampled_from([0.25, 1.0, 4.0]),
    )
    def read(self, number, slots, foreign, seconds, **others):
        engine = self.pick(self.site.engines, number)
        there = max(0, foreign + self.sequences_at(engine))
        gauges = Gauges(min(slots, there), max(0, there - slots), kv_tokens=100, **others)
        self.happen(
            lambda now: engine.observe(gauges, now) or self.scheduler.tick(engine, now), seconds=seconds
        )

    @rule(number=ANY)
    def lose_gauges(self, number):
        engine = self.pick(self.site.engines, number)
        self.happen(lambda now: engine.observe(None, now) or self.scheduler.tick(engine, now))

    @invariant()
    def every_seat_is_counted_once(self):
        assert all(job.engine and job.queued_at is None for job in self.in_flight)
        assert all(job.queued_at is not None and not job.engine for job in self.waiting)
        assert all(job.state in (JobState.DISPATCHED, JobState.STREAMING) for job in self.in_flight)
        assert all(job.state is JobState.QUEUED for job in self.queued())
        dispatches, queued = self.dispatches(), self.queued()
        held, within = self.seats(dispatches), self.within_share()
        not_running = held - self.seats(dispatches, "running")
        assert all(min(d.running, d.waiting_sequences, d.finished_sequences) >= 0 for d in dispatches)
        for group in [*self.site.pool.groups, self.site.pool.removed]:
            queues = self.scheduler.waiting.queues.get(group, {})
            for each in group.reservations.values():
                lines = [d for d in dispatches if d.job.background and d.reservation.account is each.account]
                inside = [d for d in lines if group in (d.job.group, *d.job.group.outer)]
                assert each.background_running == sum(d.running for d in inside)
            for each in [r for real in group.reservations.values() for r in (real, real.background)]:
                assert (each.held, each.within_share, each.not_running) == (
                    held[each],
                    within[each],
                    not_running[each],
                )
                in_queue = queues[each].count if each in queues else 0
                assert in_queue == sum(job.reservation is each for job in queued)
        for engine in self.site.engines:
            there = [d for d in dispatches if d.engine is engine]
            assert set(engine.queue.running) == {d for d in there if d.running}
            assert Counter(engine.queue.waiting) == Counter(d for d in there if d.waiting_sequences)
            assert (engine.inflight, engine.seats) == (len(there), sum(d.seats for d in there))
            assert engine.queue.sequences == sum(d.running + d.waiting_sequences for d in there)
            lines = [d for d in there if d.job.background]
            assert (set(engine.background), engine.background_seats) == (
                set(lines),
                sum(d.seats for d in lines),
            )
            assert engine.queue.background_sequences == sum(d.running + d.waiting_sequences for d in lines)
        assert self.scheduler.memory.used == sum(job.size for job in self.waiting if not job.background)
        for account in self.site.pool.fair_share.accounts.values():
            assert account.waiting == sum(
                j.reservation.account is account for j in queued if not j.background
            )

    @invariant()
    def background_jobs_only_borrow_and_come_last(self):
        for each in self.dispatches():
            assert each.job.background == (each.priority >= BACKGROUND)
            assert not (each.job.background and (each.within_share or each.guaranteed))

    @invariant()
    def reservations_fit_the_capacity(self):
        assert sum(self.site.reserved().values()) <= self.site.pool.settings.capacity

    @invariant()
    def nothing_waits_while_it_may_run(self):
        queued, queues = self.queued(), self.scheduler.waiting.queues
        gathering = any(job.seats > 1 for job in queued)
        foreground = [job for job in queued if not job.background]
        for job in {queues[job.group][job.reservation].first({}) for job in queued} if gathering else queued:
            group = job.group
            assert group.serving
            assert not job.reservation.guarantees(job.seats)
            if any(engine.headroom or engine.pacer for engine in group.engines):
                if len(queued) == 1:  # otherwise the job may be behind one that needs more
                    assert not routing.accepting_engines(job)
            elif (
                not gathering
                and not (job.background and foreground)
                and (self.lends_all or len(self.site.pool.groups) == 1)
                and group.lends(job.reservation, job.seats)
            ):
                assert not any(engine.accepts(1, worst_priority(job)) for engine in group.usable)

    @invariant()
    def seats_are_gathered_only_from_borrowers(self):
        """So that a large request gets its turn however busy the owners stay."""
        if self.lends_all and all(each.within_share for each in self.dispatches()):
            for job in self.waiting if len(self.site.pool.groups) == 1 else ():
                assert not any(engine.accepts(1, worst_priority(job)) for engine in job.group.usable)

    def teardown(self):
        if sys.exception():
            return
        while self.site and self.in_flight:
            self.end(0, 0)
        if self.site and self.lends_all:
            assert self.waiting == [], "one never got its turn"
            self.every_seat_is_counted_once()


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=120, stateful_step_count=40)
