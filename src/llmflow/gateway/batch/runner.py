"""Takes batches from the store, keeps their leases, and removes the files that have expired.

Every gateway polls the store. All work out the same few batches that are *in turn*, and each takes those that
no other has. The rest wait as rows, so their number costs no memory. Among the batches in turn, the scheduler
divides the seats by fair share.
"""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Connection

from llmflow.config.settings import BatchSettings
from llmflow.domain.batches import Backlog, Batch
from llmflow.domain.ledger import Hold
from llmflow.errors import ApiError
from llmflow.gateway.accounting.clock_check import ClockCheck
from llmflow.gateway.batch import folder as batch_folder
from llmflow.gateway.batch.folder import Folder
from llmflow.gateway.batch.run import PAUSE_SECONDS, BatchRun
from llmflow.gateway.batch.upload import over_quota
from llmflow.gateway.request import Services
from llmflow.store import batches
from llmflow.store.db.errors import StoreUnavailable
from llmflow.store.store import Store

log = logging.getLogger(__name__)

IN_TURN = 32  # batches, over all replicas
IN_TURN_PER_KEY = 4  # for one model; several, so that the next batch covers the slow end of the last
MAX_RUNS = 2 * IN_TURN  # with those that are finishing their last lines or being delivered
ENDED_AT_ONCE = 4  # batches that are cancelled or have expired while they were not in turn
POLL_SECONDS = 2.0
CUT_OFF_SECONDS = 5.0  # at shutdown, after the grace, for writing results and giving the leases back
IDLE_SECONDS = 60.0  # without a batch, after which the child process is ended
SWEEP_SECONDS = 600.0
ORPHAN_SECONDS = 3600.0  # A file without a row may be an upload under way, until it has not grown this long.
NAMES_AT_ONCE = 400


class _Poll(NamedTuple):
    in_turn: dict[str, float]
    to_end: list[Batch]
    paused: list[Batch]
    full_teams: set[str]
    backlog: list[Backlog]


