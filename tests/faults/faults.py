"""The faults. Each is a context that begins on proof that it has struck, and repairs it at its end."""

import itertools
import os
import re
import resource
import signal
import sqlite3
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.faults.client import ask, chat
from tests.faults.engine import BULKY
from tests.faults.processes import HUNG_DISK, Stuck, freeze, kill, thaw, wait_until
from tests.faults.site import call
from tests.support.writer_process import writer_pids

FAULTS = {}
ENDLESS = 4000  # tokens, which take longer than a run's patience


def fault(function):
    FAULTS[function.__name__] = contextmanager(function)


@fault
def gateway_killed(site):
    if (status := site.end_gateway(kill)) != -signal.SIGKILL:
        raise Stuck(f"the gateway was not killed: its status is {status}")
    site.last_kill = time.time()
    yield
    site.start_gateway()


@fault
def gateway_stopped(site):
    stops = site.log().count('"msg": "stopped"')
    site.end_gateway(lambda process: process.terminate())
    wait_until("the gateway logs its stop", lambda: site.log().count('"msg": "stopped"') > stops)
    yield
    site.start_gateway()


@fault
def writer_killed(site):
    """The process that stores records is killed: at any moment, or as soon as it is seen at work."""

    def losses():
        return len(re.findall("is restarted|did not start|is too slow", site.log()))

    before, pid = losses(), site.writer()
    with suppress(FileNotFoundError, ProcessLookupError):  # The gateway itself kills a writer that is late.
        if site.chance.random() < 0.7:
            status = Path(f"/proc/{pid}/status")
            wait_until("the writer works", lambda: "(sleeping)" not in status.read_text(), every=0.001)
            time.sleep(site.chance.uniform(0, 0.005))
        os.kill(pid, signal.SIGKILL)
    wait_until("the gateway logs the loss", lambda: losses() > before)
    wait_until("another writer starts", lambda: site.writer() != pid)
    yield


@fault
def database_killed(site):
    yield from _outage(site, site.postgres.kill, site.postgres.start)


@fault
def database_restarted(site):
    yield from _outage(site, site.postgres.stop, site.postgres.start)


@fault
def database_frozen(site):
    yield from _outage(site, site.postgres.freeze, site.postgres.thaw)


@fault
def database_locked(site):
    """By a process of its own: a fork would inherit this one's idea of SQLite's locks."""
    locked, holders = site.folder / "locked", []

    def hold():
        connection = sqlite3.connect(site.folder / "gateway.db", timeout=60, isolation_level=None)
        connection.execute("BEGIN IMMEDIATE")
        locked.touch()
        signal.pause()

    def lock():
        holders.append(site.fork(hold))
        wait_until("the database is locked", locked.exists)

    yield from _outage(site, lock, lambda: kill(holders[0]))


def _outage(site, begin, end):
    for port, key in itertools.product(site.ports, site.keys.values()):  # known keys go on working
        call(port, "/v1/models", key=key)
    begin()
    try:
        if not site.plan.fail_closed:
            site.until_more_complete()
        elif site.chance.random() < 0.5:
            wait_until("the gateway fails closed", lambda: not call(site.port, "/healthz"))
        site.until("records wait for the store", lambda now: now["accounting_queue_length"])
        yield
    finally:
        end()


@fault
def commit_cut(site):
    complaints = site.log().count("the connection to the server was lost")
    site.cut_trigger.touch()
    wait_until("a commit is cut", lambda: not site.cut_trigger.exists())
    wait_until(
        "the gateway misses its commit",
        lambda: site.log().count("the connection to the server was lost") > complaints,
    )
    yield


@fault
def disk_full(site):
    """No file of the gateway's can grow, SQLite's included. At 300 bytes, new files end in half a record."""
    failures = site.log().count("the journal is failing")
    before = resource.prlimit(site.gateway.pid, resource.RLIMIT_FSIZE)
    _limit_files(site, (site.chance.choice([0, 300]), before[1]))
    wait_until("the journal fails", lambda: site.log().count("the journal is failing") > failures)
    time.sleep(site.chance.uniform(0, 0.7))
    yield
    _limit_files(site, before)
    _until_journal_has_caught_up(site)


@fault
def journal_hangs(site):
    """No sync returns. Records must still reach the store, and SIGTERM must still end the gateway."""
    hangs = site.log().count("the disk has not answered")
    (site.folder / HUNG_DISK).touch()
    wait_until("the gateway notices", lambda: site.log().count("the disk has not answered") > hangs)
    then = site.metrics()  # The clients go on, so on a busy machine the queue is never empty.
    goal = then["accounting_written_total"] + then["accounting_queue_length"]
    if not site.plan.fail_closed:  # Otherwise new requests are refused, and no later record need come.
        goal += 1
    site.until("the store has the records", lambda now: now["accounting_written_total"] >= goal)
    yield
    (site.folder / HUNG_DISK).unlink()
    _until_journal_has_caught_up(site)


