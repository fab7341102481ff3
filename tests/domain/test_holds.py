"""The real scheduler and ledger, under any order of arrivals, ends, reclaims and changes of budget."""

from collections import Counter
from dataclasses import dataclass
from random import Random

from llmflow.domain.budgets import DAY, Budget, Spending, period_around
from llmflow.domain.cost import NANO
from llmflow.domain.keys import Key
from llmflow.domain.ledger import Hold, Ledger, open_accounts
from llmflow.scheduler.gauges import Gauges
from llmflow.scheduler.job import Action
from llmflow.scheduler.reclaim import MAX_RECLAIMS
from llmflow.scheduler.scheduler import Scheduler
from tests.store.samples import record
from tests.support.clock import OCTOBER_15
from tests.support.gateway import model, settings

SLOTS = 4
KEYS = [Key(id=f"k{team}", org=team[0].upper(), team=team) for team in ("a", "a2", "b")]
SCOPES = [("org", "A"), ("team", "a"), ("team", "b"), ("key", "ka2"), ("tag", "t")]


@dataclass
class Request:
    scopes: set
    most: int


class World:
    """Keeps its own account of spend and of who is at the engine, from the scheduler's orders alone."""

    def __init__(self, seed, seen):
        self.random, self.seen = Random(seed), seen
        self.scheduler = Scheduler(settings(model("http://engine"), capacity=SLOTS), 0.0)
        self.ledger = Ledger(self.time)
        self.now = self.days = 0
        self.limits, self.spent = {}, Counter()
        self.ceilings = {}  # what each scope may reach: its limit, and the last request that it let in
        self.live, self.sent = [], set()

    def time(self):
        return OCTOBER_15 + self.days * DAY

    def held(self, scope):
        return sum(job.holder.most for job in self.sent if scope in job.holder.scopes)

    def obey(self, orders):
        refused = []
        for action, job, refusal in orders:
            self.sent.discard(job)
            self.seen[action] += 1
            if action is Action.SEND:
                self.depart(job, moved=(Action.REQUEUE, job, None) in orders)
            elif action is Action.REFUSE:
                if job.reclaims < MAX_RECLAIMS:
                    assert refusal.kind == "insufficient_quota"
                    budgets = job.holder.scopes & self.limits.keys()
                    assert any(self.spent[scope] >= self.limits[scope] for scope in budgets)
                refused.append(job)
        for job in refused:
            self.end(job)

    def depart(self, job, moved):
        for scope in job.holder.scopes & self.limits.keys():
            assert moved or self.spent[scope] + self.held(scope) < self.limits[scope]
            self.ceilings[scope] = max(self.ceilings[scope], self.limits[scope] + job.holder.most)
        self.sent.add(job)

    def submit(self):
        key, tags = self.random.choice(KEYS), self.random.choice([(), ("t",)])
        most = self.random.randint(1, 40)
        job = self.scheduler.association("m", key.org, key.team, key.id).job(1, 10, False, self.now)
        scopes = {("org", key.org), ("team", key.team), ("key", key.id), *(("tag", tag) for tag in tags)}
        job.holder = Request(scopes, most)
        job.hold = Hold(self.ledger, (key.org, key.team, "", "", key.id, tags, "m"), most)
        self.live.append(job)
        self.obey(self.scheduler.submit(job, self.now))

    def end(self, job=None):
        if job is None and not self.live:
            return
        job = job or self.random.choice(self.live)
        if job in self.sent:
            org, team, _, _, key_id, tags, _ = job.hold.payer
            payer = {"org": org, "team": team, "key_id": key_id, "tags": tags}
            cost = self.random.choice([0, 1, job.holder.most])
            self.ledger.charge(record(**payer, cost=cost, ended_at=self.time()))
            self.spent.update(dict.fromkeys(job.holder.scopes, cost))
            self.sent.remove(job)
        self.live.remove(job)
        self.obey(self.scheduler.finish(job, self.now))

    def look(self):
        [load] = self.scheduler.engines
        self.now += 1
        load.observe(Gauges(min(SLOTS, len(self.sent)), max(0, len(self.sent) - SLOTS)), self.now)
        self.obey(self.scheduler.tick(load, self.now))

    def change_budget(self):
        scope = self.random.choice(SCOPES)
        self.limits[scope] = self.spent[scope] + self.random.randint(0, 150)
        self.ceilings[scope] = max(self.limits[scope], self.spent[scope] + self.held(scope))
        if self.random.random() < 0.2:
            del self.limits[scope]
        self.refresh(scope)

    def refresh(self, only=None):
        stored = [
            Spending(
                Budget(kind=scope[0], name=scope[1], period="day", max_cost=limit / NANO),
                *period_around("day", self.time()),
                self.spent[scope],
            )
            for scope, limit in self.limits.items()
            if only in (None, scope)
        ]
        self.ledger.replace(open_accounts(stored), [], only)
        self.look()

    def midnight(self):
        self.days += 1
        self.spent.clear()
        self.look()

    def check(self):
        for spending in self.ledger.spendings(self.time()):
            scope = spending.budget.kind, spending.budget.name
            assert (spending.spent, spending.held) == (self.spent[scope], self.held(scope))
            assert spending.spent <= self.ceilings[scope]
        assert self.ledger.holds == {job.hold for job in self.sent}
        for job in self.live:
            if job.waits_for is not None:
                self.seen["parked"] += 1
                assert job.engine is None
                scopes = job.holder.scopes & self.limits.keys()
                assert any(self.spent[s] + self.held(s) >= self.limits[s] and self.held(s) for s in scopes)


def test_no_budget_is_overshot_by_more_than_a_request_and_no_hold_leaks():
    seen = Counter()
    for seed in range(60):
        world = World(seed, seen)
        steps = [world.submit, world.end, world.look, world.change_budget, world.refresh, world.midnight]
        for step in world.random.choices(steps, [40, 30, 15, 6, 3, 1], k=200):
            step()
            world.check()
        while world.sent:
            world.end(next(job for job in world.live if job in world.sent))
            world.check()

        assert not world.live, f"seed {seed} left a request waiting for nothing"
        assert world.scheduler.memory.used == 0
        seen["reclaims"] += sum(a.reclaims for a in world.scheduler.pools["p"].fair_share.accounts.values())

    assert all(seen[what] for what in (*Action, "parked", "reclaims")), seen
