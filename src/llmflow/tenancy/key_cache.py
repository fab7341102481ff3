"""Keys that were looked up lately, by the hash of their secret."""

import math
from collections import OrderedDict
from typing import TypeVar

from msgspec import Struct

from llmflow.tenancy.keys import Key

MAX_KEYS = 200_000
MAX_MISSES = 50_000
LONGEST_LOOKUP = 60.0  # well past the store's deadline

V = TypeVar("V")


class _Entry(Struct, gc=False):
    key: Key
    looked_up_at: float
    generation: int  # the changes up to this one are accounted for


class KeyCache:
    """Valid keys and misses are in separate bounded maps, so that a spray of bad keys evicts no good one.

    A full map drops its oldest entry. Using an entry never lengthens its life. A change only leaves a
    mark on its scope, which each entry checks at its next use: disabling an organisation costs the same
    however many of its keys are cached.
    """

    def __init__(self, ttl: float) -> None:
        self.ttl = ttl
        self.generation = 0  # counts changes
        self._keys: OrderedDict[bytes, _Entry] = OrderedDict()
        self._misses: OrderedDict[bytes, float] = OrderedDict()
        self._changes: OrderedDict[tuple[str, str], tuple[int, float]] = OrderedDict()

    def get(self, secret_hash: bytes) -> tuple[Key, float] | None:
        """The key and when it was looked up, however long ago: infinitely long, if it has changed since."""
        entry = self._keys.get(secret_hash)
        if entry is None:
            return None
        if entry.generation != self.generation:
            if self.changed_since(entry.key, entry.generation):
                entry.looked_up_at = -math.inf
            entry.generation = self.generation
        return entry.key, entry.looked_up_at

    def missed(self, secret_hash: bytes, now: float) -> bool:
        return now < self._misses.get(secret_hash, now)

    def remember(self, secret_hash: bytes, key: Key | None, now: float) -> None:
        if key is None:
            self._keys.pop(secret_hash, None)
            _put(self._misses, secret_hash, now + self.ttl / 5, MAX_MISSES)
        else:
            _put(self._keys, secret_hash, _Entry(key, now, self.generation), MAX_KEYS)

    def invalidate(self, scope: tuple[str, str], now: float) -> None:
        """`scope` is a kind and a name, as for a budget."""
        self._misses.clear()  # a miss has no scope, and the change may have brought its key back
        self.generation += 1
        self._changes[scope] = self.generation, now
        self._changes.move_to_end(scope)
        # What was read before an old change has expired anyway.
        while next(iter(self._changes.values()))[1] < now - self.ttl - LONGEST_LOOKUP:
            self._changes.popitem(last=False)

    def changed_since(self, key: Key, generation: int) -> bool:
        scopes = (
            ("key", key.id),
            ("user", key.owner),
            ("project", f"{key.team}/{key.project}"),
            ("team", key.team),
            ("org", key.org),
        )
        return any(self._changes[scope][0] > generation for scope in scopes if scope in self._changes)

    def overtaken(self, found: Key | None, generation: int) -> bool:
        """Whether a lookup that began at `generation` must be made again."""
        return generation != self.generation if found is None else self.changed_since(found, generation)


def _put(entries: OrderedDict[bytes, V], secret_hash: bytes, value: V, bound: int) -> None:
    entries[secret_hash] = value
    entries.move_to_end(secret_hash)
    if len(entries) > bound:
        entries.popitem(last=False)
