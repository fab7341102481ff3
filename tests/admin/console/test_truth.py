"""The console says what blocks a person, what an action will do, and what it did.

Each check is a step of one visit, since a browser, a site and a sign-in are dear. The visit is made on a
desktop with tokens and SQLite, and on a phone with single sign-on and PostgreSQL.
"""

import csv
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
from playwright.async_api import expect

from llmflow.config.settings import StoreSettings
from llmflow.domain.identities import RoleRule
from llmflow.domain.times import rfc3339
from tests.admin.client import COST, AdminClient
from tests.admin.console.issuers import Issuer, provider_process
from tests.gateway.reloading import reload
from tests.support.browser import DESKTOP, PHONE, Tab
from tests.support.clock import FakeClock, until
from tests.support.gateway import model, settings
from tests.support.upstream import DONE, FakeUpstream, answer_well, delta, hold, usage_event

ADA, DEAN, BOSS = "ada@a.example", "dean@a.example", "boss@a.example"
ROLES = {
    ADA: {"role": "member", "team": "a"},
    DEAN: {"role": "org_admin", "org": "A"},
    BOSS: {"role": "proxy_admin"},
}
MARKUP = "<img src=x onerror=alert(1)>"


@dataclass
class Visit:
    admin: AdminClient
    clock: FakeClock
    upstream: FakeUpstream
    ada: Tab
    dean: Tab
    boss: Tab
    key: dict  # Ada's

    def day(self, ahead):
        return rfc3339(self.clock.time() + ahead * 86_400)[:10]


async def read(tab, path, selector="main"):
    await tab.page.goto(f"/console{path}")
    return " ".join((await tab.text(selector)).split())


async def what_blocks_a_person_comes_first(v):
    assert "Yes" in await read(v.ada, "/home", "main section")
    for kind, name in ("org", "A"), ("tag", "thesis"):
        await v.admin.budget(kind, name, max_cost=0)
        first = await read(v.ada, "/home", "main section")
        assert "No: your requests are blocked" in first
        assert f"({kind} {name}); it resets at 1 " in first
        assert "00:00 UTC. This affects every key. A gateway admin can give more." in first
        assert f"({kind} {name})" in await read(v.dean, "/teams/one?team=a", "main section")
        await v.admin(f"DELETE /budgets?kind={kind}&name={name}")
    await v.ada.audit()
    await v.admin("PUT /teams/a/ceilings", {"rpm": 1})
    assert await v.admin.chat(v.key) == 200
    assert "Requests per minute limit reached" in await read(v.ada, "/home", "main section")
    await v.admin("PUT /teams/a/ceilings", {})


async def a_first_request_streams_in_as_text(v):
    v.upstream.answer, earlier = hold, len(v.upstream.requests)
    await read(v.ada, "/try")
    assert await v.ada.page.get_by_label("Model").locator("option").all_inner_texts() == ["m"]
    await v.ada.fill({"Prompt": "a private question"})
    await v.ada.page.get_by_role("button", name="Send").click(no_wait_after=True)
    [request] = await until(lambda: v.upstream.requests[earlier:])
    v.clock.advance(1.5)
    request.start(delta(MARKUP))
    await expect(v.ada.page.locator(".answer")).to_have_text(MARKUP, timeout=30_000)
    request.end(delta(" and more"), usage_event(), DONE)
    await v.ada.page.wait_for_load_state()
    result = " ".join((await v.ada.text()).split())
    assert f"{MARKUP} and more Wait for the first token 1.5 s" in result
    assert "GPU-hours 0.00000328" in result
    assert v.admin.running.records[-1].key_id == v.key["id"]
    await v.ada.audit()
    assert "private" not in await read(v.ada, "/try")
    v.upstream.answer = answer_well