def _until_journal_has_caught_up(site):
    site.until(
        "the journal has caught up",
        lambda now: (
            not now["accounting_spool_failing"]
            and now["accounting_spooled"] == now["accounting_queue_length"]
        ),
    )


def _limit_files(site, limits):
    """The gateway comes first, since a writer that it starts meanwhile inherits its limits."""
    resource.prlimit(site.gateway.pid, resource.RLIMIT_FSIZE, limits)
    for pid in writer_pids(site.gateway.pid):
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)


@fault
def engine_killed(site):
    with _engine_frozen_at_work(site) as port:
        kill(site.engines[port])
        _until_given_up(site, port)
        yield
        site.start_engine(port)


@fault
def engine_frozen(site):
    with _engine_frozen_at_work(site) as port:
        _until_given_up(site, port)
        yield
        thaw(site.engines[port])


@fault
def engine_replaced(site):
    """Another job's engine, with another model, takes the port."""
    with _engine_frozen_at_work(site) as port:
        kill(site.engines[port])
        site.start_engine(port, model="another")
        _until_avoided(site, port, "wrong_model")
        yield
        kill(site.engines[port])
        site.start_engine(port)
    _until_cause(site, port, None)


@fault
def engine_stuck(site):
    """It passes its probes, takes requests and produces nothing."""
    port = next(iter(site.engines))  # which gets a request whenever the loads are equal
    os.kill(site.engines[port].pid, signal.SIGUSR1)
    _until_avoided(site, port, "stalled")
    yield
    os.kill(site.engines[port].pid, signal.SIGUSR1)
    _until_cause(site, port, None)


def _until_avoided(site, port, cause):
    _until_cause(site, port, cause)
    _until_given_up(site, port)
    site.until_more_complete()


def _until_cause(site, port, cause):
    def shown():
        [status] = [each for each in site.admin("/admin/upstreams") if each["url"].endswith(f":{port}")]
        return status.get("cause") == cause

    wait_until(f"the admin API gives the engine's cause as {cause}", shown, every=0.1)


@contextmanager
def _engine_frozen_at_work(site):
    ports = itertools.cycle(site.chance.sample(list(site.engines), 2))

    def catch():
        since, process = time.time(), site.engines[port := next(ports)]
        for _ in range(2):  # after which it has read all that was sent before `since`
            call(port, "/health")
        freeze(process)
        begun, ended = (site.work.entries(event=event, pid=process.pid) for event in ("worked", "ended"))
        if {entry["attempt"] for entry in begun} - {entry["attempt"] for entry in ended}:
            return port, since
        return thaw(process)

    port, since = wait_until("an engine is caught at work", catch)
    yield port
    site.engines_down.append((port, since, time.time()))


def _until_given_up(site, port):
    what = "the gateway gives up the engine and its requests"
    site.until(what, lambda now: not now["upstream_healthy"] and not now["upstream_inflight"], port)


@fault
def clients_vanish(site):
    """Their process is killed while engines work for a stream and for a whole answer."""

    def keep_asking(prefix, stream):
        for number in itertools.count():
            ask(site, "owner", name := f"{prefix}{number}", chat(name, ENDLESS, stream=stream))
            time.sleep(0.1)

    def clients():
        threading.Thread(target=keep_asking, args=("q_gone_s", True)).start()
        keep_asking("q_gone_w", False)

    def served():
        names = {entry["name"][:8] for entry in site.work.entries(event="worked")}
        return {"q_gone_s", "q_gone_w"} <= names

    process = site.fork(clients)
    wait_until("engines work for the clients", served)
    os.kill(process.pid, signal.SIGKILL)
    yield


@fault
def client_stalls(site):
    """It keeps its connection and reads nothing, until the gateway has freed the engine."""
    names = (f"q_stalls_{number}" for number in itertools.count())

    def stalled():
        name = next(names)

        def stall(_):
            def freed():
                return len(site.work.entries(name=name, event="ended")) == len(
                    site.work.entries(name=name, event="received")
                )

            wait_until("the engine is freed of a client that does not read", freed)
            return False

        request = chat(name, ENDLESS, stream=True, words=BULKY)
        return ask(site, "owner", name, request, on_token=stall)["ending"] == "left"

    wait_until("a stream begins", stalled)
    yield
