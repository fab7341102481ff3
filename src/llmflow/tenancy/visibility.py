"""Whose keys, records and audit entries a caller may see."""

from msgspec import Struct


class Visibility(Struct, frozen=True, kw_only=True):
    """A thing is visible if any one of these covers it."""

    everything: bool = False
    orgs: frozenset[str] = frozenset()
    teams: frozenset[str] = frozenset()
    owner: str = ""  # what this user owns; empty for nobody


EVERYTHING = Visibility(everything=True)
