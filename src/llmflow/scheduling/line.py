"""Which of an engine's requests we believe to run, and which to wait in its line.

vLLM tells neither, and a request that is not streamed shows nothing until it ends. So its scheduler is
followed here: a freed slot goes to the head of the line. Each reading of the gauges corrects the counts.
"""

import heapq
import math
from bisect import insort
from operator import attrgetter

from llmflow.scheduling.claim import Claim
from llmflow.scheduling.gauges import Gauges

NEWS_SECONDS = 0.015  # about how old news of an engine is: under one of its steps
DOUBT_SECONDS = 1.0  # after this, what we took for admitted surely was

_engine_order = attrgetter("priority", "turn")


class Line:
    """Counts are sequences."""

    def __init__(self) -> None:
        self.running: dict[Claim, None] = {}  # the youngest last
        self.waiting: list[Claim] = []  # in the engine's order
        self.sequences = 0  # of both
        self.lined = 0  # of those waiting
        self.limit = math.inf  # what it ran when it was last full
        self._sent = 0  # since the last reading
        self._preemptions = 0

    @property
    def vacant(self) -> bool:
        """Whether a request sent now would start at once."""
        return not self.waiting and self.sequences < self.limit

    def add(self, claim: Claim, now: float) -> None:
        if self.vacant:
            self.running[claim] = None
            claim.running_since = now
        else:
            self._join(claim)
        self.sequences += claim.sequences
        self._sent += claim.sequences

    def remove(self, claim: Claim, now: float) -> None:
        if claim.lined:
            self._leave(claim)
        else:
            del self.running[claim]
        self.sequences -= claim.sequences
        while self.waiting and self.sequences - self.lined < self.limit:
            self.admit(self._next_admitted(now), now)

    def admit(self, claim: Claim, now: float) -> None:
        self._leave(claim)
        self.running[claim] = None
        if not claim.preempted:
            claim.running_since = now

    def correct(self, gauges: Gauges, ended: int, peak: int, now: float) -> None:
        """`ended` since the last reading; `peak` is the most that it has been seen to run."""
        preemptions, self._preemptions = gauges.preemptions - self._preemptions, gauges.preemptions
        sent, self._sent = self._sent, 0
        if not gauges.waiting:
            self._shorten(0, now)
            self.limit = max(self.limit, gauges.running)
            return
        # What was sent during the engine's last step is in neither gauge, and has not started.
        most = min(self.sequences - gauges.running, gauges.waiting + sent)
        # But the slots of what ended in that step have been filled since.
        least = min(most, max(most - ended, self.sequences - peak))
        if gauges.plugin:
            self._preempt_borrowers(sum(claim.sequences for claim in self.waiting if claim.priority <= 1))
        self._shorten(most, now)
        # vLLM counts a preemption only when its victim resumes, so one is inferred from a full cache.
        if gauges.kv_usage < gauges.running / (gauges.running + 2) or not gauges.kv_usage:
            self._lengthen(least, -math.inf, sure=not ended)
        else:
            self._lengthen(least, now - DOUBT_SECONDS, sure=False)
            for claim in self._worst_running(least - self.lined):
                self._preempt(claim)
            self._churn(preemptions, now)
        self.limit = max(1, self.sequences - self.lined)

    def forget(self, now: float) -> None:
        self.limit = math.inf
        self._shorten(0, now)

    def _next_admitted(self, now: float) -> Claim:
        """The engine fills a slot before we hear that it is free, so not with what we have only just sent."""
        return next((claim for claim in self.waiting if claim.sent_at <= now - NEWS_SECONDS), self.waiting[0])

    def _shorten(self, length: int, now: float) -> None:
        while self.waiting and self.lined - (claim := self._next_admitted(now)).sequences >= length:
            self.admit(claim, now)

    def _lengthen(self, length: int, since: float, *, sure: bool) -> None:
        """With the youngest of those that we have taken for admitted `since` then."""
        missing, youngest = length - self.lined, []
        for claim in reversed(self.running):
            if missing * 2 <= claim.sequences:
                break
            if claim.preempted or (not claim.started and claim.running_since >= since):
                youngest.append(claim)
                missing -= claim.sequences
        for claim in youngest:
            claim.may_have_run |= not sure
            del self.running[claim]
            self._join(claim)

    def _churn(self, preemptions: int, now: float) -> None:
        """An engine that preempts and admits by turns comes to run its best borrowers, at a steady count."""
        best = [claim for claim in self.waiting if claim.borrowing][: max(0, preemptions)]
        for waiting, running in zip(best, self._worst_running(len(best)), strict=False):
            if _engine_order(waiting) < _engine_order(running):
                self._preempt(running)
                self.admit(waiting, now)

    def _preempt_borrowers(self, count: int) -> None:
        for claim in self._worst_running(count):
            if claim.borrowing:
                self._preempt(claim)

    def _worst_running(self, count: int) -> list[Claim]:
        return heapq.nlargest(count, self.running, key=_engine_order) if count > 0 else []

    def _preempt(self, claim: Claim) -> None:
        claim.preempted = claim.may_have_run = True
        del self.running[claim]
        self._join(claim)

    def _join(self, claim: Claim) -> None:
        insort(self.waiting, claim, key=_engine_order)
        claim.lined = True
        self.lined += claim.sequences
        claim.stake.count_lined(claim.seats)

    def _leave(self, claim: Claim) -> None:
        self.waiting.remove(claim)
        claim.lined = False
        self.lined -= claim.sequences
        claim.stake.count_lined(-claim.seats)
