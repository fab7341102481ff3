"""The store: what outlives the process. Any call may raise `StoreUnavailable`."""

import asyncio
from typing import Self

from llmflow.clock import Clock
from llmflow.config.settings import Settings, StoreSettings
from llmflow.store.child import Child
from llmflow.store.database import Database
from llmflow.store.keys import Keys
from llmflow.store.lane import Lane
from llmflow.store.opening import open_database
from llmflow.store.records import Records
from llmflow.store.tenancy import Tenancy

LOOKUP_DEADLINE = 5.0  # a client is waiting
WRITE_DEADLINE = 30.0  # ample for the largest `batch_size`
READ_DEADLINE = 60.0


class Store:
    def __init__(self, database: Database, clock: Clock) -> None:
        # Each backlog is about what its lane can clear within its deadline on a busy machine.
        lookups = Lane(database, database.reader, clock, threads=2, backlog=4096, deadline=LOOKUP_DEADLINE)
        writes = Lane(database, database.writer, clock, threads=1, backlog=1024, deadline=WRITE_DEADLINE)
        reads = Lane(database, database.reader, clock, threads=2, backlog=64, deadline=READ_DEADLINE)
        # Budgets fail closed, so their refresh must not wait behind a flood of reads.
        self.upkeep = Lane(database, database.reader, clock, threads=1, backlog=16, deadline=WRITE_DEADLINE)
        self.lookups, self.writes, self.reads = lookups, writes, reads
        self._lanes = lookups, writes, reads, self.upkeep
        self.child = Child(database.settings, clock, backlog=64, deadline=READ_DEADLINE)
        self._database = database
        self.tenancy = Tenancy(writes, clock)
        self.keys = Keys(lookups, writes)
        self.records = Records(writes, reads, clock, database.writer.dialect.name)

    @classmethod
    async def open(
        cls,
        settings: StoreSettings,
        clock: Clock,
        half_life: float = Settings.half_life,
        *,
        read_only: bool = False,
    ) -> Self:
        """Creates, migrates or adopts the database, unless `read_only`. Raises `OperatorError`."""
        return cls(await asyncio.to_thread(open_database, settings, read_only, clock, half_life), clock)

    async def close(self) -> None:
        """Calls still under way fail."""
        await asyncio.gather(self.child.close(), *(lane.close() for lane in self._lanes))
        await asyncio.to_thread(self._database.close)
