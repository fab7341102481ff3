import asyncio
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from sqlalchemy import select

from llmflow.store.errors import Rejected, StoreUnavailable
from llmflow.store.schema import DAILY_TOTALS, past_usage, usage
from llmflow.store.totals import DIMENSIONS
from llmflow.usage.cost import Prices, Tokens
from llmflow.usage.decay import PastUsage
from tests.store.samples import DAY, OCTOBER_1, WEEK, record
from tests.support.clock import OCTOBER_15

OCTOBER = OCTOBER_1, OCTOBER_1 + 31 * DAY


async def test_a_record_keeps_every_field(store, sql):
    text = {name: f"the {name}" for name in ("request_id", "org", "team", "project", "key_id", "owner")}
    text |= {"model": "méta/llama'); --", "pool": "%s", "upstream": "?"}
    rest = {"tags": ("a", "b"), "status": 499, "latency_ms": 2**40, "priority": 21}
    rest |= {"estimated": True, "borrowing": False, "stream": True}
    figures = {"tokens": Tokens(3, 2, 1), "prices": Prices(2**40, 5, 4), "cost": 10**15}

    await store.records.add([record(ended_at=OCTOBER_15 + 0.000001, **text, **rest, **figures)], WEEK)

    (row,) = sql(select(usage))
    assert row._asdict() == text | rest | {
        "id": 1,
        "ts": OCTOBER_15 + 0.000001,
        "prompt_tokens": 3,
        "completion_tokens": 2,
        "cached_tokens": 1,
        "input_price_nano": 2**40,
        "output_price_nano": 5,
        "cached_price_nano": 4,
        "cost_nano": 10**15,
    }


async def test_a_request_id_counts_once_in_every_sum(store):
    first, second, third = record(cost=1), record(cost=10), record(cost=100)
    assert await store.records.add([first, second], WEEK) == 2
    assert await store.records.add([first, second], WEEK) == 0
    assert await store.records.add([second, third, replace(third, cost=1000)], WEEK) == 1
    assert await store.records.add([], WEEK) == 0

    for period in OCTOBER, (OCTOBER_15, OCTOBER_15 + 1):
        assert await store.records.spend(*period, ["org"]) == {("etabA",): (3, 300, 60, 120, 111, 0)}
        assert await store.records.spend(*period, ["key"]) == {("k_1",): (3, 300, 60, 120, 111, 0)}
    assert await store.records.past_usage() == [PastUsage("b300", "etabA", 111, 360, OCTOBER_15)]


async def test_a_batch_may_be_larger_than_one_statement(store):
    records = [record(cost=n) for n in range(3000)]
    assert sum(await asyncio.gather(*(store.records.add(records[n:], WEEK) for n in (2000, 0, 1000)))) == 3000
    assert (await store.records.spend(*OCTOBER, []))[()].cost == 4_498_500


async def test_sums_are_exact_past_what_a_float_holds(store):
    await store.records.add([record(cost=10**15) for _ in range(100)], WEEK)
    await store.records.add([record(cost=1)], WEEK)
    assert (await store.records.spend(*OCTOBER, []))[()].cost == 10**17 + 1


@pytest.mark.parametrize(
    "fault",
    [
        {"model": "\ud800"},
        {"request_id": "\ud800"},
        {"tags": ("\ud800",)},
        {"cost": 2**63},
        {"cost": 2**62},
        {"tokens": Tokens(2**62)},
        {"ended_at": math.nan},
        {"ended_at": math.inf},
    ],
    ids=ascii,
)
async def test_a_rejected_batch_leaves_nothing_behind(store, sql, fault):
    with pytest.raises(Rejected):
        await store.records.add([*(record() for _ in range(300)), record(**fault)], WEEK)
    assert [sql(select(table)) for table in (usage, past_usage, *DAILY_TOTALS)] == [[]] * 4


async def test_whole_days_are_reported_without_reading_a_record(store, sql):
    await store.records.add([record(tags=("a",))], WEEK)
    sql(usage.delete())
    for dimension in DIMENSIONS:
        assert list((await store.records.spend(*OCTOBER, [dimension])).values()) == [
            (1, 100, 20, 40, 5280, 0)
        ]


async def test_past_usage_decays_by_pool_and_org(store, clock):
    assert await store.records.past_usage() == []
    await store.records.add([record(cost=800), record(cost=7, org="etabB"), record(cost=9, pool="a")], WEEK)
    clock.advance(2 * WEEK)
    await store.records.add([record(cost=60, ended_at=clock.time() - WEEK)], WEEK)

    assert await store.records.past_usage() == [
        PastUsage("a", "etabA", 9, 120, OCTOBER_15),
        PastUsage("b300", "etabA", 200 + 30, 30 + 60, OCTOBER_15 + 2 * WEEK),
        PastUsage("b300", "etabB", 7, 120, OCTOBER_15),
    ]


async def test_past_usage_survives_stamps_out_of_order_and_a_clock_set_back(store, clock):
    for weeks in 500, 0, -2, -1:
        await store.records.add([record(cost=400, ended_at=OCTOBER_15 + weeks * WEEK)], WEEK)
    clock.epoch -= 100 * WEEK
    await store.records.add([record(cost=1, ended_at=clock.time())], WEEK)

    (past,) = await store.records.past_usage()
    assert (past.cost, past.at) == (400 + 400 + 100 + 200 + 1, clock.time())


async def test_a_closed_store_is_unavailable(store):
    await store.close()
    with pytest.raises(StoreUnavailable, match="closed"):
        await store.records.add([record()], WEEK)


# Few values, so that groups meet, and most of them at the edge of a day.
times = st.builds(
    lambda day, offset: OCTOBER_1 + day * DAY + offset,
    st.integers(0, 4),
    st.sampled_from([0, 0.000001, 1, DAY / 2, DAY - 0.000001]),
)
records = st.builds(
    record,
    ended_at=times,
    **{name: st.sampled_from(["", "a"]) for name in ("org", "team", "project", "key_id", "model", "pool")},
    owner=st.sampled_from(["", "ada"]),
    tags=st.lists(st.sampled_from("xyz"), unique=True).map(tuple),
    tokens=st.builds(Tokens, *[st.integers(0, 10**6)] * 3),
    cost=st.integers(0, 10**15),
    estimated=st.booleans(),
)
queries = st.tuples(times, times, st.lists(st.sampled_from(list(DIMENSIONS)), unique=True))


def sum_of_records(records, start, end, group_by):
    sums = {}
    for r in records:
        if not start <= r.ended_at < end:
            continue
        for tag in r.tags if r.tags and "tag" in group_by else [""]:
            group = tuple(tag if name == "tag" else getattr(r, DIMENSIONS[name]) for name in group_by)
            figures = 1, r.tokens.prompt, r.tokens.completion, r.tokens.cached, r.cost, r.estimated
            sums[group] = tuple(map(sum, zip(sums.get(group, [0] * 6), figures, strict=True)))
    return sums


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.lists(st.lists(records, min_size=1), min_size=2, max_size=4), st.lists(queries, min_size=5))
async def test_a_report_equals_the_sum_of_the_records(store, sql, batches, queries):
    for table in usage, *DAILY_TOTALS:
        sql(table.delete())
    stored = []
    for batch in batches:
        await store.records.add(stored[-2:] + batch, WEEK)
        stored += batch

    for *bounds, group_by in queries:
        start, end = sorted(bounds)
        assert await store.records.spend(start, end, group_by) == sum_of_records(stored, start, end, group_by)
