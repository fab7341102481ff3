"""What is kept for each of a front end's people is bounded."""

import pytest

from llmflow.domain import rate_limits
from llmflow.domain.keys import Key
from llmflow.domain.rate_limits import KeyLimits, KeyUses
from llmflow.errors import ApiError


def person(name, key_id="k"):
    return Key(id=key_id, org="A", team="a", owner=name, for_end_user=True, rpm=1)


def ask(uses, key, now, *, ends=True):
    use = uses.of(key, now)
    use.check(KeyLimits.of(key), now)
    use.take(0, now)
    if ends:
        use.settle(0, 1, now)
    return use


def test_only_idle_people_are_forgotten(monkeypatch):
    monkeypatch.setattr(rate_limits, "MAX_END_USERS", 3)
    uses = KeyUses()
    running = ask(uses, person("slow"), 0, ends=False)
    ask(uses, person("ada"), 0)
    ask(uses, person("bob"), 0)

    with pytest.raises(ApiError, match="3 people"):
        ask(uses, person("eve"), 1)
    with pytest.raises(ApiError, match="per minute"):
        ask(uses, person("ada"), 1)
    ask(uses, person("eve", "another"), 1)

    for minutes in range(3, 60, 3):
        ask(uses, person(f"new{minutes}"), minutes * 60)
        ask(uses, person(f"too{minutes}"), minutes * 60)
    assert uses.of(person("slow"), 3600) is running
