"""This replica's own requests as the other replicas know them, and what the others have yet to be told."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from llmflow.domain.keys import Key
from llmflow.domain.rate_limits import KeyLimits, KeyUse
from llmflow.errors import ApiError
from llmflow.gateway.replicas.holds import SharedHold
from llmflow.gateway.replicas.messages import CooldownEnded, Granted, Message, Reclaimed, RequestState
from llmflow.gateway.replicas.mirror import RemoteRequest
from llmflow.scheduler.engine import Engine
from llmflow.scheduler.job import QUEUED, Job


class LocalRequest(Protocol):
    """What the coordinator needs of an admitted request. The request must be its job's `holder`."""

    key_use: KeyUse  # the coordinator replaces it with a dummy just before `rate_limited`

    @property
    def id(self) -> bytes: ...
    @property
    def key(self) -> Key: ...
    @property
    def limits(self) -> KeyLimits: ...
    @property
    def tags(self) -> tuple[str, ...]: ...
    @property
    def held_tokens(self) -> int: ...
    @property
    def attempts(self) -> int: ...

    @property
    def job(self) -> Job | None:
        """None for a request that takes no seat."""

    def wake(self) -> None:
        """Ask `may_send` again. This is called only after `may_send` has returned False."""

    def rate_limited(self, error: ApiError) -> None:
        """End with this error: another replica's request has used up the key's limits first."""

    def recheck_key(self) -> None:
        """Authenticate again before the first attempt: the replica may have missed a revocation."""


# Identifies the seats that a job has taken: its `dispatch_order`, and whether they are within share.
Taken = tuple[int, bool]


@dataclass(eq=False, slots=True)
class Announcement:
    """How far one local request has been announced to the other replicas, and confirmed."""

    request: LocalRequest
    pending: bool = False  # the request's state will be in the next batch
    told: bool = False  # the other replicas have heard of the request
    contested: bool = False  # another replica has acted on the request since, and may be wrong about it
    ended: bool = False
    blocked: bool = False  # `may_send` has returned False, so the request expects `wake`
    key_confirmed: bool = False
    counted: bool = True  # against the key's limits; false once they have refused the request
    confirmed: Taken = 0, False
    granted_order: int = 0  # the latest dispatch that another replica asked for
    sent_order: int = 0  # the latest dispatch that `may_send` let go

    @property
    def taken(self) -> Taken:
        job = self.request.job
        return (
            (0, False)
            if job is None or job.dispatch is None
            else (job.dispatch_order, job.dispatch.within_share)
        )

    def state(self, now: float) -> RequestState:
        request, key, job = self.request, self.request.key, self.request.job
        payer = key.org, key.team, key.project, key.owner, key.id, request.tags, job.model if job else ""
        state = RequestState(request.id, payer, key.for_end_user, request.held_tokens)
        if job is not None:
            state.sequences, state.seats, state.batch = job.sequences, job.seats, job.batch
            state.prompt_tokens, state.tokens = job.prompt_tokens, job.tokens
            state.background = job.background
            state.age, state.queued, state.reclaims = now - job.arrived_at, job.state is QUEUED, job.reclaims
            state.hold = job.hold.nano if isinstance(job.hold, SharedHold) else 0
            state.dispatch_order, state.priority = job.dispatch_order, job.priority
            if (dispatch := job.dispatch) is not None:
                state.engine, state.sent_ago = dispatch.engine.upstream.base_url, now - dispatch.sent_at
                state.within_share, state.guaranteed = dispatch.within_share, dispatch.guaranteed
                state.streaming, state.rank = dispatch.streaming, _rank(dispatch.engine)
        return state


class Outbox:
    """Collects the next batch, and is the scheduler's listener.

    Without a session with Valkey the outbox keeps nothing, because the next session begins with a snapshot.
    """

    def __init__(self) -> None:
        self.requests: dict[bytes, Announcement] = {}
        self.wake: Callable[[], None] | None = None  # asks for a batch to be sent; set during a session
        self._items: list[Announcement | Message] = []

    def tell(self, message: Message) -> None:
        if self.wake is not None:
            self._items.append(message)
            self.wake()

    def announce(self, announcement: Announcement) -> None:
        """Put a request in the next batch, in the state that it will have when the batch leaves."""
        if self.wake is not None and not announcement.pending:
            announcement.pending = True
            self._items.append(announcement)
            self.wake()

    def take(self, now: float) -> tuple[list[Message], list[tuple[Announcement, Taken]]]:
        """Return the batch, and the seats that it announces for each request."""
        batch: list[Message] = []
        announced = []
        for item in self._items:
            if not isinstance(item, Announcement):
                batch.append(item)
                continue
            item.pending = False
            if not (item.ended and item.told):  # even a request that has ended counts in its key's rates
                batch.append(item.state(now))
                announced.append((item, item.taken))
                item.told, item.contested = True, False
        self._items.clear()
        return batch, announced

    def snapshot(self, now: float) -> list[RequestState]:
        for announcement in self.requests.values():
            announcement.told = True
        return [announcement.state(now) for announcement in self.requests.values()]

    def close(self) -> None:
        """End the session, and drop what was not sent."""
        for item in self._items:
            if isinstance(item, Announcement):
                item.pending = False
        self._items.clear()
        self.wake = None

    # The scheduler's events

    def job_changed(self, job: Job) -> None:
        if announcement := self.requests.get(job.holder.id):  # if not, `admitted` is about to announce it
            self.announce(announcement)

    def granted(self, job: Job, engine: Engine) -> None:
        """Ask a remote job's replica to send it to this engine, because the job is next in the queue."""
        remote: RemoteRequest = job.holder
        remote.placed_order = 0
        self.tell(Granted(remote.state.id, engine.upstream.base_url, _rank(engine)))

    def reclaimed(self, job: Job, engine: Engine) -> None:
        if job.remote:
            request_id, order = job.holder.state.id, job.holder.state.dispatch_order
        else:
            request_id, order = job.holder.id, job.dispatch_order
        # A replica that knows of no ranks applies the slots to the whole URL.
        slots = engine.reclaim_cooldown.slots * len(engine.ranks)
        self.tell(Reclaimed(request_id, order, engine.upstream.base_url, slots, _rank(engine)))

    def cooldown_ended(self, engine: Engine) -> None:
        """Tell the others that the engine's *cooldown*, in which reclaimed slots are not lent, is over."""
        self.tell(CooldownEnded(engine.upstream.base_url, _rank(engine)))


def _rank(engine: Engine) -> int | None:
    return engine.rank if len(engine.ranks) > 1 else None
