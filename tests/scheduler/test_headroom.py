"""What an engine with `preemption_slots` is sent."""

from dataclasses import replace

import pytest

from llmflow.scheduler.replication import Replication
from tests.scheduler.site import Site, priorities

CACHE = 100_000


def in_flight(jobs):
    return sum(job.engine is not None for job in jobs)


def learnt(site, **gauges):
    """Read the gauges, with the concurrency limits out of the way."""
    for number, engine in enumerate(site.engines):
        site.read(engine.queue.sequences, engine=number, **gauges)
        engine.concurrency.limit = 1000
    return site


def test_borrowers_leave_a_slot_for_every_reserved_seat():
    site = learnt(Site(capacity=4, slots=7))
    borrowers = site.ask_many(9, "Z")
    assert in_flight(borrowers) == 3

    owners = site.ask_many(3, "A") + site.ask_many(1, "B")
    assert priorities(owners) == [0] * 4
    site.end(owners[0])
    assert in_flight(borrowers) == 3
    site.end(borrowers[0])
    assert in_flight(borrowers) == 3


def test_an_organisations_own_seats_come_on_top_of_what_it_borrows():
    assert in_flight(learnt(Site(capacity=4, slots=7)).ask_many(9, "A")) == 3 + 3


def test_the_plugin_needs_no_free_slots():
    assert in_flight(learnt(Site(capacity=4, slots=7), plugin=True).ask_many(9, "Z")) == 7


@pytest.mark.parametrize(("org", "slots", "sequences"), [("Z", 4, 1), ("Z", 7, 4), ("A", 7, 4), ("A", 7, 20)])
def test_a_request_that_fits_neither_the_lent_slots_nor_its_reservation_is_refused(org, slots, sequences):
    site = learnt(Site(capacity=4, slots=slots))
    refusal = site.refused[site.ask(org, sequences)]
    assert refusal.status == 400
    assert f"lends at most {slots - 4} slots" in refusal.message


def test_that_refusal_is_temporary_while_an_engine_is_down():
    site = learnt(Site(capacity=8, slots=6, models={"m": [0, 1]}))
    site.set_health(0, well=False)
    assert site.refused[site.ask("A", 5)].status == 503


def test_a_request_that_is_larger_than_what_is_lent_waits_for_its_own_seats_and_holds_up_nobody():
    site = learnt(Site(capacity=4, slots=6))
    first, large, other = site.ask("A"), site.ask("A", 3), site.ask("Z")
    assert (in_flight([large]), in_flight([other])) == (0, 1)
    site.end(first)
    assert large.dispatch.within_share


def test_a_long_list_of_inputs_to_embed_may_borrow():
    site = learnt(Site(capacity=4, slots=7))
    job = site.scheduler.association("m", "Z", "Z", "k").job(500, 10, False, site.now, generates=False)
    site.note(site.scheduler.submit(job, site.now))
    assert site.sent == [job]


def test_a_guaranteed_request_avoids_a_long_prompt_while_another_engine_has_a_slot():
    site = learnt(Site(capacity=8, slots=5, models={"m": [0, 1]}))
    first, second = site.engines
    assert site.ask("A", prompt=50_000).engine is first
    later = site.ask_many(5, "A") + site.ask_many(2, "B")
    assert [job.engine for job in later] == [second] * 5 + [first] * 2


def test_a_borrower_waits_until_its_prompt_fits_and_an_owner_does_not():
    site = Site(capacity=4, slots=100)
    first = site.ask("Z", prompt=60_000)
    site.scheduler.output(first, site.now)
    learnt(site, kv_usage=0.6, kv_tokens=CACHE)

    second, third, owner = (
        site.ask("Z", prompt=30_000),
        site.ask("Z", prompt=30_000),
        site.ask("B", prompt=30_000),
    )
    assert [job.engine is not None for job in (second, third, owner)] == [True, False, True]
    site.end(first)
    assert third.engine is not None


def test_a_prompt_that_the_gauge_cannot_show_yet_counts_as_there():
    site = learnt(Site(capacity=4, slots=100), kv_tokens=CACHE)
    site.ask("Z", prompt=80_000)
    learnt(site, kv_usage=0.02, kv_tokens=CACHE)
    assert site.ask("Z", prompt=40_000).engine is None


