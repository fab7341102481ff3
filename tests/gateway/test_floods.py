"""What one organisation sends cannot take the gateway from another. A has teams a and a2, and B has b."""

import asyncio
import gc
import gzip
import json
import os
import signal
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from fractions import Fraction

import pytest

from llmflow.apis.registry import APIS
from llmflow.config.memory import MIB, MemoryPlan
from llmflow.config.settings import Limits, Org
from llmflow.errors import ApiError
from llmflow.fairness.tenants import current_tenant
from llmflow.gateway import parser
from llmflow.gateway.local import InternalRequest
from llmflow.gateway.request import InferenceRequest
from llmflow.http.exchange import Exchange
from tests.gateway.test_large_bodies import child_pids, has_unread_input, large
from tests.http.wire import post, turns
from tests.support.clock import until
from tests.support.gateway import CHAT, model, settings
from tests.support.signals import freeze
from tests.support.upstream import USAGE, answer_well, hold

PATH = "/v1/chat/completions"
GZIP = {"Content-Encoding": "gzip"}
REPORT = "/spend?from=2026-10-01&to=2026-11-01"
SMALL = Limits(max_memory_bytes=1, max_body_bytes=MIB, max_response_bytes=4 * MIB)  # 8 MiB for requests


@pytest.fixture
async def gateway(start_gateway, upstream):
    return await start_gateway(settings(model(upstream.url), capacity=64, limits=SMALL))


@pytest.fixture
def sockets(gateway):
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def announce(gateway, sockets):
    """Sends only the head of a large request, and returns the status that invites or refuses its body."""

    async def send(key, path=PATH):
        reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
        sockets.enter_context(closing(writer))
        writer.write(
            f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\n"
            f"Expect: 100-continue\r\nContent-Length: {MIB}\r\n\r\n".encode()
        )
        return int((await reader.readline()).split()[1])

    return send


async def set_budget(gateway, kind, name, max_cost, **fields):
    budget = {"kind": kind, "name": name, "period": "month", "max_cost": max_cost, **fields}
    assert (await gateway.admin("PUT", "/budgets", budget)).status_code == 200


@pytest.mark.parametrize("limit", ["max_inflight", "rpm"])
async def test_a_body_that_is_arriving_counts_against_its_key(gateway, announce, sockets, limit):
    key = await gateway.new_key(**{limit: 2})
    assert [await announce(key) for _ in range(3)] == [100, 100, 429]

    sockets.close()
    await until(lambda: gateway.gateway.server.accounts.groups["A"].connections == 0)
    assert [
        (await gateway.post(key, PATH, json.dumps(CHAT).encode().ljust(9000))).status_code for _ in range(2)
    ] == [200] * 2


async def test_a_spent_budget_refuses_before_the_body_is_read(gateway, key, announce):
    await set_budget(gateway, "team", "a2", 0, model="m")
    assert await announce(await gateway.new_key("a2")) == 100  # The body may name another model.
    await set_budget(gateway, "team", "a", 0)
    assert (await announce(key), await announce(key, "/tokenize")) == (429, 100)
    refused = await gateway.post(key, PATH, b"never inflated", GZIP)
    assert refused.json()["error"]["type"] == "insufficient_quota"
    assert await gateway.metric("denied_total", reason="budget") == 2


async def test_unfinished_bodies_take_only_memory_that_others_do_not_need(gateway, key, announce):
    assert [await announce(key) for _ in range(5)] == [100, 100, 100, 429, 429]
    body = json.dumps(CHAT).encode().ljust(MIB)
    for team in "b", "a2":
        assert (await gateway.post(await gateway.new_key(team), PATH, body)).status_code == 200


async def test_inflated_bodies_count(gateway, key, upstream):
    upstream.answer = hold
    bomb = gzip.compress(json.dumps(CHAT).encode().ljust(MIB))
    sent = [asyncio.create_task(gateway.post(key, PATH, bomb, GZIP)) for _ in range(8)]
    await until(lambda: sum(each.done() for each in sent) + len(upstream.requests) == 8)
    assert 1 <= len(upstream.requests) <= 3
    for request in upstream.requests:
        request.respond()
    assert {(await each).status_code for each in sent} == {200, 429}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "one event"])
async def test_answers_count_while_they_arrive_and_are_charged_if_refused(gateway, key, upstream, stream):
    upstream.answer, accounts = hold, gateway.gateway.server.accounts
    sent = [gateway.begin_chat(key, stream=stream) for _ in range(3)]
    await until(lambda: len(upstream.requests) == 3)
    for request in upstream.requests:
        if stream:
            request.start(b"data: " + b" " * 3 * MIB)
        else:
            request.writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9999999\r\n\r\n" + b" " * 3 * MIB)

    [refused] = await until(lambda: [each.result() for each in sent if each.done()])
    assert (refused.status_code, "short of memory" in refused.text) == (429, True)
    assert gateway.records[0].cost > 0
    assert accounts.memory <= accounts.max_memory
    for each in sent:
        each.cancel()


