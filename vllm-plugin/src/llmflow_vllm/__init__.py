"""Lets owners displace borrowers in vLLM: `--scheduler-cls llmflow_vllm.Scheduler`."""

from llmflow_vllm.scheduler import Scheduler

__all__ = ["Scheduler"]
