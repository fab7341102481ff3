"""Engines join, keep a lease and leave."""

import gc
import weakref
from collections import Counter
from ipaddress import ip_network

import pytest

from llmflow.domain import leases
from llmflow.gateway.registration import registry
from llmflow.http.client import Origin, OutsideNetworks
from llmflow.store.db.errors import StoreUnavailable
from tests.gateway.registration.site import (
    LEASE,
    LOOPBACK,
    TOKEN,
    join,
    joinable,
    leave,
    load,
    put,
    site,
    state,
    tick_until,
    trail,
    until_up,
)
from tests.gateway.reloading import reload, states
from tests.support.clock import until
from tests.support.gateway import MASTER_KEY, bearer, model
from tests.support.upstream import FakeUpstream


async def test_an_engine_gets_traffic_once_it_has_shown_its_model_and_answered(
    start_gateway, upstream, clock
):
    gateway = await start_gateway(site())
    key, problems = await gateway.new_key(), gateway.gateway.registry.problems
    assert (await state(gateway, key), await gateway.metric("reserved")) == ("down", 0)

    load(upstream, "another")
    assert (await put(gateway, "job1", upstream.url)).json()["state"] == "starting"
    await until(lambda: problems)
    answer = (await put(gateway, "job1", upstream.url)).json()
    assert answer["problem"] == 'the engine does not serve "served", but "another"'

    load(upstream)
    upstream.answer = lambda request: request.respond(500, {})
    await tick_until(clock, lambda: "status 500" in problems["job1"])
    assert (await state(gateway, key), await gateway.metric("reserved")) == ("starting", 0)
    assert await states(gateway) == {upstream.url: "starting"}

    load(upstream)
    await tick_until(clock, lambda: gateway.gateway.scheduler.engines)
    assert (await state(gateway, key), await gateway.metric("reserved", org="A")) == ("up", 3)
    assert (await gateway.chat(key)).status_code == 200
    assert len(gateway.records) == 1  # The proving requests are on nobody's bill.

    assert [(await leave(gateway, "job1")).status_code for _ in range(2)] == [204, 204]
    assert (await states(gateway), await gateway.metric("reserved")) == ({}, 0)
    assert await trail(gateway) == [("engine.join", "job1"), ("engine.leave", "job1")]


async def test_registered_seats_come_on_top_of_the_files_and_outlast_a_reload(start_gateway, upstreams):
    fixed, job, _ = upstreams
    gateway = await start_gateway(site(joinable(fixed.url), capacity=8))
    await join(gateway, "job1", job)

    assert (await reload(gateway, retries=1))["changed"] == ["retries"]
    assert await gateway.metric("reserved") == 12
    assert (await put(gateway, "job2", fixed.url)).status_code == 409

    await reload(gateway, models={"m": model(fixed.url)})
    assert (await gateway.metric("reserved"), await states(gateway)) == (8, {fixed.url: "up"})


async def test_bad_input_names_its_cause_and_changes_nothing(start_gateway, upstreams, clock):
    first, second, fixed = upstreams
    other = joinable(name="n", token="other-token")
    gateway = await start_gateway(site(joinable(), other, model(fixed.url, name="fixed"), capacity=4))
    await join(gateway, "job1", first)
    key, before = await gateway.new_key(), dict(gateway.gateway.registry.leases)

    for name, fields, status, cause in [
        ("job2", {"token": "wrong"}, 401, "wrong registration token"),
        ("job2", {"token": MASTER_KEY}, 401, "wrong registration token"),
        ("job2", {"token": key}, 401, "wrong registration token"),
        ("job2", {"token": "other-token"}, 403, 'not that of "m"'),
        ("job2", {"model": "nope"}, 404, 'there is no model "nope"'),
        ("job2", {"model": "fixed"}, 403, "has no registration block"),
        ("job2", {"base_url": f"http://127.0.0.2:{second.port}"}, 403, "outside the networks"),
        ("job2", {"base_url": f"http://[::ffff:127.0.0.2]:{second.port}"}, 403, "outside the networks"),
        ("job2", {"base_url": f"{second.url}/elsewhere"}, 400, "cannot have a path"),
        ("job2", {"base_url": "file:///tmp"}, 400, "must start with http"),
        ("job2", {"base_url": first.url}, 409, '"job1" holds the address'),
        ("job2", {"ends_at": clock.time() - 1}, 400, "has passed"),
        ("job2", {"ends_at": clock.time() * 1000}, 400, "within ten years"),
        ("job2", {"ends_at": "2026-12-01T00:00:00"}, 400, "ends_at"),
        ("job2", {"drainig": True}, 400, "drainig"),
        ("job2", {"model": "m" * 5000}, 413, "too large"),
        ("job1", {}, 409, 'another engine holds the name "job1"'),
        ("job%201", {}, 400, "an engine's name is"),
    ]:
        answer = await put(gateway, name, second.url, **fields)
        assert (answer.status_code, cause in answer.json()["error"]["message"]) == (status, True), answer.text
    assert (await leave(gateway, "job1", "other-token")).status_code == 403

    assert gateway.gateway.registry.leases == before
    assert (await trail(gateway), second.connections) == ([("engine.join", "job1")], set())
    assert (await gateway.chat(TOKEN)).status_code == 401
    assert (await gateway.http.get("/admin/upstreams", headers=bearer(TOKEN))).status_code == 401


async def test_registration_is_off_unless_configured(gateway, upstreams):
    answer = await put(gateway, "job1", upstreams[1].url)

    assert (answer.status_code, "registration is off" in answer.text) == (404, True)


