"""From an attribute's HCL value to its setting, reading the file that it names, if any."""

import re

from llmflow.config.diagnostics import Invalid, Report, quoted
from llmflow.config.files import FileReader
from llmflow.config.hcl.tree import BROKEN, Node
from llmflow.config.hcl.values import type_name
from llmflow.config.kinds import PATH, File, Kind, ListOf, MapOf, Scalar

_PLAINLY_A_PATH = re.compile(r"(?:\.{0,2}|~)/[^+=]*|.*\.[a-z]{1,8}\s*")


class Converter:
    def __init__(self, report: Report, read_file: FileReader | None) -> None:
        self._report = report
        self._read_file = read_file

    def convert(self, name: str, kind: Kind, node: Node) -> object:
        """The setting, or `BROKEN` once its errors are reported."""
        if node.value is BROKEN:
            return BROKEN
        try:
            match kind:
                case Scalar():
                    return kind.convert(node.value)
                case File():
                    return self._file(kind, str(PATH.convert(node.value)))
                case ListOf():
                    return self._list(name, kind, node)
                case MapOf():
                    return self._map(name, kind, node)
        except Invalid as why:
            self._report.error(node.at, f"Invalid {name}", str(why))
            return BROKEN

    def _file(self, kind: File, path: str) -> object:
        if self._read_file is None:
            return "(not read)"
        try:
            return kind.convert(self._read_file(path, kind.file_kind))
        except Invalid as why:
            # Someone may have written the secret itself where its path belongs.
            shown = quoted(path) if _PLAINLY_A_PATH.fullmatch(path) else "named here"
            raise Invalid(f"the file {shown} {why}") from None

    def _list(self, name: str, kind: ListOf, node: Node) -> object:
        if not isinstance(node.value, list):
            raise Invalid(f"a list in [ ] is required, not {type_name(node.value)}")
        if len(node.value) < kind.fewest:
            raise Invalid(f"the list needs {kind.fewest} or more elements")
        if kind.most is not None and len(node.value) > kind.most:
            raise Invalid(f"the list has {len(node.value)} elements; at most {kind.most} are allowed")
        items = [self.convert(name, kind.item, item) for item in node.value]
        return BROKEN if BROKEN in items else kind.collect(items)

    def _map(self, name: str, kind: MapOf, node: Node) -> object:
        if not isinstance(node.value, dict):
            raise Invalid(f"an object in {{ }} is required, not {type_name(node.value)}")
        items = [
            (self.convert(name, kind.key, Node(key, item.at)), self.convert(name, kind.item, item))
            for key, item in node.value.items()
        ]
        return BROKEN if any(BROKEN in pair for pair in items) else dict(items)
