"""The scheduler's stateful test on two and three replicas, whose batches arrive late but in one order."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule

from llmflow.domain.keys import Key
from llmflow.domain.ledger import Ledger
from llmflow.domain.rate_limits import KeyLimits, KeyUse, KeyUses
from llmflow.gateway.replicas.coordinator import Coordinator
from llmflow.scheduler.fairshare import BORROWING
from tests.scheduler import test_invariants as single

LIMITED_KEY, KEY_LIMIT = "k0", 3
FREE_HOLD = SimpleNamespace(blocking_budget=lambda: None, take=lambda: None, give_back=lambda: None, nano=1)


@dataclass(eq=False)
class Request:
    """Asks `may_send` only for a new dispatch or after `wake`, so that a missing `wake` leaves it stuck."""

    id: bytes
    key: Key
    key_use: KeyUse
    job: object = None
    tags: tuple = ()
    held_tokens: int = 0
    attempts: int = 0
    asked_about: object = None  # a dispatch
    sent: object = None  # a dispatch
    refused: bool = False

    @property
    def limits(self):
        return KeyLimits.of(self.key)

    def wake(self):
        self.asked_about = None

    def rate_limited(self, error):
        self.refused = True

    def recheck_key(self):
        pass


@dataclass(eq=False)
class Node:
    name: bytes
    site: object
    coordinator: Coordinator = None
    waiting: list = field(default_factory=list)
    in_flight: list = field(default_factory=list)
    orders: list = field(default_factory=list)
    key_uses: KeyUses = field(default_factory=KeyUses)
    ledger: Ledger = field(default_factory=lambda: Ledger(lambda: 0.0))
    due: bool = False  # it has something to publish
    heard: int = 0  # how far it has read the channel


class Replicas(single.Scheduling):
    """The inherited rules and invariants apply to one replica at a time."""

    exact = False

    @initialize(
        count=st.sampled_from([2, 3]), steady=st.booleans(), options=st.fixed_dictionaries(single.SITES)
    )
    def build(self, count, steady, options):
        """Unless the site is `steady`, the replicas also come to differ in configuration and health."""
        self.steady, self.nodes, self.channel, self.requests = steady, [], [], 0
        for number in range(count):
            self.new_site(**options)
            self.nodes.append(self.new_node(b"%d" % number))
        self.use(self.nodes[0])

    def new_node(self, name):
        node = Node(name, self.site)
        node.coordinator = Coordinator(
            node.site.settings,
            scheduler=node.site.scheduler,
            key_uses=node.key_uses,
            budgets=SimpleNamespace(ledger=node.ledger, expect=lambda records: None),
            unstored=list,
            carry_out=node.orders.extend,
            check_lease=lambda: None,
            now=lambda: node.site.now,
        )
        node.coordinator.outbox.wake = lambda: setattr(node, "due", True)
        node.coordinator.connect()
        return node

    def use(self, node):
        node.site.now = max(each.site.now for each in self.nodes)
        self.node, self.site, self.scheduler = node, node.site, node.site.scheduler
        self.waiting, self.in_flight = node.waiting, node.in_flight

    # The single scheduler's hooks

    def new_job(self, model, org, team, key_id, *arguments, size, stream, background):
        key = Key(id=key_id, org=org, team=team, max_inflight=KEY_LIMIT * (key_id == LIMITED_KEY))
        coordinator, now = self.node.coordinator, self.site.now
        self.requests += 1
        request = Request(
            b"%d" % self.requests, key, KeyUse() if background else self.node.key_uses.of(key, now)
        )
        request.key_use.take(0, now)
        hold = coordinator.share(FREE_HOLD)
        association = self.scheduler.association(model, org, team, key_id)
        request.job = association.job(
            *arguments, now, request, hold, size, stream=stream, background=background
        )
        coordinator.admitted(request)
        return request.job

    def finish(self, job, now, tokens=0, engine_done=False):
        self.node.coordinator.ended(job.holder, None, engine_done)
        job.holder.key_use.settle(0, 0, now)
        return super().finish(job, now, tokens, engine_done)

    def configure(self, settings, now):
        orders = super().configure(settings, now)
        self.node.coordinator.configure(settings)
        self.node.orders += orders
        return self.take_orders(now)

    def remote_jobs(self):
        return [remote.job for remote in self.node.coordinator.mirror.requests.values() if remote.job]

    def sent(self, node=None):
        return [job for job in (node or self.node).in_flight if job.holder.sent is job.dispatch]

    def sequences_at(self, engine):
        url = engine.upstream.base_url
        jobs = [job for node in self.nodes for job in self.sent(node)]
        return sum(job.sequences for job in jobs if job.engine.upstream.base_url == url)

    def happen(self, event, *arguments, **options):
        super().happen(event, *arguments, **options)
        for job in self.waiting + self.in_flight:
            request = job.holder
            if request and request.refused:
                (self.waiting if job in self.waiting else self.in_flight).remove(job)
                self.happen(self.finish, job)
            elif request and job.dispatch and job.dispatch not in (request.asked_about, request.sent):
                request.asked_about = job.dispatch
                if self.node.coordinator.may_send(request):
                    request.sent, request.attempts = job.dispatch, request.attempts + 1

    def take_orders(self, now):
        orders = list(self.node.orders)
        self.node.orders.clear()
        return orders

    # The channel

    def publish(self):
        if self.node.due:
            self.node.due = False
            self.channel.append((self.node, *self.node.coordinator.compose()))

    def hear(self, now):
        sender, batch, on_ack = self.channel[self.node.heard]
        self.node.heard += 1
        if sender is self.node:
            on_ack()
        else:
            self.node.coordinator.receive(sender.name, batch)
        return self.take_orders(now)

    @rule(number=single.ANY, publishes=st.booleans(), batches=st.sampled_from([0, 1, 3, 99]))
    def exchange(self, number, publishes, batches):
        """The present replica may publish. Then any replica takes over, and hears some batches."""
        if publishes:
            self.publish()
        self.use(self.pick(self.nodes, number))
        for _ in range(min(batches, len(self.channel) - self.node.heard)):
            self.happen(self.hear, seconds=0.001, may_exceed=True)

    @rule(org=st.sampled_from("AB"), who=st.integers(0, 3), count=st.sampled_from([1, 3]))
    def race(self, org, who, count):
        """Every replica takes seats for one organisation, before it has heard that the others do."""
        for node in self.nodes:
            self.use(node)
            self.submit(org, model=0, who=who, sequences=1, count=count, batch=False)
            self.publish()

    @rule()
    def settle(self):
        for _ in range(200):
            if not any(node.due or node.heard < len(self.channel) for node in self.nodes):
                break
            for number in range(len(self.nodes)):
                self.exchange(number, publishes=True, batches=99)
        else:
            raise AssertionError("the replicas never stop talking")
        for node in self.nodes:
            assert self.sent(node) == node.in_flight, "a request has its seats, but was never let go"
            others = {
                each
                for other in self.nodes
                if other is not node
                for each in other.coordinator.outbox.requests
            }
            assert set(node.coordinator.mirror.requests) == others

    @invariant()
    def nothing_waits_while_it_may_run(self):
        """With `lend` below 1, a guaranteed arrival can free seats that are lent only at the next tick."""
        if self.lends_all:
            super().nothing_waits_while_it_may_run()

    @invariant()
    def what_was_sent_fits_over_all_replicas(self):
        jobs = [job for node in self.nodes for job in self.sent(node)]
        assert sum(job.key == LIMITED_KEY for job in jobs if not job.background) <= KEY_LIMIT
        seats = Counter()
        for job in jobs:
            seats[job.reservation.account.org] += job.seats * (job.priority < BORROWING)
        assert not self.steady or all(
            seats[org] <= reserved for org, reserved in self.site.reserved().items()
        )

    def teardown(self):
        if sys.exception() or not self.site:
            return
        self.settle()
        while busy := [node for node in self.nodes if node.in_flight]:
            self.use(busy[0])
            self.end(0, 0)
            self.settle()
        for node in self.nodes if self.steady and self.lends_all else ():
            self.use(node)
            assert (self.queued(), self.dispatches(), node.ledger.holds) == ([], [], set())
            self.every_seat_is_counted_once()


TestReplicas = Replicas.TestCase
TestReplicas.settings = settings(max_examples=120, stateful_step_count=40)


def test_another_replica_s_waiting_request_is_served_as_soon_as_a_reload_brings_its_model():
    state, both = Replicas(), {"m": [0], "n": [1]}
    state.build(count=2, steady=False, options={"models": both, "capacity": 4, "lend": 1})
    state.submit(org="A", model=1, who=1, sequences=1, count=6, batch=False)
    state.settle()
    state.reload(capacity=4, max_inflight=None, models={"m": [0]}, swap=False)
    state.exchange(number=0, publishes=False, batches=0)
    state.submit(org="A", model=1, who=0, sequences=1, count=1, batch=False)
    state.settle()

    state.reload(capacity=7, max_inflight=None, models={"m": [0, 1], "n": [1, 2]}, swap=False)

    assert not any(job.reservation.guarantees(job.seats) for job in state.queued())
