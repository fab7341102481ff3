import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from llmflow.cli.export import export
from llmflow.errors import OperatorError
from llmflow.store.store import Store
from tests.store.samples import WEEK, record, sqlite_at

ARGUMENTS = ["-c", "gateway.hcl", "--from", "2026-10-01", "--to", "2026-11-01"]
HEADER = (
    "from,to,team,pool,requests,prompt_tokens,completion_tokens,cached_tokens,gpu_hours,estimated_requests\n"
)
CONFIG = """
master_key_file = "secret"
pool "m" { capacity = 1 }
model "m" {
  key_file = "secret"
  upstream "u" { base_url = "http://127.0.0.1:8000" }
}
"""
SQLITE = 'store {\n  kind = "sqlite"\n  path = "store.db"\n}\n'


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret").write_text("a" * 40)
    (tmp_path / "gateway.hcl").write_text(CONFIG + SQLITE)
    return tmp_path


@pytest.fixture
async def serving(site, clock):
    store = await Store.open(sqlite_at(site / "store.db"), clock)
    await store.records.add([record(), record(org="etabB", team="lab-chem", cost=2 * 10**9)], WEEK)
    yield
    await store.close()


def run(*arguments):
    return CliRunner().invoke(export, [*ARGUMENTS, *arguments], catch_exceptions=False)


async def run_as_process(stdout):
    command = [sys.executable, "-m", "llmflow", "export", *ARGUMENTS]
    return await asyncio.to_thread(subprocess.run, command, stdout=stdout, stderr=subprocess.PIPE, text=True)


async def test_export_reads_a_store_that_is_in_use(serving):
    result = await run_as_process(subprocess.PIPE)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == HEADER + (
        "2026-10-01T00:00:00Z,2026-11-01T00:00:00Z,lab-chem,b300,1,100,20,40,2.000000,0\n"
        "2026-10-01T00:00:00Z,2026-11-01T00:00:00Z,lab-nlp,b300,1,100,20,40,0.000005,0\n"
    )


async def test_grouping_and_format(serving):
    result = await asyncio.to_thread(run, "--group-by", "org", "--format", "json")
    rows = json.loads(result.stdout)["rows"]
    assert [(row["org"], row["gpu_hours"]) for row in rows] == [("etabA", 0.00000528), ("etabB", 2)]


async def test_a_closed_pipe_is_quiet(serving):
    read, write = os.pipe()
    os.close(read)
    result = await run_as_process(write)
    os.close(write)
    assert (result.returncode, result.stderr) == (1, "")


@pytest.fixture
def full_disk():
    with Path("/dev/full").open("wb") as file:
        yield file


async def test_a_full_disk_is_named(serving, full_disk):
    result = await run_as_process(full_disk)
    assert (result.returncode, result.stderr) == (1, "cannot write the report: No space left on device\n")


def test_the_memory_store_gives_an_empty_report(site):
    (site / "gateway.hcl").write_text(CONFIG)
    result = run()
    assert (result.exit_code, result.stdout) == (0, HEADER)
    assert "the memory store keeps no records" in result.stderr


def test_export_neither_creates_nor_migrates(site):
    with pytest.raises(OperatorError, match=r"store\.db: the file does not exist"):
        run()
    assert not (site / "store.db").exists()

    (site / "store.db").touch()
    with pytest.raises(OperatorError, match="lacks this release's schema"):
        run()
    assert (site / "store.db").read_bytes() == b""


@pytest.mark.parametrize(
    ("option", "message"),
    [("--from", "from must be a date"), ("--group-by", "cannot group by"), ("--format", "unknown format")],
)
def test_bad_options(option, message):
    with pytest.raises(OperatorError, match=message):
        run(option, "nonsense")
