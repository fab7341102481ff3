"""Decides when a server's metrics are read, and what a reading tells each of its ranks. No I/O.

One reading serves all the data-parallel ranks of a server. vLLM builds the page in the process that also
relays its answers, and the work grows with the square of the ranks: about 11 ms for one rank, 126 ms for 8,
and 4 s for 32. So after each reading the server is left alone for three times what a reading costs, or for
only as long as a reading costs while a guaranteed request needs a borrower closed.

A reading that fails changes nothing. Each rank keeps the concurrency limit that was learnt, or at first its
share of the capacity, because lifting the limit would empty the gateway's queue into a struggling engine.
The limit is lifted only for a server that answers without metrics, and has shown none since it started.
"""

import math
from collections import deque
from weakref import WeakKeyDictionary

from llmflow.gateway.engines.metrics import EngineMetrics
from llmflow.gateway.engines.version import EngineVersion
from llmflow.scheduler.engine import Dispatch, Engine
from llmflow.scheduler.estimator import RACE_SECONDS
from llmflow.scheduler.gauges import Gauges
from llmflow.scheduler.scheduler import TICK_SECONDS

PAUSE_FACTOR, URGENT_PAUSE_FACTOR = 3, 1  # times the cost of a reading
MAX_PAUSE_SECONDS = 10.0
NEARLY_FULL = 0.9  # of the KV cache, or of the slots


class Readings:
    """What is known of one server from its `/metrics` and its `/version`. `engine` is its first rank."""

    def __init__(self, engine: Engine) -> None:
        self.latest: EngineMetrics | None = None
        self.read_at = -math.inf  # of `latest`
        self.problem: str | None = None  # of the last try; it continues a sentence about the engine
        self.absent = False  # the server has no metrics, and therefore no learnt limit
        self.version: EngineVersion | None = None
        self._engine = engine
        self._had_metrics = False  # since the server started
        self._tried_at = -math.inf
        self._durations: deque[float] = deque(maxlen=3)
        self._slots: WeakKeyDictionary[Engine, int] = WeakKeyDictionary()  # of ranks that were seen full

    @property
    def cost(self) -> float:
        """The seconds that a reading takes. The least of the last few is used, to ignore a single delay."""
        return min(self._durations, default=0.0)

    @property
    def plugin(self) -> bool | None:
        """Whether the plug-in is active, or None if the server shows no sign of the plug-in."""
        if self.latest is not None and self.latest.plugin_gauge is not None:
            return self.latest.plugin_gauge
        return None if self.version is None else self.version.plugin

    @property
    def urgent(self) -> bool:
        """Whether a guaranteed request waits at the server, and may need a borrower closed."""
        ranks = self._engine.ranks
        return not self.plugin and any(each.guaranteed for rank in ranks for each in rank.queue.waiting)

    def allowed(self, now: float) -> bool:
        """Whether the server has been left alone for long enough to be read again."""
        pause = self.cost * (URGENT_PAUSE_FACTOR if self.urgent else PAUSE_FACTOR)
        return now >= self._tried_at + min(pause, MAX_PAUSE_SECONDS)

    def record(self, metrics: EngineMetrics, asked_at: float, now: float) -> None:
        """Give each rank its gauges. The server must already have as many ranks as the reading."""
        self._tried(None, asked_at, now)
        self.latest, self.read_at, self.absent, self._had_metrics = metrics, now, False, True
        # A retired server keeps its ranks, whatever its metrics say.
        for rank, gauges in zip(self._engine.ranks, metrics.by_rank, strict=False):
            deferred = 0 if self._is_full(rank, gauges) else gauges.deferred
            waiting = max(_unseen(rank, gauges, asked_at), gauges.waiting + gauges.deferred - deferred)
            plugin = gauges.plugin or bool(self.plugin)  # A rank shows no gauge before its first request.
            rank.observe(gauges._replace(waiting=waiting, deferred=deferred, plugin=plugin), now)
            if gauges.deferred > (enough := max(gauges.running, rank.capacity_share)):
                # Deferred requests count as admitted, and must not keep raising the limit.
                rank.concurrency.cap(gauges.running + enough)

    def record_failure(self, problem: str, asked_at: float, now: float, *, no_metrics: bool) -> None:
        """Note a failed reading. `no_metrics` says that the server answered, but without vLLM's gauges."""
        self._tried(problem, asked_at, now)
        # A proxy in front of a vLLM that is down may answer 404 to everything.
        if no_metrics and not self._had_metrics and (self.latest is None or self._engine.health.working(now)):
            self.latest, self.absent = None, True
            for rank in self._engine.ranks:
                rank.observe(None, now)

    def record_restart(self) -> None:
        """Expect that the server may have been started with other options."""
        self._had_metrics = False
        self._durations.clear()
        self._slots.clear()

    def _tried(self, problem: str | None, asked_at: float, now: float) -> None:
        self.problem, self._tried_at = problem, now
        self._durations.append(now - asked_at)

    def _is_full(self, rank: Engine, gauges: Gauges) -> bool:
        """Whether the rank's deferred sequences are waiting for capacity too.

        vLLM defers a request that needs a LoRA adapter, a grammar or a KV transfer, and closing a borrower
        would not start such a request. But a full engine does not look at its waiting queue, so a request
        whose grammar is long ready still counts as deferred there. Fullness therefore needs other evidence.
        """
        running, peak = gauges.running, rank.concurrency.peak
        backed_up = gauges.deferred >= running >= max(rank.capacity_share, peak * NEARLY_FULL)
        if gauges.waiting or gauges.kv_usage >= NEARLY_FULL or backed_up:
            if running >= peak:
                self._slots[rank] = running
            return True
        return self._slots.get(rank) == peak and peak * NEARLY_FULL <= running <= peak


def _unseen(rank: Engine, gauges: Gauges, asked_at: float) -> int:
    """Count the sequences that are estimated to wait, and that the page may lack.

    The page shows the moment at which it was asked for, so it lacks what has been sent since. A burst of
    guaranteed requests can also still be on its way to a full engine. If that burst counted as admitted, it
    would raise the concurrency limit by its size, and the engine's waiting queue would fill with borrowers.
    A request that is due a reclaim before the next reading is left out, so the guess seldom causes a reclaim.
    """
    still_full = gauges.running == rank.queue.slots

    def on_its_way(waiter: Dispatch) -> bool:
        recent = waiter.sent_at > asked_at - RACE_SECONDS and waiter.reclaim_at > asked_at + TICK_SECONDS
        return waiter.sent_at > asked_at or (still_full and waiter.guaranteed and recent)

    return sum(each.waiting_sequences for each in rank.queue.waiting if on_its_way(each))
