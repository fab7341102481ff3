"""Estimates which of an engine's sequences run, and which wait in vLLM's waiting queue.

Reclaim has to know who waits and who runs. vLLM publishes only the two totals, and a request that is not
streamed shows nothing until it ends. So this module imitates vLLM's scheduler:

- A new request runs if nothing waits and the engine is below the level at which it was last seen full.
  Otherwise the request waits, ordered by priority and then by age.
- A freed slot goes to the head of the waiting queue.
- A stream's first output proves that the stream runs.

Each reading of the gauges then corrects the totals. If fewer sequences wait than estimated, the head of the
queue has started. If more wait, the youngest "running" sequences never started, or, when the KV cache is
nearly full, the sequences with the worst priority were preempted. Sequences that are in neither gauge have
finished ahead of the rest of their request.

A reading can fall between the arrival of some requests and the step that starts them. The engine then seems
full at too low a level. If the next reading finds it back at its known peak, with KV cache to spare, its
other slots were free all along. They are taken to have gone to the earliest requests, whatever their
priority. That guess is wrong if long prompts filled the engine's steps and so kept it below its peak. A
borrower is then closed needlessly, usually before it has done any work. The opposite mistake would leave a
guaranteed request waiting.

Requests that are sent together can reach vLLM in any order. A request that seems to run may then wait, while
another has its slot, and the totals still agree. The only sign is a stream that shows no output when it
should have started.

Example: an engine with four slots has never been seen full. The gateway sends it the borrowing requests b1 to
b5, and assumes all five run. A reading says 4 running and 1 waiting, so b5 moves to the waiting queue,
and `slots` becomes 4. The guaranteed request g arrives, and waits ahead of b5. When b1 ends, g is taken to
have started, without another reading.

All counts are sequences. A request has one sequence for each prompt, times `n`. vLLM starts them one by one,
so a request can run and wait at the same time.
"""

import heapq
import math
from bisect import insort
from itertools import takewhile
from operator import attrgetter
from typing import Any, Generic, TypeVar

from msgspec import Struct

from llmflow.scheduler.fairshare import BACKGROUND, BORROWING
from llmflow.scheduler.gauges import FULL_CACHE, Gauges
from llmflow.scheduler.reservations import Reservation

LAG_SECONDS = 0.015  # roughly how late the gateway learns of a freed slot: less than one step of the engine
RACE_SECONDS = 0.25  # the longest time from taking seats to reaching the engine, on a busy machine
DOUBT_SECONDS = 1.0  # a sequence that has been estimated to run this long has surely started
# A stream that runs should show output within this time, plus the time that recent prompts take at this rate.
SILENT_SECONDS = 0.4  # several steps of an engine; under 0.5 s, so that the second reading notices
SLOW_PROMPT_TOKENS_PER_SECOND = 1000

_vllm_order = attrgetter("priority", "order")


class EngineRequest(Struct, eq=False, kw_only=True):
    """A request at an engine, as the estimate sees it."""

    job: Any  # a `Job`; that class refers to engines, and so cannot be imported here
    reservation: Reservation
    sequences: int
    seats: int
    priority: int
    order: int  # counts up with each dispatch
    sent_at: float
    guaranteed: bool
    remote: bool  # another replica sent the request
    streaming: bool = False  # the client has been sent some of the answer
    first_output_at: float = math.inf

    # The estimate itself
    waiting_sequences: int = 0
    finished_sequences: int = 0
    waiting_in_engine: bool = False  # all of the sequences wait
    running_since: float = 0.0
    preempted: bool = False  # vLLM has put sequences back into its waiting queue
    may_have_run: bool = False  # even if the request waits now, closing it could lose work
    doubted: bool = False  # the stream has been taken to wait because it was silent

    @property
    def running(self) -> int:
        return self.sequences - self.waiting_sequences - self.finished_sequences

    @property
    def running_seats(self) -> int:
        return self.running * self.seats // self.sequences

    @property
    def prefill_seconds(self) -> float:
        """How long a slow engine needs for the prompt."""
        return float(self.job.prompt_tokens / SLOW_PROMPT_TOKENS_PER_SECOND)

    @property
    def prefilled_by(self) -> float:
        """The latest moment at which the prompt is finished, if the request runs."""
        return min(self.first_output_at, self.running_since + self.prefill_seconds)


def _presumed_arrival(request: EngineRequest) -> float:
    """Return a time that sorts requests in the order in which they probably reached the engine.

    Another replica's request is taken to have won any race with a guaranteed request, as in `overtake`.
    """
    return request.sent_at - (RACE_SECONDS if request.remote and not request.guaranteed else 0.0)


R = TypeVar("R", bound=EngineRequest)


