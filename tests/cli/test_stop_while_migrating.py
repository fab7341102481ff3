"""`serve` obeys a signal during the migration of a SQLite store, which here waits for the test's lock."""

import json
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.support.command import COMMAND, write_site


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_gateway_ends_without_having_listened(tmp_path, number):
    write_site(tmp_path, "http://127.0.0.1:1")  # The start never gets as far as the engine.
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with closing(sqlite3.connect(tmp_path / "gateway.db", isolation_level=None)) as lock:
        lock.execute("PRAGMA journal_mode = WAL")
        lock.execute("BEGIN IMMEDIATE")
        with subprocess.Popen([*COMMAND, "serve", "-c", "gateway.hcl"], cwd=tmp_path, **pipes) as gateway:
            try:
                assert json.loads(gateway.stderr.readline())["msg"] == "the store is being migrated"
                gateway.send_signal(number)
                output, log = gateway.communicate(timeout=60)
            finally:
                gateway.kill()

    assert (gateway.returncode, output, json.loads(log)["msg"]) == (0, "", "stopped before the start")
