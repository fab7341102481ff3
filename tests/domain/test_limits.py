import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmflow.domain import rate_limits
from llmflow.domain.key_cache import MAX_REFUSALS, CachedKey, KeyCache
from llmflow.domain.keys import Key
from llmflow.domain.rate_limits import AuthFailures, KeyLimits, KeyUse, Window
from llmflow.errors import ApiError


def key(**limits):
    return Key(id="k", org="o", team="t", **limits)


def limits_of(**limits):
    return KeyLimits.of(key(**limits))


def test_the_previous_minute_counts_by_its_overlap():
    window = Window()
    window.add(100, 59)
    window.add(1, 75)

    assert [window.count(now) for now in (75, 90, 150, 180)] == [76, 51, 0.5, 0]


def test_a_count_from_elsewhere_raises_ours_and_lapses_as_an_even_rate_would():
    window = Window()
    window.add(4, 70)

    window.raise_to(2, 75)
    assert window.count(75) == 4
    window.raise_to(64, 75)
    assert [window.count(now) for now in (75, 105, 180)] == [64, 34, 0]


@given(st.lists(st.tuples(st.floats(0, 70), st.integers(0, 100)), max_size=6), st.integers(0, 150))
def test_the_wait_is_enough_and_no_more(additions, target):
    window, now = Window(), 0.0
    for pause, amount in additions:
        now += pause
        window.add(amount, now)

    wait = window.wait(target, now)

    assert wait < 0.01 or window.count(now + wait - 0.01) > target
    assert window.count(now + wait + 1e-6) <= target


def test_limits_are_checked_in_order_and_the_wait_covers_them_all():
    use = KeyUse()
    use.take(0, 0)
    use.take(0, 0)
    use.settle(0, 1000, 0)

    for limits, named in [
        ({"max_inflight": 1, "rpm": 2, "tpm": 101}, "max in-flight"),
        ({"rpm": 2, "tpm": 101}, "requests per minute"),
        ({"tpm": 101}, "tokens per minute"),
    ]:
        with pytest.raises(ApiError, match=named) as refused:
            use.check(limits_of(**limits), 0)
        assert b"Retry-After: 114\r\n" in refused.value.headers
    use.check(limits_of(max_inflight=2, rpm=3, tpm=1001), 0)


def test_token_headers_count_what_is_held():
    use = KeyUse()
    use.take(300, 0)

    assert use.headers(limits_of(), 0) == b""
    assert use.headers(limits_of(tpm=1000), 0).splitlines() == [
        b"x-ratelimit-limit-tokens: 1000",
        b"x-ratelimit-remaining-tokens: 700",
    ]


def is_limited(failures, peer):
    try:
        failures.check(peer, 0)
    except ApiError:
        return True
    return False


@pytest.mark.parametrize(
    ("failed", "other", "together"),
    [
        ("192.0.2.1", "192.0.2.2", False),
        ("192.0.2.1", "::ffff:192.0.2.1", True),
        ("::ffff:192.0.2.1", "::ffff:192.0.2.2", False),
        ("2001:db8::1", "2001:db8::ffff:2", True),
        ("2001:db8::1", "2001:db8:0:1::1", False),
        ("fe80::1%eth0", "fe80::2%eth0", True),
    ],
)
def test_failures_count_by_network(failed, other, together):
    failures = AuthFailures(lambda: 1)
    failures.add(failed, 0)

    assert is_limited(failures, other) is together


def test_a_limit_of_zero_is_off():
    failures = AuthFailures(lambda: 0)
    failures.add("192.0.2.1", 0)

    assert not is_limited(failures, "192.0.2.1")


def test_the_networks_remembered_are_bounded(monkeypatch):
    monkeypatch.setattr(rate_limits, "MAX_NETWORKS", 2)
    failures = AuthFailures(lambda: 1)
    peers = ["192.0.2.1", "192.0.2.2", "192.0.2.3"]
    for peer in peers:
        failures.add(peer, 0)

    assert [is_limited(failures, peer) for peer in peers] == [False, True, True]


def test_a_spray_of_bad_keys_evicts_no_good_one():
    cache = KeyCache(ttl=lambda: 30)
    cache.remember(b"good", key(), 0)

    for n in range(200_000):
        cache.remember_refusal(b"%d" % n, "unknown", 6)

    assert cache.get(b"good") == CachedKey(key(), 0, 0)
    assert sum(cache.refusal(b"%d" % n, 0) == "unknown" for n in range(200_000)) == MAX_REFUSALS
