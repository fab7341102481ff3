"""What the scheduler makes of a page of metrics, and when the next one may be read."""

import pytest

from llmflow.config.settings import Pool
from llmflow.gateway.engines.metrics import MAX_RANKS, parse_metrics
from llmflow.gateway.engines.readings import Readings
from llmflow.scheduler.gauges import Gauges
from llmflow.scheduler.job import REQUEUE
from llmflow.scheduler.scheduler import Scheduler
from tests.support.gateway import model, settings


def page(running, waiting=0, deferred=0, rank=0):
    return (
        f'vllm:num_requests_running{{engine="{rank}",model_name="m"}} {running}\n'
        f'vllm:num_requests_waiting{{engine="{rank}",model_name="m"}} {waiting + deferred}\n'
        f'vllm:num_requests_waiting_by_reason{{engine="{rank}",reason="capacity"}} {waiting}\n'
        f'vllm:num_requests_waiting_by_reason{{engine="{rank}",reason="deferred"}} {deferred}\n'
    ).encode()


class Site:
    """One engine with 4 seats, of which B owns one."""

    def __init__(self, capacity=4, **pool):
        pools = {"p": Pool(name="p", capacity=capacity, **pool)}
        self.scheduler = Scheduler(settings(model("http://engine", pool="p"), pools=pools), 0)
        [self.engine] = self.scheduler.engines
        self.readings = Readings(self.engine)
        self.now = 0.0

    def submit(self, org, count=1):
        for _ in range(count):
            job = self.scheduler.association("m", org, org.lower(), "key").job(1, 10, False, self.now)
            self.scheduler.submit(job, self.now)

    def read(self, text, cost=0.0):
        """Return how many requests were closed."""
        asked_at, self.now = self.now + 0.25, self.now + 0.25 + cost
        self.readings.record(parse_metrics(text), asked_at, self.now)
        return sum(action is REQUEUE for action, _, _ in self.scheduler.tick(self.engine, self.now))


def full_site(slots, **pool):
    """A has every slot, and the engine has been seen to make one more request wait."""
    site = Site(slots, **pool)
    site.submit("A", slots)
    site.read(page(slots))
    site.submit("A")
    site.read(page(slots, waiting=1))
    site.scheduler.finish(site.engine.queue.waiting[0].job, site.now)
    return site


def test_a_page_gives_each_rank_its_gauges_even_if_the_rank_has_shown_none():
    text = page(1, 2, 3, rank=10) + page(4, rank=8) + b'vllm:prompt_tokens_total{engine="9"} 0.0\n'

    metrics = parse_metrics(text)

    assert (metrics.ranks, metrics.sequences) == ((8, 9, 10), 10)
    assert metrics.by_rank == (Gauges(running=4), Gauges(), Gauges(running=1, waiting=2, deferred=3))


def test_a_page_with_too_many_ranks_is_not_vllms():
    assert parse_metrics(b"".join(page(0, rank=rank) for rank in range(MAX_RANKS + 1))) is None


@pytest.mark.parametrize(("line", "state"), [(b"", None), (b"llmflow_vllm_active 0.0", False)])
def test_an_inactive_plug_in_is_told_from_none(line, state):
    assert parse_metrics(page(0) + line).plugin_gauge is state


@pytest.mark.parametrize(("reason", "closes"), [("waiting", 1), ("deferred", 0)])
def test_no_borrower_is_closed_for_a_deferred_request(reason, closes):
    site = Site()
    site.submit("A", 4)
    site.read(page(4))
    site.submit("B")

    closed = 0
    for _ in range(20):
        closed = closed or site.read(page(4, **{reason: 1}))

    assert closed == closes


def test_a_deferred_request_waits_for_capacity_on_an_engine_that_is_known_to_be_full():
    site = Site()
    site.submit("A", 4)
    site.read(page(4, waiting=1))
    site.submit("B")

    assert any(site.read(page(4, deferred=1)) for _ in range(4))


@pytest.mark.parametrize("running", [2, 10])
def test_deferred_requests_do_not_empty_the_gateways_queue(running):
    site = Site()
    site.submit("A", 100)

    for _ in range(40):
        sent = site.engine.queue.sequences
        site.read(page(min(running, sent), deferred=max(0, sent - running)))

    assert running < site.engine.queue.sequences <= 2 * running + 4


def test_the_limit_grows_quickly_again_after_many_requests_were_deferred():
    site = Site(16)
    job = site.scheduler.association("m", "A", "a", "key").job(200, 10, False, site.now)
    site.scheduler.submit(job, site.now)
    site.read(page(0, deferred=200))
    site.scheduler.finish(job, site.now)
    site.submit("A", 300)

    for _ in range(12):
        site.read(page(site.engine.inflight))

    assert site.engine.inflight >= 256


def test_readings_are_spaced_by_their_cost_and_closer_while_a_guaranteed_request_waits():
    site = Site()
    site.submit("A", 4)
    site.read(page(4, waiting=1), cost=1)
    assert [site.readings.allowed(site.now + wait) for wait in (1, 2.9, 3)] == [False, False, True]

    site.submit("B")
    assert [site.readings.allowed(site.now + wait) for wait in (0.9, 1)] == [False, True]


def test_one_late_reading_does_not_space_the_next():
    site = Site()
    site.read(page(0), cost=0.01)
    site.read(page(0), cost=5)

    assert site.readings.allowed(site.now + 0.05)


@pytest.mark.parametrize(("running", "waiting", "limit"), [(64, 16, 66), (80, 0, 102)])
def test_a_burst_on_its_way_to_a_full_engine_raises_the_limit_only_if_the_engine_runs_it(
    running, waiting, limit
):
    site = full_site(64)
    site.submit("B", 16)

    site.readings.record(parse_metrics(page(running)), site.now + 0.02, site.now + 0.03)

    assert (site.engine.queue.waiting_sequences, site.engine.concurrency_limit) == (waiting, limit)


def test_a_request_that_may_be_on_its_way_is_no_reason_to_close_a_borrower():
    site = full_site(4, reclaim_after=0.1)
    site.submit("B")
    site.now += 0.11

    site.readings.record(parse_metrics(page(4)), site.now, site.now)

    assert site.scheduler.tick(site.engine, site.now) == []


def test_a_request_sent_during_a_reading_is_still_taken_for_waiting():
    site = Site()
    site.submit("A", 4)
    site.read(page(4, waiting=1))
    site.now += 1
    site.submit("B")

    site.readings.record(parse_metrics(page(4)), site.now - 0.5, site.now + 0.5)

    assert [each.guaranteed for each in site.engine.queue.waiting] == [True]


@pytest.mark.parametrize(
    ("gauges", "server", "ranks"), [((1, 0), False, [True, False]), ((1,), True, [True, True])]
)
def test_the_plug_in_is_active_only_if_it_stands_aside_on_no_rank(gauges, server, ranks):
    site = Site()
    site.engine.set_rank_count(2)
    lines = [f'llmflow_vllm_active{{engine="{rank}"}} {value}.0\n' for rank, value in enumerate(gauges)]

    site.read(page(0) + page(0, rank=1) + "".join(lines).encode())

    assert site.readings.plugin is server
    assert [rank.has_plugin for rank in site.engine.ranks] == ranks
