"""Limits on rates: a key's requests in flight, requests and tokens per minute, and failed authentications."""

import ipaddress
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Self

from msgspec import Struct

from llmflow.domain.keys import Key
from llmflow.errors import ApiError

MINUTE = 60.0
MAX_END_USERS = 50_000  # for each front end; only end users who were active lately count
MAX_NETWORKS = 65_536  # Past this, the network that failed longest ago is forgotten.

# OpenAI's header lines. The first formatting fills in the limit, and the second what remains of it.
_HEADERS = b"x-ratelimit-limit-%b: %d\r\nx-ratelimit-remaining-%b: %%d\r\n"


class KeyLimits(Struct, frozen=True, gc=False):
    """The limits of one key, or of one end user of a front end. A limit of 0 is no limit."""

    max_inflight: int
    rpm: int
    tpm: int
    subject: str  # "key" or "person", for a refusal's message
    request_headers: bytes
    token_headers: bytes

    @classmethod
    def of(cls, key: Key) -> Self:
        return cls(
            max_inflight=key.max_inflight,
            rpm=key.rpm,
            tpm=key.tpm,
            subject="person" if key.for_end_user else "key",
            request_headers=_HEADERS % (b"requests", key.rpm, b"requests"),
            token_headers=_HEADERS % (b"tokens", key.tpm, b"tokens"),
        )