async def a_request_is_found_with_its_reason(v):
    answered = (await v.admin.running.chat(v.key["key"])).headers["x-request-id"]
    await v.admin.settled()
    await v.admin.budget("team", "a", max_cost=0)
    refused = (await v.admin.running.chat(v.key["key"])).headers["x-request-id"]
    await v.admin("DELETE /budgets?kind=team&name=a")
    assert "It cost 0.00000328" in await read(v.ada, f"/request?id=chatcmpl-{answered}")
    assert "status 429: budget exhausted" in await read(v.ada, f"/request?id={refused}")
    latest = await read(v.ada, "/request")
    assert (latest.count("Answered"), latest.count("Refused: 429")) == (3, 1)
    await v.ada.audit()

    # The engine has one slot, so the second request waits there for the first.
    gateway, earlier = v.admin.running.gateway, len(v.upstream.requests)
    v.upstream.answer = hold
    next(each for each in gateway.scheduler.engines_by_model["m"]).queue.slots = 1
    chats = []
    for count in 1, 2:
        chats.append(v.admin.running.begin_chat(v.key["key"]))
        await until(lambda count=count: len(v.upstream.requests) == earlier + count)
    for request, chat in zip(v.upstream.requests[earlier:], chats, strict=True):
        v.clock.advance(2)
        request.respond()
        answer = await chat
    v.upstream.answer = answer_well
    await v.admin.settled()
    assert "It waited about 2.0 s at the engines" in await read(
        v.ada, f"/request?id={answer.headers['x-request-id']}"
    )


async def no_secret_stops_without_warning(v):
    key = await v.admin.key(owner=ADA, name="old", expires_at=rfc3339(v.clock.time() + 1))
    second = await v.admin(f"POST /keys/{v.key['id']}/rotate", {"grace_period": "168h"})
    assert "Old secret works until" in await read(v.ada, "/home")

    browser, signed_in = v.ada.page.context.browser, await v.ada.page.context.storage_state()
    options = {"java_script_enabled": False, "storage_state": signed_in, "viewport": v.ada.page.viewport_size}
    plain = await Tab.open(browser, v.admin.running.url, **options)
    await read(plain, f"/keys/rotate?id={v.key['id']}")
    await plain.page.get_by_label("In a week").check()
    await plain.press("Rotate key")
    assert "The secret from before the last rotation was to work until" in await plain.text("[role=alert]")
    assert await v.admin.chat(v.key) == 200
    await plain.press("Rotate key")
    third = {"key": await plain.text("#secret")}
    await plain.page.reload()
    assert "already sent" in await plain.text()
    assert [await v.admin.chat(each) for each in (v.key, second, third)] == [401, 200, 200]
    v.key |= third

    v.clock.advance(1)
    page = await read(v.ada, f"/keys/one?id={key['id']}")
    assert ("Expired." in page, "Rotate" in page) == (True, False)
    await read(v.ada, f"/keys/rotate?id={key['id']}")
    await v.ada.press("Rotate key")
    assert "The new secret does not work" in await v.ada.text("[role=alert]")


async def errors_are_plain_and_messages_true(v):
    await read(v.dean, "/budgets/new")
    assert await v.dean.page.locator("#f-name option").all_inner_texts() == ["Choose one", "a", "a2"]
    await v.dean.page.locator("#f-name").select_option("a")
    await v.dean.fill({"GPU-hours": "100", "Alert at": "200"})
    await v.dean.press("Set budget")
    assert "The alert is set above the budget" in await v.dean.text("[role=alert]")
    await v.dean.audit()
    await v.dean.press("Set budget")
    assert "Alert at 200, which is above the budget." in await v.dean.text()

    increase = {"kind": "team", "name": "a", "amount": 50, "expires_at": f"{v.day(2)}T00:00:00Z"}
    await v.admin("POST /budgets/increase", increase)
    await v.dean.follow("Increase a")
    await v.dean.fill({"Extra GPU-hours": "0", "Until": v.day(1)})
    await v.dean.press("Increase")
    assert await v.dean.text("#f-amount-error") == "Must be more than 0."
    await v.dean.fill({"Extra GPU-hours": "10"})
    await v.dean.press("Increase")
    await v.dean.press("Increase")
    assert "goes from 150 to 110" in await v.dean.text("[role=status]")
    assert "23:59 UTC" in await v.dean.text(".budgets")
    await v.dean.audit()
    await v.dean.follow("End increase a")
    await v.dean.press("End increase")
    assert "back at 100" in await v.dean.text("[role=status]")

    code = await read(v.ada, "/models?model=vectors", "#code")
    assert ("client.embeddings.create" in code, "chat" in code) == (True, False)