async def test_wrong_tokens_are_limited_but_lock_no_engine_out(start_gateway, upstream):
    gateway = await start_gateway(site(auth_failures_per_minute=2))

    tries = [(await put(gateway, "job1", upstream.url, token)).status_code for token in [*"abc", TOKEN]]

    assert tries == [401, 401, 429, 200]


async def test_every_connection_is_checked_against_the_networks(start_gateway, upstream, clock):
    by_name, elsewhere = f"http://localhost:{upstream.port}", (ip_network("127.0.0.2/32"),)
    with pytest.raises(OutsideNetworks):
        await Origin(by_name, clock, networks=elsewhere).connect()
    assert not upstream.connections

    gateway = await start_gateway(site(joinable(networks=LOOPBACK)))
    await join(gateway, "job1", upstream, base_url=by_name)
    key = await gateway.new_key()
    assert (await gateway.chat(key)).status_code == 200

    await reload(gateway, site(joinable(networks=elsewhere)))  # as if the name had come to mean another host
    refused = await gateway.post(key, "/tokenize", {"model": "m", "prompt": "hi"})
    assert (refused.status_code, "outside the networks" in refused.text, len(upstream.requests)) == (
        502,
        True,
        1,
    )


async def test_engines_and_their_joins_are_bounded(start_gateway, upstreams, clock, monkeypatch):
    monkeypatch.setattr(leases, "MAX_ENGINES", 2)
    monkeypatch.setattr(registry, "MAX_JOINS_PER_MINUTE", 3)
    gateway, urls = await start_gateway(site()), [each.url for each in upstreams]

    assert [(await put(gateway, f"job{n}", urls[n])).status_code for n in range(3)] == [200, 200, 409]
    await leave(gateway, "job0")
    assert (await put(gateway, "job2", urls[2])).status_code == 200
    await leave(gateway, "job1")
    late = await put(gateway, "job3", urls[0])
    assert (late.status_code, late.headers["retry-after"]) == (429, "60")
    assert (await put(gateway, "job2", urls[2])).status_code == 200  # a renewal


async def test_a_lease_lapses_unless_it_is_renewed(start_gateway, upstreams, clock):
    kept, killed, _ = upstreams
    gateway = await start_gateway(site())
    await join(gateway, "kept", kept)
    await join(gateway, "killed", killed)
    await gateway.admin("POST", "/upstreams/drain", {"upstream": "killed"})

    clock.advance(LEASE - 1)
    await put(gateway, "kept", kept.url)
    assert len(gateway.gateway.registry.leases) == 2
    await tick_until(clock, lambda: clock.monotonic() > LEASE)
    await until(lambda: len(gateway.gateway.scheduler.engines) == 1 and not gateway.gateway.drains.by_url)

    assert (await trail(gateway))[-1] == ("engine.expire", "killed")
    await join(gateway, "next", killed)  # at the same address, and not drained
    assert await states(gateway) == {kept.url: "up", killed.url: "up"}


async def test_no_lease_lapses_for_an_outage_of_the_store(start_gateway, upstream, clock, monkeypatch):
    gateway = await start_gateway(site())
    await join(gateway, "job1", upstream)

    async def fail(_):
        raise StoreUnavailable("gone")

    clock.advance(LEASE - 1)
    with monkeypatch.context() as patch:
        patch.setattr(gateway.gateway.store.writes, "run", fail)
        assert (await put(gateway, "job1", upstream.url)).status_code == 503
    await tick_until(clock, lambda: clock.monotonic() > LEASE + 2)

    assert (await put(gateway, "job1", upstream.url)).json()["state"] == "up"


async def test_leases_and_drains_survive_a_long_restart(start_gateway, upstreams, store_settings, clock):
    first, second, _ = upstreams
    gateway = await start_gateway(configured := site(store=store_settings))
    await join(gateway, "job1", first, ends_at="2026-10-16T12:00:00Z")
    await join(gateway, "job2", second)
    await gateway.admin("POST", "/upstreams/drain", {"upstream": "job2"})
    key = await gateway.new_key()
    await gateway.stop()
    clock.advance(10 * LEASE)

    gateway = await start_gateway(configured)

    assert (await gateway.chat(key)).status_code == 200
    rows = (await gateway.admin("GET", "/upstreams")).json()
    assert [(each["state"], each.get("ends_at")) for each in rows] == [
        ("up", "2026-10-16T12:00:00Z"),
        ("drained", None),
    ]


async def test_joins_and_leaves_leave_objects_and_series_flat(start_gateway, clock, caplog):
    """`scripts/benchmark joins` measures the resident memory of many more."""
    gateway = await start_gateway(site())
    key, running = await gateway.new_key(), gateway.gateway
    caplog.set_level("ERROR")

    async def come_and_go(numbers):
        for n in numbers:
            load(upstream := await FakeUpstream().start())  # Each has an address of its own.
            await put(gateway, f"job{n}", upstream.url)
            await until_up(gateway, f"job{n}")
            if n % 10 == 0:
                assert (await gateway.chat(key)).status_code == 200
            await leave(gateway, f"job{n}")
            upstream.close()
            clock.advance(0.25)
        await gateway.close_connections()
        clock.advance(200)  # The fake clock keeps cancelled timers until they are due.
        gateway.records.clear()
        series = len(await gateway.samples())
        await until(lambda: not running.scheduler.engines)
        gc.collect()
        # sqlite3 keeps weak references to up to 200 closed cursors for each connection.
        return series, Counter(type(each) for each in gc.get_objects() if type(each) is not weakref.ref)

    series, objects = await come_and_go(range(20))
    later_series, later_objects = await come_and_go(range(20, 320))

    assert later_series == series
    # A leak adds about 300 objects of a type. The libraries' caches add at most the 128 of `urlsplit`.
    assert {kind: count for kind, count in (later_objects - objects).items() if count > 250} == {}
