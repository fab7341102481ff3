import pytest

from tests.admin.client import start_admin
from tests.support.upstream import FakeUpstream


@pytest.fixture
async def upstream():
    fake = await FakeUpstream().start()
    yield fake
    fake.close()


@pytest.fixture
async def admin(start_gateway, upstream, store_settings):
    return await start_admin(start_gateway, upstream, store=store_settings)
