"""Learning an engine's concurrency limit."""

import math

import pytest

from tests.scheduler.site import Site


def test_the_limit_grows_past_the_capacity_and_settles_just_over_what_the_engine_runs():
    site = Site(capacity=16)
    site.ask_many(500, "A")
    engine = site.engines[0]
    assert engine.inflight == 16

    for _ in range(12):
        site.read(min(40, engine.inflight), max(0, engine.inflight - 40))

    assert engine.concurrency_limit == 42
    assert 42 <= engine.inflight <= 44
    assert all(job.reclaims == 0 for job in site.recalled)


def test_the_limit_is_kept_while_nothing_waits_and_never_goes_under_the_capacity():
    site = Site(capacity=16)
    jobs = site.ask_many(16, "A")
    site.read(16)
    learnt = site.engines[0].concurrency_limit
    for job in jobs[4:]:
        site.end(job)

    site.read(4)
    assert site.engines[0].concurrency_limit == learnt > 16
    site.read(1, waiting=3)
    assert site.engines[0].concurrency_limit == 16


def test_filling_up_again_after_a_lull_does_not_raise_the_limit():
    site = Site(capacity=16)
    jobs = site.ask_many(16, "A")
    site.read(16)
    jobs += site.ask_many(2, "A")
    site.read(16, waiting=2)
    for job in jobs[8:]:
        site.end(job)
    site.read(8)

    site.ask_many(8, "A")
    site.read(16)

    assert site.engines[0].concurrency_limit == pytest.approx(18, abs=0.5)


def test_gauges_are_read_often_only_near_saturation():
    site = Site(capacity=16)
    engine = site.engines[0]
    site.read(0)
    site.ask_many(4, "A")
    assert [site.scheduler.wants_gauges(engine, site.now + wait) for wait in (0.25, 5)] == [False, True]

    site.ask_many(8, "A")
    assert site.scheduler.wants_gauges(engine, site.now + 0.25)

    engine.observe(None, site.now)
    assert (engine.concurrency_limit, site.scheduler.wants_gauges(engine, site.now + 0.25)) == (
        math.inf,
        False,
    )


def test_a_limit_raised_for_a_long_list_falls_when_the_list_ends():
    site = Site()
    inputs = site.ask("A", 1000)
    site.read(4, waiting=996), site.read(4, waiting=6), site.read(4, waiting=5)

    site.end(inputs)
    site.ask_many(100, "A")

    assert site.engines[0].inflight <= 10


def test_a_running_background_job_does_not_make_a_waiting_borrower_surplus():
    site = Site(capacity=8)
    site.ask("Z", background=True)
    site.ask_many(7, "Z")
    site.read(8)
    waiting = site.ask("Z")
    site.read(8, waiting=1)
    engine = site.engines[0]

    engine.reclaim_cooldown.begin(8, site.now)
    assert list(engine.surplus_waiters()) == []
    engine.reclaim_cooldown.begin(7, site.now)
    assert list(engine.surplus_waiters()) == [waiting.dispatch]
