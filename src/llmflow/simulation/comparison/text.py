"""A comparison for a terminal, or for a script."""

import textwrap
from collections.abc import Iterator

import msgspec

from llmflow.simulation.comparison import words
from llmflow.simulation.comparison.results import Comparison, PoolResult

WIDTH = 100


def as_json(comparison: Comparison) -> bytes:
    return msgspec.json.encode(comparison)


def as_text(comparison: Comparison) -> str:
    setting = (*comparison.engines, *comparison.workload)
    lines = [words.opening(comparison), *map(_wrapped, comparison.notes), ""]
    lines += [textwrap.fill(line, WIDTH, initial_indent="- ", subsequent_indent="  ") for line in setting]
    for name, pool in comparison.pools.items():
        lines += ["", f"Pool {name}, {pool.capacity} seats", *_table(pool)]
    for paragraph in (words.KEY, *comparison.credits):
        lines += ["", _wrapped(paragraph)]
    return "\n".join(lines)


def _wrapped(paragraph: str) -> str:
    return textwrap.fill(paragraph, WIDTH, break_on_hyphens=False)


def _table(pool: PoolResult) -> Iterator[str]:
    head = [list(row) for row in zip(*(each.split("\n") for each in words.headings(pool)), strict=True)]
    bodies = {policy: list(words.rows(outcome)) for policy, outcome in pool.policies.items()}
    every_row = head + [row for body in bodies.values() for row in body]
    widths = [max(map(len, column)) for column in zip(*every_row, strict=True)]

    def line(row: list[str]) -> str:
        return "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])

    yield from map(line, head)
    for policy, body in bodies.items():
        yield f"\n{words.POLICY_TITLES[policy]}: {words.utilisation(pool.policies[policy])}"
        yield from map(line, body)
