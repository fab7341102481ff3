"""Learns how many sequences to send to one engine at a time.

A pool's capacity is what its engines always sustain. With short prompts an engine runs far more, and none of
that should idle. But a request in vLLM's waiting queue can no longer be reordered, so that queue should be
just long enough to fill each slot as it frees. Each reading of the gauges therefore sets:

    admitted = sequences in flight - the waiting gauge
    limit    = admitted + max(2, sequences that end in 100 ms) + min(2 * growth of admitted, admitted / 4)

The last term probes upwards while the engine still takes more. The limit is never lowered while nothing
waits, because an engine that is not full says nothing about its size. Growth is measured from the highest
`admitted` since sequences last waited, so filling up again after a lull does not count.

Example: an engine with 40 slots starts with 16 sequences, and nothing ends. The limit goes to 22, 29.5, 39.5
and 52. At that point 12 sequences wait and `admitted` stays at 40, so the limit settles at 42. The surplus
borrowers are called back into the gateway's queue (see `reclaim.py`).

`Engine` keeps the limit between the engine's share of the capacity and its `max_inflight`. Guaranteed
requests and retries ignore the limit.
"""

import math
from collections import deque

from llmflow.scheduler.gauges import Gauges

MIN_QUEUE = 2  # sequences
QUEUE_SECONDS = 0.1  # vLLM's waiting queue should hold what ends in this time, a few steps of the engine
PLATEAU_SECONDS = 3.0  # a level that lasts this long, with sequences waiting, is not just one long prefill

COOLDOWN_SECONDS = 60.0
KEEP_SLOT_SECONDS = 1.0
# With an empty waiting queue a slot idles for a step between two requests. That costs under 1 % only if
# requests last at least this long.
MIN_REQUEST_SECONDS = 4.0
MIN_ENDS_PER_SECOND = 2  # on a small engine, a lower rate cannot be told from chance


class ConcurrencyLimit:
    """One engine's learnt limit, and the readings behind it. All counts are sequences."""

    def __init__(self) -> None:
        self.limit = 0.0  # until its gauges are read, an engine gets only its share of the capacity
        self.gauges: Gauges | None = None  # the latest reading
        self.read_at = -math.inf
        self.peak = 0  # the most seen running
        self.ended = 0  # since the last reading
        self.ends_per_second = 0.0
        self._admitted = 0.0
        self._plateau_since = 0.0

    @property
    def target_queue(self) -> float:
        """How many sequences should wait in the engine."""
        return max(MIN_QUEUE, self.ends_per_second * QUEUE_SECONDS)

    def learn(self, gauges: Gauges, in_flight: int, now: float) -> None:
        elapsed = now - self.read_at
        if elapsed > 0:
            weight = -math.expm1(-elapsed)  # an average over about a second
            self.ends_per_second += weight * (self.ended / elapsed - self.ends_per_second)
        admitted = max(0, in_flight - gauges.waiting)
        growth = min(2 * max(0, admitted - self._admitted), admitted / 4)
        limit = admitted + self.target_queue + growth
        if gauges.waiting or self.gauges is None:
            self.limit, self._admitted = limit, admitted
        else:
            self.limit, self._admitted = max(self.limit, limit), max(self._admitted, admitted)
        if gauges.running > self.peak or not gauges.waiting:
            self._plateau_since = now
        self.peak = max(self.peak, gauges.running)
        self.gauges, self.read_at, self.ended = gauges, now, 0

    def cap(self, sequences: float) -> None:
        """Lower the limit to this many sequences, and measure growth from there."""
        self.limit, self._admitted = min(self.limit, sequences), min(self._admitted, sequences)

    def out_of_slots(self, *, past_capacity: bool) -> bool:
        """Whether sequences wait because the running batch is full.

        vLLM does not publish `--max-num-seqs`, so `peak` stands in for it. The peak is trusted at once if the
        engine runs its whole share of the capacity, and otherwise only after `PLATEAU_SECONDS`.
        """
        gauges = self.gauges
        if gauges is None or not gauges.waiting or not gauges.running:
            return False
        # The gauge leaves out the sequences that ended in the engine's last step.
        near_peak = gauges.running + self.ends_per_second * QUEUE_SECONDS + self.peak // 32 >= self.peak
        return near_peak and (past_capacity or self.read_at - self._plateau_since >= PLATEAU_SECONDS)


class ReclaimCooldown:
    """Avoids lending a slot again just after it was reclaimed.

    A client often asks again as soon as it is answered. Its slot would have gone to the head of vLLM's
    waiting queue by then, so every request of that client would cost a reclaim. For a minute after a reclaim
    the engine is therefore sent no more than it has slots, and a slot that a guaranteed request frees is kept
    for a second. Keeping slots for longer would only turn lost work into idle time.
    """

    def __init__(self) -> None:
        self.slots = 0  # the engine's slots during a cooldown, and otherwise 0
        self.kept: deque[float] = deque()  # for each slot that is kept, until when
        self._until = 0.0

    def begin(self, slots: int, now: float) -> None:
        self.slots, self._until = slots, now + COOLDOWN_SECONDS

    def keep_slots(self, count: int, now: float) -> None:
        self.kept.extend([now + KEEP_SLOT_SECONDS] * min(count, self.slots))

    def use_kept_slots(self, count: int) -> None:
        for _ in range(min(count, len(self.kept))):
            self.kept.popleft()

    def expire(self, ends_per_second: float, now: float) -> None:
        """End the cooldown on time, or early if requests are so short that it costs throughput."""
        if now >= self._until or ends_per_second > max(MIN_ENDS_PER_SECOND, self.slots / MIN_REQUEST_SECONDS):
            self.slots = 0
        while self.kept and (self.kept[0] <= now or not self.slots):
            self.kept.popleft()
