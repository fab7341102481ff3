"""The latency that a proxy adds: one request at a time, straight to an instant upstream and through each."""

import argparse
import itertools
import json
import os
import platform
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from llmflow import __version__

MASTER_KEY = "benchmark"
# About 1 KB each. Their lengths differ, as a real client's do.
BODIES = [
    json.dumps({"model": "m", "messages": [{"role": "user", "content": "word " * words}], "max_tokens": 16})
    for words in range(180, 200)
]
ANSWER = json.dumps(
    {
        "id": "chatcmpl-0",
        "object": "chat.completion",
        "choices": [{"index": 0, "message": {"role": "assistant", "content": "word " * 90}}],
        "usage": {"prompt_tokens": 200, "completion_tokens": 16, "total_tokens": 216},
    }
)

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
  access_log off; keepalive_requests 100000000;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  %s
}
"""
UPSTREAM = "server { listen 127.0.0.1:%d; default_type application/json; return 200 '%s'; }"
PROXY = """
upstream engine { server 127.0.0.1:%d; keepalive 8; keepalive_requests 100000000; }
server {
  listen 127.0.0.1:%d;
  location / { proxy_pass http://engine; proxy_http_version 1.1; proxy_set_header Connection ""; }
}
"""
GATEWAY = """
listen = "127.0.0.1:%d"
master_key_file = "key"
store {
  kind = "sqlite"
  path = "gateway.db"
}
org "A" {
  share = 0.8125
  team "a" {}
}
org "B" { share = 0.1875 }
pool "m" { capacity = 256 }
model "m" {
  key_file = "key"
  cost {
    input_per_mtok = 0.02
    output_per_mtok = 0.2
    cached_per_mtok = 0.002
  }
  upstream "u" { base_url = "http://127.0.0.1:%d" }
}
"""


class Client:
    """A blocking socket and ready-made requests, so that the client's own time is small and constant."""

    def __init__(self, port: int, key: str) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._last_bytes = ANSWER.encode()
        self._requests = itertools.cycle(
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            for body in BODIES
        )

    def microseconds(self) -> float:
        request = next(self._requests)
        started = time.perf_counter()
        self._socket.sendall(request)
        answer = self._socket.recv(65536)
        while not answer.endswith(self._last_bytes):
            if not answer.startswith(b"HTTP/1.1 200") or not (more := self._socket.recv(65536)):
                sys.exit(f"unexpected answer: {answer!r}")
            answer += more
        return (time.perf_counter() - started) * 1e6


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def running(command: list[str], config: str, port: int) -> Iterator[None]:
    """Runs `command` in a folder of its own, with `config` in a file of that name. Yields once it listens."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config").write_text(config)
        Path(folder, "key").write_text(MASTER_KEY)
        log = Path(folder, "log")
        with log.open("w") as out, subprocess.Popen(command, cwd=folder, stdout=out, stderr=out) as process:
            try:
                while not listening(port):
                    if process.poll() is not None:
                        sys.exit(f"{command[0]} did not start: {log.read_text()}")
                    time.sleep(0.05)
                yield
            finally:
                process.terminate()


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def start_targets(stack: ExitStack, proxy_cores: set[int], other_cores: set[int]) -> dict[str, Client]:
    upstream, proxy, gateway = free_port(), free_port(), free_port()
    nginx = ["nginx", "-p", ".", "-e", "stderr", "-c", "config"]
    os.sched_setaffinity(0, proxy_cores)  # a child keeps the cores that it was started on
    stack.enter_context(running(nginx, NGINX % (PROXY % (upstream, proxy)), proxy))
    serve = [sys.executable, "-m", "llmflow", "serve", "-c", "config"]
    stack.enter_context(running(serve, GATEWAY % (gateway, upstream), gateway))
    os.sched_setaffinity(0, other_cores)
    stack.enter_context(running(nginx, NGINX % (UPSTREAM % (upstream, ANSWER)), upstream))
    key = httpx.post(
        f"http://127.0.0.1:{gateway}/admin/keys",
        json={"team": "a", "rpm": 10**9, "tpm": 10**12, "max_inflight": 1000},
        headers={"Authorization": f"Bearer {MASTER_KEY}"},
        trust_env=False,
    ).json()["key"]
    return {"direct": Client(upstream, key), "nginx": Client(proxy, key), "llmflow": Client(gateway, key)}


def measure(targets: dict[str, Client], requests: int, order: random.Random) -> dict[str, list[float]]:
    """Each target's percentiles. The targets take turns in a shuffled order, so drift hits all alike."""
    names = list(targets)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(requests):
        order.shuffle(names)
        for name in names:
            samples[name].append(targets[name].microseconds())
    return {name: statistics.quantiles(times, n=100) for name, times in samples.items()}


def spread(values: list[float], digits: int = 0) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def report(rounds: list[dict[str, list[float]]]) -> None:
    def added(name: str, percentile: int) -> list[float]:
        return [each[name][percentile - 1] - each["direct"][percentile - 1] for each in rounds]

    print("| Target | p50, µs | added p50, µs | added p99, µs | added p50 over nginx's |")
    print("|---|---|---|---|---|")
    for name in rounds[0]:
        cells = [name, spread([each[name][49] for each in rounds]), "", "", ""]
        if name != "direct":
            ratios = [own / floor for own, floor in zip(added(name, 50), added("nginx", 50), strict=True)]
            cells[2:] = spread(added(name, 50)), spread(added(name, 99)), spread(ratios, 2)
        print("|", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=10_000, help="to each target, each round")
    options = parser.parse_args()
    nginx = subprocess.run(["nginx", "-v"], capture_output=True, text=True, check=True).stderr.split()[-1]
    cores = os.sched_getaffinity(0)
    print(f"llmflow-gateway {__version__}, {nginx}, Python {platform.python_version()}, {len(cores)} cores")
    print(f"1 KB requests; median (range) of {options.rounds} rounds of {options.requests}")
    placements = {"All processes share the cores": (cores, cores)}
    if len(cores) > 1:
        placements = {"The proxy has a core of its own": ({max(cores)}, {min(cores)})} | placements
    for title, placement in placements.items():
        order = random.Random(0)
        with ExitStack() as stack:
            targets = start_targets(stack, *placement)
            measure(targets, 1000, order)  # warm-up
            rounds = [measure(targets, options.requests, order) for _ in range(options.rounds)]
        print(f"\n{title}:\n")
        report(rounds)


if __name__ == "__main__":
    main()
