"""The lending meter, driven through the scheduler."""

import random
from collections import Counter
from dataclasses import astuple
from fractions import Fraction

import pytest

from llmflow.scheduler.lending import LendingTotals, WaitTotals
from tests.scheduler.site import Site

SEATS = ("reserved", "used", "lent", "borrowed", "spare")
LAYOUTS = [{"m": [0]}, {"m": [0, 1]}, {"m": [0], "n": [1]}, {"m": [0, 1], "n": [1, 2]}]


def take(site):
    return {org: sums for (_, org), sums in site.scheduler.lending.take(site.now).items()}


def seats_in_a_second(site):
    take(site)
    site.now += 1
    return {org: tuple(round(n, 6) for n in astuple(sums)[:5]) for org, sums in take(site).items()}


def waits(site, org):
    """Owners' and queued ones', to a tenth of a second, since each step of a `Site` takes a moment."""
    sums = take(site).get(org, LendingTotals())
    return [WaitTotals(*(round(n, 1) for n in astuple(each))) for each in (sums.owner, sums.queued)]


def test_idle_reservations_are_lent_in_proportion_and_the_rest_is_spare():
    site = Site(capacity=16).without_gauges()
    site.ask("A", 6)
    site.ask("B", 2)
    assert seats_in_a_second(site) == {"A": (12, 6, 0, 0, 0), "B": (4, 2, 0, 0, 0)}

    site.ask("Z", 4)
    assert seats_in_a_second(site) == {"A": (12, 6, 3, 0, 0), "B": (4, 2, 1, 0, 0), "Z": (0, 4, 0, 4, 0)}

    site.ask("B", 10)
    assert seats_in_a_second(site) == {"A": (12, 6, 6, 0, 0), "B": (4, 12, 0, 8, 4), "Z": (0, 4, 0, 4, 2)}


def test_what_an_organisation_keeps_back_is_not_lent():
    site = Site(capacity=16, orgs={"B": {"lend": 0}}).without_gauges()
    site.ask("Z", 4)

    assert {org: seats[2] for org, seats in seats_in_a_second(site).items()} == {"A": 4, "B": 0, "Z": 0}


def test_a_seat_in_an_engines_line_is_not_in_use():
    site = Site().without_gauges()
    site.ask_many(6, "A")
    site.read(4, 2)

    assert seats_in_a_second(site) == {"A": (3, 4, 0, 1, 0), "B": (1, 0, 1, 0, 0)}


def test_reservations_follow_the_healthy_engines():
    site = Site(capacity=16, models={"m": [0, 1]})
    site.now += 10
    site.set_health(1, well=False)
    site.now += 1

    assert take(site)["B"].reserved == 4 * 10 + 2


def owner_in_the_line():
    site = Site(reclaim="none").without_gauges()
    borrowers = site.ask_many(4, "Z")
    owner = site.ask("B")
    site.read(4, 1, after=3)
    assert owner.dispatch.waiting_in_engine
    return site, borrowers, owner


def test_a_stream_waits_until_its_first_output():
    site = Site()
    for seconds in 0.5, 2:
        job = site.ask("A")
        site.now += seconds
        site.scheduler.output(job, site.now)
        site.now += 60
        site.end(job)

    assert waits(site, "A") == [WaitTotals(requests=2, on_time=1, seconds=2.5, longest=2), WaitTotals()]


def test_any_other_waits_until_it_is_believed_to_run():
    site, borrowers, owner = owner_in_the_line()
    site.end(borrowers[0])
    site.now += 60
    site.end(owner)

    assert waits(site, "B") == [WaitTotals(requests=1, seconds=3, longest=3), WaitTotals()]
    assert not site.scheduler.longest_guaranteed_waits(site.now)


@pytest.mark.parametrize("answered", [False, True])
def test_one_that_leaves_from_the_line_waited_until_then(answered):
    site, _, owner = owner_in_the_line()
    site.scheduler.finish(owner, site.now, engine_done=answered)

    assert waits(site, "B")[0] == WaitTotals(requests=1, gave_up=not answered, seconds=3, longest=3)


def test_a_wait_behind_its_own_organisation_is_counted_apart():
    site = Site(max_inflight=4).without_gauges()
    first, _, _ = site.ask_many(3, "A")
    site.ask("B")
    behind = site.ask("A")
    site.now += 5
    site.end(first)
    assert behind.dispatch.guaranteed  # by now
    site.end(behind)

    assert waits(site, "A") == [
        WaitTotals(requests=1, on_time=1),
        WaitTotals(requests=1, seconds=5, longest=5),
    ]


