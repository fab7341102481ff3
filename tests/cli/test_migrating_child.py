"""`serve` migrates a SQLite store in a child process, which here waits for a lock that the test holds."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager, suppress

import pytest

from tests.support.command import write_site

# The command, which prints a line each time that a process begins to prepare the store.
SERVE = """
import signal, sys
from llmflow import cli
from llmflow.store.db import sqlite
signal.signal(signal.SIGINT, signal.default_int_handler)
sqlite.START_WAIT, sqlite.LOCK_WAIT, prepare = float(sys.argv.pop()), 0.01, sqlite.SqliteDatabase._prepare
def announced(self):
    print("preparing", flush=True)
    prepare(self)
sqlite.SqliteDatabase._prepare = announced
cli.main()
"""


@contextmanager
def starting_on_a_locked_store(folder, start_wait):
    write_site(folder, "http://127.0.0.1:1")  # The start never gets as far as the engine.
    command = [sys.executable, "-c", SERVE, "serve", "-c", "gateway.hcl", str(start_wait)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with closing(sqlite3.connect(folder / "gateway.db")) as lock:
        lock.execute("BEGIN EXCLUSIVE")
        with subprocess.Popen(command, cwd=folder, process_group=0, **pipes) as gateway:
            try:
                assert gateway.stdout.readline() == "preparing\n"
                yield gateway
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(gateway.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.kill, signal.SIGTERM),
        (os.kill, signal.SIGKILL),
        (os.kill, signal.SIGINT),
        (os.killpg, signal.SIGINT),
    ],
    ids=["SIGTERM", "SIGKILL", "SIGINT", "Ctrl-C"],
)
def test_the_child_ends_quietly_with_the_gateway(tmp_path, send, number):
    with starting_on_a_locked_store(tmp_path, start_wait=120) as gateway:
        send(gateway.pid, number)
        _, errors = gateway.communicate(timeout=10)  # The pipes stay open for as long as the child lives.

    assert "Traceback" not in errors


def test_a_store_that_cannot_be_migrated_is_tried_once(tmp_path):
    with starting_on_a_locked_store(tmp_path, start_wait=0.1) as gateway:
        output, errors = gateway.communicate(timeout=10)

    assert (gateway.returncode, output) == (1, "")
    assert errors.endswith("another process keeps it locked\n")
