import pytest
import uvloop
from hypothesis import HealthCheck, settings

from llmflow.config.settings import StoreSettings
from tests.support.clock import FakeClock
from tests.support.gateway import RunningGateway

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
async def start_gateway(clock):
    """Starts gateways from settings, on the fake clock unless given another, and stops them afterwards."""
    running = []

    async def start(settings, clock=clock):
        running.append(await RunningGateway.start(settings, clock))
        return running[-1]

    yield start
    for gateway in running:
        await gateway.stop()


@pytest.fixture(params=["sqlite"])
def store_settings(request, tmp_path):
    """An empty, lasting store of each kind."""
    return StoreSettings(kind=request.param, path=str(tmp_path / "gateway.db"))
