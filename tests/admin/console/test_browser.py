"""Each role does its work in Chromium. The `browse` fixture fails a test in which a page logs an error."""

import asyncio
import csv
import re

import pytest
from playwright.async_api import expect

from tests.admin.console.site import start_site
from tests.support.browser import PHONE
from tests.support.clock import until
from tests.support.upstream import hold

MARKUP = "<img src=x onerror=alert(1)> \"é' {{7*7}}"


@pytest.fixture
async def site(start_gateway, upstream):
    return await start_site(start_gateway, upstream)


async def test_a_researcher_on_a_phone_gets_rotates_and_revokes_a_key(site, browse):
    admin, _ = site
    tab = await browse(admin.running, await admin.user("ada", "member ants"), viewport=PHONE)
    assert "Not yet: you have no key" in await tab.text()

    await tab.follow("New key")
    await tab.page.get_by_text("More options").click()
    await tab.fill({"Name": MARKUP, "Requests a minute": "many"})
    await tab.press("Create key")
    wrong = tab.page.get_by_label("Requests a minute")
    await expect(wrong).to_be_focused()
    assert await wrong.input_value() == "many"
    assert "Enter a whole number" in await tab.text("#f-rpm-error")
    await tab.audit()
    await tab.fill({"Requests a minute": "60"})
    await tab.press("Create key")
    first = {"key": await tab.text("#secret")}
    assert f"{admin.running.url}/v1" in await tab.text("#Python")
    await tab.audit()

    assert await admin.chat(first) == 200
    await admin.settled()
    await tab.page.reload()  # neither shows the secret again, nor makes a second key
    home = await tab.text()
    assert (home.count("Rotate"), first["key"] in home) == (1, False)
    assert MARKUP in home
    assert "ants-key" not in home
    assert "of 5 GPU-hours left" in home
    assert "0.00000328" in home
    assert await tab.page.evaluate(  # no column is out of sight
        "[...document.querySelectorAll('td')].every(cell => cell.getBoundingClientRect().right <= innerWidth)"
    )
    await tab.audit()

    await tab.follow(f"Rotate {MARKUP}")
    await tab.press("Rotate key")
    second = {"key": await tab.text("#secret")}
    assert (await admin.chat(first), await admin.chat(second)) == (401, 200)
    await tab.follow("Done")
    await tab.follow(f"Revoke {MARKUP}")
    assert await admin.chat(second) == 200  # not until it is confirmed
    await tab.press("Revoke key")
    assert await admin.chat(second) == 401

    await tab.page.get_by_role("button", name="Menu").click()
    assert not {"Lending", "Teams", "People"} & set((await tab.text("nav")).splitlines())
    await tab.follow("Models")
    assert "org/n" in await tab.text()
    await tab.audit()


async def test_a_team_admin_runs_the_lab_in_the_dark(site, browse):
    admin, keys = site
    await admin.user("bob")
    tab = await browse(admin.running, await admin.user("head", "team_admin ants"), color_scheme="dark")
    await tab.follow("Teams")
    await tab.follow("ants")
    await tab.audit()

    await tab.follow("Members")
    await tab.follow("Add someone")
    await tab.fill({"Person": "bop"})
    await tab.press("Give role")
    assert "does not exist" in await tab.text("#f-user-error")
    await tab.fill({"Person": "bob"})
    await tab.press("Give role")
    assert await admin("GET /users/bob/roles") == [{"user": "bob", "role": "member", "team": "ants"}]
    await tab.audit()

    await tab.follow("Projects")
    await tab.follow("New project")
    await tab.fill({"Name": "grant"})
    await tab.press("Create project")
    await tab.follow("Set a budget grant")
    await tab.fill({"GPU-hours": "2.5"})
    await tab.press("Set budget")
    await tab.follow("Increase ants/grant")
    await tab.fill({"Extra GPU-hours": "1", "Until": "2026-10-20"})
    await tab.press("Increase")
    assert "3.5 of 3.5 GPU-hours left" in await tab.text()

    await tab.follow("Settings")
    await tab.follow("Choose models")
    await tab.page.get_by_label("org/n").check()
    await tab.press("Save")
    assert await admin.chat(keys["ants"]) in (403, 404)

    await tab.follow("Spend")
    await tab.page.get_by_label("Group by").select_option("user")
    await tab.press("Show")
    await tab.page.get_by_role("cell", name="ants-person").wait_for()
    await tab.audit()
    async with tab.page.expect_download() as download:
        await tab.page.get_by_role("link", name="Download CSV").click()
    rows = csv.DictReader((await (await download.value).path()).read_text().splitlines())
    assert [(row["user"], row["requests"]) for row in rows] == [("ants-person", "1")]

    await tab.follow("Audit trail")
    assert "budget.increase" in await tab.text()
    await tab.audit()

    for page in "teams", "keys", "people", "budgets", "spend?by=team", "teams/one?team=apes":
        await tab.page.goto(f"/console/{page}")
        assert not re.search("apes-|bees|gnus", await tab.text()), page
    assert "may not" in await tab.text()


