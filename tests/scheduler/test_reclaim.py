"""Closing borrowers for the guaranteed requests that wait in an engine."""

import pytest

from llmflow.scheduler.reclaim import MAX_MOVES, MOVING_SECONDS
from tests.scheduler.site import Site, full, priorities


def test_the_youngest_borrower_is_closed_once_an_owner_has_waited():
    site, borrowers = full()
    owner = site.ask("B")

    site.read(4, waiting=1)
    assert site.recalled == []
    assert site.scheduler.next_tick(site.engines[0], site.now + 0.1) == pytest.approx(0.15)
    site.read(4, waiting=1)

    assert site.recalled == [borrowers[-1]]
    assert not owner.dispatch.waiting_in_engine
    account = site.pool.fair_share.account("Z")
    assert (account.reclaims, account.lost_seat_seconds) == (1, pytest.approx(0.751))


def test_each_owner_costs_one_close_and_no_more():
    site, _ = full()
    site.ask_many(2, "A")
    site.read(4, waiting=2, after=0.5)

    for _ in range(20):
        site.read(4, waiting=site.engines[0].inflight - 4)

    assert len(site.recalled) == 2


def reclaimed_from_a_flood():
    site = Site(capacity=8)
    site.ask_many(50, "Z")
    site.read(8), site.read(8, waiting=4)
    owner = site.ask("B")
    for _ in range(5):
        site.read(8, waiting=site.engines[0].inflight - 8)
    assert (site.pool.fair_share.account("Z").reclaims, site.engines[0].inflight) == (1, 8)
    return site, owner


def test_an_owner_that_asks_again_at_once_finds_its_slot_kept():
    site, owner = reclaimed_from_a_flood()

    for _ in range(10):
        site.end(owner)
        site.read(7, after=0.9)
        owner = site.ask("B")
        assert (owner.dispatch.waiting_in_engine, site.engines[0].inflight) == (False, 8)


def test_a_kept_slot_is_soon_lent_again_and_later_the_line_comes_back():
    site, owner = reclaimed_from_a_flood()
    site.end(owner)

    site.read(7, after=1)
    assert site.engines[0].inflight == 8
    site.read(8, after=60)
    assert site.engines[0].inflight > 8


def test_a_borrower_that_goes_back_with_the_victim_counts_as_reclaimed_if_it_may_have_run():
    site, running = full()
    waiting = site.ask_many(2, "Z")
    site.read(4, waiting=2, kv_usage=0.8, kv_tokens=100_000)  # vLLM may have preempted the two that wait.
    site.ask("B")

    site.read(4, waiting=3, after=0.5, kv_usage=0.8, kv_tokens=100_000)

    assert site.recalled == [*waiting, running[-1]]
    assert [job.reclaims for job in site.recalled] == [1, 1, 1]


def test_borrowers_that_seem_to_wait_go_back_with_the_victim_since_one_may_have_its_slot():
    site, running = full()
    waiting = site.ask_many(2, "Z")
    site.read(4, waiting=2)
    site.ask("B")

    site.read(4, waiting=3, after=0.5)

    assert site.recalled == [*waiting, running[-1]]
    assert [job.reclaims for job in site.recalled] == [0, 0, 1]
    assert not any(job.engine for job in site.recalled)


@pytest.mark.parametrize(
    "why_not",
    ["off", "plugin", "nothing waits", "streams under way", "its own", "old reading", "answer on its way"],
)
def test_nothing_is_closed(why_not):
    site, borrowers = full(
        Site(reclaim="none" if why_not == "off" else "unsent"), "A" if why_not == "its own" else "Z"
    )
    if why_not == "its own":
        site.end(borrowers[0])
        site.end(borrowers[1])
        site.ask_many(2, "Z")
        borrowers = site.sent[-2:]
    for job in borrowers:
        site.scheduler.engine_done(job, why_not == "answer on its way")
        if why_not in ("streams under way", "its own"):
            site.scheduler.output(job, site.now)
    owner = site.ask("A")
    assert owner.dispatch.guaranteed

    if why_not == "old reading":
        site.read(4, waiting=1)
        site.note(site.scheduler.tick(site.engines[0], site.now + 60))
    else:
        site.read(4, waiting=why_not != "nothing waits", after=5, plugin=why_not == "plugin")

    assert (site.recalled, site.refused) == ([], {})


def test_within_share_requests_are_never_taken():
    site = Site(capacity=8)  # twice what the engine has
    full(site, "A")
    site.ask("B")

    for _ in range(20):
        site.read(4, waiting=1)

    assert site.recalled == []


