"""Carries the scheduler's state to `llmflow_vllm_active` on /metrics, which another process serves.

The state rides as one more key in the statistics that vLLM sends with each step, and is taken out on arrival.
vLLM's `stat_logger_plugins` would be the usual place for that, but having one installed overrides
--disable-log-stats, even on a server that does not use our scheduler.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

log = logging.getLogger("vllm.llmflow")

NAME = "llmflow_vllm_active"

# A dictionary in SchedulerStats whose extra keys vLLM ignores. Its log tests the values, so the state is
# in the key and the value is 0.
_CARRIER = "num_kv_fetch_reqs_by_stage"
_KEYS = {True: "llmflow_vllm_active", False: "llmflow_vllm_inactive"}


def mark(stats: Any, active: bool) -> None:
    """In the engine's process."""
    if isinstance(carrier := getattr(stats, _CARRIER, None), dict):
        carrier[_KEYS[active]] = 0


def install() -> None:
    """vLLM calls this in each of its processes, with or without our scheduler, and perhaps more than once."""
    try:
        from vllm.v1.metrics.loggers import StatLoggerManager

        if not hasattr(StatLoggerManager.record, NAME):
            StatLoggerManager.record = _reporting(StatLoggerManager.record)
    except (ImportError, AttributeError) as error:
        log.warning("llmflow_vllm does not recognise this vLLM, and cannot export %s: %s", NAME, error)


def _reporting(record: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(record)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if isinstance(carrier := getattr(kwargs.get("scheduler_stats"), _CARRIER, None), dict):
            for active, key in _KEYS.items():
                if carrier.pop(key, None) is not None:
                    _gauge().labels(engine=kwargs.get("engine_idx") or 0).set(active)
        return record(*args, **kwargs)

    setattr(wrapper, NAME, True)
    return wrapper


@functools.cache
def _gauge() -> Any:
    """Made at the first report, so that a server without our scheduler has no such series."""
    from prometheus_client import Gauge  # vLLM's own dependency

    text = "1 if the scheduler preempts borrowers for waiting owners."
    return Gauge(NAME, text, ["engine"], multiprocess_mode="mostrecent")