async def a_forecast_starts_with_its_project(v):
    await v.admin("POST /teams/a/projects", {"name": "new"})
    await v.admin.budget("project", "a/new", max_cost=2 * COST)
    assert await v.admin.chat(await v.admin.key(project="new")) == 200
    assert "Runs out 26 " in await read(v.dean, "/budgets?kind=project", ".budgets")


async def a_confirmation_lists_what_stops(v):
    head = await v.admin.user("head", "team_admin a2")
    leaver = await v.admin.user("leaver", "team_admin a2")
    chat = await v.admin.key("a2", by=leaver, name="chat")
    await v.admin.key("a2", by=leaver, name="laptop", owner="leaver")
    await v.admin(f"PUT /front-ends/{chat['id']}", {})
    await v.admin(f"PUT /front-ends/{chat['id']}/payers", {"people": ["eve"], "team": "a"})

    page = await read(v.boss, "/people/disable?user=leaver")
    assert "This revokes 1 key for good: “laptop” of leaver." in page
    assert "leaver has seen the secret of “chat”, which this does not stop." in page
    await v.boss.audit()
    await v.boss.press("Disable person")
    assert "leaver Disabled" in await read(v.dean, "/teams/members?team=a2")
    trail = await read(v.dean, "/audit?affects=leaver")
    assert ("user.disable" in trail, "key.revoke" in trail) == (True, True)
    assert "user.disable" in await v.admin.column("/audit?affects=leaver", "action", head)

    [token] = await v.admin.column("/users/head/tokens", "id")
    assert "It is the last token of head" in await read(
        v.boss, f"/account/tokens/revoke?user=head&id={token}"
    )
    own = await read(v.dean, f"/people/roles/remove?user={DEAN}&role=org_admin&org=A")
    assert "you cannot give it back to yourself" in own

    assert "front end “chat” is refused" in await read(v.dean, "/teams/disable?team=a2")
    await v.dean.follow("suspend it instead")
    await v.dean.press("Suspend team")
    await v.dean.follow("Resume a2")
    await v.dean.press("Resume team")
    assert "This brings back 1 key." in await v.dean.text("[role=status]")
    await v.dean.follow("Disable a2")
    await v.dean.press("Disable team")

    new = await v.admin.key("a", name="chat again")
    await read(v.boss, f"/front-ends/one?id={chat['id']}")
    await v.boss.follow("Move to another key")
    await v.boss.page.get_by_label("New key").select_option(new["id"])
    await v.boss.press("Move front end")
    assert await v.admin.chat(new, user="eve") == 200


async def what_is_disabled_looks_it(v):
    for tab in "one", "members", "projects", "keys", "settings":
        assert "Disabled. Its keys are revoked" in await read(v.dean, f"/teams/{tab}?team=a2")
        assert await v.dean.page.locator("main .button").all_inner_texts() == ["Enable"], tab
    await v.dean.follow("Enable")
    await v.dean.press("Enable team")
    assert "Its old keys stay revoked" in await v.dean.text("[role=status]")
    await v.admin("DELETE /orgs/B")
    assert "Disabled." in await read(v.boss, "/orgs/one?org=B")
    assert await v.boss.page.locator("main .button").all_inner_texts() == ["Its teams", "Enable"]


