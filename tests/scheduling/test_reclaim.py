"""Learning an engine's room, and closing borrowers there."""

import math

import pytest

from tests.scheduling.site import Site, priorities


def full(site=None, borrower="Z", slots=4):
    """One engine whose slots are all taken, with nothing waiting."""
    site = site or Site()
    claims = site.ask_many(slots, borrower)
    site.read(slots)
    return site, claims


def test_room_grows_past_the_capacity_and_settles_just_over_what_the_engine_runs():
    site = Site(capacity=16)
    site.ask_many(500, "A")
    load = site.engines[0]
    assert load.inflight == 16

    for _ in range(12):
        site.read(min(40, load.inflight), max(0, load.inflight - 40))

    assert load.allowance == 42
    assert 42 <= load.inflight <= 44
    assert all(claim.reclaims == 0 for claim in site.recalled)


def test_room_is_kept_while_nothing_waits_and_never_goes_under_the_capacity():
    site = Site(capacity=16)
    claims = site.ask_many(16, "A")
    site.read(16)
    learnt = site.engines[0].allowance
    for claim in claims[4:]:
        site.end(claim)

    site.read(4)
    assert site.engines[0].allowance == learnt > 16
    site.read(1, waiting=3)
    assert site.engines[0].allowance == 16


def test_gauges_are_read_often_only_near_saturation():
    site = Site(capacity=16)
    load = site.engines[0]
    site.read(0)
    site.ask_many(4, "A")
    assert [site.scheduler.wants_gauges(load, site.now + wait) for wait in (0.25, 5)] == [False, True]

    site.ask_many(8, "A")
    assert site.scheduler.wants_gauges(load, site.now + 0.25)

    load.observe(None, site.now)
    assert (load.allowance, site.scheduler.wants_gauges(load, site.now + 0.25)) == (math.inf, False)


def test_room_made_for_a_long_list_goes_when_the_list_ends():
    site = Site()
    inputs = site.ask("A", 1000)
    site.read(4, waiting=996), site.read(4, waiting=6), site.read(4, waiting=5)

    site.end(inputs)
    site.ask_many(100, "A")

    assert site.engines[0].inflight <= 10


def test_the_youngest_borrower_is_closed_once_an_owner_has_waited():
    site, borrowers = full()
    owner = site.ask("B")

    site.read(4, waiting=1)
    assert site.recalled == []
    assert site.scheduler.next_look(site.engines[0], site.now + 0.1) == pytest.approx(0.15)
    site.read(4, waiting=1)

    assert site.recalled == [borrowers[-1]]
    assert not owner.lined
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
        assert (owner.lined, site.engines[0].inflight) == (False, 8)


def test_a_kept_slot_is_soon_lent_again_and_later_the_line_comes_back():
    site, owner = reclaimed_from_a_flood()
    site.end(owner)

    site.read(7, after=1)
    assert site.engines[0].inflight == 8
    site.read(8, after=60)
    assert site.engines[0].inflight > 8


def test_a_borrower_that_waits_in_the_engine_is_not_the_one_closed():
    site, running = full()
    site.ask_many(2, "Z")
    site.read(4, waiting=2)
    site.ask("B")

    site.read(4, waiting=3, after=0.5)

    assert site.recalled == [running[-1]]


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
    for claim in borrowers:
        claim.ending = why_not == "answer on its way"
        if why_not in ("streams under way", "its own"):
            site.scheduler.output(claim, site.now)
    owner = site.ask("A")
    assert owner.owner

    if why_not == "old reading":
        site.read(4, waiting=1)
        site.note(site.scheduler.look(site.engines[0], site.now + 60))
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


def test_with_reclaim_all_a_stream_is_cut_but_only_as_a_last_resort():
    site, borrowers = full(Site(reclaim="all"))
    for claim in borrowers[1:]:
        site.scheduler.output(claim, site.now)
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
    later = site.ask("A")
    assert (held[3].priority, held[3].within_share) == (10, False)

    site.end(held[0])

    assert (held[3].within_share, later.within_share, site.recalled) == (True, False, [held[3]])


def test_a_borrower_stuck_in_the_line_is_resent_when_a_within_share_seat_frees():
    site, held = full(borrower="A")
    first, second = site.ask_many(2, "A")
    site.read(4, waiting=2, after=1)

    site.end(held[0])  # the engine gives that slot to the first

    assert site.recalled == [second]
    assert priorities([first, second]) == [10, 2]


def test_an_owner_goes_to_a_vacancy_and_else_to_an_engine_with_a_victim():
    site = Site(capacity=8, models={"m": [0, 1]})
    claims = site.ask_many(8, "Z")
    for engine in (0, 1):
        site.read(4, engine=engine)
    waiting = site.ask_many(2, "Z")
    for engine in (0, 1):
        site.read(4, waiting=1, engine=engine)
    for claim in claims:
        if claim.load is site.engines[0]:
            site.scheduler.output(claim, site.now)
    assert site.ask("A").load is site.engines[1]

    site.end(next(claim for claim in waiting if claim.load is site.engines[0]))
    site.end(next(claim for claim in claims if claim.load is site.engines[0]))

    assert site.ask("A").load is site.engines[0]


def test_an_owner_that_cannot_be_helped_moves_to_where_it_can():
    site = Site(capacity=8, models={"m": [0, 1]})
    claims = site.ask_many(8, "Z")
    owner = site.ask("B")
    assert owner.load is site.engines[0]
    for claim in claims:
        if claim.load is site.engines[0]:
            site.scheduler.output(claim, site.now)

    site.read(4, waiting=1, after=0.5)

    assert (site.recalled, owner.load, owner.priority) == ([owner], site.engines[1], 0)