class Window:
    """A count over the last 60 seconds, in constant memory.

    It is this minute's count, plus the part of the previous minute's that lies within the last 60 seconds.
    For example, 15 s into a minute, three quarters of the previous minute still count.
    """

    __slots__ = ("_current", "_ends", "_previous")

    def __init__(self) -> None:
        self._ends = 0.0  # when the current minute ends
        self._current = self._previous = 0

    def add(self, amount: int, now: float) -> None:
        if now >= self._ends:
            self._roll(now)
        self._current += amount

    def count(self, now: float) -> float:
        if now >= self._ends:
            self._roll(now)
        return self._current + self._previous * ((self._ends - now) / MINUTE)

    def raise_to(self, count: float, now: float) -> None:
        """Adopt a higher count from another replica, as if the difference had come evenly."""
        lacking = int(count - self.count(now))
        if lacking > 0:
            self._current += round(lacking * (1 - (self._ends - now) / MINUTE))
            self._previous += lacking

    def wait(self, target: float, now: float) -> float:
        """Return the seconds until the count is down to `target`, if nothing is added."""
        if self.count(now) <= target:
            return 0.0
        if self._current <= target:
            minutes = 1 - (target - self._current) / self._previous
        else:
            minutes = 2 - target / self._current
        return minutes * MINUTE - now % MINUTE

    def _roll(self, now: float) -> None:
        self._previous = self._current if now < self._ends + MINUTE else 0
        self._current = 0
        self._ends = (now // MINUTE + 1) * MINUTE


class KeyUse:
    """What one key, or one end user of a front end, is using of its limits.

    A request in flight counts with an estimate of its tokens until its true count is known. Otherwise a burst
    of parallel requests would all pass before the first is counted.
    """

    __slots__ = ("_held_tokens", "_requests", "_tokens", "inflight")

    def __init__(self) -> None:
        self.inflight = 0
        self._held_tokens = 0
        self._requests = Window()
        self._tokens = Window()

    def check(self, limits: KeyLimits, now: float, receiving: int = 0) -> None:
        """Raise `ApiError` if the key may not start a request now. A refused request counts for nothing.

        `receiving` is the number of the key's other requests whose bodies are still being read.
        """
        full = 0 < limits.max_inflight <= self.inflight + receiving
        too_often = limits.rpm > 0 and self._requests.count(now) + receiving + 1 > limits.rpm
        too_much = limits.tpm > 0 and self._tokens.count(now) + self._held_tokens >= limits.tpm
        if not (full or too_often or too_much):
            return
        limit = (
            "max in-flight requests" if full else f"{'requests' if too_often else 'tokens'} per minute limit"
        )
        # Nobody knows when a request in flight will end, so `max_inflight` adds nothing to the wait.
        wait = max(
            self._requests.wait(limits.rpm - 1, now) if too_often else 0,
            self._tokens.wait(limits.tpm - 1, now) if too_much else 0,
        )
        reason = f"{limit} reached for this {limits.subject}"
        raise ApiError(429, reason, retry_after=wait, headers=self.headers(limits, now))

    def take(self, estimated_tokens: int, now: float) -> None:
        """Count a request that starts."""
        self.inflight += 1
        self._held_tokens += estimated_tokens
        self._requests.add(1, now)

    def settle(self, estimated_tokens: int, tokens: int, now: float) -> None:
        """Count a request that ends: its true `tokens` replace the estimate that `take` was given."""
        self.inflight -= 1
        self._held_tokens -= estimated_tokens
        self._tokens.add(tokens, now)

    def add(self, requests: int, tokens: int, now: float) -> None:
        """Add to the per-minute counts, but not to those in flight. A negative number subtracts."""
        self._requests.add(requests, now)
        self._tokens.add(tokens, now)

    def minute(self, now: float) -> tuple[float, float]:
        """Return the requests and the tokens of the last minute."""
        return self._requests.count(now), self._tokens.count(now)

    def raise_to(self, requests: float, tokens: float, now: float) -> None:
        self._requests.raise_to(requests, now)
        self._tokens.raise_to(tokens, now)

    def idle(self, now: float) -> bool:
        """Whether there is nothing to count, so that this object can be forgotten."""
        return not (self.inflight or self._requests.count(now) or self._tokens.count(now))

    def headers(self, limits: KeyLimits, now: float) -> bytes:
        """Return OpenAI's `x-ratelimit-*` header lines, for the limits that the key has."""
        lines = b""
        if rpm := limits.rpm:
            left = rpm - self._requests.count(now)
            lines = limits.request_headers % (left if left > 0 else 0)
        if tpm := limits.tpm:
            left = tpm - self._tokens.count(now) - self._held_tokens
            lines += limits.token_headers % (left if left > 0 else 0)
        return lines


class KeyUses:
    """A `KeyUse` for each key that was used, and for each end user of a front end until that user is idle."""

    def __init__(self) -> None:
        self._keys: defaultdict[str, KeyUse] = defaultdict(KeyUse)
        self._end_users: defaultdict[str, OrderedDict[str, KeyUse]] = defaultdict(OrderedDict)

    def permanent(self, key: Key) -> KeyUse | None:
        """Return the key's `KeyUse` to keep, or None for an end user, whose counts are dropped when idle."""
        return None if key.for_end_user else self._keys[key.id]

    def of(self, key: Key, now: float) -> KeyUse:
        """Raises `ApiError` for a new end user of a front end that has too many."""
        if use := self.permanent(key):
            return use
        end_users = self._end_users[key.id]
        if key.owner not in end_users:
            _forget_idle(end_users, now)
            if len(end_users) >= MAX_END_USERS:
                raise ApiError(
                    429, f"this front end has {MAX_END_USERS:,} people at once already", retry_after=1
                )
            end_users[key.owner] = KeyUse()
        return end_users[key.owner]

    def minutes(self, now: float) -> Iterator[tuple[str, str, float, float]]:
        """Yield each key's id, its end user or "", and the requests and tokens of their last minute."""
        for key_id, use in self._keys.items():
            if not use.idle(now):
                yield key_id, "", *use.minute(now)
        for key_id, end_users in self._end_users.items():
            for person, use in end_users.items():
                yield key_id, person, *use.minute(now)


def _forget_idle(end_users: OrderedDict[str, KeyUse], now: float) -> None:
    """Drop the idle among the next 8 end users. Run for each new end user, this outpaces arrivals."""
    for _ in range(min(len(end_users), 8)):
        name, use = end_users.popitem(last=False)
        if not use.idle(now):
            end_users[name] = use


class AuthFailures:
    """Limits failed authentications for each client network. A limit of 0 is no limit."""

    def __init__(self, per_minute: Callable[[], int]) -> None:
        self._per_minute = per_minute
        self._windows: OrderedDict[str, Window] = OrderedDict()

    def check(self, peer: str, now: float) -> None:
        window, limit = self._windows.get(_network(peer)), self._per_minute()
        if limit and window is not None and window.count(now) + 1 > limit:
            wait = window.wait(limit - 1, now)
            raise ApiError(429, "too many failed authentications from this address", retry_after=wait)

    def add(self, peer: str, now: float) -> None:
        network = _network(peer)
        self._windows.setdefault(network, Window()).add(1, now)
        self._windows.move_to_end(network)
        if len(self._windows) > MAX_NETWORKS:
            self._windows.popitem(last=False)


def _network(peer: str) -> str:
    """Return an IPv4 address as it is, and an IPv6 address's /64, since a host often has a whole /64."""
    if ":" not in peer:
        return peer
    address = ipaddress.IPv6Address(peer)
    return str(address.ipv4_mapped or address.packed[:8].hex())
