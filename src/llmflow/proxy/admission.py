"""Takes all that a request needs in one step, and gives it back and charges it exactly once."""

from collections import defaultdict

from msgspec import Struct

from llmflow.accounting.budgets import Budgets
from llmflow.accounting.recorder import Recorder
from llmflow.clock import Clock
from llmflow.config.settings import Model
from llmflow.dialects.inference import Inference
from llmflow.dialects.openai import Dialect
from llmflow.dialects.usage import Usage
from llmflow.errors import Refusal
from llmflow.proxy.meters import Meters
from llmflow.quotas.key_limits import KeyUse
from llmflow.scheduling.fair_share import Seats
from llmflow.scheduling.pools import Pools
from llmflow.tenancy.keys import Key
from llmflow.usage.record import Record


class Call(Struct):
    """Who asks for what."""

    id: bytes
    key: Key
    model: Model
    dialect: Dialect
    inference: Inference
    tags: tuple[str, ...]
    arrived_at: float


class Ticket(Struct):
    """What an admitted call holds until it is settled."""

    call: Call
    seats: Seats
    held_tokens: int
    key_use: KeyUse


class Admission:
    def __init__(
        self, pools: Pools, budgets: Budgets, recorder: Recorder, meters: Meters, clock: Clock
    ) -> None:
        self._pools = pools
        self._budgets = budgets
        self._recorder = recorder
        self._meters = meters
        self._clock = clock
        self._key_uses: defaultdict[str, KeyUse] = defaultdict(KeyUse)  # one for each key that was used

    @property
    def open(self) -> bool:
        """False while `fail_closed` refuses every request: it could not be checked, or not be recorded."""
        return self._budgets.accepting and self._recorder.accepting

    async def admit(self, call: Call) -> Ticket:
        """A ticket, which the caller must settle, or a `Refusal` that has taken nothing."""
        key, inference, now = call.key, call.inference, self._clock.monotonic()
        if not self.open:
            self._meters.denied[key.team, "store_unavailable"] += 1
            raise Refusal(503, "accounting store unreachable", retry_after=1)
        try:
            self._budgets.ledger.check(key, call.tags, call.model.name, self._clock.time())
        except Refusal:
            self._meters.denied[key.team, "budget"] += 1
            raise
        use = self._key_uses[key.id]
        try:
            use.check(key, now)
        except Refusal:
            self._meters.denied[key.team, "rate_limit"] += 1
            raise

        held_tokens = inference.estimated_tokens
        use.take(held_tokens, now)
        seats = self._pools[call.model.pool].take(
            key.org,
            inference.sequences,
            batch=call.model.model_class == "batch",
            tokens=inference.estimated_prompt + (inference.max_tokens or 0),
        )
        return Ticket(call, seats, held_tokens, use)

    def settle(self, ticket: Ticket, status: int, usage: Usage, upstream: str) -> None:
        call, seats, tokens, now = ticket.call, ticket.seats, usage.tokens, self._clock.monotonic()
        key, model = call.key, call.model
        self._pools[model.pool].release(seats)  # first, since it refuses a second settlement
        cost = model.prices.cost(tokens)
        self._pools.charge(model.pool, key.org, cost, tokens.total, now)
        ticket.key_use.settle(ticket.held_tokens, tokens.total, now)
        record = Record(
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
            cost=cost,
            estimated=usage.estimated,
            status=status,
            latency_ms=round((now - call.arrived_at) * 1000),
            priority=seats.priority,
            borrowing=seats.borrowing,
            stream=call.inference.stream,
        )
        self._recorder.add(record)
        self._budgets.ledger.charge(record)
        self._meters.count(record)