def test_a_long_prefill_is_not_a_wait():
    site = Site(capacity=16)
    site.ask_many(4, "Z")
    site.read(4)
    site.ask("B")

    for _ in range(8):
        site.read(4, waiting=1, kv_usage=0.1, kv_tokens=100_000)

    assert site.recalled == []


def test_an_engine_smaller_than_its_capacity_is_found_out():
    site, borrowers = full(Site(capacity=16))
    site.ask("B")

    for _ in range(12):
        site.read(4, waiting=1)

    assert site.recalled == [borrowers[-1]]


@pytest.mark.parametrize(("prompt", "closed"), [(400, 0), (2000, 1), (4500, 3), (9900, 0)])
def test_short_of_cache_enough_are_closed_to_cover_the_prompt_or_none(prompt, closed):
    site = Site(capacity=16)
    site.ask("A", prompt=1900), site.ask_many(4, "Z", prompt=1900)
    site.read(5)
    site.ask("B", prompt=prompt)

    site.read(5, waiting=1, after=0.5, kv_usage=0.95, kv_tokens=10_000)

    assert len(site.recalled) == closed


def test_an_image_that_looks_like_a_huge_prompt_still_gets_its_slot():
    site, borrowers = full()
    site.ask("B", prompt=500_000)

    site.read(4, waiting=1, after=0.5, kv_usage=0.1, kv_tokens=10_000)

    assert site.recalled == [borrowers[-1]]


def test_a_padded_body_gets_one_slot_and_no_more():
    site, _ = full(Site(capacity=32), slots=32)
    site.ask("B", prompt=27_000)

    site.read(32, waiting=1, after=0.5, kv_usage=0.8, kv_tokens=32_000)

    assert len(site.recalled) == 1


def test_a_prompt_that_goes_on_waiting_is_taken_for_longer_than_it_looks():
    site = Site(capacity=16)
    site.ask_many(8, "Z", prompt=1000)
    site.read(8)
    site.ask("B", prompt=1400)

    closed = []
    for _ in range(5):
        site.read(8, waiting=1, after=0.26, kv_usage=0.8, kv_tokens=10_000)
        closed.append(len(site.recalled))

    assert closed == [0, 0, 0, 0, 1]


def test_what_the_others_will_generate_meanwhile_is_freed_too():
    site = Site(capacity=16)
    site.ask_many(10, "Z", prompt=100)
    site.read(10, after=2)
    site.ask("B", prompt=900)

    site.read(10, waiting=1, after=0.5, kv_usage=1.0, kv_tokens=10_000)

    assert len(site.recalled) == 5  # each holds 1,000 tokens, and together they add 3,600 a second


@pytest.mark.parametrize(("requests", "sequences"), [(6, 3), (1, 20), (1, 64)])
def test_borrowers_of_many_sequences_are_closed_like_any_other(requests, sequences):
    site = Site(capacity=16)
    site.ask_many(requests, "Z", sequences=sequences)
    waiting = requests * sequences - 16
    site.read(16, waiting), site.read(16, waiting)
    reservation = site.pool.whole.reservations["Z"]
    assert reservation.running == 16
    owner = site.ask("B")

    site.read(16, waiting + 1)
    assert owner.dispatch.waiting_in_engine
    site.read(16, waiting + 1)

    assert (reservation.account.reclaims, owner.dispatch.waiting_in_engine) == (1, False)


def test_the_ended_part_of_a_list_does_not_count_as_running():
    site = Site()
    site.ask("Z", 100)

    site.read(4, waiting=96), site.read(4, waiting=40)

    reservation = site.pool.whole.reservations["Z"]
    assert reservation.running == 4


def test_nobody_is_taken_below_its_reservation():
    site = Site(capacity=8)
    owned, borrowed = site.ask_many(2, "B"), site.ask_many(3, "B")
    for job in owned:
        site.end(job)
    site.ask_many(5, "A")
    site.read(6, waiting=2, after=0.1)

    for _ in range(14):
        site.read(6, waiting=2)

    assert [job for job in borrowed if job.reclaims] == [borrowed[-1]]


def test_one_that_was_closed_before_is_closed_last():
    site, borrowers = full(Site(max_inflight=4))
    for _ in range(2):
        owner = site.ask("B")
        site.read(4, waiting=1, after=0.5)
        site.end(owner)
        site.read(3, after=1), site.read(4)

    assert site.recalled == [borrowers[3], borrowers[2]]


def test_owners_that_wait_briefly_but_without_a_break_get_a_slot_back():
    site, _ = full()
    owner = site.ask("A")
    began = site.now

    while not site.recalled and site.now < began + 10:
        site.read(4, waiting=1)
        owner, leaving = site.ask("A"), owner
        site.end(leaving)

    assert 2 <= site.now - began <= 2.6


