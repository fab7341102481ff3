"""Whether to give up on the requests at an engine. A stopped or frozen vLLM leaves their connections open."""

import math

from llmflow.config.settings import HealthSettings


class Pulse:
    """A failed probe alone proves nothing: an overloaded engine fails them, and goes on producing."""

    def __init__(self) -> None:
        self.beating = False  # set by any byte of any answer, and cleared at each probe
        self.stalled_until = -math.inf  # its probes are not believed until then
        self._progress: object = None
        self._quiet_since = self._failing_since = math.inf

    def read(self, progress: object) -> None:
        """Figures that change whenever the engine takes a step, or None if it gave none."""
        if progress is not None and self._progress is not None and progress != self._progress:
            self.beating = True
        self._progress = progress

    def probed(self, settings: HealthSettings, now: float, *, well: bool, busy: bool) -> str | None:
        """Why its requests are lost, if they are."""
        self._quiet_since = now if self.beating or not busy else min(self._quiet_since, now)
        self._failing_since = math.inf if well else min(self._failing_since, now)
        self.beating = False
        if now - max(self._quiet_since, self._failing_since) >= settings.dead_after:
            return "it has failed its probes and sent nothing for dead_after"
        # vLLM's /health passes while its engine is stuck.
        if self._progress is not None and now - self._quiet_since >= settings.stall_after:
            self.stalled_until = now + settings.cooldown
            return "it has made no progress for stall_after"
        return None