async def test_unread_answers_give_way_to_another_organisation(gateway, key, upstream, sockets):
    upstream.answer = lambda request: request.respond(body={"usage": USAGE, "text": "x" * 3 * MIB})
    accounts = gateway.gateway.server.accounts
    for count in 1, 2:
        _, writer = await gateway.raw_chat(key)
        sockets.enter_context(closing(writer)).transport.pause_reading()
        await until(lambda count=count: len(gateway.records) == count)
    assert accounts.groups["A"].memory > 6 * MIB

    assert len((await gateway.chat(await gateway.new_key("b"))).content) > 3 * MIB
    assert await gateway.metric("evictions_total", org="A", resource="memory") == 1
    assert await gateway.metric("evictions_total") == 1


async def test_a_queue_that_has_every_connection_keeps_nobody_else_out(gateway, key, upstream, sockets):
    other, accounts = await gateway.new_key("b"), gateway.gateway.server.accounts
    await gateway.close_connections()
    accounts.max_connections = 16
    upstream.answer = lambda request: answer_well(request) if "seed" in request.json else None
    for _ in range(24):
        sockets.enter_context(closing((await gateway.raw_chat(key))[1]))
    await until(lambda: accounts.evictions.total() >= 8)

    for ask in gateway.chat(other, seed=1), gateway.http.get("/healthz"), gateway.admin("GET", "/teams"):
        assert (await ask).status_code == 200
        await gateway.close_connections()


async def test_a_known_key_is_not_anonymous_while_the_store_confirms_it(gateway, key, clock, monkeypatch):
    keys, tenants = gateway.gateway.store.keys, []
    await gateway.chat(key)

    async def find(credential, find=keys.find):
        tenants.append(current_tenant()[0])
        return await find(credential)

    monkeypatch.setattr(keys, "find", find)
    clock.advance(gateway.gateway.settings.key_cache_ttl)
    await gateway.chat(key)
    assert tenants == ["A"]


async def test_costly_refusals_delay_only_their_own_organisation(gateway, key, clock, sockets, monkeypatch):
    other, parsed, parse = await gateway.new_key("b"), [], parser.parse_if_cheap
    for each in key, other:
        await gateway.chat(each)

    def slowly(api, body, *arguments):
        parsed.append("A" if b"unknown" in body else "B")
        clock.advance(0.01 if parsed[-1] == "A" else 0)
        return parse(api, body, *arguments)

    monkeypatch.setattr("llmflow.gateway.intake.parse_if_cheap", slowly)
    flood = [gateway.raw_chat(key, model="unknown") for _ in range(30)]
    opened = await asyncio.gather(*flood, gateway.raw_chat(other))
    statuses = [int((await reader.readline()).split()[1]) for reader, _ in opened]
    for _, writer in opened:
        writer.close()
    assert statuses == [404] * 30 + [200]
    assert parsed.index("B") < 15


async def test_a_batchs_costly_lines_take_turns_on_the_loop(gateway, clock, monkeypatch):
    key_id = (await gateway.admin("POST", "/keys", {"team": "a"})).json()["id"]
    parsed, parse = [], parser.parse_if_cheap

    def slowly(*arguments):
        parsed.append("line")
        clock.advance(0.01)
        asyncio.get_running_loop().call_soon(parsed.append, "other work")
        return parse(*arguments)

    monkeypatch.setattr("llmflow.gateway.intake.parse_if_cheap", slowly)
    lines = [InternalRequest(gateway.gateway.services, APIS[0], key_id, b"{}", b"%d" % n) for n in range(5)]
    await asyncio.gather(*(line.run(background=True) for line in lines))
    assert [line.exchange.status for line in lines] == [400] * 5
    assert parsed == ["line", "other work"] * 5


async def test_a_report_has_a_part_of_the_memory(gateway):
    reports = gateway.gateway.store.report_process
    with pytest.raises(ApiError, match="more memory than max_memory_bytes allows a report: ask for less"):
        await reports.run(allocate, 600 * MIB)
    assert await reports.run(allocate, 200 * MIB) == 200 * MIB


def allocate(connection, size):
    return len(bytes(size))


