"""Reads an engine's load from vLLM's `/metrics`."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

FULL_CACHE = 0.9  # from this `kv_usage` on, sequences may be waiting for KV cache and not for a slot

_SAMPLE = re.compile(
    rb"\n(vllm:num_requests_running|vllm:num_requests_waiting|vllm:kv_cache_usage_perc"
    rb"|vllm:gpu_cache_usage_perc|vllm:num_preemptions_total|llmflow_vllm_active"
    rb'|vllm:num_requests_waiting_by_reason(?=.*[{,]reason="deferred"))(?:\{.*\})? (\S+)'
)
_KV_TOKENS = re.compile(rb'kv_cache_size_tokens="(\d{1,15})"')


class Gauges(NamedTuple):
    """One reading of an engine's load. `running`, `waiting` and `deferred` count sequences."""

    running: int = 0
    waiting: int = 0  # for capacity
    kv_usage: float = 0.0  # from 0 to 1
    kv_tokens: int = 0  # the size of the KV cache, or 0 if vLLM does not give it
    preemptions: int = 0
    plugin: bool = False  # the engine runs our plug-in, and so preempts borrowers by itself
    deferred: int = 0  # waiting for something else, such as a LoRA adapter, a grammar or a KV transfer


def read_gauges(text: bytes | bytearray) -> Gauges | None:
    """Sum the gauges of all the ranks in `text`. Return None if these are not vLLM's metrics."""
    samples: defaultdict[bytes, list[float]] = defaultdict(list)
    for name, number in _SAMPLE.findall(b"\n" + text):
        try:
            value = float(number)
        except ValueError:
            return None
        if not 0 <= value < 1e15:
            return None
        samples[name].append(value)
    running, waiting = samples[b"vllm:num_requests_running"], samples[b"vllm:num_requests_waiting"]
    # With several API servers, an older prometheus_client leaves out a gauge until vLLM first sets it.
    if not (running and waiting) and b"vllm:cache_config_info" not in text:
        return None
    deferred = round(sum(samples[b"vllm:num_requests_waiting_by_reason"]))
    usages = samples[b"vllm:kv_cache_usage_perc"] or samples[b"vllm:gpu_cache_usage_perc"] or [0.0]
    return Gauges(
        running=round(sum(running)),
        waiting=max(0, round(sum(waiting)) - deferred),
        kv_usage=min(1.0, math.fsum(usages) / len(usages)),
        kv_tokens=sum(map(int, _KV_TOKENS.findall(text))),
        preemptions=round(sum(samples[b"vllm:num_preemptions_total"])),
        plugin=any(samples[b"llmflow_vllm_active"]),
        deferred=deferred,
    )
