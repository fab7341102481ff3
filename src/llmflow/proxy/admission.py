"""Lets a call in, has it wait for its seats, and gives them back and charges it exactly once."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

from llmflow.accounting.budgets import Budgets
from llmflow.accounting.recorder import UNREACHABLE, Recorder
from llmflow.clock import Clock
from llmflow.dialects.usage import Usage
from llmflow.errors import Refusal
from llmflow.http.exchange import Exchange
from llmflow.proxy.meters import Meters
from llmflow.proxy.ticket import Call, Ticket, carry_out
from llmflow.quotas.key_limits import KeyUse
from llmflow.scheduling.load import Load
from llmflow.scheduling.scheduler import RETRY_SECONDS, Scheduler
from llmflow.usage.record import Record

WAITING_OVERHEAD_BYTES = 8 << 10  # what a waiting request keeps besides its body: a connection and a task


class Admission:
    def __init__(
        self, scheduler: Scheduler, budgets: Budgets, recorder: Recorder, meters: Meters, clock: Clock
    ) -> None:
        self._scheduler = scheduler
        self._budgets = budgets
        self._recorder = recorder
        self._meters = meters
        self._clock = clock
        self._key_uses: defaultdict[str, KeyUse] = defaultdict(KeyUse)  # one for each key that was used

    def closed(self, org: str | None = None) -> str | None:
        """Why `fail_closed` refuses requests, if it does: they could not be checked, or not be recorded."""
        return self._recorder.refusal(org) or (None if self._budgets.accepting else UNREACHABLE)

    def admit(self, call: Call) -> Ticket:
        """A ticket, which the caller must settle, or a `Refusal` that has taken nothing."""
        key, model, inference, now = call.key, call.model, call.inference, self._clock.monotonic()
        self._check_payment(call)
        use = self._key_uses[key.id]
        try:
            use.check(key, now)
        except Refusal:
            self._meters.denied[key.team, "rate_limit"] += 1
            raise

        prompt, batch = inference.estimated_prompt, inference.flex or model.model_class == "batch"
        claim = self._scheduler.claim(
            model.name, key.org, key.team, key.id, inference.sequences, prompt, batch, now
        )
        claim.size = call.size + WAITING_OVERHEAD_BYTES
        claim.tokens = prompt + (inference.max_tokens or 0)
        claim.holder = ticket = Ticket(call, claim, inference.estimated_tokens, use)
        use.take(ticket.held_tokens, now)
        carry_out(self._scheduler.arrive(claim, now))
        return ticket

    async def turn(self, ticket: Ticket, exchange: Exchange) -> Load:
        """The engine to send it to, once it has its seats."""
        claim, team = ticket.claim, ticket.call.key.team
        if ticket.attempted:
            self._recorder.void_note(ticket.call.id.decode())
        while ticket.refusal is None and claim.queued_at is not None:
            limit = claim.stake.zone.pool.settings.max_wait
            reason = f"no seat came free within {limit:g} s (max_wait)"
            exchange.interrupt_at(claim.queued_at + limit, 429, reason, retry_after=RETRY_SECONDS)
            ticket.waiter = asyncio.get_running_loop().create_future()
            try:
                await ticket.waiter
            except asyncio.CancelledError:
                if exchange.interruption is not None and exchange.interruption.status == 429:
                    self._meters.denied[team, "queue"] += 1
                raise
            exchange.clear_deadline()
        if ticket.refusal is not None:
            if not ticket.attempted:
                self._meters.denied[team, "no_share" if ticket.refusal.status == 403 else "queue"] += 1
            raise ticket.refusal
        if ticket.waiter is not None and not ticket.attempted:
            self._check_payment(ticket.call)  # its budget may have run out while it waited
        assert claim.load is not None
        return claim.load

    def output(self, ticket: Ticket) -> None:
        """Its stream has begun."""
        claim, now = ticket.claim, self._clock.monotonic()
        self._scheduler.output(claim, now)
        self._meters.first_token[ticket.call.model.pool, ticket.call.key.org].observe(now - claim.arrived_at)

    def retry(self, ticket: Ticket, tried: Sequence[Load]) -> None:
        carry_out(self._scheduler.retry(ticket.claim, tried, self._clock.monotonic()))

    def review(self) -> None:
        """An engine's health may have changed."""
        carry_out(self._scheduler.review(self._clock.monotonic()))

    def record(self, ticket: Ticket, status: int, usage: Usage, upstream: str) -> None:
        """All that has to precede the answer's last bytes. `settle` must follow in the same turn."""
        if ticket.attempted and ticket.record is None:
            ticket.record = self.record_of(ticket, status, usage, upstream)
            self._recorder.add(ticket.record)

    def record_of(self, ticket: Ticket, status: int, usage: Usage, upstream: str) -> Record:
        call, claim, tokens, now = ticket.call, ticket.claim, usage.tokens, self._clock.monotonic()
        key, model = call.key, call.model
        return Record(
            request_id=call.id.decode(),
            ended_at=self._clock.time(),
            org=key.org,
            team=key.team,
            project=key.project,
            key_id=key.id,
            owner=key.owner,
            tags=call.tags,
            model=model.name,
            pool=model.pool,
            upstream=upstream,
            tokens=tokens,
            prices=model.prices,
            cost=model.prices.cost(tokens),
            estimated=usage.estimated,
            status=status,
            latency_ms=round((now - call.arrived_at) * 1000),
            priority=claim.priority,
            borrowing=claim.borrowing,
            stream=call.inference.stream,
        )

    def settle(self, ticket: Ticket, status: int, usage: Usage, upstream: str) -> None:
        call, claim, tokens, now = ticket.call, ticket.claim, usage.tokens, self._clock.monotonic()
        key, model = call.key, call.model
        cost = model.prices.cost(tokens)
        orders = self._scheduler.leave(claim, now, cost, tokens.total)  # first: it refuses a second time
        claim.holder = None  # or the two would keep each other until a collection
        if orders:
            carry_out(orders)
        ticket.key_use.settle(ticket.held_tokens, tokens.total, now)
        if not ticket.attempted:
            return
        self.record(ticket, status, usage, upstream)
        record = ticket.record
        assert record is not None
        self._budgets.ledger.charge(record)
        self._meters.count(record)
        self._meters.queue_wait[model.pool, key.org].observe(claim.queued_for)

    def _check_payment(self, call: Call) -> None:
        key = call.key
        if reason := self.closed(key.org):
            self._meters.denied[key.team, "store_unavailable"] += 1
            raise Refusal(503, reason, retry_after=1)
        try:
            self._budgets.ledger.check(key, call.tags, call.model.name, self._clock.time())
        except Refusal:
            self._meters.denied[key.team, "budget"] += 1
            raise