async def test_an_organisation_admin_watches_a_borrower_and_founds_a_team(site, browse, upstream, clock):
    admin, keys = site
    tab = await browse(admin.running, await admin.user("dean", "org_admin ALPHA"))
    assert "Nothing is running" in await tab.text()

    upstream.answer, earlier = hold, len(upstream.requests)
    chats = [admin.running.begin_chat(keys["bees"]["key"]) for _ in range(3)]
    await until(lambda: len(upstream.requests) == earlier + 3)
    clock.advance(1)
    await tab.page.get_by_text("BETA is borrowing 2 seats that ALPHA left idle.").wait_for()
    assert await tab.page.locator(".pool .guest").count() == 2
    await tab.audit()

    for request in upstream.requests[earlier:]:
        request.respond()
    await asyncio.gather(*chats)
    await admin.running.gateway.lending.flush()
    await tab.follow("Lending")
    assert "BETA" in await tab.text("table")
    await tab.audit()

    await tab.follow("Teams")
    await tab.follow("New team")
    await tab.page.get_by_label("Name").press_sequentially("bees")
    async with tab.page.expect_navigation():
        await tab.page.keyboard.press("Enter")
    assert "already exists" in await tab.text("#f-name-error")
    await tab.fill({"Name": "asps"})
    await tab.press("Create team")
    await tab.follow("Add someone")
    await tab.fill({"Person": "new@example.org"})
    await tab.page.get_by_label("They are new").check()
    await tab.page.get_by_label("Team admin").check()
    await tab.audit()
    await tab.press("Give role")
    assert await admin.column("/users/new@example.org/roles", "role") == ["team_admin"]

    await tab.follow("Keys")
    assert set(re.findall(r"(\w+)-key", await tab.text())) == {"ants", "apes"}
    assert (await tab.page.goto("/console/upstreams")).status == 403


async def test_an_operator_drains_an_engine_and_finds_a_request(site, browse):
    admin, keys = site
    request_id = (await admin.running.chat(keys["bees"]["key"])).headers["x-request-id"]
    tab = await browse(admin.running)
    await tab.page.get_by_role("button", name="Light / dark").click()

    await tab.follow("Engines")
    assert await tab.page.locator("html").get_attribute("data-theme") == "dark"
    await tab.follow("Drain u0")
    assert "No other working engine serves" in await tab.text()
    await tab.fill({"Reason": MARKUP})
    await tab.audit()
    await tab.press("Drain engine")
    assert set(await admin.column("/upstreams", "state")) == {"drained"}
    assert MARKUP in await tab.text()
    await tab.audit()
    await tab.follow("Bring back u0")
    await tab.press("Bring engine back")
    assert set(await admin.column("/upstreams", "state")) == {"up"}

    await tab.follow("Requests")
    await tab.fill({"Request id": MARKUP})
    await tab.press("Look up")
    assert "no request with this id" in await tab.text("#f-id-error")
    assert await tab.page.get_by_label("Request id").input_value() == MARKUP
    await tab.fill({"Request id": f" {request_id} "})
    await tab.press("Look up")
    assert "It was within the share of BETA." in await tab.text()
    await tab.audit()
