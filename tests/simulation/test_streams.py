"""Streaming borrowers on a stock vLLM, in the benchmark's cluster."""

import random
from dataclasses import replace

import pytest

from benchmarks.cases.simulated import CHAT, ENGINE, LONG, SEATS, Run, between
from benchmarks.cases.streams import SMALL_CACHE, owners_wait
from llmflow.simulation.comparison.workload import closed_loop, replay


@pytest.mark.parametrize(
    ("engine", "shape", "seconds"),
    [
        pytest.param({"slots": 80}, CHAT, 1, id="bound by slots"),
        pytest.param(
            {"slots": 256, "kv_blocks": 15_000}, between((4000, 4000), (20, 20)), 2, id="bound by KV"
        ),
    ],
)
@pytest.mark.parametrize("flags", [True, False])
def test_an_owner_fills_its_seats_at_once_only_with_the_flags(engine, shape, seconds, flags):
    run = Run("queue", replace(ENGINE, **engine), random.Random(1))
    gateway = run.gateway(flags=flags)
    closed_loop(gateway, 600, run.maker("A", LONG, stream=True))
    burst = [run.maker("B", shape)() for _ in range(SEATS["B"])]
    replay(gateway, [(40.1, request) for request in burst])
    gateway.timeline.run_until(40.1 + seconds)

    assert all(request.wait is not None for request in burst) is flags
    if flags:
        assert not any(request.closes or request.preemptions for request in burst)
        assert not any(request.closes for request in gateway.requests)


def test_borrowers_leave_enough_cache_for_a_burst_of_long_prompts_to_be_admitted():
    """With borrowers sent until the cache is 99 % full, this seed waits 2.9 s."""
    run = Run("queue", replace(ENGINE, slots=256), random.Random(7))

    assert owners_wait(run, shape=between((8000, 8000), (200, 200)), kv_blocks=SMALL_CACHE) < 2
