"""Readings whose totals fit more than one account of who runs must not leave a guaranteed request waiting."""

import pytest

from tests.scheduler.site import Site, full


def read_before_the_last_slots_were_filled():
    """An engine with eight slots was read with six running, just before it started two more borrowers."""
    site, first = full(Site(capacity=8), slots=8)
    site.end(first[0]), site.end(first[1])
    borrowers = site.ask_many(2, "Z")
    site.read(6, waiting=1, after=0)
    site.read(6, waiting=2, after=0)
    assert all(job.dispatch.waiting_in_engine for job in borrowers)
    return site, borrowers


def test_slots_that_were_free_went_to_the_borrowers_that_came_first_so_those_are_closed():
    site, borrowers = read_before_the_last_slots_were_filled()
    owners = site.ask_many(2, "B")

    site.read(8, waiting=2)
    assert all(job.dispatch.waiting_in_engine for job in owners)
    site.read(8, waiting=2)

    assert set(site.recalled) == set(borrowers)


@pytest.mark.parametrize(
    ("running", "gauges"),
    [(7, {}), (9, {}), (8, {"kv_usage": 0.95}), (8, {"plugin": True})],
    ids=["below its peak", "above its peak", "short of cache", "with the plug-in"],
)
def test_an_engine_that_may_not_have_had_free_slots_starts_its_waiting_requests_by_priority(running, gauges):
    site, _ = read_before_the_last_slots_were_filled()
    owners = site.ask_many(2, "B")

    site.read(running, waiting=10 - running, **gauges)

    assert sum(not job.dispatch.waiting_in_engine for job in owners) == min(2, running - 6)


def test_a_reading_between_a_victims_end_and_the_next_start_does_not_hold_up_the_next_reclaim():
    site, _ = full(Site(capacity=64), slots=64)
    site.ask("B")
    site.now += 0.02
    site.ask_many(3, "B")
    site.read(64, waiting=4, after=0.48)
    assert len(site.recalled) == 1

    site.read(63, waiting=4, after=0.025)

    assert len(site.recalled) == 4


def test_a_victims_slot_counts_as_filled_again_for_one_reading_only():
    site, _ = full()
    owner = site.ask("B")
    site.read(4, waiting=1, after=0.5)

    site.read(3, waiting=1, after=0.025)
    assert not owner.dispatch.waiting_in_engine
    site.read(3, waiting=1)
    assert owner.dispatch.waiting_in_engine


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

    assert reclaims_after_readings(site, 1) == 1
    assert reclaims_after_readings(site, 1) == 2
    assert reclaims_after_readings(site, 20) == 2


def test_a_stream_may_be_silent_for_as_long_as_its_prompt_takes():
    site, owner = reclaimed_beside_a_within_share_waiter(stream=True, prompt=2000)

    assert reclaims_after_readings(site, 9) == 1
    site.scheduler.output(owner, site.now)
    assert reclaims_after_readings(site, 20) == 1


def two_streams_beside_a_waiting_borrower(first_prompt):
    """Two slots have freed for B's two streams, but the borrower may have taken one."""
    site, running = full(Site(capacity=8), slots=8)
    borrower = site.ask("Z")
    site.read(8, waiting=1)
    first, _ = site.ask("B", stream=True, prompt=first_prompt), site.ask("B", stream=True)
    site.end(running[0]), site.end(running[1])
    return site, borrower, first


def test_the_prompt_of_a_stream_that_has_shown_output_no_longer_explains_a_silence():
    site, borrower, first = two_streams_beside_a_waiting_borrower(first_prompt=2000)
    site.scheduler.output(first, site.now)

    for _ in range(3):
        site.read(8, waiting=1)

    assert site.recalled == [borrower]


def test_a_stream_behind_a_long_prompt_is_silent_only_from_that_prompts_end():
    site, borrower, first = two_streams_beside_a_waiting_borrower(first_prompt=16_000)
    site.read(8, waiting=1, after=1)
    site.scheduler.output(first, site.now)

    site.read(8, waiting=1)
    assert site.recalled == []
    site.read(8, waiting=1)
    assert site.recalled == [borrower]


def closed_beside_a_silent_request(*, stream=True, prompt=10, **gauges):
    """A borrower may have taken a freed slot just before B's request reached the engine."""
    site = Site()
    running = site.ask_many(4, "Z", prompt=prompt)
    site.read(4)
    borrower = site.ask("Z")
    site.read(4, waiting=1)
    site.ask("B", stream=stream)
    site.end(running[0])
    for _ in range(2):
        assert site.recalled == []
        site.read(4, waiting=site.engines[0].inflight - 4, **gauges)
    return borrower, site.recalled


def test_a_borrower_that_seems_to_wait_is_closed_for_a_stream_that_stays_silent():
    borrower, closed = closed_beside_a_silent_request()

    assert closed == [borrower]


@pytest.mark.parametrize(
    "reason",
    [{"stream": False}, {"prompt": 2000}, {"kv_usage": 0.95}],
    ids=["not streamed", "others' prompts", "short of cache"],
)
def test_nobody_is_closed_for_a_silence_that_has_another_reason(reason):
    _, closed = closed_beside_a_silent_request(**reason)

    assert closed == []
