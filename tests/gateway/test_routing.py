"""Choosing an upstream, retrying, and health."""

import logging
import ssl

import pytest
import trustme

from llmflow.config.settings import Limits
from tests.support.clock import until
from tests.support.gateway import MASTER_KEY, UPSTREAM_KEY, model, settings
from tests.support.upstream import FakeUpstream, answer_well, hold


@pytest.fixture
async def gateway(start_gateway, upstreams):
    gateway = await start_gateway(settings(model(*(fake.url for fake in upstreams))))
    await probed(upstreams)
    return gateway


async def probed(upstreams, times=1):
    await until(lambda: all(len(fake.probes) >= times and fake.probes[-1].closed for fake in upstreams))


async def healthy(gateway, upstreams):
    return [await gateway.metric("upstream_healthy", upstream=fake.url) for fake in upstreams]


def loads(upstreams):
    return [len(fake.requests) for fake in upstreams]


def fail_with(status):
    return lambda request: request.respond(status, {"error": {"message": f"failed with {status}"}})


async def test_the_least_loaded_upstream_wins_and_the_first_on_a_tie(gateway, upstreams, key):
    for fake in upstreams:
        fake.answer = hold
    calls = []
    for expected in ([1, 0, 0], [1, 1, 0], [1, 1, 1], [2, 1, 1]):
        calls.append(gateway.begin_chat(key))
        await until(lambda: sum(loads(upstreams)) == len(calls))
        assert loads(upstreams) == expected

    for request in [request for fake in upstreams for request in fake.requests]:
        request.respond()
    assert [(await call).status_code for call in calls] == [200] * 4


async def test_models_on_one_engine_share_its_load(start_gateway, upstreams):
    first, second, _ = upstreams
    gateway = await start_gateway(settings(model(first.url, name="other"), model(first.url, second.url)))
    key = await gateway.new_key()
    first.answer = hold
    _, writer = await gateway.raw_chat(key, model="other")
    await until(lambda: first.requests)

    await gateway.chat(key)

    assert loads(upstreams) == [1, 1, 0]
    writer.close()


FAILURES = {
    "500": fail_with(500),
    "503": fail_with(503),
    "reset": lambda request: request.reset(),
    "not HTTP": lambda request: request.writer.write(b"SSH-2.0\r\n"),
    "not JSON": lambda request: request.respond(200, b"<html>"),
    "head only": lambda request: (request.start(), request.writer.close()),
    "error event": lambda request: request.start(b'data: {"error": {"code": 500}}\n\n'),
}


@pytest.mark.parametrize("how", FAILURES)
async def test_a_failure_before_the_first_byte_is_retried_elsewhere(gateway, upstreams, key, how):
    upstreams[0].answer = FAILURES[how]

    answer = await gateway.chat(key, stream=True)

    assert (answer.status_code, loads(upstreams)) == (200, [1, 1, 0])
    [record] = gateway.records
    assert (record.status, record.upstream, record.estimated) == (200, upstreams[1].url, False)
    assert await gateway.metric("upstream_retries_total", group="m") == 1
    await gateway.assert_idle()


@pytest.mark.parametrize(("retries", "expected"), [(0, [1, 0, 0]), (1, [1, 1, 0]), (10, [1, 1, 1])])
async def test_retries_are_bounded_and_the_last_error_is_passed_on(
    start_gateway, upstreams, retries, expected
):
    gateway = await start_gateway(settings(model(*(fake.url for fake in upstreams)), retries=retries))
    for fake in upstreams:
        fake.answer = fail_with(500)

    answer = await gateway.chat(await gateway.new_key())

    assert (answer.status_code, answer.json()["error"]["message"]) == (500, "failed with 500")
    assert loads(upstreams) == expected
    assert (gateway.records[0].status, gateway.records[0].cost) == (500, 0)


@pytest.mark.parametrize("status", [302, 400, 429])
async def test_a_redirect_or_client_error_is_final_and_leaves_health_alone(gateway, upstreams, key, status):
    elsewhere = b"Location: %b/v1/chat/completions\r\n" % upstreams[1].url.encode()
    upstreams[0].answer = lambda request: request.respond(status, {"said": "no"}, elsewhere)

    answers = [await gateway.chat(key, seed=n) for n in range(5)]

    assert {(answer.status_code, answer.text) for answer in answers} == {(status, '{"said": "no"}')}
    assert "location" not in answers[0].headers
    assert (loads(upstreams), await healthy(gateway, upstreams)) == ([5, 0, 0], [1, 1, 1])
    assert {record.cost for record in gateway.records} == {0}


async def test_the_one_good_upstream_is_found_behind_more_bad_ones_than_there_are_tries(
    start_gateway, upstreams
):
    gateway = await start_gateway(settings(model(*(fake.url for fake in upstreams)), retries=1))
    await probed(upstreams)
    key = await gateway.new_key()
    upstreams[0].answer = upstreams[1].answer = fail_with(500)

    statuses = [(await gateway.chat(key, seed=n)).status_code for n in range(8)]

    assert statuses == [500] + [200] * 7
    assert await healthy(gateway, upstreams) == [0, 0, 1]


@pytest.mark.parametrize("how", FAILURES)
async def test_requests_that_fail_everywhere_do_not_empty_the_pool(gateway, upstreams, key, how):
    for fake in upstreams:
        fake.answer = FAILURES[how]

    for n in range(5):
        await gateway.chat(key, seed=n)

    assert await healthy(gateway, upstreams) == [1, 1, 1]


