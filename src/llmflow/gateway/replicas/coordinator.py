"""The replicas' protocol, without I/O: decide as a single gateway would, tell the others, and check again.

Every replica counts the other replicas' requests beside its own (`mirror.py`). All replicas publish on one
channel, and hear all batches in one order, their own included. Hearing its own batch is a replica's *ack*: by
then the replica has heard everything that came before.

1. A replica takes a request's seats, its budget hold and its place under the key's limits, provisionally.
2. The replica announces the request, and waits for the ack. This is the only round trip.
3. At the ack the replica checks what it took. If everything still fits, the request is sent. Otherwise the
   request borrows, waits or gets 429, as it would have if it had arrived a moment later.

Example: B has one reserved seat left. Replicas 1 and 2 each take it at the same moment, and the channel puts
replica 1's batch first. At its ack, replica 1 has heard of no rival, and sends its request at priority 0.
Replica 2 hears replica 1's batch before its own ack, finds B one seat over, and sends its request as a
borrower.

Invariant: a request is sent only with seats, a hold and a place under its key's limits that still fitted
after everything before them on the channel. The queue's order and fair-share usage can be one batch behind.

A replica without Valkey is *partitioned*. With N replicas when it last heard, it keeps to 1/N of each pool's
capacity, of each engine's and key's `max_inflight`, of each rate, and of what was left of each budget.
"""

import logging
import math
from collections.abc import Callable, Iterable
from functools import partial

import msgspec

from llmflow.config.settings import Settings
from llmflow.domain.keys import Key
from llmflow.domain.ledger import Hold, payer_of
from llmflow.domain.rate_limits import KeyUse, KeyUses
from llmflow.domain.records import Record
from llmflow.errors import ApiError
from llmflow.gateway.accounting.budgets import Budgets
from llmflow.gateway.replicas import configuration, messages
from llmflow.gateway.replicas.holds import SharedHold
from llmflow.gateway.replicas.messages import (
    Changed,
    Charged,
    CooldownEnded,
    Ended,
    Granted,
    Reclaimed,
    RequestState,
    Snapshot,
)
from llmflow.gateway.replicas.mirror import Mirror
from llmflow.gateway.replicas.outbox import Announcement, LocalRequest, Outbox, Taken
from llmflow.gateway.replicas.status import Mode, ReplicaStatus
from llmflow.scheduler.job import REQUEUE, Job, Order
from llmflow.scheduler.replication import Replication
from llmflow.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)

# A client that has its answer from one replica can ask at another before the first one's `Ended` arrives.
# So while `key_is_full`, a new request waits for each of these pauses in turn before it is refused.
KEY_FULL_PAUSES = (0.002, 0.01, 0.05)


