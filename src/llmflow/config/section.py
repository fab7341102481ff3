"""A block, read against its schema."""

from dataclasses import dataclass, field
from typing import Any

from llmflow.config.schema import Schema


@dataclass
class Section:
    schema: Schema
    at: int
    label: str = ""
    values: dict[str, Any] = field(default_factory=dict)  # the valid attributes
    positions: dict[str, int] = field(default_factory=dict)  # of every value that is set, valid or not
    entries: dict[str, dict[str, int]] = field(default_factory=dict)  # positions in objects, by key
    children: dict[str, list["Section"]] = field(default_factory=dict)
    garbled: set[str] = field(default_factory=set)  # names that a reported mistake may have hidden

    def lacks(self, name: str) -> bool:
        """Whether an attribute or block is surely absent, so that saying so repeats no other error."""
        return not (name in self.positions or name in self.children or name in self.garbled)

    def every(self, name: str) -> list["Section"]:
        return self.children.get(name, [])

    def first(self, name: str) -> "Section | None":
        return next(iter(self.every(name)), None)

    def only(self, name: str) -> "Section":
        """The block, or an empty one in its place."""
        return self.first(name) or Section(self.schema.blocks[name], self.at)

    def settings(self) -> dict[str, Any]:
        """The values, under the names of their fields."""
        return {self.schema.attributes[name].setting or name: value for name, value in self.values.items()}
