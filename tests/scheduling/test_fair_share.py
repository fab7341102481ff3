import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmflow.scheduling.fair_share import FairShare
from llmflow.scheduling.reservations import apportion

SHARES = {"A": Fraction("0.8125"), "B": Fraction("0.1875")}
WEEK = 7 * 86400


def pool(capacity=16, shares=SHARES):
    return FairShare(capacity, shares, half_life=WEEK, now=0)


def take(pool, org, count=1, batch=False):
    return pool.take(org, count, batch=batch, tokens=0)


def ranks(pool):
    return {standing.org: standing.rank for standing in pool.standings(0)}


@pytest.mark.parametrize(
    ("capacity", "shares", "seats"),
    [
        (256, ["0.8125", "0.1875"], [208, 48]),
        (10, ["0.8125", "0.1875"], [8, 2]),
        (100, ["0.29", "0.57"], [29, 57]),
        (10, ["0.333333333333"] * 3, [4, 3, 3]),
        (3, ["0.25", "0.25", "0"], [1, 0, 0]),
        (1, [], []),
    ],
)
def test_hamilton(capacity, shares, seats):
    assert list(apportion(capacity, {str(n): Fraction(s) for n, s in enumerate(shares)}).values()) == seats


@given(st.integers(1, 2**20), st.lists(st.integers(0, 1000), min_size=2, max_size=8).filter(any))
def test_reservations_are_within_a_seat_of_the_share_and_never_exceed_the_capacity(capacity, weights):
    shares = {str(n): Fraction(weight, sum(weights)) for n, weight in enumerate(weights[1:])}

    seats = apportion(capacity, shares)

    assert all(abs(seats[org] - share * capacity) < 1 for org, share in shares.items())
    assert math.floor(sum(shares.values()) * capacity) <= sum(seats.values()) <= capacity


def test_a_backlog_of_borrowers_does_not_cost_an_organisation_its_reservation():
    shared = pool()
    held = [take(shared, "B") for _ in range(10)]
    assert [seats.priority for seats in held] == [0] * 3 + [10] * 7

    shared.release(held[0])

    assert [take(shared, "B", batch=True).priority for _ in range(2)] == [1, 11]


def test_a_second_release_is_an_error():
    shared = pool()
    seats = take(shared, "A")
    shared.release(seats)

    with pytest.raises(KeyError):
        shared.release(seats)


@given(st.lists(st.tuples(st.sampled_from("ABZ"), st.integers(1, 5), st.none() | st.integers(0, 99))))
def test_a_request_is_within_share_exactly_when_its_seats_fit(steps):
    shared, held = pool(), []
    for org, count, leaving in steps:
        if held and leaving is not None:
            shared.release(held.pop(leaving % len(held)))
        free = {"A": 13, "B": 3, "Z": 0}[org] - sum(s.count for s in held if s.org == org and s.priority < 10)
        held.append(take(shared, org, count))
        assert (held[-1].priority == 0) == (count <= free)


def test_the_most_under_served_ranks_first_and_equals_share_a_rank():
    shares = {
        org: Fraction(share) for org, share in zip("abcde", ["0.1", "0.3", "0.2", "0.2", "0.2"], strict=True)
    }
    shared = pool(shares=shares)
    for org, usage in {"a": 0.7, "b": 2.1, "c": 9}.items():
        shared.charge(org, usage, 0)

    assert ranks(shared) == {"d": 0, "e": 0, "a": 1, "b": 1, "c": 2}
    assert shared.standings(0)[0].level_fairshare == pytest.approx(0.1 / (0.7 / 11.8))


def test_the_last_band_is_kept_for_those_without_a_share():
    shared = pool(1, {f"{n:02}": Fraction(1, 12) for n in range(12)} | {"none": Fraction(0)})
    for n in range(12):
        shared.charge(f"{n:02}", n, 0)

    assert list(ranks(shared).values()) == [0, 1, 2, 3, 4, 5, 6, 7, 8, 8, 8, 8, 9]
    assert [take(shared, org).priority for org in ("11", "none", "undeclared")] == [90, 100, 100]


def test_usage_halves_each_half_life():
    shared = pool()
    shared.charge("A", 8, 0)
    shared.charge("A", 1, WEEK)
    shared.charge("B", 1, 2 * WEEK)

    assert [s.usage for s in shared.standings(3 * WEEK)] == pytest.approx([1.25, 0.5])

    shared.charge("B", 3, 100_000 * WEEK)
    assert [s.usage for s in shared.standings(100_000 * WEEK)] == [0, 3]
