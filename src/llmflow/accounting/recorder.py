"""Takes records from the request path to the store, in batches.

A record leaves the queue only once the store has answered for it, and the store skips a request id
that it has. So a write can fail or be cancelled at any point without losing or doubling a record.
"""

import asyncio
import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from itertools import islice

import msgspec

from llmflow.clock import Clock
from llmflow.config.settings import Settings
from llmflow.store.errors import Rejected, StoreUnavailable
from llmflow.store.store import Store
from llmflow.usage.record import Record

log = logging.getLogger(__name__)

LINGER = 0.2  # the longest that a record waits for its batch to fill
FIRST_BACKOFF = 0.1
LONGEST_BACKOFF = 5.0
DROP_LOG_INTERVAL = 10.0


class Recorder:
    def __init__(self, store: Store, settings: Settings, clock: Clock) -> None:
        self.written = 0
        self.failed = 0  # rejected by the database
        self.dropped = 0  # found the queue full
        self._store = store
        self._clock = clock
        self._half_life = settings.half_life
        self._fail_closed = settings.store.fail_closed
        self._queue_size = settings.store.queue_size
        self._batch_size = self._next_batch_size = settings.store.batch_size
        # A small queue must not fill up just by waiting for a batch.
        self._enough = min(self._batch_size, math.ceil(self._queue_size / 2))
        self._queue: deque[Record] = deque()
        self._in_doubt = 0  # records at the head of the queue that a failed write may have stored
        self._due = asyncio.Event()
        self._writing = asyncio.Lock()
        self._drop_logged_at = -math.inf

    @property
    def queue_length(self) -> int:
        return len(self._queue)

    @property
    def accepting(self) -> bool:
        """Whether to admit new requests. The records of those in flight are taken regardless."""
        return len(self._queue) < self._queue_size or not self._fail_closed

    def add(self, record: Record) -> None:
        if len(self._queue) >= self._queue_size and not self._fail_closed:
            self._drop()
            return
        self._queue.append(record)
        if len(self._queue) == self._enough:
            self._due.set()

    async def run(self) -> None:
        """Write until cancelled. Call `flush` afterwards for what is left."""
        while True:
            if len(self._queue) < self._enough:
                await self._linger()
            await self.flush()

    async def flush(self) -> None:
        """Write all that is queued now. It outlasts any outage, so a caller in a hurry cancels it."""
        goal = self.written + self.failed + len(self._queue)
        backoff = FIRST_BACKOFF
        while self.written + self.failed < goal:
            try:
                async with self._writing:
                    await self._write_batch()
                backoff = FIRST_BACKOFF
            except StoreUnavailable as error:
                log.warning(
                    "usage records are waiting for the store",
                    extra={"error": str(error), "queued": len(self._queue), "retry_in": backoff},
                )
                await self._clock.sleep(backoff)
                backoff = min(2 * backoff, LONGEST_BACKOFF)

    @asynccontextmanager
    async def standing_still(self) -> AsyncIterator[Iterable[Record]]:
        """Writes nothing meanwhile, and gives the records that the store lacks. Raises `StoreUnavailable`."""
        async with self._writing:
            while self._in_doubt:
                await self._write_batch()
            yield self._queue

    async def _linger(self) -> None:
        self._due.clear()
        timer = self._clock.call_later(LINGER, self._due.set)
        try:
            await self._due.wait()
        finally:
            timer.cancel()

    async def _write_batch(self) -> None:
        """Batches halve after a rejection until the record at fault is alone, then grow back."""
        batch = list(islice(self._queue, self._next_batch_size))
        if not batch:  # another flush got there first
            return
        self._in_doubt = max(self._in_doubt, len(batch))
        try:
            await self._store.records.add(batch, self._half_life)
        except Rejected as error:
            if len(batch) > 1:
                self._next_batch_size = len(batch) // 2
            else:
                self._in_doubt -= 1
                self._set_aside(self._queue.popleft(), error)
            return
        for _ in batch:
            self._queue.popleft()
        self._in_doubt -= len(batch)
        self.written += len(batch)
        self._next_batch_size = min(2 * self._next_batch_size, self._batch_size)

    def _set_aside(self, record: Record, error: Rejected) -> None:
        self.failed += 1
        log.error(
            "a usage record was set aside", extra={"error": str(error), "record": msgspec.to_builtins(record)}
        )

    def _drop(self) -> None:
        self.dropped += 1
        now = self._clock.monotonic()
        if now - self._drop_logged_at >= DROP_LOG_INTERVAL:
            self._drop_logged_at = now
            log.error("the accounting queue is full: records are dropped", extra={"dropped": self.dropped})
