import pytest

from llmflow.config.settings import StoreSettings
from llmflow.store.store import Store


@pytest.fixture
async def store(clock):
    store = await Store.open(StoreSettings(kind="memory"), clock)
    yield store
    await store.close()