class Coordinator:
    """Admission reports each request to the coordinator, and asks it before sending the request upstream."""

    def __init__(
        self,
        settings: Settings,
        *,
        scheduler: Scheduler,
        key_uses: KeyUses,
        budgets: Budgets,
        unstored: Callable[[], Iterable[Record]],
        carry_out: Callable[[list[Order]], None],
        check_lease: Callable[[], None],
        now: Callable[[], float],
    ) -> None:
        """`unstored` lists this replica's records that the store lacks.

        `check_lease` ends this replica's session with Valkey if its lease has run out.
        """
        self.status, self.outbox = ReplicaStatus(), Outbox()
        self._replication = Replication(scheduler, self.outbox)
        self.mirror = Mirror(scheduler, self._replication, key_uses, budgets)
        self._settings, self._digests = settings, configuration.digests(settings)
        self._scheduler, self._key_uses, self._budgets = scheduler, key_uses, budgets
        self._unstored, self._carry_out, self._check_lease, self._now = unstored, carry_out, check_lease, now
        self._their_digests: dict[bytes, dict[str, bytes]] = {}
        self._snapshot_due = False
        self._contested: list[Announcement] = []

    # A request's events

    def key_is_full(self, key: Key) -> bool:
        """Whether the key is at its `max_inflight`, which a message on its way could change."""
        if not key.max_inflight or self.status.mode is Mode.PARTITIONED:
            return False
        try:
            return self._key_uses.of(key, self._now()).inflight >= key.max_inflight
        except ApiError:
            return False

    def share(self, hold: Hold) -> SharedHold:
        """Wrap a request's hold. Every job with a hold must be made with the wrapper."""
        return SharedHold(hold, self.status)

    def admitted(self, request: LocalRequest) -> None:
        """Announce a request that has been counted against its key. Call this before its first `may_send`."""
        announcement = self.outbox.requests[request.id] = Announcement(request)
        self.outbox.announce(announcement)
        if self.status.mode is Mode.PARTITIONED:
            self._confirm_key(announcement)

    def changed(self, request: LocalRequest) -> None:
        """Announce a request's new job, after a fallback. The scheduler reports all other changes."""
        if announcement := self.outbox.requests.get(request.id):
            self.outbox.announce(announcement)

    def may_send(self, request: LocalRequest) -> bool:
        """Return whether a request that has its seats, or needs none, may go to its engine now.

        After True the request must be sent at once. After False it will get `wake`, `rate_limited` or a new
        order from the scheduler, possibly before this method has returned.
        """
        self._check_lease()
        announcement, job, mode = self.outbox.requests[request.id], request.job, self.status.mode
        dispatch = job.dispatch if job else None
        if mode is Mode.PARTITIONED:
            self._confirm(announcement, announcement.taken)
            if request.job is not job or (job is not None and job.dispatch is not dispatch):
                return False
        seats_confirmed = (
            dispatch is None or mode is Mode.PARTITIONED or announcement.confirmed[0] == dispatch.order
        )
        may = (
            mode is not Mode.JOINING
            and announcement.key_confirmed
            and announcement.counted
            and seats_confirmed
        )
        announcement.blocked = not may
        if may and job is not None:
            announcement.sent_order = job.dispatch_order
            self._replication.sending(job, self._now())
        return may

    def ended(self, request: LocalRequest, record: Record | None, engine_done: bool = False) -> None:
        """Announce a request's end, and its charge if it has a record.

        Call this before `Scheduler.finish`, and with the same `engine_done`, so that the others hear of the
        end before they hear who gets the seats.
        """
        announcement, job = self.outbox.requests.pop(request.id), request.job
        announcement.ended = True
        cost, tokens = (0, 0) if record is None else (record.cost, record.tokens.total)
        if record is not None and cost:
            self.outbox.tell(Charged(record))
        if job is not None and job.dispatch is not None:
            engine_done |= job.dispatch.engine_done
        self.outbox.tell(Ended(request.id, cost, tokens, engine_done, announcement.counted))
        # During a partition, presume that each unreachable replica has spent the same.
        if record is not None and (others := self.status.parts - 1):
            request.key_use.add(0, others * tokens, self._now())
            self._budgets.presume(payer_of(record), others * cost)

    # The gateway's events

    def own_fraction(self, settings: Settings) -> Settings:
        """Return the settings that the scheduler must be given: smaller ones during a partition."""
        return configuration.fraction_of(settings, self.status.parts)

    def configure(self, settings: Settings) -> None:
        """Follow a reload, once the scheduler has its new settings."""
        self._settings, self._digests = settings, configuration.digests(settings)
        self._carry_out(self.mirror.reconfigured(self._now()))
        for name in self._their_digests:
            self._compare_configurations(name)
        self.send_snapshot()

    @property
    def queue_grace(self) -> float:
        """The seconds for which a stopping replica serves its queue, as others go on freeing seats."""
        return self._settings.shutdown_grace / 2 if self.status.others else 0.0

    # The channel's events

    def send_snapshot(self) -> None:
        """Put all of this replica's state in the next batch, so that the others can rebuild their counts."""
        self._snapshot_due = True
        if self.outbox.wake is not None:
            self.outbox.wake()

    def compose(self) -> tuple[bytes, Callable[[], None]]:
        """Return the next batch, and the function to call at its ack."""
        now = self._now()
        batch, announced = self.outbox.take(now)
        if self._snapshot_due:
            self._snapshot_due = False
            unstored = [record for record in self._unstored() if record.cost]
            minutes = list(self._key_uses.minutes(now))
            batch.append(Snapshot(self._digests, self.outbox.snapshot(now), unstored, minutes))
        self.status.messages += 1
        return messages.encode(batch), partial(self._acked, announced)

    def receive(self, name: bytes, body: bytes) -> list[Changed | Snapshot]:
        """Apply another replica's batch. Return the messages that also call for reading the store."""
        now, for_caller = self._now(), list[Changed | Snapshot]()
        if not (batch := messages.decode(body)):
            return for_caller
        for message in batch:
            match message:
                case RequestState():
                    self.mirror.update(name, message, now)
                case Charged():
                    self._budgets.charge_remote(message.record)
                case Ended():
                    self.mirror.end(message, now)
                case Granted():
                    self._granted(message, now)
                case Reclaimed():
                    self._reclaimed(message, now)
                case CooldownEnded() if engine := self.mirror.engine(message.engine, message.rank):
                    for ended in engine.ranks if message.rank is None else [engine]:
                        ended.reclaim_cooldown.slots = 0
                case Changed():
                    for_caller.append(message)
                case Snapshot():
                    self._restore(name, message, now)
                    for_caller.append(message)
        self._carry_out(self._replication.catch_up(now))
        return for_caller

    def forget(self, name: bytes) -> None:
        """Free everything that a replica held. The replica has left, or its lease has run out."""
        now = self._now()
        self.status.others.discard(name)
        self.status.disagreements.pop(name, None)
        self._their_digests.pop(name, None)
        self.mirror.replace(name, (), now)
        self._carry_out(self._replication.catch_up(now))

    def correct_others(self) -> None:
        """Announce again the requests that another replica has wrongly granted or reclaimed.

        This is done periodically and not at once, or a replica that disagrees about an engine would ask again
        without pause.
        """
        while self._contested:
            if (announcement := self._contested.pop()).contested and not announcement.ended:
                self.outbox.announce(announcement)

    def connect(self) -> None:
        """Enter `CONNECTED` with rebuilt counts, and confirm again everything that has not been sent.

        The other replicas went on without this one, and may have taken what it held.
        """
        for announcement in self.outbox.requests.values():
            request, job = announcement.request, announcement.request.job
            if not request.attempts and announcement.counted:
                announcement.key_confirmed = False
                request.recheck_key()
            announcement.confirmed = 0, False
            if job and isinstance(job.hold, SharedHold) and announcement.sent_order != job.dispatch_order:
                job.hold.confirmed = False
            self.outbox.announce(announcement)
        self._enter(Mode.CONNECTED, 1)

    def partition(self, replicas: int) -> None:
        """Enter `PARTITIONED`, as one of so many replicas."""
        self._enter(Mode.PARTITIONED, replicas)
        for announcement in list(self.outbox.requests.values()):
            if not announcement.ended:
                self._confirm_key(announcement)
                self._wake(announcement)

    def _enter(self, mode: Mode, parts: int) -> None:
        before, self.status.mode, self.status.parts = self.status.parts, mode, parts
        if parts != before:
            orders = self._scheduler.configure(self.own_fraction(self._settings), self._now())
            self._carry_out(orders + self.mirror.reconfigured(self._now()))

    # Other replicas' messages

    def _job_of(self, request_id: bytes) -> tuple[Job | None, int]:
        """Return the job that a message is about, and the `dispatch_order` that its own replica gave it."""
        if announcement := self.outbox.requests.get(request_id):
            announcement.contested = True  # until the others are told what became of the request
            self._contested.append(announcement)
            job = announcement.request.job
            return job, job.dispatch_order if job else 0
        if remote := self.mirror.requests.get(request_id):
            return remote.job, remote.state.dispatch_order
        return None, 0

    def _granted(self, granted: Granted, now: float) -> None:
        job, _ = self._job_of(granted.id)
        if job is None or (engine := self.mirror.engine(granted.engine, granted.rank, job)) is None:
            return
        if orders := self._replication.grant(job, engine, now):
            self.outbox.requests[granted.id].granted_order = job.dispatch_order
            self._carry_out(orders)

    def _reclaimed(self, reclaimed: Reclaimed, now: float) -> None:
        job, order = self._job_of(reclaimed.id)
        if reclaimed.cooldown_slots and (engine := self.mirror.engine(reclaimed.engine, reclaimed.rank, job)):
            engine.reclaim_cooldown.begin(math.ceil(reclaimed.cooldown_slots / len(engine.ranks)), now)
        if job is not None and order == reclaimed.dispatch_order:
            self._carry_out(self._replication.reclaim(job, now))

    def _restore(self, name: bytes, snapshot: Snapshot, now: float) -> None:
        self.mirror.replace(name, snapshot.requests, now)
        self.mirror.raise_rates(snapshot.minutes, now)
        self._budgets.expect(snapshot.unstored)
        self._their_digests[name] = snapshot.configuration
        self._compare_configurations(name)

    def _compare_configurations(self, name: bytes) -> None:
        before = self.status.disagreements.pop(name, None)
        if blocks := configuration.differences(self._digests, self._their_digests[name]):
            self.status.disagreements[name] = blocks
            if blocks != before:
                fields = {"replica": name.decode(), "settings": blocks}
                log.warning("another replica's configuration disagrees with this one's", extra=fields)

    # Confirming what was taken

    def _acked(self, announced: list[tuple[Announcement, Taken]]) -> None:
        for announcement, taken in announced:
            if self.status.mode is Mode.CONNECTED and not announcement.ended:
                self._confirm(announcement, taken)
                self._wake(announcement)

    def _wake(self, announcement: Announcement) -> None:
        """Wake a blocked request, unless it has been refused, or queued and so waits for an order instead."""
        blocked, announcement.blocked, job = announcement.blocked, False, announcement.request.job
        queued = job is not None and job.queued_at is not None
        if blocked and announcement.counted and not (announcement.ended or queued):
            announcement.request.wake()

    def _confirm(self, announcement: Announcement, announced: Taken) -> None:
        """Check a request against all that was heard. Seats taken since `announced` await their own ack."""
        self._confirm_key(announcement)
        job, taken, now = announcement.request.job, announcement.taken, self._now()
        if job is None or job.dispatch is None or not announcement.counted:
            return
        if taken != announced or taken == announcement.confirmed:
            return
        hold = job.hold
        assert isinstance(hold, SharedHold)
        sent = announcement.sent_order == job.dispatch_order
        # A job whose hold is confirmed has been allowed to go before, and is only changing engines.
        if not sent and not hold.confirmed:
            granted = announcement.granted_order == job.dispatch_order
            if self._replication.crowded_out(job, granted=granted) or not hold.confirm():
                self.status.conflicts += 1
                self._carry_out([(REQUEUE, job, None), *self._scheduler.requeue(job, now)])
                return
        orders: list[Order] = []
        if job.dispatch.within_share and not job.reservation.fits_within_share(0):
            self.status.conflicts += 1
            orders = self._replication.demote(job, now, sent=sent)
        # Borrowed seats in place of within-share seats need no new ack, unless the job lost its hold between.
        if announcement.taken == taken or (not announcement.taken[1] and (sent or hold.confirmed)):
            announcement.confirmed = announcement.taken
        self._carry_out(orders)

    def _confirm_key(self, announcement: Announcement) -> None:
        """Check the key's limits again, by taking the request out of the key's counts and putting it back."""
        if announcement.key_confirmed:
            return
        announcement.key_confirmed = True
        request, parts, now = announcement.request, self.status.parts, self._now()
        limits, use, refusal = request.limits, request.key_use, None
        if not (limits.max_inflight or limits.rpm or limits.tpm) or (request.job and request.job.background):
            return
        if parts > 1:
            limits = msgspec.structs.replace(limits, max_inflight=math.ceil(limits.max_inflight / parts))
        use.settle(request.held_tokens, 0, now)
        use.add(-1, 0, now)
        try:
            use.check(limits, now)
        except ApiError as error:
            # The request is already out of the key's counts, so its end must settle with a dummy `KeyUse`.
            refusal, use = error, KeyUse()
        use.take(request.held_tokens, now)
        use.add(parts - 1, 0, now)
        if refusal is not None:
            self.status.conflicts += 1
            announcement.counted, request.key_use = False, use
            if request.job is not None:
                self._replication.discount_wait(request.job)
            request.rate_limited(refusal)