class EngineQueueEstimate(Generic[R]):
    """The estimated running batch and waiting queue of one engine."""

    def __init__(self) -> None:
        self.running: dict[R, None] = {}  # the youngest last
        self.waiting: list[R] = []  # in vLLM's order
        self.sequences = 0  # running or waiting
        self.waiting_sequences = 0
        self.background_sequences = 0  # the part of `sequences` that belongs to background jobs
        self.slots = math.inf  # how many sequences the engine ran when it was last full
        self.closed_for_slots = 0  # running sequences closed to free their slots, since the last reading
        self._finished_sequences = 0  # of requests that have not ended yet
        self._sent = 0  # sequences since the last reading
        self._preemptions = 0  # vLLM's counter at the last reading

    @property
    def has_free_slot(self) -> bool:
        """Whether a request that is sent now would start at once."""
        return not self.waiting and self.sequences < self.slots

    @property
    def has_long_request(self) -> bool:
        """Whether some request has more than one sequence waiting."""
        return self.waiting_sequences > len(self.waiting)

    def add(self, request: R, now: float) -> None:
        if not self.waiting and self.sequences + request.sequences <= self.slots:
            self.running[request] = None
            request.running_since = now
            self.sequences += request.sequences
        else:
            free_slots = int(self.slots) - self.sequences if self.has_free_slot else 0
            self.sequences += request.sequences
            self._count_waiting(request, request.sequences)
            if free_slots:
                self.start(request, free_slots, now)
        self._sent += request.sequences
        if request.priority >= BACKGROUND:
            self.background_sequences += request.sequences

    def remove(self, request: R, now: float) -> None:
        """Take a request out, and give its slots to the head of the waiting queue."""
        if request.finished_sequences:
            self._count_finished(request, -request.finished_sequences)
        if request.waiting_sequences:
            self._count_waiting(request, -request.waiting_sequences)
        self.running.pop(request, None)
        self.sequences -= request.sequences
        if request.priority >= BACKGROUND:
            self.background_sequences -= request.sequences
        if self.waiting:
            self._shorten(self.sequences - self.slots, now)

    def start(self, request: R, count: int, now: float) -> None:
        """Mark `count` of the request's waiting sequences as running."""
        if request.waiting_in_engine:
            self.running[request] = None
            if not request.preempted:
                request.running_since = now
        self._count_waiting(request, -count)

    def overtake(self, request: R, since: float, now: float) -> None:
        """Assume that another replica's `request` got in before our guaranteed requests sent after `since`.

        Its waiting sequences count as running, and as many of theirs as waiting.
        """
        for other in list(takewhile(lambda each: each.running_since >= since, reversed(self.running))):
            doubtful = other.guaranteed and other.sent_at >= since and not (other.streaming or other.remote)
            if doubtful and (count := min(other.running, request.waiting_sequences)):
                self._count_waiting(other, count)
                self.start(request, count, now)

    def correct(self, gauges: Gauges, ended: int, peak: int, now: float, *, preempts: bool) -> None:
        """Make the estimate agree with a reading.

        `ended` counts the sequences that ended since the last reading. `peak` is the most that the engine ran
        in earlier readings. `preempts` says that the engine preempts borrowers for priorities 0 and 1.
        """
        preemptions, self._preemptions = gauges.preemptions - self._preemptions, gauges.preemptions
        sent, self._sent = self._sent, 0
        freed, self.closed_for_slots = ended + self.closed_for_slots, 0
        self._reset_finished()
        if gauges.waiting:
            # A sequence that was sent during the engine's last step is in neither gauge, and has not started.
            most = min(self.sequences - gauges.running, gauges.waiting + sent)
            # But the slots that were freed in that step have been filled since.
            least = min(most, max(most - freed, self.sequences - max(peak, gauges.running)))
            may_lack_only_slots = not preempts and gauges.kv_usage < FULL_CACHE
            if preempts:
                self._preempt(sum(r.waiting_sequences for r in self.waiting if r.priority <= 1), BORROWING)
            elif may_lack_only_slots and peak - freed <= gauges.running <= peak:
                self._start_earliest(min(gauges.running - self.slots, self.waiting_sequences - most), now)
            self._shorten(most, now)
            self._lengthen(least, gauges, preemptions, now, sure=not freed)
            if may_lack_only_slots:
                self._doubt_silent_streams(now)
        else:
            self._shorten(0, now)
        self._find_finished(
            self.sequences - gauges.running - max(self.waiting_sequences, gauges.waiting + sent)
        )
        if gauges.waiting:
            self.slots = max(1, self.sequences - self.waiting_sequences)
        else:
            self.slots = max(self.slots, gauges.running)

    def assume_all_running(self, now: float) -> None:
        """Drop the estimate, for an engine that publishes no gauges."""
        self.slots = math.inf
        self._reset_finished()
        self._shorten(0, now)

    def _shorten(self, length: float, now: float) -> None:
        """Start sequences from the head of the waiting queue, until at most `length` wait."""
        while self.waiting_sequences > max(0, length):
            # The engine filled the slot before the gateway knew it was free, so not with a brand-new request.
            request = next((r for r in self.waiting if r.sent_at <= now - LAG_SECONDS), self.waiting[0])
            self.start(request, int(min(request.waiting_sequences, self.waiting_sequences - length)), now)

    def _start_earliest(self, count: float, now: float) -> None:
        """Start `count` sequences in the order of their arrival, in slots that were free all along."""
        if count <= 0:
            return
        for request in sorted(self.waiting, key=_presumed_arrival):
            if started := int(min(count, request.waiting_sequences)):
                self.start(request, started, now)
                count -= started

    def _lengthen(self, length: int, gauges: Gauges, preemptions: int, now: float, *, sure: bool) -> None:
        """Move sequences back until `length` wait: first the youngest, then those that vLLM would preempt."""
        # vLLM counts a preemption only when its victim resumes, so preemption is inferred from a full cache.
        cache_full = gauges.kv_usage > gauges.running / (gauges.running + 2)
        since = now - DOUBT_SECONDS if cache_full else -math.inf
        for request in list(reversed(self.running)) if self.waiting_sequences < length else ():
            proven_running = request.streaming and not request.preempted  # at least one sequence
            count = min(length - self.waiting_sequences, request.running - proven_running)
            if count > 0 and (request.preempted or request.running_since >= since):
                request.may_have_run |= cache_full or not sure
                self._count_waiting(request, count)
        if cache_full:
            self._preempt(length - self.waiting_sequences, 0)
            self._swap_borrowers(preemptions, now)

    def _doubt_silent_streams(self, now: float) -> None:
        """Count a guaranteed stream as waiting again if its first output is overdue.

        Another request that seems to wait may have the stream's slot, and now counts as running.
        Output can be late for other reasons, so a stream is counted as waiting in this way only once.
        """
        others = [r for r in self.waiting if not (r.guaranteed or r.preempted)]
        silent = [r for r in self.running if others and r.guaranteed and r.job.stream and not r.streaming]
        if not silent:
            return
        since = min(r.running_since for r in silent)
        unfinished = (r for r in self.running if not r.streaming and r.prefilled_by >= since)
        due = now - SILENT_SECONDS - sum(r.prefill_seconds for r in unfinished)
        suspects = (r for r in silent if r.sent_at < r.running_since <= due and not r.doubted)
        overdue = [r for r in suspects if self._earlier_streams_prefilled_by(r) <= due]
        for stream, other in zip(overdue, others, strict=False):
            stream.doubted = stream.may_have_run = True
            self._count_waiting(stream, 1)
            self.start(other, 1, now)

    def _earlier_streams_prefilled_by(self, stream: R) -> float:
        """Return when the engine finished the prompts of the earlier streams that now show output."""
        earlier = (r for r in self.running if r.streaming and r.running_since <= stream.running_since)
        return max((r.prefilled_by for r in earlier), default=-math.inf)

    def _swap_borrowers(self, preemptions: int, now: float) -> None:
        """Preempting and admitting in turn keeps the totals, but leaves the best priorities running."""
        best = [request for request in self.waiting if request.priority >= BORROWING][: max(0, preemptions)]
        for waiting, running in zip(best, self._worst_running(len(best)), strict=False):
            if _vllm_order(waiting) < _vllm_order(running):
                self._count_preempted(running, 1)
                self.start(waiting, 1, now)

    def _preempt(self, count: int, from_priority: int) -> None:
        length = self.waiting_sequences + count
        for request in self._worst_running(count):
            if request.priority >= from_priority and self.waiting_sequences < length:
                self._count_preempted(request, min(request.running, length - self.waiting_sequences))

    def _worst_running(self, count: int) -> list[R]:
        return heapq.nlargest(count, self.running, key=_vllm_order) if count > 0 else []

    def _count_preempted(self, request: R, count: int) -> None:
        request.preempted = request.may_have_run = True
        self._count_waiting(request, count)

    def _count_waiting(self, request: R, count: int) -> None:
        """Move `count` of the request's sequences into the waiting queue, or out of it if negative."""
        if not request.waiting_sequences:
            insort(self.waiting, request, key=_vllm_order)
        request.waiting_sequences += count
        if not request.waiting_sequences:
            self.waiting.remove(request)
        request.waiting_in_engine = request.waiting_sequences == request.sequences
        if request.waiting_in_engine:
            self.running.pop(request, None)
        self.waiting_sequences += count
        request.reservation.count_not_running(count * request.seats // request.sequences)

    def _find_finished(self, unseen: int) -> None:
        """Attribute the sequences that are in neither gauge to the oldest requests that have several."""
        for request in self.running if unseen > 0 else ():
            if (count := min(unseen - self._finished_sequences, request.running - 1)) > 0:
                self._count_finished(request, count)

    def _reset_finished(self) -> None:
        for request in self.running if self._finished_sequences else ():
            if request.finished_sequences:
                self._count_finished(request, -request.finished_sequences)

    def _count_finished(self, request: R, count: int) -> None:
        request.finished_sequences += count
        self._finished_sequences += count
        self.sequences -= count
        if request.priority >= BACKGROUND:
            self.background_sequences -= count
        request.reservation.count_not_running(count * request.seats // request.sequences)
