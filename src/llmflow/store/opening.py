"""Opens whichever database the settings name."""

from pathlib import Path

from llmflow.config.settings import StoreSettings
from llmflow.errors import OperatorError
from llmflow.store.database import Database
from llmflow.store.sqlite import SqliteDatabase, TemporaryDatabase


def open_database(settings: StoreSettings, read_only: bool) -> Database:
    """Blocks. Raises `OperatorError`."""
    match settings:
        case StoreSettings(kind="memory"):
            return TemporaryDatabase()
        case StoreSettings(kind="sqlite", path=str(path)):
            return (SqliteDatabase.open_read_only if read_only else SqliteDatabase.open)(Path(path))
        case StoreSettings(kind="sqlite"):
            raise OperatorError('store kind "sqlite" needs a path')
        case _:
            raise OperatorError(
                f'store kind "{settings.kind}" is not supported by this release; '
                'use kind = "sqlite" with a path'
            )
