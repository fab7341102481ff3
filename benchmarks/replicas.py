"""Three replicas against their targets, and their cost. Exits 1 if one is missed. See docs/figures.md."""

import argparse
import os
import sys

import uvloop

from benchmarks.speed.processes import Failed
from benchmarks.together import cost, guarantee
from llmflow.process import raise_file_limit

SITES = {"single": (1, False), "unshared": (3, False), "replicas": (3, True)}
BALANCERS = ("nginx", "haproxy")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cost", action="store_true", help="latency and CPU, in place of the targets")
    parser.add_argument("--sites", nargs="+", choices=SITES, default=list(SITES), help="about 3 minutes each")
    parser.add_argument("--balancers", nargs="*", choices=BALANCERS, default=BALANCERS)
    parser.add_argument("--bursts", type=int, help="only an owner's waits, in this many bursts of 4 s each")
    options = parser.parse_args()
    if options.bursts is not None and options.bursts < 1:
        parser.error("--bursts must be 1 or more")
    raise_file_limit()
    try:
        if options.cost:
            columns = dict(
                zip(["single", "replicas"], cost.measure(os.sched_getaffinity(0)).values(), strict=True)
            )
        else:
            columns = {}
            for name in options.sites:
                balancers = options.balancers if name == "replicas" else []
                columns[name] = uvloop.run(guarantee.measure(*SITES[name], balancers, options.bursts))
    except Failed as failure:
        sys.exit(f"The measurement failed: {failure}")
    print("| Figure |", " | ".join(columns), "| Target |\n|---|" + "---|" * (len(columns) + 1))
    for row, figure in enumerate(max(columns.values(), key=len)):
        cells = [figures[row].shown if row < len(figures) else "" for figures in columns.values()]
        print(f"| {figure.name} |", " | ".join(cells), f"| {figure.target} |")
    missed = [figure.name for figure in columns.get("replicas", ()) if not figure.met]
    for name in missed:
        print(f"Missed: {name}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
