"""What `doctor` says of the machine, the store and the alerts, and how the command ends."""

import json
import sqlite3
import ssl
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
import trustme

from llmflow.clock import Clock
from llmflow.config.settings import (
    Address,
    AlertSettings,
    RegistrationSettings,
    SmtpSettings,
    StoreSettings,
    TlsSettings,
)
from llmflow.simulation.server import EngineSettings
from llmflow.store.db import file_systems
from llmflow.store.db.sqlite import SqliteDatabase
from llmflow.store.migrations import STEPS
from llmflow.tools.doctor import certificate_checks, host_checks, service_checks, storage_checks
from tests.gateway.accounting.test_alerts import Relay
from tests.support.command import write_site
from tests.support.engines import simulated_engine
from tests.support.gateway import model, settings
from tests.support.upstream import FakeUpstream

NOW = datetime(2030, 6, 1, tzinfo=UTC)
SITE = settings(model("http://engine.example"))


def not_ok(findings):
    return {finding.check: finding.level for finding in findings if finding.level != "ok"}


@pytest.fixture(autouse=True)
def mounts(tmp_path_factory, monkeypatch):
    """Or the findings would depend on where this machine keeps temporary files."""
    table = tmp_path_factory.mktemp("proc") / "mounts"
    table.write_text("/dev/sda1 / ext4 rw 0 0\n")
    monkeypatch.setattr(file_systems, "MOUNTS", table)
    return table


@pytest.fixture
def database(tmp_path):
    SqliteDatabase.open(tmp_path / "gateway.db").close()
    return tmp_path / "gateway.db"


def of_sqlite(path):
    return list(storage_checks.check_store(StoreSettings(kind="sqlite", path=str(path))))


async def test_the_command_ends_by_what_it_finds(command, tmp_path):
    doctor = ["doctor", "-c", "gateway.hcl", "--probe-seconds=0"]
    async with simulated_engine(
        EngineSettings(model="served", api_key="upstream-secret", plugin=True)
    ) as engine:
        write_site(tmp_path, engine.url)
        for name in ("master.key", "vllm.key"):
            (tmp_path / name).chmod(0o640)
        before = sorted(tmp_path.iterdir())
        well = await command(*doctor, "--strict")
        (tmp_path / "master.key").chmod(0o644)
        lenient, strict = await command(*doctor), await command(*doctor, "--strict")
    wrong = await command(*doctor, "--json")

    assert [each.status for each in (well, lenient, strict, wrong)] == [0, 0, 1, 1]
    assert "-> chmod o= master.key\n" in lenient.out
    report = json.loads(wrong.out)
    failed = [(each["subject"], each["check"]) for each in report["findings"] if each["level"] == "fail"]
    assert (report["ok"], failed) == (False, [(f"engine {engine.url}", "reachable")])
    assert sorted(tmp_path.iterdir()) == before


async def test_a_bad_configuration_is_a_finding(command, tmp_path):
    write_site(tmp_path, "http://engine.example", extra="retrys = 1")

    done = await command("doctor", "-c", "gateway.hcl")

    assert done.status == 1
    assert 'did you mean "retries"' in done.out


@pytest.mark.parametrize(
    ("extra", "check"),
    [
        ('tls {\ncert_file = "cert.pem"\nkey_file = "other.pem"\n}', "configuration"),
        ('access_log = "absent/access.log"', "access_log"),
        ('access_log = "."', "access_log"),
        ('batch { dir = "absent/batches" }', "disk"),
        ('batch { dir = "cert.pem" }', "disk"),
        ('batch { dir = "batches" }', None),
        ('admin_listen = "192.0.2.1:8444"', "admin_listen"),
        ('access_log = "access.log"\nadmin_listen = "127.0.0.1:8444"', None),
    ],
)
async def test_what_would_stop_the_start_fails(command, tmp_path, extra, check):
    one, other = (trustme.CA().issue_cert("gateway.example") for _ in range(2))
    one.cert_chain_pems[0].write_to_path("cert.pem")
    other.private_key_pem.write_to_path("other.pem")
    async with simulated_engine(EngineSettings(model="served", api_key="upstream-secret")) as engine:
        write_site(tmp_path, engine.url, extra=extra)
        done = await command("doctor", "-c", "gateway.hcl", "--probe-seconds=0", "--json")

    failed = [each["check"] for each in json.loads(done.out)["findings"] if each["level"] == "fail"]
    assert (done.status, failed) == ((1, [check]) if check else (0, []))
    assert not (tmp_path / "access.log").exists()


async def test_it_looks_at_a_running_gateways_store(start_gateway, store_settings, tmp_path):
    engine = await FakeUpstream().start()
    site = settings(model(engine.url), store=replace(store_settings, spool_dir=str(tmp_path / "spool")))
    gateway = await start_gateway(site)

    findings = [*storage_checks.check_store(site.store), *storage_checks.check_journal(site)]

    assert (not_ok(findings), {"store", "schema", "disk"}) == ({}, {each.check for each in findings})
    assert (await gateway.chat(await gateway.new_key())).status_code == 200
    engine.close()


@pytest.mark.parametrize(("version", "level"), [(len(STEPS) - 1, "warn"), (len(STEPS) + 1, "fail")])
def test_a_schema_of_another_release(database, version, level):
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE llmflow_schema_version SET version = ?", [version])

    assert not_ok(of_sqlite(database)) == {"schema": level}


@pytest.mark.parametrize("offset", [0, -4096], ids=["its header", "its last page"])
def test_a_damaged_database(database, offset):
    with database.open("r+b") as file:
        file.seek(offset, 2 if offset else 0)
        file.write(b"\xff" * 4096)

    assert not_ok(of_sqlite(database)) == {"store": "fail"}


