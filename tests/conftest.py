import asyncio
import os
import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest
import uvloop
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

from llmflow.config.settings import StoreSettings
from llmflow.store.db import opening, sqlite
from llmflow.store.store import Store
from tests.support.clock import FakeClock
from tests.support.gateway import RunningGateway
from tests.support.postgres import PostgresServer

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
# Hypothesis also draws from the literals of every module of ours that has been imported so far. The examples
# would then depend on which tests a process ran earlier, and would change with any edit to the source.
# Hypothesis has no setting for this, so check the private name whenever its pin changes.
pytest.MonkeyPatch().setattr(providers, "_get_local_constants", Constants)


def pytest_asyncio_loop_factories(config, item):
    if item.get_closest_marker("standard_loop"):
        return {"asyncio": asyncio.SelectorEventLoop}
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def after_gateways():
    """Holds what must outlive the test's gateways, whatever the order in which it names its fixtures."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
async def start_gateway(clock, after_gateways, tmp_path_factory):
    """Starts gateways from settings, on the fake clock unless given another, and stops them afterwards."""
    running = []

    async def start(settings, clock=clock):
        if any(each.gateway.settings.store == settings.store and not each.stopped for each in running):
            own_journal = replace(settings.store, spool_dir=str(tmp_path_factory.mktemp("spool")))
            settings = replace(settings, store=own_journal)
        running.append(await RunningGateway.start(settings, clock))
        return running[-1]

    yield start
    # A gateway waits for a missing store until its clock says to give up, which the fake one never does.
    async with asyncio.timeout(20):
        for gateway in running:
            await gateway.stop()


@pytest.fixture(scope="session", autouse=True)
def no_other_postgres(tmp_path_factory):
    """libpq fills in what a DSN leaves out from the environment, and else tries the machine's own server."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PG")]:
            patch.delenv(name)
        patch.setenv("PGHOST", str(tmp_path_factory.mktemp("no-server")))
        yield


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """A PostgreSQL gateway keeps its journal there, and so do those that tests start as processes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", autouse=True)
def migrated_sqlite(tmp_path_factory):
    """An empty store that others start as a copy of, since migrating one for each test would take minutes."""
    template = tmp_path_factory.mktemp("template") / "store.db"
    sqlite.SqliteDatabase.open(template).close()

    class Copy(sqlite.TemporaryDatabase):
        def _prepare(self):
            shutil.copy(template, self.settings.path)
            super()._prepare()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opening, "TemporaryDatabase", Copy)
        yield template


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgres_settings(postgres, after_gateways):
    """A database of the test's own, with the schema and no rows."""
    return StoreSettings(kind="postgres", dsn=after_gateways.enter_context(postgres.database(migrated=True)))


@pytest.fixture(params=["sqlite", "postgres"])
def store_settings(request, tmp_path, migrated_sqlite):
    """An empty, lasting store of each kind."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_settings")
    return StoreSettings(kind=request.param, path=str(shutil.copy(migrated_sqlite, tmp_path / "gateway.db")))


@pytest.fixture
async def store(clock):
    store = await Store.open(StoreSettings(kind="memory"), clock)
    yield store
    await store.close()