def test_an_engine_that_comes_back_with_fewer_slots_can_be_found_full():
    site = Site()
    for job in full(site.without_gauges(), slots=40)[1]:
        site.end(job)
    site.set_health(0, well=False), site.set_health(0, well=True)
    site.read(0, after=60), site.read(0, after=60)
    _, borrowers = full(site)
    site.ask("B")

    site.read(4, waiting=1, after=0.5)

    assert site.recalled == [borrowers[-1]]


def test_with_reclaim_all_a_stream_is_cut_but_only_as_a_last_resort():
    site, borrowers = full(Site(reclaim="all"))
    for job in borrowers[1:]:
        site.scheduler.output(job, site.now)
    site.ask_many(2, "A")

    site.read(4, waiting=2, after=0.5)

    assert (site.recalled, list(site.refused)) == ([borrowers[0]], [borrowers[-1]])
    assert site.refused[borrowers[-1]].status == 503


def test_a_reclaimed_request_goes_first_and_gets_the_next_within_share_seat():
    site, held = full(Site(max_inflight=4), "A")
    later = site.ask("A")
    site.ask("B")
    site.read(4, waiting=1, after=0.5)
    assert priorities([held[3], later]) == [None, None]

    site.end(held[0])

    assert priorities([held[3], later]) == [0, None]


def test_a_reclaimed_request_that_borrows_again_is_made_safe_where_it_runs():
    site, held = full(Site(max_inflight=4), "A")
    owner = site.ask("B")
    site.read(4, waiting=1, after=0.5)
    site.end(owner)
    site.read(3, after=1), site.read(4)  # the slot is kept for a second
    later = site.ask("A")
    assert (held[3].priority, held[3].dispatch.within_share) == (10, False)

    site.end(held[0])

    assert (held[3].dispatch.within_share, later.dispatch.within_share, site.recalled) == (
        True,
        False,
        [held[3]],
    )


def test_the_borrower_that_a_waiting_owner_counts_on_is_not_made_safe():
    site = Site(capacity=8, models={"m": [0, 1]}, max_inflight=4)
    *held, last = site.ask_many(7, "A")
    site.ask("B")
    site.read(4), site.read(4, waiting=1, engine=1)
    owner = site.ask("B")
    site.read(4, waiting=1, after=0.5)
    site.end(owner)
    site.read(3, after=1), site.read(4)
    owner, later = site.ask("B"), site.ask("A")
    site.read(4, waiting=1)
    assert (last.reclaims, last.engine) == (1, owner.engine)

    site.end(next(job for job in held if job.engine is not owner.engine))
    site.read(4, waiting=1)

    assert (site.recalled, owner.dispatch.waiting_in_engine, later.dispatch.within_share) == (
        [last, last],
        False,
        True,
    )


def test_a_borrower_stuck_in_the_line_is_resent_when_a_within_share_seat_frees():
    site, held = full(borrower="A")
    first, second = site.ask_many(2, "A")
    site.read(4, waiting=2, after=1)

    site.end(held[0])  # the engine gives that slot to the first

    assert site.recalled == [second]
    assert priorities([first, second]) == [10, 2]


def test_an_owner_goes_to_a_vacancy_and_else_to_an_engine_with_a_victim():
    site = Site(capacity=8, models={"m": [0, 1]})
    jobs = site.ask_many(8, "Z")
    for engine in (0, 1):
        site.read(4, engine=engine)
    waiting = site.ask_many(2, "Z")
    for engine in (0, 1):
        site.read(4, waiting=1, engine=engine)
    for job in jobs:
        if job.engine is site.engines[0]:
            site.scheduler.output(job, site.now)
    assert site.ask("A").engine is site.engines[1]

    site.end(next(job for job in waiting if job.engine is site.engines[0]))
    site.end(next(job for job in jobs if job.engine is site.engines[0]))

    assert site.ask("A").engine is site.engines[0]


def test_an_owner_that_cannot_be_helped_moves_to_where_it_can():
    site = Site(capacity=8, models={"m": [0, 1]})
    jobs = site.ask_many(8, "Z")
    owner = site.ask("B")
    assert owner.engine is site.engines[0]
    for job in jobs:
        if job.engine is site.engines[0]:
            site.scheduler.output(job, site.now)

    site.read(4, waiting=1, after=0.5)

    assert (site.recalled, owner.engine, owner.priority) == ([owner], site.engines[1], 0)
    assert owner.dispatch.reclaim_at == site.now + MOVING_SECONDS

    site.read(4, waiting=1, engine=1, after=0)
    owner.moves = MAX_MOVES
    for job in jobs:
        if job.engine:
            job.dispatch.streaming = job.engine is site.engines[1]
    site.read(4, waiting=1, engine=1, after=0.5)
    assert site.recalled == [owner], "it has moved often enough"