async def test_failing_three_different_requests_sidelines_an_upstream(gateway, upstreams, key, clock):
    upstreams[0].answer = fail_with(500)
    for seed in (1, 1, 1, 2):
        await gateway.chat(key, seed=seed)
    assert await healthy(gateway, upstreams) == [1, 1, 1]

    await gateway.chat(key, seed=3)
    await gateway.chat(key, seed=4)
    assert (loads(upstreams), await healthy(gateway, upstreams)) == ([5, 6, 0], [0, 1, 1])

    clock.advance(5)
    await probed(upstreams, times=2)
    assert await healthy(gateway, upstreams) == [1, 1, 1]


async def test_when_nothing_answers_the_client_gets_502_and_pays_nothing(gateway, upstreams, key, caplog):
    for fake in upstreams:
        fake.close()

    with caplog.at_level(logging.INFO, "llmflow"):
        answer = await gateway.chat(key, user="a private matter")

    assert answer.json()["error"] == {
        "message": "no upstream could serve the request: cannot connect",
        "type": "upstream_error",
        "code": 502,
    }
    assert await healthy(gateway, upstreams) == [0, 0, 0]
    assert (gateway.records[0].status, gateway.records[0].tokens.total) == (502, 0)
    logged = str([vars(line) for line in caplog.records])
    assert "Connection refused" in logged
    assert not any(text in logged for text in (key, MASTER_KEY, UPSTREAM_KEY, "private matter"))


async def test_a_sidelined_upstream_is_tried_when_there_is_no_other(start_gateway, upstream):
    upstream.answer_probe = lambda request: request.respond(503)
    gateway = await start_gateway(settings(model(upstream.url)))
    await probed([upstream])

    assert await healthy(gateway, [upstream]) == [0]
    assert (await gateway.chat(await gateway.new_key())).status_code == 200


async def test_a_timeout_is_neither_retried_nor_held_against_the_upstream(start_gateway, upstreams, clock):
    limits = Limits(upstream_header_timeout=3)
    gateway = await start_gateway(settings(model(*(fake.url for fake in upstreams)), limits=limits))
    await probed(upstreams)
    upstreams[0].answer = hold
    call = gateway.begin_chat(await gateway.new_key())
    await until(lambda: upstreams[0].requests)

    clock.advance(3)

    answer = await call
    assert answer.status_code == 502
    assert "upstream_header_timeout" in answer.json()["error"]["message"]
    assert (loads(upstreams), await healthy(gateway, upstreams)) == ([1, 0, 0], [1, 1, 1])
    assert gateway.records[0].estimated
    await until(lambda: upstreams[0].requests[0].closed)


@pytest.mark.parametrize(
    ("body", "charged"),
    [
        (b"<html>", False),
        (b"[" * 200, False),
        (b'{"error":"x"}', False),
        (b'{"a":"%b"}' % (b"x" * 300), True),
    ],
    ids=["html", "deep", "error", "too large"],
)
async def test_an_unreadable_answer_is_502_and_only_a_large_one_is_charged(
    start_gateway, upstream, body, charged
):
    gateway = await start_gateway(settings(model(upstream.url), limits=Limits(max_response_bytes=250)))
    upstream.answer = lambda request: request.respond(200, body)

    answer = await gateway.chat(await gateway.new_key())

    assert answer.status_code == 502
    assert answer.json()["error"]["message"].startswith("upstream response unreadable or too large: it is")
    assert (gateway.records[0].status, gateway.records[0].cost > 0) == (502, charged)
    await gateway.assert_idle()


async def test_a_kept_connection_that_the_upstream_retires_costs_nothing(start_gateway, upstream):
    gateway = await start_gateway(settings(model(upstream.url)))
    key = await gateway.new_key()
    await gateway.chat(key)
    kept = upstream.requests[0].writer
    upstream.answer = lambda request: request.reset() if request.writer is kept else answer_well(request)

    assert (await gateway.chat(key)).status_code == 200
    assert await healthy(gateway, [upstream]) == [1]


async def test_a_silent_upstream_delays_no_other_verdict(start_gateway, upstreams, clock):
    upstreams[0].answer_probe = hold
    upstreams[1].answer_probe = lambda request: request.respond(503)
    gateway = await start_gateway(settings(model(*(fake.url for fake in upstreams))))
    await probed(upstreams[1:])
    assert await healthy(gateway, upstreams) == [1, 0, 1]

    clock.advance(2)
    await probed(upstreams)

    assert await healthy(gateway, upstreams) == [0, 0, 1]
    assert "authorization" not in upstreams[0].probes[0].headers
    await gateway.chat(await gateway.new_key())
    assert loads(upstreams) == [0, 0, 1]


async def test_environment_proxies_are_ignored(start_gateway, upstreams, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, upstreams[1].url)
    gateway = await start_gateway(settings(model(upstreams[0].url)))

    await gateway.chat(await gateway.new_key())

    assert (loads(upstreams), upstreams[1].probes) == ([1, 0, 0], [])


async def test_https_needs_a_trusted_certificate(start_gateway):
    authority = trustme.CA()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    fake = await FakeUpstream().start(tls=tls)
    trusting = model(fake.url, ca_pem=authority.cert_pem.bytes().decode())
    gateway = await start_gateway(settings(trusting, model(fake.url, name="wary")))
    key = await gateway.new_key()

    trusted, refused = await gateway.chat(key, stream=True), await gateway.chat(key, model="wary")

    assert trusted.text.endswith("data: [DONE]\n\n")
    assert refused.json()["error"]["message"].endswith("the TLS handshake failed")
    assert len(fake.requests) == 1
    fake.close()
