import pytest
import uvloop
from hypothesis import HealthCheck, settings

from tests.support.clock import FakeClock

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
def clock():
    return FakeClock()
