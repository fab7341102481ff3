import pytest

from tests.support.gateway import model, settings
from tests.support.upstream import FakeUpstream


@pytest.fixture
async def upstreams():
    fakes = [await FakeUpstream().start() for _ in range(3)]
    yield fakes
    for fake in fakes:
        fake.close()


@pytest.fixture
def upstream(upstreams):
    return upstreams[0]


@pytest.fixture
async def gateway(start_gateway, upstream):
    return await start_gateway(settings(model(upstream.url)))


@pytest.fixture
async def key(gateway):
    return await gateway.new_key()