class Runner:
    """`run` and `keep_swept` each need a background task."""

    def __init__(self, gateway: Services, store: Store, folder: Folder, settings: BatchSettings) -> None:
        self.runs: dict[BatchRun, asyncio.Task[None]] = {}
        self.backlog: list[Backlog] = []  # of all gateways, as of the latest poll
        self._gateway = gateway
        self._store = store
        self._folder = folder
        self._settings = settings
        self._clock = gateway.clock
        self._clock_check = ClockCheck(store, gateway.clock)
        self._due = asyncio.Event()
        self._stopping = False
        self._busy_at = 0.0

    def wake(self) -> None:
        """Poll now, since a batch has been made, cancelled or left."""
        self._due.set()

    async def run(self) -> None:
        while True:
            self._due.clear()
            timer = self._clock.call_later(min(POLL_SECONDS, self._settings.lease / 4), self.wake)
            try:
                if not self._gateway.recorder.recovering:
                    with suppress(StoreUnavailable):  # Other tasks report an outage.
                        await self._poll()
                await self._due.wait()
            finally:
                timer.cancel()

    async def stop(self, grace: float) -> None:
        """Let running lines finish for `grace`, and hand the batches back. `run` must still be running."""
        self._stopping = True
        for seconds, at_once in (grace, False), (CUT_OFF_SECONDS, True):
            for run in self.runs:
                run.sender.abandon() if at_once else run.sender.stop()
            if self.runs and seconds:
                with suppress(TimeoutError):
                    async with self._clock.timeout(seconds):
                        await asyncio.wait(self.runs.values())
        for task in (left := list(self.runs.values())):
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)

    async def _poll(self) -> None:
        runs, now = list(self.runs), self._clock.time()
        poll = await self._store.refreshes.run(partial(self._read, teams={run.batch.team for run in runs}))
        self.backlog = poll.backlog
        causes = [(batch, await self._obstacle(batch, poll.full_teams)) for batch in poll.paused]
        ours = {run.batch.id for run in runs}
        free = [batch.id for batch in poll.to_end] + [
            each for each, until in poll.in_turn.items() if until <= now
        ]
        wanted = [] if self._stopping else [each for each in free if each not in ours][: MAX_RUNS - len(runs)]
        if runs or wanted:
            self._busy_at = now
        elif now - self._busy_at >= IDLE_SECONDS:
            await self._folder.end_child()
        if not (runs or wanted or causes):
            return
        progress = {run: run.progress() for run in runs if not run.ending}
        rows, claimed = await self._store.writes.run(partial(self._write, progress, wanted, causes))
        for run, row in rows.items():
            in_turn = run.batch.id in poll.in_turn and not self._stopping
            run.follow(
                row, in_turn, over_quota(self._settings).text if run.batch.team in poll.full_teams else ""
            )
            if (
                row is None
                and await self._store.refreshes.run(partial(batches.by_id, batch_id=run.batch.id)) is None
            ):
                with suppress(OSError):  # The batch was erased, and this run may have written since.
                    await self._folder.remove(run.batch.id)
        for batch in () if self._stopping else claimed:
            run = BatchRun(self._gateway, self._store, self._folder, self._settings, batch)
            self.runs[run] = asyncio.create_task(self._see_through(run))
        if any(cause == "" for _, cause in causes):
            self.wake()

    def _read(self, connection: Connection, teams: set[str]) -> _Poll:
        now, quota = self._clock.time(), self._settings.team_quota_bytes
        paused = batches.paused(connection, now, IN_TURN)
        teams = teams | {batch.team for batch in paused}
        return _Poll(
            batches.in_turn(connection, now, IN_TURN, IN_TURN_PER_KEY),
            batches.to_end(connection, now, ENDED_AT_ONCE),
            paused,
            {team for team in teams if batches.used_bytes(connection, team, now) >= quota},
            batches.backlog(connection),
        )

    def _write(
        self,
        progress: dict[BatchRun, dict[str, Any]],
        wanted: list[str],
        causes: list[tuple[Batch, str]],
        connection: Connection,
    ) -> tuple[dict[BatchRun, Batch | None], list[Batch]]:
        """Renew the leases, note which batches are still paused, and take those that are `wanted`."""
        now = self._clock.time()
        until = now + self._settings.lease
        rows = {
            run: batches.change(connection, run.batch, lease_until=until, **fields)
            for run, fields in progress.items()
            if not run.ending
        }
        for batch, cause in causes:
            batches.change(connection, batch, paused=cause, lease_until=now + PAUSE_SECONDS * bool(cause))
        return rows, [taken for each in wanted if (taken := batches.claim(connection, each, now, until))]

    async def _see_through(self, run: BatchRun) -> None:
        try:
            await run.run()
        except Exception:  # The batch is taken again once its lease has run out.
            log.exception("a batch's run failed", extra={"batch": run.batch.id})
        finally:
            del self.runs[run]
            self.wake()

    async def _obstacle(self, batch: Batch, full_teams: set[str]) -> str:
        """Return why a paused batch still cannot run, or the empty string."""
        gateway = self._gateway
        try:
            key = await gateway.authenticator.by_id(batch.key_id)
            if batch.model:
                payer = gateway.profiles.of(key)[batch.model].payer
                payer = (*payer[:5], tuple(sorted({*payer[5], *batch.tags})), payer[6])
                if isinstance(spent := Hold(gateway.ledger, payer, 0).blocking_budget(), ApiError):
                    return spent.text
        except ApiError as refusal:
            return batch.paused if refusal.status == 503 else refusal.text
        return over_quota(self._settings).text if batch.team in full_teams else ""

    async def keep_swept(self) -> None:
        while True:
            await self._clock.sleep(SWEEP_SECONDS)
            try:
                await self.sweep()
            except (StoreUnavailable, OSError) as error:
                log.warning("old batch files could not be removed", extra={"error": str(error)})

    async def sweep(self) -> None:
        """Remove the files that have expired, and whatever a crash has left in the folder without a row."""
        folder, now = self._folder, self._clock.time()
        if not await self._clock_check.believes(now):
            return
        expire = partial(batches.delete_expired, now=now, retention=self._settings.retention)
        await folder.remove(*await self._store.writes.run(expire))
        names = await folder.on_thread(batch_folder.names, folder.path)
        for start in range(0, len(names), NAMES_AT_ONCE):
            some = set(names[start : start + NAMES_AT_ONCE])
            orphans = some - await self._store.reads.run(partial(batches.needed_among, ids=some))
            await folder.on_thread(batch_folder.remove, folder.path, orphans, now - ORPHAN_SECONDS)