def test_giving_up_in_the_queue_counts_only_with_a_seat_of_the_share_free():
    site = Site(max_inflight=2, max_queue=1).without_gauges()
    within_share, borrower = site.ask("B"), site.ask("B")
    site.ask("A", 3)
    beyond = site.ask("B")
    site.now += 7
    site.end(beyond)
    site.end(within_share)
    short_of_room, refused = site.ask("B"), site.ask("B")
    assert (short_of_room.engine, [*site.refused]) == (None, [refused])
    site.end(refused)
    site.now += 2
    site.end(short_of_room)
    site.end(borrower)

    assert waits(site, "B") == [
        WaitTotals(requests=1, on_time=1),
        WaitTotals(requests=1, gave_up=1, seconds=2, longest=2),
    ]


def naive_rates(site, jobs, kept):
    """Worked out afresh from the requests themselves."""
    reserved = site.reserved()
    used = Counter()
    for job in jobs:
        used[job.reservation.account.org] += job.dispatch.running if job.engine else 0
    over = {org: max(0, used[org] - seats) for org, seats in reserved.items()}
    idle = {org: max(0, seats - used[org]) for org, seats in reserved.items()}
    idle["A"] -= int(kept * idle["A"] + 0.5)
    all_over, all_idle = sum(over.values()), sum(idle.values())
    lent = min(all_over, all_idle)
    for org in reserved:
        yield (org, "reserved"), reserved[org]
        yield (org, "used"), used[org]
        yield (org, "borrowed"), over[org]
        yield (org, "lent"), idle[org] and lent * idle[org] / all_idle
        yield (org, "spare"), over[org] and (all_over - lent) * over[org] / all_over


def do_something(site, jobs, chance):
    """At `site.now`: the time that a `Site` adds to its steps is taken off first."""
    scheduler, index = site.scheduler, chance.randrange(len(site.engines))
    engine, job = site.engines[index], chance.choice(jobs or [None])
    match chance.choice(["ask"] * 4 + ["leave"] * 4 + ["read"] * 2 + ["output", "retry", "probe"]):
        case "ask":
            site.now -= 0.001
            model = chance.choice([*site.settings.models])
            jobs.append(site.ask(chance.choice("AABZY"), chance.choice([1, 1, 3]), model=model))
        case "leave" if job:
            jobs.remove(job)
            scheduler.finish(job, site.now)
        case "read":
            slots, there = chance.choice([2, 5, 9]), engine.queue.sequences
            plugin, kv_usage = chance.random() < 0.2, chance.choice([0.1, 0.99])
            site.read(min(slots, there), max(0, there - slots), index, 0, kv_usage=kv_usage, plugin=plugin)
        case "output" if job and job.engine:
            scheduler.output(job, site.now)
        case "retry" if job and job.engine and not job.dispatch.streaming and len(job.group.engines) > 1:
            scheduler.retry(job, [job.engine], site.now)
        case "probe":
            site.set_health(index, well=chance.random() < 0.7)


@pytest.mark.parametrize("seed", range(24))
def test_the_meter_agrees_with_a_naive_integration(seed):
    chance = random.Random(seed)
    lend = chance.choice([1, 1, Fraction(1, 2), 0])
    site = Site(capacity=chance.choice([4, 9]), models=LAYOUTS[seed % 4], orgs={"A": {"lend": lend}})
    jobs, expected, metered = [], Counter(), Counter()

    for step in range(1, 401):
        do_something(site, jobs, chance)
        seconds = chance.choice([0, 0.01, 0.3, 2])
        for figure, rate in naive_rates(site, jobs, 1 - lend):
            expected[figure] += rate * seconds
        site.now += seconds
        if step % 100 == 0:
            for org, sums in take(site).items():
                metered.update({(org, name): getattr(sums, name) for name in SEATS})

    assert {figure: metered[figure] for figure in expected} == pytest.approx(dict(expected), abs=1e-6)
    total = {name: sum(metered[org, name] for org in "ABZY") for name in SEATS}
    assert total["borrowed"] == pytest.approx(total["lent"] + total["spare"])
    assert total["borrowed"] > 0
