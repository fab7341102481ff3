"""One vLLM server as the scheduler sees it: its health, its load, and whether it takes more.

An `Engine` combines these parts, each of which has a module that explains it:

- `health` says whether the server can serve, and if not, why (`health.py`).
- `queue` estimates which requests run in vLLM, and which wait there (`estimator.py`).
- `concurrency` has the *learnt limit* on sequences in flight: what the engine has been seen to run, and a
  waiting queue just long enough to fill each slot as it frees (`concurrency.py`).
- `reclaim_cooldown` keeps a slot that was just reclaimed from being lent again (`concurrency.py`).
- `headroom` keeps free what vLLM needs to preempt a borrower without the plug-in (`headroom.py`).
- `pacer` counts, for each owner, a *backlog* of the prompt tokens that others have sent. The backlog shrinks
  at `prefill_rate`, and holds the others back while it is too long (`pacing.py`).

Background jobs count against the limits only for each other. Any other job is sent as if they were not there,
and they are then closed for it (`reclaim.py`).
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from llmflow.config.registered import RegisteredUpstream
from llmflow.config.settings import Settings, UpstreamSettings
from llmflow.scheduler.concurrency import ConcurrencyLimit, ReclaimCooldown
from llmflow.scheduler.estimator import EngineQueueEstimate, EngineRequest
from llmflow.scheduler.fairshare import BACKGROUND
from llmflow.scheduler.gauges import FULL_CACHE, Gauges
from llmflow.scheduler.headroom import Headroom
from llmflow.scheduler.health import Health
from llmflow.scheduler.pacing import PromptPacer

ASSUMED_TOKENS_PER_SECOND = 20.0  # for one sequence, until the engine has been timed: slow for a GPU


class Dispatch(EngineRequest, eq=False, kw_only=True):
    """A job's placement on one engine. A retry or a resend is a new dispatch.

    Whoever keeps a dispatch after its end can still read `priority`, `sent_at`, `running_since`, `preempted`
    and `may_have_run`.
    """

    engine: "Engine"
    within_share: bool
    reclaim_at: float  # if the request is guaranteed and still waits then, a borrower is closed for it
    first_in_queue_since: float | None = None  # when it was first seen at the head of vLLM's waiting queue
    engine_done: bool = False  # the engine has answered or failed, so closing the request would free nothing


class Engine:
    """One vLLM server, or one of its data-parallel ranks, each of which has a queue and a cache of its own.

    An engine outlasts a reload, and can serve several models and pools. The ranks of a server share its
    `upstream` and its `health`.
    """

    def __init__(self, upstream: UpstreamSettings, cooldown: float) -> None:
        self.upstream = upstream
        self.health = Health(cooldown)
        self.rank = 0
        self.ranks = [self]  # all the ranks of the server, in one list that they share
        self.concurrency = ConcurrencyLimit()
        self.queue: EngineQueueEstimate[Dispatch] = EngineQueueEstimate()
        self.reclaim_cooldown = ReclaimCooldown()
        self.headroom: Headroom | None = None  # with `preemption_slots`
        self.observed_slots: int | None = None  # only if it has shown fewer slots than `preemption_slots`
        self.pacer: PromptPacer | None = None  # with `prefill_rate`
        self.max_inflight = math.inf  # sequences
        self.capacity_share = 0.0  # the seats that this engine contributes to its pools' capacity
        self.retired = False  # no longer configured, and kept until its last request ends
        self.time_left = math.inf  # seconds until the engine's job ends, as of the latest tick
        self.tokens_per_second = ASSUMED_TOKENS_PER_SECOND  # kept up to date only while `time_left` is finite
        self.inflight = 0  # requests
        self.seats = 0  # in flight
        self.borrowers: dict[Dispatch, None] = {}  # running or waiting, the youngest last
        self.background: dict[Dispatch, None] = {}  # those of `borrowers` that are background jobs
        self.background_seats = 0
        self._proven_seats = 0

    @property
    def registered(self) -> RegisteredUpstream | None:
        """The engine's `upstream`, if the engine has joined by itself."""
        return self.upstream if isinstance(self.upstream, RegisteredUpstream) else None

    @property
    def dispatches(self) -> list[Dispatch]:
        return list(dict.fromkeys([*self.queue.running, *self.queue.waiting]))

    @property
    def proven_seats(self) -> float:
        """The seats that the engine is known to run at once: what has been seen, or its share if more."""
        return min(max(self.capacity_share, self._proven_seats), self.max_inflight)

    @property
    def concurrency_limit(self) -> float:
        """The limit in force, in sequences of one seat each. Only for display: `accepts` decides."""
        learnt = max(self.capacity_share, self.concurrency.limit)
        return min(learnt, self.max_inflight, self.reclaim_cooldown.slots or math.inf)

    @property
    def out_of_slots(self) -> bool:
        return self.concurrency.out_of_slots(past_capacity=self._running_seats() + 1 > self.capacity_share)

    @property
    def has_plugin(self) -> bool:
        return self.concurrency.gauges is not None and self.concurrency.gauges.plugin

    @property
    def lendable_slots(self) -> float:
        """The slots that borrowers may hold. They are limited only where preemption needs a free slot."""
        if self.headroom is None or self.has_plugin:
            return math.inf
        return self.headroom.slots - math.ceil(self.capacity_share - 1e-9)

    @property
    def has_stated_slot(self) -> bool:
        """Whether one of `preemption_slots` is free, so that a guaranteed request would start at once."""
        return self.headroom is not None and self.queue.sequences < self.headroom.slots

    def configure(self, prefill_rate: int | None, now: float) -> None:
        """Switch the headroom and the pacer on or off. Each keeps what it has learnt while it stays on.

        The headroom keeps free the slots and KV cache that vLLM needs to preempt without the plug-in. The
        pacer limits the prompt tokens a second that others may send to an engine where an owner runs.
        """
        self.update_time_left(now)
        if (slots := self.upstream.preemption_slots) is None:
            self.headroom = self.observed_slots = None
        else:
            self.headroom = self.headroom or Headroom(slots)
            self.headroom.slots = slots
        if prefill_rate is None:
            self.pacer = None
        else:
            self.pacer = self.pacer or PromptPacer(prefill_rate, now)
            self.pacer.rate = prefill_rate

    def update_time_left(self, now: float) -> None:
        self.time_left = self.registered.ends_at - now if self.registered else math.inf

    def set_rank_count(self, count: int) -> None:
        """Add or drop the server's last ranks. The scheduler must then be configured again."""
        del self.ranks[count:]
        for rank in range(len(self.ranks), count):
            engine = Engine(self.upstream, self.health.cooldown)
            engine.health, engine.rank, engine.ranks = self.health, rank, self.ranks
            self.ranks.append(engine)

    def surplus_waiters(self) -> Iterator[Dispatch]:
        """Yield the waiting requests that should go back to the gateway's queue, the last in the queue first.

        A request is surplus if the engine has twice the waiting queue that it needs without the request, or,
        during a cooldown, has a request for every slot. Do not change the queue while iterating.
        """
        queue, concurrency = self.queue, self.concurrency
        sequences, seats, waiting = queue.sequences, self.seats, queue.waiting_sequences
        foreground_sequences = sequences - queue.background_sequences
        foreground_seats = seats - self.background_seats
        for last in reversed(queue.waiting):
            waiting -= last.sequences
            if last in self.background:
                sequences, seats = sequences - last.sequences, seats - last.seats
            else:  # Background jobs wait behind all other jobs, and count only against each other.
                foreground_sequences -= last.sequences
                foreground_seats -= last.seats
                sequences, seats = foreground_sequences, foreground_seats
            full = sequences >= concurrency.limit and seats >= self.capacity_share
            too_long = full and waiting >= 2 * concurrency.target_queue
            if not (too_long or 0 < self.reclaim_cooldown.slots <= sequences):
                return
            yield last

    def below_limit(self, priority: int = 0, without: Dispatch | None = None) -> bool:
        """Whether the engine may be sent one more sequence of this priority, if `without` were not there."""
        queue, cooldown = self.queue, self.reclaim_cooldown
        sequences, seats = queue.sequences, self.seats
        if without is not None:
            sequences, seats = sequences - without.sequences, seats - without.seats
        if priority < BACKGROUND:
            sequences, seats = sequences - queue.background_sequences, seats - self.background_seats
        elif self.concurrency.gauges is None and seats >= self.capacity_share:
            return False  # Without gauges there is no learnt limit, and a batch has no end of jobs.
        if queue.waiting and queue.has_long_request:
            # The waiting part of a long request must not keep out requests that vLLM will put ahead of it.
            for dispatch in reversed(queue.waiting):
                if dispatch.priority <= priority:
                    break
                if dispatch.waiting_sequences > 1 and dispatch.priority < BACKGROUND:
                    sequences -= dispatch.waiting_sequences
        if cooldown.slots and sequences + len(cooldown.kept) >= cooldown.slots:
            return False
        return (sequences < self.concurrency.limit or seats < self.capacity_share) and (
            sequences < self.max_inflight
        )

    def accepts(self, sequences: int, priority: int) -> bool:
        """Whether a request that is not guaranteed may be sent now.

        Under the learnt limit a request of any size may go, and vLLM starts its sequences as it can. Under
        `max_inflight` the request waits until all its sequences fit. The exception is a request that would
        not fit even with every borrower gone: it goes at once, because within-share requests may never all
        end.
        """
        if not self.below_limit(priority):
            return False
        free = self.max_inflight - self.queue.sequences
        yielding = self.queue.background_sequences if priority < BACKGROUND else 0
        return sequences <= free + yielding or sequences > free + sum(
            borrower.sequences - borrower.finished_sequences for borrower in self.borrowers
        )

    def has_headroom(self, prompt_tokens: int, priority: int) -> bool:
        """Whether an engine with `preemption_slots` has a slot, and KV cache for this prompt.

        The prompt's size is ignored if there is no borrower to wait for, or a long prompt might never run.
        """
        assert self.headroom is not None
        if self.background and priority < BACKGROUND:
            prompts = sum(each.job.prompt_tokens for each in self.background)
            others = self.queue.sequences - self.queue.background_sequences
            return not others or (
                others < self.headroom.slots and self.headroom.cache_fits(prompt_tokens, freed=prompts)
            )
        fits = self.headroom.cache_fits(prompt_tokens if self.borrowers else 0)
        return not self.inflight or (fits and self.has_stated_slot)

    def lends(self, sequences: int, without: Dispatch | None = None) -> bool:
        """Whether a borrowing request fits in `lendable_slots`, if `without` were not there."""
        lendable = self.lendable_slots + self.queue.background_sequences
        if self.queue.sequences + sequences <= lendable:
            return True
        borrowed = sum(
            each.sequences - each.finished_sequences for each in self.borrowers if each is not without
        )
        return borrowed + sequences <= lendable

    def update_pacer(self, now: float) -> None:
        """Let the pacer's backlogs of prompt tokens shrink, and tell it who has within-share seats here."""
        assert self.pacer is not None
        owners: Counter[str] = Counter()
        for dispatch in self.dispatches:
            if dispatch.within_share:
                owners[dispatch.reservation.account.org] += dispatch.seats
        self.pacer.tick(owners, now)

    def add(self, dispatch: Dispatch) -> None:
        self.queue.add(dispatch, dispatch.sent_at)
        self.inflight += 1
        self.seats += dispatch.seats
        if self.reclaim_cooldown.kept and dispatch.guaranteed:
            self.reclaim_cooldown.use_kept_slots(dispatch.sequences)
        if not dispatch.within_share:
            self.borrowers[dispatch] = None
            if dispatch.priority >= BACKGROUND:
                self.background[dispatch] = None
                self.background_seats += dispatch.seats
        if self.headroom is not None:
            self.headroom.add(dispatch)

    def remove(self, dispatch: Dispatch, now: float) -> None:
        if dispatch.engine_done:  # The difference below is `dispatch.running`, without the cost of a call.
            self.concurrency.ended += (
                dispatch.sequences - dispatch.waiting_sequences - dispatch.finished_sequences
            )
        if self.headroom is not None:
            self.headroom.remove(dispatch, now, answered=dispatch.engine_done)
        self.queue.remove(dispatch, now)
        self.inflight -= 1
        self.seats -= dispatch.seats
        if not dispatch.within_share:
            del self.borrowers[dispatch]
            if dispatch.priority >= BACKGROUND:
                del self.background[dispatch]
                self.background_seats -= dispatch.seats

    def shrink(self, sequences: int) -> None:
        """Expect the engine to run this many fewer sequences, until the next reading."""
        if sequences > 0:
            self.concurrency.limit -= sequences
            self.queue.slots = max(1, self.queue.slots - sequences)

    def observe(self, gauges: Gauges | None, now: float) -> None:
        """Learn from a reading. Without gauges there is no learnt limit, and nothing is reclaimed."""
        queue = self.queue
        if gauges is None:
            self.concurrency, self._proven_seats = ConcurrencyLimit(), 0
            self.concurrency.limit, self.concurrency.read_at = math.inf, now
            queue.assume_all_running(now)
        else:
            self._learn(gauges, now)
        if self.headroom is not None:
            self.headroom.observe(gauges, self.dispatches, now)
            self._check_stated_slots(self.headroom, gauges)

    def preempts(self, gauges: Gauges) -> bool:
        """Whether the engine will start its guaranteed requests without any borrower being closed."""
        return gauges.plugin or (
            self.headroom is not None and self.queue.sequences <= (self.observed_slots or self.headroom.slots)
        )

    def _check_stated_slots(self, headroom: Headroom, gauges: Gauges | None) -> None:
        """Notice a `preemption_slots` that is too high, until the engine runs more or its health changes.

        Sequences also wait for KV cache, and for the steps that prompts fill. So the peak counts as the
        number of slots only if it has lasted, with cache to spare and with no prompt being computed.
        """
        peak = self.concurrency.peak
        spare = gauges is not None and self._only_slots_can_be_short(gauges)
        full = peak == self.observed_slots or (spare and self.concurrency.out_of_slots(past_capacity=False))
        self.observed_slots = peak if full and peak < headroom.slots else None

    def _only_slots_can_be_short(self, gauges: Gauges) -> bool:
        return gauges.kv_usage < FULL_CACHE and not (self.headroom and self.headroom.prompts_ahead)

    def _learn(self, gauges: Gauges, now: float) -> None:
        queue, peak = self.queue, self.concurrency.peak
        # vLLM's flags free only KV cache, so they preempt nobody for a request that can only lack a slot.
        possible = gauges.plugin or gauges.running < peak or not self._only_slots_can_be_short(gauges)
        queue.correct(gauges, self.concurrency.ended, peak, now, preempts=self.preempts(gauges) and possible)
        self.concurrency.learn(gauges, queue.sequences, now)
        if gauges.waiting:
            self._proven_seats = self._running_seats()
        elif gauges.running >= queue.sequences:
            self._proven_seats = max(self._proven_seats, self._running_seats())

    def _running_seats(self) -> int:
        return sum(dispatch.running_seats for dispatch in self.queue.running)