def test_an_estimate_beyond_the_whole_cache_holds_nothing_up():
    site = learnt(Site(capacity=4, slots=100), kv_tokens=CACHE)
    assert in_flight([site.ask("Z"), site.ask("Z", prompt=2 * CACHE)]) == 2


@pytest.mark.parametrize(("seconds", "admitted"), [(1, 90), (200, 21)])
def test_requests_that_begin_together_leave_cache_for_the_answers_that_are_usual(seconds, admitted):
    site = learnt(Site(capacity=4, slots=100), kv_tokens=CACHE)
    earlier = site.ask("Z")
    site.now += seconds
    site.end(earlier)
    learnt(site, kv_tokens=CACHE)
    assert in_flight(site.ask_many(90, "Z")) == admitted


@pytest.mark.parametrize(("slots", "closes"), [(None, True), (100, False)])
def test_no_borrower_is_closed_for_cache_that_vllm_frees_by_itself(slots, closes):
    site = Site(capacity=4, slots=slots)
    site.ask_many(3, "Z", prompt=30_000)
    site.ask("B", prompt=30_000)
    for _ in range(8):
        site.read(3, 1, kv_usage=0.9, kv_tokens=CACHE)
    assert bool(site.recalled) is closes


def test_a_reload_switches_the_mode_on_and_off():
    site = learnt(Site(capacity=4))
    jobs, plain = site.ask_many(2, "Z"), site.settings
    site.note(site.scheduler.configure(replace(plain, models=Site(slots=7).settings.models), site.now))
    jobs += site.ask_many(4, "Z")
    assert in_flight(jobs) == 3
    site.note(site.scheduler.configure(plain, site.now))
    assert in_flight(jobs) == 6


def test_a_borrower_gives_way_if_another_replica_has_lent_the_last_slot():
    site = learnt(Site(capacity=4, slots=6))
    _, ours = site.ask_many(2, "Z")
    assert not Replication.crowded_out(ours, granted=True)

    theirs = site.scheduler.association("m", "Z", "Z", "k").job(1, 10, False, site.now)
    Replication.adopt(theirs, 1)
    site.scheduler.dispatcher.place(theirs, site.engines[0], 100, False, False, site.now, site.now)
    assert Replication.crowded_out(ours, granted=True)


@pytest.mark.parametrize("known_dead", [True, False])
def test_the_borrowers_of_a_failed_engine_wait_for_a_slot_that_another_engine_lends(known_dead):
    site = learnt(Site(capacity=8, slots=8, models={"m": [0, 1]}))
    failed, other = site.engines
    jobs = site.ask_many(8, "Z")
    retried = [job for job in jobs if job.engine is failed]
    if known_dead:
        failed.health.unreachable(site.now)
    for job in retried:
        site.note(site.scheduler.retry(job, [failed], site.now))
    assert (failed.inflight, other.inflight, site.refused) == (0, 4, {})

    site.end(next(job for job in jobs if job.engine is other))
    assert [job.engine for job in retried] == [other, None, None, None]


def overfilled(prompt=10, kv_usage=0.1):
    """For 4 s, an engine that is said to have 64 slots has run 8 borrowers and kept an owner waiting."""
    site = learnt(Site(capacity=4, slots=64))
    site.ask_many(8, "Z", prompt=prompt)
    site.read(8)
    site.ask("B")
    for _ in range(16):
        if not site.recalled:
            site.read(8, 1, kv_usage=kv_usage, kv_tokens=100 * CACHE)
    return site


def test_reclaim_works_on_an_engine_with_fewer_slots_than_stated_until_it_runs_more():
    site = overfilled()
    assert (len(site.recalled), site.engines[0].observed_slots) == (1, 8)
    site.read(8)
    assert site.engines[0].observed_slots == 8
    site.read(9)
    assert site.engines[0].observed_slots is None


@pytest.mark.parametrize("cause", [{"kv_usage": 0.97}, {"prompt": 100_000}])
def test_a_wait_for_cache_or_behind_long_prompts_says_nothing_about_the_slots(cause):
    site = overfilled(**cause)
    assert (site.recalled, site.engines[0].observed_slots) == ([], None)