async def nothing_is_left_out(v):
    await v.admin.running.gateway.lending.flush()
    await read(v.dean, "/lending?pool=q")
    async with v.dean.page.expect_download() as download:
        await v.dean.page.get_by_role("link", name="Download CSV").click()
    rows = csv.DictReader((await (await download.value).path()).read_text().splitlines())
    assert {row["pool"] for row in rows} == {"q"}

    await v.admin.budget("key", v.key["id"], max_cost=0)
    for _ in range(57):
        await v.admin.key(owner=ADA)
    page = await read(v.ada, "/home")
    assert ("This affects the key “thesis”." in page, "Used up" in page) == (True, True)
    await v.ada.follow("Next")
    assert await v.ada.page.get_by_role("link", name="Rotate").count() == 8


async def what_is_down_is_not_called_up(v):
    await v.admin("POST /upstreams/drain", {"upstream": "u0", "model": "m"})
    [engine] = v.admin.running.gateway.scheduler.engines_by_model["m"]
    v.upstream.close()
    await until(lambda: v.clock.advance(1) or not engine.health.working(v.clock.monotonic()))
    await read(v.boss, "/upstreams")
    await v.boss.follow("Bring back u0")
    await v.boss.press("Bring engine back")
    assert "but it is down" in await v.boss.text("[role=status]")

    await read(v.dean, "/live")
    await v.admin.running.stop()
    await expect(v.dean.page.locator("[data-stale-note]")).to_contain_text(
        "This picture is from", timeout=30_000
    )
    await expect(v.dean.page.locator(".pool .seats").first).to_have_css("opacity", "0.3")
    await v.dean.page.close()
    v.dean.faults[:] = [fault for fault in v.dean.faults if "net::ERR_" not in fault]


CHECKS = (
    what_blocks_a_person_comes_first,
    a_first_request_streams_in_as_text,
    a_request_is_found_with_its_reason,
    no_secret_stops_without_warning,
    errors_are_plain_and_messages_true,
    a_forecast_starts_with_its_project,
    a_confirmation_lists_what_stops,
    what_is_disabled_looks_it,
    nothing_is_left_out,
    what_is_down_is_not_called_up,
)


@pytest.fixture
async def visit(start_gateway, upstream, clock, browse):
    """Runs every check on a store, for people who have signed in with `sign_in`."""
    # It is the next 25th. A provider dates its cookies, and the browser judges them by the real time.
    today = datetime.fromtimestamp(time.time(), UTC).replace(hour=9)
    clock.epoch = next(day for n in range(1, 33) if (day := today + timedelta(n)).day == 25).timestamp()
    embedder = await FakeUpstream().start()
    embedder.routes = {"/v1/embeddings"}
    models = model(upstream.url), model(embedder.url, name="vectors", pool="q")

    async def run(store, sign_in):
        admin = AdminClient(await start_gateway(settings(*models, store=store)))
        tabs = await sign_in(admin)
        key = await admin.key(owner=ADA, name="thesis", tags=["thesis"])
        for check in CHECKS:
            await check(Visit(admin, clock, upstream, *tabs, key))

    yield run
    embedder.close()


async def test_on_a_desktop_with_tokens_and_sqlite(visit, browse):
    async def sign_in(admin):
        tokens = [await admin.user(name, " ".join(role.values())) for name, role in ROLES.items()]
        return [await browse(admin.running, token, viewport=DESKTOP) for token in tokens]

    await visit(StoreSettings(), sign_in)


async def test_on_a_phone_with_single_sign_on_and_postgres(visit, browse, postgres_settings):
    async def sign_in(admin):
        issuer, tabs = Issuer(address, admin.running), []
        issuer.people |= {name: {"email": name, "email_verified": True, "groups": [name]} for name in ROLES}
        await issuer.start()
        rules = [RoleRule(value=name, **role) for name, role in ROLES.items()]
        await reload(admin.running, sso=(issuer.settings(*rules),))
        for name in ROLES:
            tabs.append(tab := await browse(admin.running, None, viewport=PHONE))
            await tab.page.goto("/admin/login")
            await tab.fill({"Login": name})
            await tab.press("Continue")
        return tabs

    with provider_process() as address:
        await visit(postgres_settings, sign_in)
