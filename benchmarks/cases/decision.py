"""What one scheduling decision costs, with few requests waiting and with many."""

import random
import statistics
import time
from collections import deque
from fractions import Fraction

from benchmarks.cases import Row
from llmflow.config.settings import Limits, Model, Org, Pool, Settings, UpstreamSettings
from llmflow.scheduler.job import Job
from llmflow.scheduler.scheduler import Scheduler

ORGS, TEAMS, KEYS, SEATS = 100, 1000, 10_000, 256
DECISIONS, ROUNDS = 2000, 9


class Backlog:
    """A full pool. Each step ends a request, which sends another, and the same key asks again."""

    def __init__(self, waiting: int) -> None:
        engines = tuple(
            UpstreamSettings(name=str(n), base_url=f"http://{n}", key="", max_inflight=SEATS // 4)
            for n in range(4)
        )
        settings = Settings(
            master_key="",
            orgs={str(n): Org(name=str(n), share=Fraction(1, ORGS)) for n in range(ORGS)},
            pools={"p": Pool(name="p", capacity=SEATS, max_queue=10**6)},
            models={"m": Model(name="m", upstream_model="m", pool="p", upstreams=engines)},
            limits=Limits(),
        )
        self._scheduler = Scheduler(settings, 0.0)
        self._random = random.Random(1)
        self._in_flight: deque[Job] = deque()
        self._now = 0.0
        while (
            sum(account.waiting for account in self._scheduler.pools["p"].fair_share.accounts.values())
            < waiting
        ):
            for _ in range(max(1, waiting // 1000)):
                self._ask()

    def seconds_a_decision(self) -> float:
        began = time.process_time()
        for _ in range(DECISIONS):
            self._now += 0.01
            orders = self._scheduler.finish(
                self._in_flight.popleft(), self._now, 0, self._random.randint(1, 999)
            )
            self._in_flight.extend(job for _, job, _ in orders)
            self._ask()
        return (time.process_time() - began) / DECISIONS

    def _ask(self) -> None:
        key = self._random.randrange(KEYS)
        association = self._scheduler.association("m", str(key % ORGS), str(key % TEAMS), str(key))
        job = association.job(1, 100, False, self._now)
        self._in_flight.extend(job for _, job, _ in self._scheduler.submit(job, self._now))


def rows() -> list[Row]:
    few, many = Backlog(100), Backlog(100_000)
    pairs = [(few.seconds_a_decision(), many.seconds_a_decision()) for _ in range(ROUNDS)]
    low, high = (statistics.median(side) * 1e6 for side in zip(*pairs, strict=True))
    case = "100 organisations, 10,000 keys"
    figure = "CPU for an end and an arrival: 100,000 waiting over 100"
    return [
        Row(case, figure, "no queue", f"{high / low:.2f} ({high:.0f} µs, {low:.0f} µs)", "2", high <= 2 * low)
    ]
