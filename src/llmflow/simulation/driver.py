"""Steps an engine on a clock, and tells each sequence's listener of its progress."""

from collections.abc import Callable

from llmflow.clock import Clock, Timer
from llmflow.simulation.engine import Engine, Sequence


class Driver:
    """Holds one timer while a step is under way, and none while the engine is idle."""

    def __init__(self, engine: Engine, clock: Clock) -> None:
        self._engine = engine
        self._clock = clock
        self._listeners: dict[Sequence, Callable[[], object]] = {}
        self._timer: Timer | None = None

    def submit(self, listeners: dict[Sequence, Callable[[], object]]) -> None:
        for sequence in listeners:
            self._engine.add(sequence)
        self._listeners.update(listeners)
        if self._timer is None:
            self._begin_step()

    def withdraw(self, sequence: Sequence) -> None:
        if self._listeners.pop(sequence, None):
            self._engine.abort(sequence)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _begin_step(self) -> None:
        self._timer = self._clock.call_later(self._engine.begin_step(), self._end_step)

    def _end_step(self) -> None:
        step = self._engine.end_step()
        self._timer = None
        if self._engine.busy:
            self._begin_step()
        for sequence in step.advanced:
            self._listeners[sequence]()
        for sequence in step.finished:
            del self._listeners[sequence]
