"""A few seeded runs, and proof that the judge finds each kind of fault in the evidence of a real one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults.faults import FAULTS
from tests.faults.judge import judge
from tests.faults.ledger import ledger_of
from tests.faults.plan import REPLICA_FAULTS, VALKEY_FAULTS, plan_of, plan_with_replicas

SEEDS = (22, 40, 45, 118)
KILLED_IN_AN_OUTAGE = 40
REPLICA_SEEDS = (2, 6, 5)
ONLY_WITH_REPLICAS = {*REPLICA_FAULTS, *VALKEY_FAULTS} - {"gateway_killed"}


def suite(folder, *options):
    """In a process of its own, since it forks and this one has threads."""
    command = [sys.executable, "-m", "benchmarks.faults", "--keep", folder, *map(str, options)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=290)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    return folder, suite(folder, "--jobs", len(SEEDS), "--seeds", *SEEDS)


@pytest.fixture
def evidence(runs):
    return json.loads((runs[0] / str(SEEDS[0]) / "evidence.json").read_text())


def test_runs_with_every_fault_pass(runs):
    _, done = runs

    assert done.returncode == 0, done.stdout + done.stderr
    assert {fault for seed in SEEDS for fault in plan_of(seed).faults} == set(FAULTS) - ONLY_WITH_REPLICAS


def test_runs_with_every_fault_of_replicas_pass(tmp_path):
    done = suite(tmp_path, "--replicas", "--jobs", len(REPLICA_SEEDS), "--seeds", *REPLICA_SEEDS)

    assert done.returncode == 0, done.stdout + done.stderr
    assert {
        fault for seed in REPLICA_SEEDS for fault in plan_with_replicas(seed).faults
    } >= ONLY_WITH_REPLICAS


def test_without_a_journal_completed_requests_go_missing(tmp_path):
    done = suite(tmp_path, "--jobs", 1, "--seeds", KILLED_IN_AN_OUTAGE, "--no-journal")

    assert (done.returncode, "    missing: " in done.stdout) == (1, True), done.stdout + done.stderr


def completed(evidence):
    """A completed stream's record, and its client's last entry."""
    request = next(each for each in ledger_of(evidence) if each.completed and each.stream)
    return next(each for each in evidence["records"] if each["request_id"] in request.ids), request.seen


def invent(evidence, **changes):
    evidence["records"].append(completed(evidence)[0] | {"request_id": "unheard-of"} | changes)


def leave_unpaid(evidence):
    record, seen = completed(evidence)
    seen |= {"ending": "refused", "status": 502}
    record["completion_tokens"] = seen["tokens"] - 1


def raise_by_one(row, column):
    row[column] += 1


def raise_limits(evidence):
    evidence["limits"] = dict.fromkeys(evidence["limits"], 10**12)


def first_line(evidence):
    """A line of a batch's output, and its record."""
    line = evidence["batches"][0]["output"][0]
    return line, next(r for r in evidence["records"] if r["request_id"] == line["response"]["request_id"])


FORGERIES = [
    ("lines: batch_", lambda e: e["batches"][0]["output"].pop()),
    ("lines: batch_", lambda e: e["batches"][0]["output"].append(first_line(e)[0])),
    ("lines: q_", lambda e: e["records"].remove(first_line(e)[1])),
    ("lines: q_", lambda e: raise_by_one(first_line(e)[1], "completion_tokens")),
    ("lines: llmf-", lambda e: e["records"].append(first_line(e)[1] | {"request_id": "llmf-again"})),
    ("missing", lambda e: e["records"].remove(completed(e)[0])),
    ("misbilled", lambda e: raise_by_one(completed(e)[0], "gpu_hours")),
    ("misbilled", lambda e: raise_by_one(completed(e)[1]["usage"], 0)),
    ("misbilled", lambda e: completed(e)[0].update(estimated=True)),
    ("twice: q_", lambda e: e["records"].append(completed(e)[0])),
    ("twice: the totals", lambda e: raise_by_one(e["totals"][0], "requests")),
    ("twice: {", lambda e: raise_by_one(e["budgets"][0], "spent")),
    ("unworked", invent),
    ("unworked", lambda e: invent(e, status=499, estimated=True)),
    ("free", leave_unpaid),
    ("overcharged", lambda e: raise_by_one(completed(e)[0], "completion_tokens")),
    ("overspent", lambda e: e["limits"].update(capped0=1)),
    ("underspent", raise_limits),
    ("leaked", lambda e: raise_by_one(e["left_over"], "inflight")),
    ("leaked", lambda e: raise_by_one(e["budgets"][0], "held")),
    ("leaked", lambda e: e["short_of_seats"].append("owner")),
    ("broke", lambda e: completed(e)[1].update(ending="refused", status=401)),
    ("broke", lambda e: e["log"].append('{"exception": "KeyError"}')),
    ("broke", lambda e: e.update(exit_status=1)),
]


@pytest.mark.parametrize(("kind", "forge"), FORGERIES)
def test_the_judge_finds(evidence, kind, forge):
    assert judge(evidence)[0] == []

    forge(evidence)

    assert any(finding.startswith(kind) for finding in judge(evidence)[0])