_Identity = tuple[str, str, str | None]


def engines_by_model(settings: Settings, known: Iterable[Engine] = ()) -> dict[str, list[Engine]]:
    """Return each model's engines. Upstreams with the same URL, key and certificate authority are one server.

    The `known` engines are reused, so that they keep their requests, their health and their ranks, even if
    only the URL still matches.
    """
    upstreams: dict[_Identity, UpstreamSettings] = {}
    for model in settings.models.values():
        for upstream in model.upstreams:
            upstreams.setdefault(_identity(upstream), upstream)
    unused = {_identity(engine.upstream): engine for engine in known if not engine.rank}
    engines = {identity: unused.pop(identity) for identity in upstreams if identity in unused}
    limits = max_inflight_by_url(settings)
    for identity, upstream in upstreams.items():
        if identity not in engines:
            former = next((other for other in unused if other[0] == upstream.base_url), None)
            engines[identity] = unused.pop(former) if former else Engine(upstream, settings.health.cooldown)
        ranks, limit = engines[identity].ranks, limits.get(upstream.base_url)
        for engine in ranks:  # the ranks divide the limit as evenly as whole sequences allow
            engine.upstream, engine.health.cooldown = upstream, settings.health.cooldown
            engine.max_inflight = len(range(engine.rank, limit, len(ranks))) if limit else math.inf
    return {
        model.name: list(
            dict.fromkeys(rank for upstream in model.upstreams for rank in engines[_identity(upstream)].ranks)
        )
        for model in settings.models.values()
    }


def max_inflight_by_url(settings: Settings) -> dict[str, int]:
    """Return the stated limits. A limit holds for every model at its URL, whichever model states it."""
    limits: dict[str, int] = {}
    for model in settings.models.values():
        for upstream in model.upstreams:
            if limit := upstream.max_inflight:
                limits[upstream.base_url] = min(limit, limits.get(upstream.base_url, limit))
    return limits


def _identity(upstream: UpstreamSettings) -> _Identity:
    return upstream.base_url, upstream.key, upstream.ca_pem
