"""A scheduler, driven by hand. Organisation A owns three quarters of pool p, B a quarter and Z nothing."""

from dataclasses import replace
from fractions import Fraction

from llmflow.config.settings import Limits, Model, Org, Pool, Settings, UpstreamSettings
from llmflow.scheduler.gauges import Gauges
from llmflow.scheduler.job import Action
from llmflow.scheduler.scheduler import Scheduler

SHARES = {"A": Fraction(3, 4), "B": Fraction(1, 4), "Z": Fraction(0)}


class Site:
    def __init__(
        self, capacity=4, models=None, max_inflight=None, orgs=None, limits=None, slots=None, **pool
    ):
        """`models` gives each model's engines by number, and `orgs` changes to an organisation.

        `slots` is each engine's `preemption_slots`.
        """
        upstreams = [
            UpstreamSettings(
                name=str(n), base_url=f"http://{n}", key="", max_inflight=max_inflight, preemption_slots=slots
            )
            for n in range(4)
        ]
        self.settings = Settings(
            master_key="",
            orgs={n: replace(Org(name=n, share=s), **(orgs or {}).get(n, {})) for n, s in SHARES.items()},
            pools={"p": Pool(name="p", capacity=capacity, **pool)},
            models={
                name: Model(
                    name=name, upstream_model=name, pool="p", upstreams=tuple(upstreams[n] for n in ns)
                )
                for name, ns in (models or {"m": [0]}).items()
            },
            limits=limits or Limits(),
        )
        self.now = 0.0
        self.scheduler = Scheduler(self.settings, self.now)
        self.pool = self.scheduler.pools["p"]
        self.engines = self.scheduler.engines
        self.sent = []
        self.recalled = []
        self.refused = {}

    def note(self, orders):
        for action, job, refusal in orders:
            if action is Action.REFUSE:
                self.refused[job] = refusal
            else:
                (self.sent if action is Action.SEND else self.recalled).append(job)
        return orders

    def ask(self, org, sequences=1, *, team=None, key="k", model="m", prompt=10, batch=False, **options):
        self.now += 0.001
        association = self.scheduler.association(model, org, team or org, key)
        job = association.job(sequences, prompt, batch, self.now, **options)
        self.note(self.scheduler.submit(job, self.now))
        return job

    def ask_many(self, count, org, **options):
        return [self.ask(org, **options) for _ in range(count)]

    def end(self, job, tokens=0):
        self.now += 0.02
        self.note(self.scheduler.finish(job, self.now, 0, tokens, engine_done=True))

    def read(self, running, waiting=0, engine=0, after=0.25, **gauges):
        self.now += after
        self.engines[engine].observe(Gauges(running, waiting, **gauges), self.now)
        self.note(self.scheduler.tick(self.engines[engine], self.now))

    def without_gauges(self):
        for engine in self.engines:
            engine.observe(None, self.now)
        return self

    def set_health(self, engine, *, well):
        self.engines[engine].health.probed(well=well)
        self.note(self.scheduler.review(self.now))

    def reserved(self):
        return {standing.org: standing.reserved for standing in self.pool.org_statuses(self.now)}

    def departures(self, count, tokens=0):
        """End the oldest request in flight `count` times, and return those that were sent as a result."""
        before = len(self.sent)
        for _ in range(count):
            self.end(next(job for job in self.sent if job.engine), tokens)
        return self.sent[before:]


def full(site=None, borrower="Z", slots=4):
    """One engine whose slots are all taken, with nothing waiting."""
    site = site or Site()
    jobs = site.ask_many(slots, borrower)
    site.read(slots)
    return site, jobs


def priorities(jobs):
    """None for one that is not in flight."""
    return [job.priority if job.engine else None for job in jobs]