@contextmanager
def without_garbage_collection():
    """Yield a function that counts the requests, parsed or not, that have come since and are still alive."""

    def alive():
        return sum(isinstance(each, Exchange | InferenceRequest) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = alive()
        yield lambda: alive() - before
    finally:
        gc.enable()


async def test_a_refused_body_is_freed_without_a_garbage_collection(gateway, key):
    with without_garbage_collection() as alive:
        for fields in {"model": "unknown"}, {"n": 10**6}:
            for body in json.dumps(CHAT | fields).encode(), large(CHAT | fields):
                assert (await gateway.post(key, PATH, gzip.compress(body), GZIP)).status_code in (400, 404)
        await turns()
        assert alive() == 0


async def test_a_request_over_its_keys_limit_is_freed_without_a_garbage_collection(gateway):
    key = await gateway.new_key(rpm=1)
    with without_garbage_collection() as alive:
        assert [(await gateway.chat(key)).status_code for _ in range(3)] == [200, 429, 429]
        await turns()
        assert alive() == 0


async def test_a_batchs_refused_line_is_freed_without_a_garbage_collection(gateway):
    key_id = (await gateway.admin("POST", "/keys", {"team": "a"})).json()["id"]
    with without_garbage_collection() as alive:
        line = InternalRequest(gateway.gateway.services, APIS[0], key_id, b"{}", b"line")
        await line.run(background=True)
        assert line.exchange.status == 400
        del line
        await turns()
        assert alive() == 0


async def test_an_upload_that_is_broken_off_is_freed_without_a_garbage_collection(gateway, key):
    with without_garbage_collection() as alive:
        _, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
        writer.write(post(b"x" * 200_000, PATH.encode(), b"Authorization: Bearer %b\r\n" % key.encode())[:-1])
        await until(alive)
        writer.close()
        await until(lambda: not alive())


async def test_a_ninth_organisation_does_not_wait_for_the_first_ones_parser(start_gateway, upstream):
    orgs = {name: Org(name=name, share=Fraction(1, 9), teams=(name.lower(),)) for name in "ABCDEFGHI"}
    gateway = await start_gateway(settings(model(upstream.url), orgs=orgs))
    keys, before = [await gateway.new_key(name.lower()) for name in orgs], child_pids()
    for key in keys[:8]:
        await gateway.post(key, PATH, large())
    [child] = child_pids() - before
    await freeze(child)
    stuck = [asyncio.create_task(gateway.post(keys[0], PATH, large())) for _ in range(3)]
    await until(lambda: has_unread_input(child))

    assert (await gateway.post(keys[8], PATH, large())).status_code == 200
    os.kill(child, signal.SIGCONT)
    assert [(await each).status_code for each in stuck] == [200] * 3


async def test_the_defaults_serve_an_agents_8_mib_and_bound_a_parsers_memory(start_gateway, upstream):
    gateway = await start_gateway(settings(model(upstream.url)))
    key, start = (
        await gateway.new_key(),
        b'{"model":"m","max_tokens":5,"messages":[{"role":"user","content":[',
    )
    block = b'{"type":"text","text":"%b"},' % "\N{ROCKET}".ljust(400, "x").encode()
    for item, status in (b"{},", 413), (block, 200):
        body = start + item * ((8 * MIB - 1000) // len(item)) + item[:-1] + b"]}]}"
        assert (await gateway.post(key, "/v1/messages", body)).status_code == status


async def test_the_defaults_serve_a_class_of_300_at_once(start_gateway, upstream):
    gateway = await start_gateway(settings(model(upstream.url), capacity=400))
    key, essay = await gateway.new_key(), [{"role": "user", "content": "x" * 100_000}]
    opened = await asyncio.gather(*(gateway.raw_chat(key, messages=essay) for _ in range(300)))
    statuses = {int((await reader.readline()).split()[1]) for reader, _ in opened}
    for _, writer in opened:
        writer.close()
    assert statuses == {200}


def test_the_defaults_hold_a_class_of_300_with_a_large_image_each():
    plan = MemoryPlan.of(Limits())
    assert plan.request_bytes > 300 * 2 * 3 * MIB
    assert plan.total_bytes == Limits().max_memory_bytes
    assert MemoryPlan.of(replace(Limits(), max_body_bytes=1 << 30)).request_bytes > 2 << 30


async def test_a_member_who_loops_reports_leaves_other_administrators_their_turn(gateway):
    await gateway.admin("POST", "/users", {"name": "ada"})
    await gateway.admin("PUT", "/users/ada/roles", {"role": "member", "team": "a"})
    token, before = (await gateway.admin("POST", "/users/ada/tokens")).json()["token"], child_pids()
    await gateway.admin("GET", REPORT)
    [child] = child_pids() - before
    await freeze(child)
    flood = [asyncio.create_task(gateway.admin("GET", REPORT, secret=token)) for _ in range(80)]
    await until(lambda: sum(each.done() for each in flood) == 16)
    other = asyncio.create_task(gateway.admin("GET", REPORT))
    await until(lambda: sum(each.done() for each in flood) == 17)
    os.kill(child, signal.SIGCONT)

    assert (await other).status_code == 200
    assert sum(not each.done() for each in flood) > 30
    assert {(await each).status_code for each in flood} == {200, 429}


async def test_one_request_cannot_hold_its_organisations_whole_budget(gateway, key, upstream):
    await set_budget(gateway, "org", "A", 0.1)
    refused = await gateway.chat(key, n=64, max_tokens=8000)
    assert refused.status_code == 400
    assert "over half of the budget of org" in refused.text
    assert "lower n or max_tokens" in refused.text
    assert (await gateway.chat(key, n=64, max_tokens=1000)).status_code == 200
    assert (await gateway.chat(key, n=64, max_tokens=None)).status_code == 200
