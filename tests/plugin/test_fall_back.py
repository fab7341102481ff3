"""The plug-in on a vLLM that it cannot work with. tests/vllm has it on the real one."""

import sys
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from prometheus_client import REGISTRY

from llmflow_vllm import Scheduler, gauge, internals


@dataclass
class Stats:
    num_kv_fetch_reqs_by_stage: dict = field(default_factory=dict)


class Stranger:
    """A scheduler with vLLM's public methods and nothing else."""

    def __init__(self, vllm_config):
        self.scheduler_config = vllm_config.scheduler_config

    def schedule(self, throttle_prefills=False):
        return "stock", throttle_prefills

    def make_stats(self):
        return Stats()


class Familiar(Stranger):
    """Has every name that the plug-in looks for, and an owner waiting behind a request of an unknown kind."""

    connector = ec_connector = None
    _pause_state = SimpleNamespace(name="UNPAUSED")
    running = (SimpleNamespace(priority=10),)
    waiting = SimpleNamespace(peek_request=lambda: SimpleNamespace(priority=0))

    def __getattr__(self, name):
        return MagicMock()


class Changed(Familiar):
    def _preempt_request(self, request, timestamp, reason):
        pytest.fail("it was called")


class Connected(Familiar):
    connector = object()


def start(base, policy="priority", **config):
    scheduling = SimpleNamespace(
        policy=policy,
        enable_chunked_prefill=True,
        long_prefill_token_threshold=0,
        get_scheduler_cls=lambda: base,
    )
    return Scheduler(vllm_config=SimpleNamespace(scheduler_config=scheduling, **config))


@pytest.fixture
def reported(monkeypatch):
    """Passes a scheduler's statistics to a stand-in for vLLM's loggers, and reads the gauge."""

    class StatLoggerManager:
        def record(self, scheduler_stats, engine_idx):
            return scheduler_stats

    monkeypatch.setitem(
        sys.modules, "vllm.v1.metrics.loggers", MagicMock(StatLoggerManager=StatLoggerManager)
    )
    gauge.install()

    def reported(scheduler):
        assert StatLoggerManager().record(scheduler_stats=scheduler.make_stats(), engine_idx=3) == Stats()
        return REGISTRY.get_sample_value("llmflow_vllm_active", {"engine": "3"})

    return reported


@pytest.mark.parametrize(
    ("base", "policy", "reason"),
    [
        (Stranger, "priority", "does not recognise this vLLM"),
        (Changed, "priority", "has changed _preempt_request"),
        (Familiar, "fcfs", "needs --scheduling-policy priority"),
        (Connected, "priority", "connector"),
    ],
)
def test_it_says_why_at_the_start_and_stands_aside(base, policy, reason, reported, caplog, monkeypatch):
    monkeypatch.setattr(internals, "contested", lambda _: pytest.fail("it looked for owners"))
    scheduler = start(base, policy)

    assert reason in caplog.text
    assert scheduler.schedule(True) == ("stock", True)
    assert reported(scheduler) == 0


def test_a_surprise_while_running_is_logged_once_and_turns_the_gauge_off(reported, caplog):
    scheduler = start(Familiar)
    assert reported(scheduler) == 1

    assert [scheduler.schedule() for _ in range(2)] == [("stock", False)] * 2

    assert caplog.text.count("is inactive") == 1
    assert reported(scheduler) == 0


def test_a_diffusion_model_is_refused():
    with pytest.raises(ValueError, match="leave out --scheduler-cls"):
        start(Familiar, diffusion_config=object())


def test_unknown_loggers_do_not_stop_vllm_from_starting(caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.v1.metrics.loggers", SimpleNamespace())
    gauge.install()
    assert "cannot export llmflow_vllm_active" in caplog.text
