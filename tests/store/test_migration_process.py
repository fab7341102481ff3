import pytest

from llmflow.config.settings import StoreSettings
from llmflow.errors import OperatorError
from llmflow.store import migration_process
from llmflow.store.db.opening import open_database
from llmflow.store.migration_process import migrate_in_child


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


async def test_a_child_migrates_the_store_and_is_not_started_for_a_current_store(path, clock, monkeypatch):
    settings = StoreSettings(kind="sqlite", path=str(path))
    await migrate_in_child(settings, clock)
    open_database(settings, read_only=True).close()

    monkeypatch.setattr(migration_process, "Worker", lambda *_, **__: pytest.fail("a child was started"))
    await migrate_in_child(settings, clock)


async def test_the_childs_error_reaches_the_operator(path, clock):
    path.write_text("not a database" * 100)
    with pytest.raises(OperatorError, match=f"cannot use the store {path}: it is not a SQLite database"):
        await migrate_in_child(StoreSettings(kind="sqlite", path=str(path)), clock)
