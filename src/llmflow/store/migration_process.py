"""Migrates a SQLite store in a child process, before the gateway opens the store.

Migrating loads 12 MB of libraries, which the gateway would otherwise keep until its next restart. PostgreSQL
is left to the gateway, which starts even while that server is unreachable.
"""

import asyncio
import logging
import math
import pickle
from pathlib import Path

from llmflow.clock import Clock
from llmflow.config.settings import StoreSettings
from llmflow.errors import OperatorError
from llmflow.store.db.opening import open_database
from llmflow.worker import Worker, WorkerFailed

log = logging.getLogger(__name__)


async def migrate_in_child(settings: StoreSettings, clock: Clock) -> None:
    """Raises `OperatorError` if the store cannot be used. Cancelling kills the child."""
    if settings.kind != "sqlite" or not settings.path or await asyncio.to_thread(_is_current, settings):
        return
    if await asyncio.to_thread(Path(settings.path).exists):  # A new store takes no time.
        log.info("the store is being migrated")
    worker = Worker(Migration(), clock, backlog=1, deadline=math.inf, niceness=0)
    try:
        await worker.call(settings)
    except WorkerFailed as failure:
        log.warning("the child process failed, so the gateway migrates", extra={"error": f"it {failure}"})
    finally:
        await worker.close()


def _is_current(settings: StoreSettings) -> bool:
    try:
        open_database(settings, read_only=True).close()
    except OperatorError:
        return False
    return True


class Migration:
    """The child's side of `migrate_in_child`."""

    expected = (OperatorError,)

    def answer(self, call: bytes) -> bytes:
        [settings] = pickle.loads(call)
        open_database(settings, read_only=False).close()
        return pickle.dumps(None)
