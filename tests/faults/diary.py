"""A file of JSON lines that many processes append to. A line is one write, so a kill cannot lose it."""

import json
import time


class Diary:
    def __init__(self, path):
        self._path = path
        self._entries = []
        self._read = 0
        path.touch()

    def write(self, **entry):
        with self._path.open("ab", buffering=0) as file:
            file.write(json.dumps(entry | {"at": time.time()}).encode() + b"\n")

    def entries(self, **wanted):
        with self._path.open("rb") as file:
            file.seek(self._read)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._read += len(whole + newline)
        self._entries += map(json.loads, whole.splitlines())
        return [entry for entry in self._entries if wanted.items() <= entry.items()]
