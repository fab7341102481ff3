"""The other replicas' requests, counted here like local ones: in seats, in keys' limits and in budgets."""

from collections.abc import Iterable
from dataclasses import dataclass

from llmflow.domain.keys import Key
from llmflow.domain.ledger import Hold
from llmflow.domain.rate_limits import KeyUse, KeyUses
from llmflow.errors import ApiError
from llmflow.gateway.accounting.budgets import Budgets
from llmflow.gateway.replicas.messages import Ended, RequestState
from llmflow.scheduler.engine import Engine
from llmflow.scheduler.job import Job, Order
from llmflow.scheduler.replication import Replication
from llmflow.scheduler.scheduler import Scheduler


@dataclass(eq=False, slots=True)
class RemoteRequest:
    """Another replica's request.

    The hold and the key's counts follow `state` alone. The job can be ahead of `state`, when this replica has
    granted or reclaimed it.
    """

    replica: bytes
    state: RequestState  # the latest that its replica has sent
    sender_id: str
    key_use: KeyUse
    hold: Hold | None = None
    job: Job | None = None  # None if the model is unknown here, or the request takes no seat
    placed_order: int = 0  # `state.dispatch_order` of the job's placement; 0 until its replica reports one


class Mirror:
    """Keeps this replica's counts in step with what the others say about their requests."""

    def __init__(
        self, scheduler: Scheduler, replication: Replication, key_uses: KeyUses, budgets: Budgets
    ) -> None:
        self.requests: dict[bytes, RemoteRequest] = {}
        self._scheduler = scheduler
        self._replication = replication
        self._key_uses = key_uses
        self._budgets = budgets

    def update(self, replica: bytes, state: RequestState, now: float, *, from_snapshot: bool = False) -> None:
        """Apply a request's new state, whether or not the request is known yet."""
        remote = self.requests.get(state.id)
        if remote is None:
            org, team, _, owner, key_id, _, _ = state.payer
            key = Key(id=key_id, org=org, team=team, owner=owner, for_end_user=state.for_end_user)
            use = KeyUse() if state.background else self._use(key, now)
            remote = self.requests[state.id] = RemoteRequest(replica, state, key.sender_id, use)
            remote.key_use.take(state.held_tokens, now)
            if from_snapshot:  # the snapshot's counts for the last minute already include the request
                remote.key_use.add(-1, 0, now)
        remote.state = state
        self._hold(remote, state.hold)
        self._place(remote, now)

    def end(self, ended: Ended, now: float) -> None:
        if (remote := self.requests.get(ended.id)) is not None:
            if not ended.counted:
                remote.key_use.add(-1, 0, now)
            self._remove(remote, now, ended.cost, ended.tokens, ended.engine_done)

    def replace(self, replica: bytes, states: Iterable[RequestState], now: float) -> None:
        """Make these the only requests of `replica`."""
        by_id = {state.id: state for state in states}
        for remote in list(self.requests.values()):
            if remote.replica == replica and remote.state.id not in by_id:
                self._remove(remote, now)
        for state in sorted(by_id.values(), key=lambda each: -(each.sent_ago if each.engine else each.age)):
            self.update(replica, state, now, from_snapshot=True)

    def give_up(self, now: float) -> None:
        """Drop every remote request after losing Valkey, but presume that it still runs and spends."""
        for remote in list(self.requests.values()):
            if remote.hold is not None:
                self._budgets.presume(remote.hold.payer, remote.hold.nano)
            job = remote.job
            if job is not None and job.engine is not None and job.engine.concurrency.limit > job.sequences:
                job.engine.shrink(job.sequences)
            self._remove(remote, now)

    def raise_rates(self, minutes: Iterable[tuple[str, str, float, float]], now: float) -> None:
        """Raise each key's counts for the last minute to those of a snapshot."""
        for key_id, person, requests, tokens in minutes:
            key = Key(id=key_id, org="", team="", owner=person, for_end_user=bool(person))
            self._use(key, now).raise_to(requests, tokens, now)

    def reconfigured(self, now: float) -> list[Order]:
        """Follow a new configuration, which may know models and engines that the last did not."""
        for remote in self.requests.values():
            if remote.job is not None:
                self._replication.regroup(remote.job)
            if remote.job is None or (remote.state.engine and not remote.placed_order):
                self._place(remote, now)
        return self._replication.catch_up(now)  # A job that is new here may be next in the queue.

    def engine(self, url: str, rank: int | None, job: Job | None = None) -> Engine | None:
        """Find the engine at a URL. Engines with different keys can share a URL, so the job's come first.

        Without a rank that is known here, the job stays on the rank that it has. A job that has none is taken
        to be on the least loaded rank, which is where vLLM sends it.
        """
        for engines in job.group.engines if job else (), self._scheduler.engines:
            for engine in engines:
                if engine.upstream.base_url == url:
                    if rank is not None and rank < len(engine.ranks):
                        return engine.ranks[rank]
                    if job is not None and job.engine in engine.ranks:
                        return job.engine
                    return min(engine.ranks, key=lambda each: each.queue.sequences)
        return None

    def _use(self, key: Key, now: float) -> KeyUse:
        try:
            return self._key_uses.of(key, now)
        except ApiError:  # the front end has too many people at once, so this person is refused here anyway
            return KeyUse()

    def _hold(self, remote: RemoteRequest, nano: int) -> None:
        hold, ledger = remote.hold, self._budgets.ledger
        if hold is not None and (hold.nano != nano or hold.payer != remote.state.payer):
            hold.give_back()
            hold = remote.hold = None
        if hold is None and nano:
            remote.hold = Hold(ledger, remote.state.payer, nano)
            remote.hold.take()

    def _place(self, remote: RemoteRequest, now: float) -> None:
        replication, state, job = self._replication, remote.state, remote.job
        if job is None or job.model != state.payer[-1]:  # the request is new, or has fallen back
            if job is not None:
                replication.finish(job, now)
            job = remote.job = self._new_job(remote, now)
            if job is None:
                return
        engine = self.engine(state.engine, state.rank, job) if state.engine else None
        if engine is None:
            if state.queued:
                replication.enqueue(job, state.dispatch_order, now)
            else:
                replication.withdraw(job, now)
        elif (
            job.engine is not engine
            or job.priority != state.priority
            or remote.placed_order not in (0, state.dispatch_order)
        ):
            replication.place(
                job,
                engine,
                now,
                priority=state.priority,
                guaranteed=state.guaranteed,
                within_share=state.within_share,
                sent_at=now - state.sent_ago,
            )
        remote.placed_order = 0 if engine is None else state.dispatch_order
        replication.update(
            job, now, reclaims=state.reclaims, within_share=state.within_share, streaming=state.streaming
        )

    def _new_job(self, remote: RemoteRequest, now: float) -> Job | None:
        state = remote.state
        org, team, *_, model = state.payer
        if model not in self._scheduler.engines_by_model:
            return None
        size = state.sequences, state.prompt_tokens
        job = self._scheduler.association(model, org, team, remote.sender_id).job(
            *size,
            state.batch,
            now - state.age,
            remote,
            tokens=state.tokens,
            background=state.background,
        )
        self._replication.adopt(job, state.seats)
        return job

    def _remove(
        self, remote: RemoteRequest, now: float, cost: int = 0, tokens: int = 0, engine_done: bool = False
    ) -> None:
        del self.requests[remote.state.id]
        remote.key_use.settle(remote.state.held_tokens, tokens, now)
        self._hold(remote, 0)
        if remote.job is not None:
            self._replication.finish(remote.job, now, cost, tokens, engine_done)
