"""The wording that the terminal and the page share."""

from collections.abc import Iterator

from llmflow.simulation.comparison.results import Comparison, Figures, Outcome, PoolResult, Wait
from llmflow.simulation.settings import EngineSettings

POLICY_TITLES = {
    "none": "No priorities",
    "priorities": "Priorities only, as in the Go gateway",
    "queue": "This gateway",
}
KEY = (
    "A wait runs from arrival to the first token of the attempt that was kept. Requests that still wait at "
    'the end count with their wait so far, and ">" marks a figure that they could raise. Refused ones count '
    "as the longest. Lost work is the part of the computed tokens that reclaim threw away."
)


def opening(comparison: Comparison) -> str:
    return (
        f"This is a simulation, not a measurement: {duration(comparison.seconds)} on a model of vLLM, "
        f"with seed {comparison.seed}."
    )


def duration(seconds: float) -> str:
    """As it is written on the command line."""
    minutes, rest = divmod(round(seconds, 3), 60)
    parts = zip((*divmod(minutes, 60), round(rest, 3)), "hms", strict=True)
    return "".join(f"{number:g}{unit}" for number, unit in parts if number) or "0s"


def engines(count: int, engine: EngineSettings) -> str:
    return (
        f"{count} engine{'s' * (count != 1)} with {engine.slots} slots, "
        f"{engine.kv_tokens:,} tokens of KV cache, a context of {engine.max_model_len:,}, "
        f"steps of {engine.step_seconds * 1e3:.4g} ms plus "
        f"{engine.token_seconds * 1e6:.4g} us a token, {'the' if engine.plugin else 'no'} plug-in"
    )


def wait(figure: Wait | None) -> str:
    if figure is None:
        return "-"
    if (seconds := figure.seconds) is None:
        return "refused"
    return f"{'>' * figure.at_least}{seconds:.{2 if seconds < 10 else 1 if seconds < 100 else 0}f} s"


def utilisation(outcome: Outcome) -> str:
    return f"{outcome.slot_utilisation:.1%} of the slots in use, {outcome.kv_utilisation:.1%} of the KV cache"


def headings(pool: PoolResult) -> list[str]:
    """Each is on two lines."""
    return [
        *("\nOrganisation", "\nShare", "Seats\nowned", "Seats\nrun", f"Part of\n{pool.usage_unit}"),
        *("Median\nwait", "p99\nwait", "\nRequests", "Still\nwaiting", "\nRefused", "Lost\nwork"),
    ]


def rows(outcome: Outcome) -> Iterator[list[str]]:
    for name, org in outcome.orgs.items():
        yield [name, f"{org.share:.2%}", str(org.reserved), *_cells(org.figures)]
        for team, figures in org.teams.items():
            yield [f"  {team or '(no team)'}", "", "", *_cells(figures)]


def _cells(figures: Figures) -> list[str]:
    return [
        f"{figures.mean_seats:.1f}",
        "-" if figures.usage_part is None else f"{figures.usage_part:.1%}",
        wait(figures.wait_median),
        wait(figures.wait_p99),
        *(f"{count:,}" for count in (figures.requests, figures.still_waiting, figures.refused)),
        f"{figures.lost_work:.1%}",
    ]
