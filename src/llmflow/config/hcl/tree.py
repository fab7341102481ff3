"""A parsed file. Expressions are constant, so only their values are kept."""

from dataclasses import dataclass, field
from enum import Enum
from fractions import Fraction
from typing import TypeAlias


class Broken(Enum):
    """The value of an expression whose error is already reported. It spreads, and causes no other."""

    BROKEN = "broken"


BROKEN = Broken.BROKEN

Value: TypeAlias = "bool | Fraction | str | list[Node] | dict[str, Node] | Broken | None"


@dataclass(frozen=True)
class Node:
    value: Value
    at: int


@dataclass(frozen=True)
class Assignment:
    name: str
    at: int
    node: Node


@dataclass
class Body:
    assignments: list[Assignment] = field(default_factory=list)
    blocks: list["Block"] = field(default_factory=list)
    skipped: set[str] = field(default_factory=set)  # the names in statements that did not parse


@dataclass(frozen=True)
class Block:
    name: str
    at: int
    labels: tuple[Node, ...]
    body: Body
