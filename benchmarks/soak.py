"""Mixed requests against a real `serve`. Exits 1 unless its memory, sockets and metric series stay flat."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import uvloop

from benchmarks.soaking.load import Load
from benchmarks.soaking.upstream import serve_upstream
from tests.faults.processes import fork, kill, reserve_port, wait_until
from tests.faults.site import MASTER_KEY, call

WARM_TENTHS = 2  # caches and the allocator's pools fill meanwhile
MEMORY_SLACK_MIB = 4  # over 800,000 requests, less than one pointer each
TEAMS = ("a", "b")

CONFIGURATION = """
listen          = "127.0.0.1:%d"
master_key_file = "key"
store {
  kind = "sqlite"
  path = "gateway.db"
}
limits { write_timeout = "500ms" }
org "A" {
  share = 0.75
  team "a" {}
}
org "B" {
  share = 0.25
  team "b" {}
}
pool "m" { capacity = 32 }
model "m" {
  key_file      = "key"
  max_model_len = 4096
  cost {
    input_per_mtok  = 0.02
    output_per_mtok = 0.2
    cached_per_mtok = 0.002
  }
  upstream "one" { base_url = "http://127.0.0.1:%d" }
  upstream "two" { base_url = "http://127.0.0.1:%d" }
}
"""


class Reading(NamedTuple):
    memory: float  # resident MiB
    sockets: int
    series: int
    records: int


def growth(readings):
    """What is not flat."""
    warm, *later = readings[WARM_TENTHS - 1 :]
    slack = {"memory": MEMORY_SLACK_MIB, "sockets": 0, "series": 0}
    return [
        name
        for name in slack
        if any(getattr(each, name) > getattr(warm, name) + slack[name] for each in later)
    ]


def sockets_of(pid):
    count = 0
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            count += os.fspath(descriptor.readlink()).startswith("socket:")
    return count


def read_at_rest(port, pid):
    def idle_metrics():
        series = dict(re.findall(r"^llmflow_(\S+) (\S+)$", call(port, "/metrics").decode(), re.MULTILINE))
        busy = ("inflight{", "queue_depth{", "accounting_queue_length")
        return not any(float(value) for name, value in series.items() if name.startswith(busy)) and series

    series = wait_until("the gateway is at rest", idle_metrics)
    time.sleep(4)  # for which it keeps idle upstream connections
    fewest = sys.maxsize
    for _ in range(20):  # a probe has a socket for a moment
        time.sleep(0.05)
        fewest = min(fewest, sockets_of(pid))
    kib = re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
    return Reading(int(kib) / 1024, fewest, len(series), int(float(series["accounting_written_total"])))


def start(stack):
    """The gateway's process, its port and a key for each team."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="llmflow-soak-")))
    port, *upstreams = (reserve_port(stack) for _ in range(3))
    stack.callback(kill, fork(serve_upstream, upstreams))
    (folder / "key").write_text(MASTER_KEY)
    (folder / "gateway.hcl").write_text(CONFIGURATION % (port, *upstreams))
    serve = [sys.executable, "-m", "llmflow", "serve", "-c", "gateway.hcl"]
    log = stack.enter_context((folder / "log").open("wb"))
    gateway = stack.enter_context(subprocess.Popen(serve, cwd=folder, stdout=subprocess.PIPE, stderr=log))
    stack.callback(gateway.kill)
    if not gateway.stdout.readline():
        sys.exit((folder / "log").read_text())
    budget = {"kind": "team", "name": TEAMS[0], "period": "month", "max_cost": 1e6}  # so that holds are taken
    assert call(port, "/admin/budgets", "PUT", budget)
    keys = [json.loads(call(port, "/admin/keys", "POST", {"team": team}))["key"].encode() for team in TEAMS]
    return gateway, port, keys


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    tenth = parser.parse_args().requests // 10
    with ExitStack() as stack:
        gateway, port, keys = start(stack)
        load, readings, began = Load(port, keys), [], time.monotonic()
        print(" Requests    Records  Memory (MiB)  Sockets  Series  Seconds")
        for _ in range(10):
            uvloop.run(load.send(tenth))
            readings.append(now := read_at_rest(port, gateway.pid))
            print(
                f"{load.sent.total():>9,}  {now.records:>9,}  {now.memory:>12.1f}  {now.sockets:>7}  "
                f"{now.series:>6}  {time.monotonic() - began:>7.0f}",
                flush=True,
            )
            while load.stalled:
                load.stalled.pop().close()
    for name, count in load.sent.most_common():
        print(f"{count:>9,}  {name}")
    problems = [f"not flat: {name}" for name in growth(readings)]
    problems += [f"{count} of {name} got {status!r}" for (name, status), count in load.unexpected.items()]
    print("\n".join(problems) or "Memory, sockets and series are flat.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
