"""A large site: 100,000 keys, 10,000 budgets and a month of 10 million records, on each kind of store."""

import argparse
import asyncio
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection as Pipe
from pathlib import Path

import httpx

from benchmarks import seed
from llmflow.clock import Clock
from llmflow.config.settings import StoreSettings
from llmflow.quotas.budgets import open_accounts
from llmflow.store import budgets
from llmflow.store.opening import open_database
from llmflow.store.store import Store
from llmflow.usage.budget import period_around
from llmflow.usage.times import rfc3339
from tests.support.postgres import PostgresServer

CONFIG = """
listen = "127.0.0.1:0"
master_key_file = "key"
store {
  kind = "%s"
  %s
}
pool "p" { capacity = 256 }
model "m0" {
  pool = "p"
  key_file = "key"
  upstream "u" { base_url = "http://127.0.0.1:%d" }
}
"""
MASTER_KEY = "benchmark"
Figures = dict[str, str]


def median_seconds(work: Callable[[], object], times: int = 5) -> float:
    seconds = []
    for _ in range(times):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def store_costs(settings: StoreSettings, now: float) -> tuple[float, float]:
    """What a budget refresh takes, and the writing of one batch."""
    with asyncio.Runner() as runner:
        store = runner.run(Store.open(settings, Clock()))
        refresh = median_seconds(
            lambda: runner.run(store.upkeep.run(lambda c: open_accounts(budgets.spendings(c, now)))), 9
        )
        write = median_seconds(lambda: runner.run(store.records.add(seed.batch(now), half_life=1)), 21)
        runner.run(store.close())
    return refresh, write


@contextmanager
def serving(folder: Path) -> Iterator[tuple[int, float]]:
    """The gateway's port, and how long it took to listen."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "llmflow", "serve", "-c", "gateway.hcl"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            line = process.stdout.readline() or sys.exit((folder / "log").read_text())
            yield int(line.rpartition(":")[2]), time.perf_counter() - started
        finally:
            process.terminate()


def watch_stream(listener: socket.socket, port: int, key: str, pipe: Pipe) -> None:
    """Is both ends of one stream. Answers a message on `pipe` with the worst delay since the last."""
    body = b'{"model":"m0","stream":true}'
    client = socket.create_connection(("127.0.0.1", port))
    client.sendall(
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer %b\r\n"
        b"Content-Length: %d\r\n\r\n%b" % (key.encode(), len(body), body)
    )
    while not (engine := listener.accept()[0]).recv(65536).startswith(b"POST"):
        engine.close()  # a health probe
    engine.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    engine.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
    worst = 0.0
    while True:
        started = time.perf_counter()
        engine.sendall(b"data: {}\n\n")
        if b"data: {}" not in client.recv(65536):
            sys.exit("the stream broke")
        worst = max(worst, time.perf_counter() - started)
        if pipe.poll(0.002):
            pipe.recv()
            pipe.send(worst)
            worst = 0.0


def over_http(admin: httpx.Client, worst_delay: Callable[[], float], month: dict[str, str]) -> Figures:
    def get(path: str, expected: tuple[int, ...] = (200,), **query: str) -> str:
        started, size = time.perf_counter(), 0
        with admin.stream("GET", path, params=query) as answer:
            assert answer.status_code in expected, answer.read()
            for part in answer.iter_raw():
                size += len(part)
        outcome = f"{size / 1e6:.1f} MB" if answer.is_success else "refused as too large"
        return f"{worst_delay() * 1000:.0f} ms ({outcome}, {time.perf_counter() - started:.1f} s)"

    def report() -> None:
        admin.get("/spend", params=month).raise_for_status()

    figures = {
        "Month by organisation and team, first call": f"{median_seconds(report, 1):.2f} s",
        "Month by organisation and team": f"{median_seconds(report):.2f} s",
        "Worst stream delay: those reports": f"{worst_delay() * 1000:.0f} ms",
    }
    time.sleep(11)
    figures["Worst stream delay: idle, with a budget refresh"] = f"{worst_delay() * 1000:.0f} ms"
    every = "org,team,project,key,model,pool,tag,user"
    figures["Worst stream delay: month by all but day"] = get("/spend", group_by=every, **month)
    figures["Worst stream delay: month by all"] = get("/spend", (200, 400), group_by=every + ",day", **month)
    figures["Worst stream delay: listing the keys"] = get("/keys")
    figures["Worst stream delay: listing the budgets"] = get("/budgets")
    return figures


def while_serving(settings: StoreSettings, folder: Path, start: float, end: float) -> Figures:
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        (folder / "key").write_text(MASTER_KEY)
        (folder / "dsn").write_text(settings.dsn or "")
        where = 'dsn_file = "dsn"' if settings.dsn else f'path = "{settings.path}"'
        (folder / "gateway.hcl").write_text(CONFIG % (settings.kind, where, listener.getsockname()[1]))
        port, start_up = stack.enter_context(serving(folder))
        headers = {"Authorization": f"Bearer {MASTER_KEY}"}
        url = f"http://127.0.0.1:{port}/admin"
        admin = stack.enter_context(httpx.Client(base_url=url, headers=headers, timeout=300, trust_env=False))
        key = admin.post("/keys", json={"team": "t0"}).json()["key"]
        ours, theirs = multiprocessing.Pipe()
        watcher = multiprocessing.get_context("fork").Process(
            target=watch_stream, args=(listener, port, key, theirs)
        )
        watcher.start()
        stack.callback(watcher.terminate)
        theirs.close()

        def worst_delay() -> float:
            ours.send(None)
            return ours.recv()

        worst_delay()
        month = {"from": rfc3339(start), "to": rfc3339(end)}
        return {"Start-up": f"{start_up:.1f} s"} | over_http(admin, worst_delay, month)


def measure(settings: StoreSettings, folder: Path, records: int) -> Figures:
    now = time.time()
    start, end = period_around("month", now)
    database = open_database(settings, read_only=False)
    seed.site(database.writer, start)
    figures, stored = {}, 0
    for total in (records // 10, records):
        print(f"{settings.kind}: filling to {total:,} records ...", file=sys.stderr)
        seed.month(database.writer, range(stored, total), start, end)
        stored = total
        refresh, write = store_costs(settings, now)
        figures[f"Budget refresh at {total:,} records"] = f"{refresh * 1000:.0f} ms"
        figures[f"Storing 256 more at {total:,} records"] = f"{write * 1000:.0f} ms"
    database.close()
    os.sync()
    return dict(sorted(figures.items())) | while_serving(settings, folder, start, end)


@contextmanager
def empty_store(kind: str, folder: Path) -> Iterator[StoreSettings]:
    if kind == "sqlite":
        yield StoreSettings(kind="sqlite", path=str(folder / "gateway.db"))
    else:
        durable = {"fsync": "on", "full_page_writes": "on", "max_wal_size": "4GB"}
        with PostgresServer(**durable) as server, server.database() as dsn:
            yield StoreSettings(kind="postgres", dsn=dsn)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000_000)
    parser.add_argument("--store", action="append", choices=["sqlite", "postgres"])
    options = parser.parse_args()
    columns = {}
    for kind in options.store or ["sqlite", "postgres"]:
        with tempfile.TemporaryDirectory() as folder, empty_store(kind, Path(folder)) as settings:
            columns[kind] = measure(settings, Path(folder), options.records)
    print("| |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for row in columns[kind]:
        print("|", row, "|", " | ".join(figures[row] for figures in columns.values()), "|")


if __name__ == "__main__":
    main()
