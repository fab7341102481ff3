"""Keys that were looked up lately, by the hash of their secret."""

from collections import OrderedDict
from typing import TypeVar

from llmflow.tenancy.keys import Key

MAX_KEYS = 200_000
MAX_MISSES = 50_000

V = TypeVar("V")


class KeyCache:
    """Valid keys and misses are in separate bounded maps, so that a spray of bad keys evicts no good one.

    A full map drops its oldest entry. Using an entry never lengthens its life.
    """

    def __init__(self, ttl: float) -> None:
        self.ttl = ttl
        # Counts invalidations. A lookup that began before one may have read what has since been revoked.
        self.generation = 0
        self._keys: OrderedDict[bytes, tuple[Key, float]] = OrderedDict()
        self._misses: OrderedDict[bytes, float] = OrderedDict()

    def get(self, secret_hash: bytes) -> tuple[Key, float] | None:
        """The key and when it was looked up, however long ago."""
        return self._keys.get(secret_hash)

    def missed(self, secret_hash: bytes, now: float) -> bool:
        return now < self._misses.get(secret_hash, now)

    def remember(self, secret_hash: bytes, key: Key | None, now: float) -> None:
        if key is None:
            self._keys.pop(secret_hash, None)
            _put(self._misses, secret_hash, now + self.ttl / 5, MAX_MISSES)
        else:
            _put(self._keys, secret_hash, (key, now), MAX_KEYS)

    def forget(self, key_id: str) -> None:
        self.generation += 1
        for secret_hash in [h for h, (key, _) in self._keys.items() if key.id == key_id]:
            del self._keys[secret_hash]


def _put(entries: OrderedDict[bytes, V], secret_hash: bytes, value: V, bound: int) -> None:
    entries[secret_hash] = value
    entries.move_to_end(secret_hash)
    if len(entries) > bound:
        entries.popitem(last=False)
