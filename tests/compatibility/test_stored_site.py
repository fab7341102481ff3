"""A site that the release wrote opens, whole, with the current code.

The release is killed while its store takes no writes and a stream is in flight, so some records are only in
its journal. The release then opens a copy of what is left, and the current code must show all that it shows.
"""

import csv
import shutil
import sqlite3
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import psycopg
import pytest

from tests.compatibility.programs import CURRENT, RELEASE, bearer, wait_until
from tests.compatibility.site import (
    ADA,
    BOB,
    POSTGRES,
    SQLITE,
    alerting,
    populate,
    use,
    wait_until_stored,
    write_configuration,
)
from tests.support.postgres import USER, execute

FROM, TO = "2000-01-01", "2999-01-01"
EVERY_DIMENSION = "org,team,project,key,model,pool,tag,user,day"


class SqliteStore:
    settings = SQLITE

    def __init__(self, folder):
        self._path = folder / "gateway.db"

    def execute(self, statement):
        with closing(sqlite3.connect(self._path, timeout=60, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()

    @contextmanager
    def locked(self):
        with closing(sqlite3.connect(self._path, timeout=60, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    def copy_for(self, folder):
        """The database lies in the site's folder, and was copied with it."""


class PostgresStore:
    settings = POSTGRES

    def __init__(self, folder, server, stack):
        self._server, self._stack = server, stack
        self._dsn = stack.enter_context(server.database())
        (folder / "postgres.dsn").write_text(self._dsn)

    def execute(self, statement):
        return execute(self._dsn, statement)

    @contextmanager
    def locked(self):
        with psycopg.connect(self._dsn) as connection:
            connection.execute("LOCK TABLE llmflow_usage IN EXCLUSIVE MODE")
            yield

    def copy_for(self, folder):
        [(name,)] = self.execute("SELECT current_database()")
        run = self._server.as_superuser
        run(f"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = '{name}'")
        run(f"CREATE DATABASE {name}_copy OWNER {USER} TEMPLATE {name}")
        self._stack.callback(run, f"DROP DATABASE {name}_copy WITH (FORCE)")
        (folder / "postgres.dsn").write_text(self._server.dsn(f"{name}_copy"))


def journal(folder, suffix):
    text = ""
    for file in folder.glob(f"spool/*{suffix}"):
        try:
            text += file.read_text()
        except FileNotFoundError:  # the gateway removes each round of notes after the next
            continue
    return text


def write_site_and_crash(folder, store, engine_url, webhook):
    webhook.status = 503  # the alert stays in the store
    with RELEASE.serve(folder) as gateway:
        site = populate(gateway, engine_url)
        gateway.sign_in(site.token["token"])
        site.cookies = dict(gateway.http.cookies)
        attempted = "SELECT 1 FROM llmflow_alert_outbox WHERE attempts > 0"
        wait_until("the alert has been refused", lambda: webhook.alerts and store.execute(attempted))
        gateway.stop()  # an orderly stop stores the lending report

    with RELEASE.serve(folder) as gateway:
        stored_and_in_journal = use(gateway, site)
        wait_until_stored(gateway)
        with gateway.stream(site.owned["key"]) as stream, store.locked():
            site.only_in_journal = use(gateway, site)
            site.stream_id = stream.headers["X-Request-Id"]
            wait_until("the journal notes the stream", lambda: site.stream_id in journal(folder, ".notes"))
            gateway.kill()

    site.requests += stored_and_in_journal
    stored = {request_id for (request_id,) in store.execute("SELECT request_id FROM llmflow_usage")}
    assert stored == set(dict(site.requests))
    assert all(each in journal(folder, ".records") for each in dict(stored_and_in_journal))
    site.requests += site.only_in_journal
    return site


def read_everything(program, gateway, folder, site):
    """Returns every listing and report, by the request or command that gave it."""
    paths = ["/orgs", "/teams", "/users", "/keys", "/front-ends", "/budgets", "/audit"]
    paths += [f"/front-ends/{site.front_end['id']}/payers", f"/users/{ADA}/identity", f"/sessions?user={ADA}"]
    paths += [f"/teams/physics/{part}" for part in ("projects", "models", "ceilings", "weight")]
    paths += [f"/users/{ADA}/tokens", *(f"/users/{user}/roles" for user in (ADA, BOB, "left"))]
    paths += [f"/spend?from={FROM}&to={TO}&group_by={by}" for by in ("org,team", EVERY_DIMENSION)]
    views = {path: gateway.admin("GET", path) for path in paths}
    views["/whoami"] = gateway.admin("GET", "/whoami", site.token["token"])
    views["/v1/me/usage"] = gateway.http.get("/v1/me/usage", headers=bearer(site.owned["key"])).json()

    # The other fields of these two routes change while a gateway runs.
    drains = [each for each in gateway.admin("GET", "/upstreams") if each["state"] == "drained"]
    views["drains"] = [(each["name"], each["reason"], each["drained_at"]) for each in drains]
    lending = gateway.admin("GET", f"/lending?from={FROM}&to={TO}")["rows"]
    figures = "pool", "org", "used", "lent", "borrowed", "owner_requests"
    views["lending"] = [[row[name] for name in figures] for row in lending if row["used"]]

    export = "-m", "llmflow", "export", "-c", "gateway.hcl", "--from", FROM, "--to", TO, "--records"
    views["records"] = list(csv.DictReader(program.run(*export, cwd=folder).splitlines()))
    return views


def fair_share_usage(gateway):
    return {row["org"]: row["usage"] for row in gateway.admin("GET", "/fairshare")["gpus"]}


def restricted(now, before):
    """Returns `now` without the fields that `before` lacks, since a later release may add fields."""
    if isinstance(now, dict) and isinstance(before, dict):
        return {name: restricted(now[name], before[name]) for name in now if name in before}
    if isinstance(now, list) and isinstance(before, list) and len(now) == len(before):
        return list(map(restricted, now, before))
    return now


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def upgrade(request, tmp_path_factory, released, engine_url, webhook):
    """The site, what the release and the current code each read from it, and the current gateway."""
    folder, copy = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("copy")
    with ExitStack() as stack:
        if request.param == "sqlite":
            store = SqliteStore(folder)
        else:
            store = PostgresStore(folder, request.getfixturevalue("postgres"), stack)
        write_configuration(folder, engine_url, store.settings, alerting(webhook))
        webhook.alerts.clear()
        site = write_site_and_crash(folder, store, engine_url, webhook)
        empty = [table for table in released["tables"] if not store.execute(f"SELECT 1 FROM {table}")]
        assert empty == ["llmflow_retention"]  # it needs records that are more than a day old

        shutil.copytree(folder, copy, dirs_exist_ok=True)
        store.copy_for(copy)
        with RELEASE.serve(copy) as gateway:
            before = read_everything(RELEASE, gateway, copy, site)
            usage_before = fair_share_usage(gateway)

        store.execute("UPDATE llmflow_alert_outbox SET due_at = created_at")  # in place of a minute's wait
        refused_alert, webhook.status, webhook.alerts = webhook.alerts[0], 204, []
        gateway = stack.enter_context(CURRENT.serve(folder))
        yield SimpleNamespace(
            site=site,
            gateway=gateway,
            before=before,
            now=read_everything(CURRENT, gateway, folder, site),
            usage_before=usage_before,
            usage_now=fair_share_usage(gateway),
            refused_alert=refused_alert,
        )


def test_every_listing_and_report_shows_what_the_release_shows(upgrade):
    for view, before in upgrade.before.items():
        assert before, view
        assert restricted(upgrade.now[view], before) == before, view


def test_each_request_is_charged_once(upgrade):
    site, records = upgrade.site, upgrade.now["records"]
    [stream] = [each for each in records if each["request_id"] == site.stream_id]
    charged = [
        (each["request_id"], (int(each["prompt_tokens"]), int(each["completion_tokens"])))
        for each in records
        if each is not stream
    ]
    totals = upgrade.now[f"/spend?from={FROM}&to={TO}&group_by=org,team"]["rows"]

    assert sorted(charged) == sorted(site.requests)
    assert int(stream["completion_tokens"]) > 0
    assert sum(row["requests"] for row in totals) == len(site.requests) + 1


def test_the_statements_and_the_monthly_totals_have_all_that_the_release_charged(upgrade):
    gateway, lines = upgrade.gateway, []
    for month in gateway.admin("GET", "/statements"):
        lines += gateway.admin("GET", f"/statements/{month['month']}")["rows"]
    by_key = gateway.admin("GET", f"/spend?from={FROM}&to={TO}&group_by=key")["rows"]
    released = upgrade.before[f"/spend?from={FROM}&to={TO}&group_by=org,team"]["rows"]

    def total(rows):
        return sum(row["requests"] for row in rows), sum(round(row["gpu_hours"] * 10**9) for row in rows)

    assert total(lines) == total(by_key) == total(released)


def test_fair_share_remembers_past_usage(upgrade):
    assert all(upgrade.usage_before.values())
    # Usage decays by a thousandth in a quarter of an hour. One lost request would be several hundredths.
    assert upgrade.usage_now == pytest.approx(upgrade.usage_before, rel=1e-3)


def test_secrets_work_or_fail_as_they_did(upgrade):
    gateway, site = upgrade.gateway, upgrade.site

    use(gateway, site)

    assert gateway.chat(site.revoked["key"]).status_code == 401
    assert gateway.chat(site.of_erased_user["key"]).status_code == 401
    assert gateway.chat(site.exhausted["key"]).json()["error"]["type"] == "insufficient_quota"
    assert gateway.http.get("/admin/whoami", headers=bearer(site.revoked_token["token"])).status_code == 401


def test_a_session_of_the_console_stays_open(upgrade):
    cookie = "; ".join(f"{name}={value}" for name, value in upgrade.site.cookies.items())

    page = upgrade.gateway.http.get("/console/account", headers={"Cookie": cookie})

    assert page.status_code == 200
    assert ADA in page.text


def test_an_alert_that_was_not_delivered_is_sent(upgrade, webhook):
    wait_until("the alert arrives", lambda: webhook.alerts)

    assert restricted(webhook.alerts, [upgrade.refused_alert]) == [upgrade.refused_alert]
