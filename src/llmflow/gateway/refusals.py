"""The latest refusals of each key, with their reasons. They cost nothing, and so are kept only in memory."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import NamedTuple

from llmflow.clock import Clock
from llmflow.config.settings import Model
from llmflow.domain.cost import Prices, Tokens
from llmflow.domain.keys import Key
from llmflow.domain.records import Record
from llmflow.errors import CLIENT_LEFT
from llmflow.http.exchange import Exchange

MAX_PER_SENDER = 100  # so that a script in a loop pushes out nobody else's
MAX_REFUSALS = 10_000  # about 6 MB; the sender whose last refusal is the oldest goes first
# Any other refusal's message may quote the request.
_STATUSES_WITH_SAFE_MESSAGES = (401, 403, 408, 429, 503, 504)


class Refusal(NamedTuple):
    record: Record
    reason: str


class Refusals:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._by_sender: OrderedDict[tuple[str, str], deque[Refusal]] = OrderedDict()  # by key id and owner
        self._count = 0

    def __iter__(self) -> Iterator[Refusal]:
        return (refusal for refusals in self._by_sender.values() for refusal in refusals)

    def note(self, exchange: Exchange) -> None:
        """Remember why an exchange was refused, if it is known whose key it had."""
        error = exchange.error
        if error is None or error.status == CLIENT_LEFT:
            return
        match exchange.subject:
            case Record() as record:
                pass
            case Key() as key, Model() as model:
                record = self._record(exchange, error.status, key, model.name, model.pool)
            case Key() as key if exchange.method == "POST":
                record = self._record(exchange, error.status, key, "", "")
            case _:
                return
        safe = error.status in _STATUSES_WITH_SAFE_MESSAGES or error.kind == "model_not_found"
        refusals = self._by_sender.setdefault(
            sender := (record.key_id, record.owner), deque(maxlen=MAX_PER_SENDER)
        )
        self._by_sender.move_to_end(sender)
        self._count += len(refusals) < MAX_PER_SENDER
        refusals.append(Refusal(record, error.message if safe else "the answer said why, and is not kept"))
        if self._count > MAX_REFUSALS:
            self._count -= len(self._by_sender.popitem(last=False)[1])

    def forget(self, person: str) -> None:
        for sender in [sender for sender in self._by_sender if sender[1] == person]:
            self._count -= len(self._by_sender.pop(sender))

    def _record(self, exchange: Exchange, status: int, key: Key, model: str, pool: str) -> Record:
        """Describe a request that was refused before its admission, and so has no record of its own."""
        return Record(
            request_id=exchange.id.decode(),
            ended_at=self._clock.time(),
            org=key.org,
            team=key.team,
            project=key.project,
            key_id=key.id,
            owner=key.owner,
            front_end=key.for_end_user,
            tags=key.tags,
            model=model,
            pool=pool,
            upstream="",
            tokens=Tokens(0, 0, 0),
            prices=Prices(),
            cost=0,
            estimated=False,
            status=status,
            latency_ms=0,
            priority=0,
            borrowing=False,
            stream=False,
        )