def test_a_database_without_a_folder(tmp_path):
    assert not_ok(of_sqlite(tmp_path / "absent" / "gateway.db")) == {"disk": "fail"}


@pytest.mark.parametrize(("kind", "wrong"), [("lustre", "fail"), ("nfs4", "fail"), ("tmpfs", "warn")])
def test_a_disk_of_the_wrong_kind(tmp_path, mounts, kind, wrong):
    folder = tmp_path / "two words"
    folder.mkdir()
    mounts.write_text(f"{mounts.read_text()}server:/x {tmp_path}/two\\040words {kind} rw 0 0\n")

    assert not_ok(of_sqlite(folder / "gateway.db")) == {"disk": wrong}
    assert not_ok(of_sqlite(tmp_path / "gateway.db")) == {}


def test_the_journal(tmp_path):
    def found(**changes):
        store = StoreSettings(kind="sqlite", path=str(tmp_path / "gateway.db"), **changes)
        return not_ok(storage_checks.check_journal(replace(SITE, store=store)))

    (aside := tmp_path / "000000000001.records.damaged").touch()

    assert found() == {}
    assert found(spool_max_bytes=0) == {"journal": "warn"}
    assert found(spool_max_bytes=1 << 60) == {"disk": "fail"}
    assert found(spool_dir=str(aside / "under a file")) == {"disk": "fail"}
    assert found(spool_dir=str(tmp_path)) == {"damage": "warn"}


def test_postgres_before_the_first_start_and_without_its_database(postgres):
    with postgres.database() as dsn:
        empty = list(storage_checks.check_store(StoreSettings(kind="postgres", dsn=dsn)))
    gone = list(storage_checks.check_store(StoreSettings(kind="postgres", dsn=dsn)))

    assert (not_ok(empty), empty[-1].detail) == ({}, "it is empty, and `serve` will create the schema")
    assert not_ok(gone) == {"store": "fail"}


@pytest.mark.parametrize(
    ("start", "end", "wrong"),
    [(-60, 15, None), (-60, 13, "warn"), (-60, -1, "fail"), (1, 60, "fail")],
)
def test_the_days_of_a_certificate(start, end, wrong):
    dates = {"not_before": NOW + timedelta(start), "not_after": NOW + timedelta(end)}
    pem = trustme.CA().issue_cert("gateway.example", **dates).cert_chain_pems[0].bytes().decode()

    site = replace(SITE, tls=TlsSettings(cert_pem=pem, key_pem=""))
    findings = list(certificate_checks.check_certificates(site, NOW.timestamp()))

    assert not_ok(findings) == ({"certificate": wrong} if wrong else {})
    assert findings[1].detail == "clients must call the gateway gateway.example"


def test_a_certificate_that_only_openssl_reads():
    pem = trustme.CA().issue_cert("gateway.example").cert_chain_pems[0].bytes().decode()
    critical, spelt_out_default = b"\x55\x1d\x13\x01\x01\xff", b"\x55\x1d\x13\x01\x01\x00"
    der = ssl.PEM_cert_to_DER_cert(pem).replace(critical, spelt_out_default)
    site = replace(SITE, tls=TlsSettings(cert_pem=ssl.DER_cert_to_PEM_cert(der), key_pem=""))

    assert not_ok(certificate_checks.check_certificates(site, NOW.timestamp())) == {"certificate": "warn"}


@pytest.mark.parametrize(("limit", "level"), [(607, "fail"), (608, "warn"), (2143, "warn"), (2144, "ok")])
def test_open_files_for_256_seats(limit, level):
    finding = host_checks.check_open_files(limit, 256)

    assert finding.level == level
    assert level == "ok" or "to 2144 or more" in finding.remedy


@pytest.mark.parametrize(("urls", "seats"), [((), 4), (("http://engine.example",), 104)])
def test_open_files_are_counted_for_a_capacity_only_if_the_file_has_an_engine(urls, seats, monkeypatch):
    monkeypatch.setattr(host_checks.resource, "getrlimit", lambda _: (1024, 1024))
    registration = RegistrationSettings(token="t", networks=(), engine_capacity=4, key="k")
    site = settings(model(*urls, registration=registration), capacity=100)

    assert next(host_checks.check_host(site, [])).detail.endswith(f"for {seats} seats")


def test_plain_http_on_a_network():
    assert "tls" not in not_ok(host_checks.check_host(SITE, []))
    assert not_ok(host_checks.check_host(replace(SITE, listen=Address("", 8080)), []))["tls"] == "warn"


async def test_a_test_alert_reaches_each_channel():
    hook, relay = await FakeUpstream().start(), await Relay().start()
    smtp = SmtpSettings(server=relay.address, sender="gateway@example.org", recipients=("ops@example.org",))
    channels = AlertSettings(webhook_url=hook.url + "/hook", webhook_token="token", smtp=smtp)

    sent = await service_checks.send_test_alert(channels, Clock())
    hook.answer = lambda request: request.respond(500)
    refused = await service_checks.send_test_alert(channels, Clock())

    hook.close()
    relay.server.close()
    assert (not_ok(sent), not_ok(refused)) == ({}, {"webhook": "fail"})
    first = hook.requests[0]
    assert (first.json, first.headers["authorization"]) == ({"type": "test"}, "Bearer token")
    recipients, mail = relay.mails[0]
    assert (recipients, mail["Subject"]) == (["ops@example.org"], "[llmflow] test alert")
    assert not_ok(await service_checks.send_test_alert(None, Clock())) == {"alerts": "fail"}
