"""A key's profile is worked out once, and never outlives what it was worked out from."""

import pytest

from llmflow.domain.keys import Key
from llmflow.domain.rate_limits import KeyUses
from llmflow.gateway import profiles as module
from llmflow.gateway.config import GatewayConfig, LiveConfig
from llmflow.gateway.profiles import Profiles
from llmflow.scheduler.scheduler import Scheduler
from tests.support.gateway import model, settings

URL = "http://127.0.0.1:1"  # Nothing connects to it.
KEY = Key(id="k", org="A", team="a", rpm=5)


class Site:
    def __init__(self):
        self.config = LiveConfig(settings(model(URL), capacity=8))
        self.scheduler, self.key_uses = Scheduler(self.config.settings(), 0), KeyUses()
        self.profiles = Profiles(self.config, self.scheduler, self.key_uses)

    def reserved(self):
        return self.profiles.of(KEY)["m"].association.reservation.reserved


@pytest.fixture
def site():
    return Site()


def test_a_profile_is_kept_until_the_key_is_read_again_and_the_key_s_use_outlasts_it(site):
    first = site.profiles.of(KEY)
    assert site.profiles.of(KEY) is first

    second = site.profiles.of(Key(id="k", org="A", team="a", rpm=9))

    assert (first.limits.rpm, second.limits.rpm) == (5, 9)
    assert second.key_use is first.key_use is site.key_uses.of(KEY, 0)


def test_a_reload_gives_a_profile_the_new_settings_and_reservation(site):
    before, doubled = site.reserved(), settings(model(URL), capacity=16)

    site.config.current = GatewayConfig.of(doubled)
    site.scheduler.configure(doubled, 0)

    assert site.profiles.of(KEY).settings is doubled
    assert site.reserved() == 2 * before > 0


def test_a_replica_that_keeps_to_its_fraction_gets_the_smaller_reservation_without_a_reload(site):
    before = site.reserved()

    site.scheduler.configure(settings(model(URL), capacity=4), 0)

    assert 2 * site.reserved() == before > 0


def test_an_end_user_s_profile_keeps_no_use_since_an_idle_end_user_is_forgotten(site):
    assert site.profiles.of(Key(id="k", org="A", team="a", owner="p", for_end_user=True)).key_use is None


def test_profiles_are_dropped_at_their_limit(site, monkeypatch):
    monkeypatch.setattr(module, "MAX_PROFILES", 1)
    first = site.profiles.of(KEY)

    site.profiles.of(Key(id="other", org="A", team="a"))

    assert site.profiles.of(KEY) is not first
