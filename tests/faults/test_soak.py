"""The soak's verdict."""

import pytest

from benchmarks.soak import Reading, growth

FLAT = Reading(memory=100, sockets=3, series=150, records=0)


@pytest.mark.parametrize(("name", "value"), [("memory", 105), ("sockets", 4), ("series", 151)])
def test_growth_counts_once_the_gateway_is_warm(name, value):
    readings = [Reading(80, 2, 140, 0), *[FLAT] * 9]
    assert growth(readings) == []

    readings[6] = FLAT._replace(**{name: value})

    assert growth(readings) == [name]
