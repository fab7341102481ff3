"""Readings whose totals fit more than one account of who runs must not leave a guaranteed request waiting."""

import pytest

from tests.scheduler.site import Site, full


def read_before_the_last_slots_were_filled(**gauges):
    """An engine with eight slots was read with six running, just before it started two more borrowers."""
    site, first = full(Site(capacity=8), slots=8)
    site.end(first[0]), site.end(first[1])
    borrowers = site.ask_many(2, "Z")
    site.read(6, waiting=1, after=0, **gauges)
    site.read(6, waiting=2, after=0, **gauges)
    assert all(job.dispatch.waiting_in_engine for job in borrowers)
    return site, borrowers


def test_slots_that_were_free_went_to_the_borrowers_that_came_first_so_those_are_closed():
    site, borrowers = read_before_the_last_slots_were_filled()
    owners = site.ask_many(2, "B")

    site.read(8, waiting=2)
    assert all(job.dispatch.waiting_in_engine for job in owners)
    site.read(8, waiting=2)

    assert set(site.recalled) == set(borrowers)


def test_an_engine_that_is_not_full_starts_its_waiting_requests_by_priority():
    site, borrowers = read_before_the_last_slots_were_filled()
    owner = site.ask("B")

    site.read(7, waiting=2)

    assert [job.dispatch.waiting_in_engine for job in (owner, *borrowers)] == [False, True, True]


def test_with_the_plugin_guaranteed_requests_run_whoever_came_first():
    site, _ = read_before_the_last_slots_were_filled(plugin=True)
    owners = site.ask_many(2, "B")

    site.read(8, waiting=2, plugin=True)

    assert not any(job.dispatch.waiting_in_engine for job in owners)


def test_a_reading_between_a_victims_end_and_the_next_start_does_not_hold_up_the_next_reclaim():
    site, _ = full(Site(capacity=64), slots=64)
    site.ask("B")
    site.now += 0.02
    site.ask_many(3, "B")
    site.read(64, waiting=4, after=0.48)
    assert len(site.recalled) == 1

    site.read(63, waiting=4, after=0.025)

    assert len(site.recalled) == 4


def reclaimed_beside_a_within_share_waiter(**owner_options):
    """Six slots are full, and one borrower has been closed for B. One of A's requests still seems to wait."""
    site, first = full(borrower="A")
    site.ask_many(2, "A")
    site.read(6)
    promoted = site.ask_many(2, "A")[-1]
    site.read(6, waiting=2, after=1)
    site.end(first[0])
    owner = site.ask("B", **owner_options)
    site.read(6, waiting=2, after=0.5)
    assert [each.job for each in site.engines[0].queue.waiting] == [promoted]
    assert (promoted.priority, site.pool.fair_share.account("A").reclaims) == (2, 1)
    return site, owner


def reclaims_after_readings(site, count):
    for _ in range(count):
        site.read(6, waiting=site.engines[0].inflight - 6)
    return site.pool.fair_share.account("A").reclaims


def test_one_more_borrower_is_closed_for_a_stream_that_stays_silent_since_the_victim_may_have_had_no_slot():
    site, _ = reclaimed_beside_a_within_share_waiter(stream=True)

    assert reclaims_after_readings(site, 2) == 1
    assert reclaims_after_readings(site, 1) == 2
    assert reclaims_after_readings(site, 20) == 2


def test_a_stream_may_be_silent_for_as_long_as_its_prompt_takes():
    site, owner = reclaimed_beside_a_within_share_waiter(stream=True, prompt=2000)

    assert reclaims_after_readings(site, 9) == 1
    site.scheduler.output(owner, site.now)
    assert reclaims_after_readings(site, 20) == 1


def test_the_silence_of_a_request_that_is_not_streamed_closes_nobody():
    site, _ = reclaimed_beside_a_within_share_waiter()

    assert reclaims_after_readings(site, 20) == 1


@pytest.mark.parametrize("stream", [True, False])
def test_a_borrower_that_seems_to_wait_is_closed_for_a_stream_that_stays_silent(stream):
    """The borrower may have taken the freed slot just before the guaranteed request reached the engine."""
    site, running = full()
    borrower = site.ask("Z")
    site.read(4, waiting=1)
    site.ask("B", stream=stream)
    site.end(running[0])

    for _ in range(2):
        site.read(4, waiting=site.engines[0].inflight - 4)
    assert site.recalled == []
    site.read(4, waiting=site.engines[0].inflight - 4)

    assert (borrower in site.recalled) == stream
    assert not set(running) & set(site.recalled)
