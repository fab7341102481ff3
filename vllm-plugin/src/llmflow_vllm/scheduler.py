"""The class that vLLM loads: its own scheduler, with a look at the waiting owners before each step."""

import copy
import logging
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from llmflow_vllm import gauge, internals
from llmflow_vllm.decision import choose_victims

log = logging.getLogger("vllm.llmflow")  # vLLM's handlers show only its own loggers

_INACTIVE = "llmflow_vllm is inactive, and vLLM schedules as it would without it: %s."


class Scheduler:
    """Makes a subclass of the scheduler that vLLM would have chosen, synchronous or asynchronous."""

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(vllm_config, "diffusion_config", None) is not None:
            # vLLM picks their scheduler only where none is named, so there is nothing to fall back on.
            raise ValueError("llmflow_vllm cannot schedule a diffusion model: leave out --scheduler-cls")
        stock = copy.copy(vllm_config.scheduler_config)
        stock.scheduler_cls = None
        base = stock.get_scheduler_cls()
        return type(f"Yielding{base.__name__}", (_Yielding, base), {})(vllm_config, *args, **kwargs)


class _Retry(NamedTuple):
    step: int = 0  # the first in which an owner may displace again
    delay: int = 1


class Preemptor:
    """Preempts for the owners of one scheduler, until it meets something that it does not understand."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._step = 0
        self._retries: WeakKeyDictionary[Any, _Retry] = WeakKeyDictionary()
        reason = internals.obstacle(scheduler)
        self.active = reason is None
        if self.active:
            log.info("llmflow_vllm is active, as %s: owners displace borrowers.", type(scheduler).__name__)
        else:
            log.warning(_INACTIVE, reason)

    def before_step(self) -> None:
        self._step += 1
        try:
            if self.active and internals.contested(self._scheduler):
                self._displace()
        except Exception:  # one that escaped would end the engine and every request in it
            self.active = False
            log.exception(_INACTIVE, "it does not recognise this vLLM")

    def _displace(self) -> None:
        scheduler = self._scheduler
        owners = (
            internals.owner(scheduler, request)
            for request in internals.ready_owners(scheduler)
            if self._retries.get(request, _Retry()).step <= self._step
        )
        chosen = choose_victims(internals.room(scheduler), internals.running(scheduler), owners)
        for owner, victims in chosen.items():
            for victim in victims:
                internals.preempt(scheduler, victim)
            # vLLM may pass an owner over for a reason that we cannot see, such as a full encoder cache. Its
            # victim then resumes, and without a growing delay would be preempted again in every step.
            request = scheduler.requests[owner]
            delay = self._retries.get(request, _Retry()).delay
            self._retries[request] = _Retry(self._step + delay, delay * 4)


class _Yielding:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.llmflow = Preemptor(self)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self.llmflow.before_step()
        return super().schedule(*args, **kwargs)  # type: ignore[misc]

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        stats = super().make_stats(*args, **kwargs)  # type: ignore[misc]
        gauge.mark(stats, self.llmflow.active)
        return stats
