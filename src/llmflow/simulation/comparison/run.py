"""Runs one scenario under one policy, and puts the policies' outcomes side by side."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from llmflow.config.settings import Settings
from llmflow.simulation.cluster.gateways import POLICIES
from llmflow.simulation.comparison import words
from llmflow.simulation.comparison.hardware import Hardware
from llmflow.simulation.comparison.results import Comparison, Outcome, PoolResult
from llmflow.simulation.comparison.tally import Tally
from llmflow.simulation.comparison.workload import Replay, Source

POINTS = 240  # of each curve, however long the run
SAMPLES = 10  # for each point


@dataclass(frozen=True, kw_only=True)
class Scenario:
    settings: Settings
    hardware: Hardware
    sources: Sequence[Source]
    seconds: float
    seed: int = 1
    notes: Sequence[str] = ()


def run(scenario: Scenario, policy: str, advance: Callable[[], object] = lambda: None) -> dict[str, Outcome]:
    """By pool. `advance` is called after each of the `POINTS`."""
    gateway = POLICIES[policy](scenario.settings, scenario.hardware.engines.__getitem__)
    tally = Tally(gateway)
    for index, source in enumerate(scenario.sources):
        # A generator each, so that a source draws the same requests under every policy.
        source.begin(gateway, scenario.hardware.contexts, random.Random(f"{scenario.seed}/{index}"))
    jitter = random.Random(scenario.seed)  # or samples could keep in step with the traffic
    for point in range(POINTS):
        for sample in range(SAMPLES):
            gateway.timeline.run_until(
                scenario.seconds * (point + (sample + jitter.random()) / SAMPLES) / POINTS
            )
            tally.sample(point)
        advance()
    gateway.timeline.run_until(scenario.seconds)
    tally.finish()
    return {
        pool: tally.outcome(pool, "cost" if _priced(scenario.settings, pool) else "tokens")
        for pool, engines in scenario.hardware.serving.items()
        if engines
    }


def compare(scenario: Scenario, outcomes: Mapping[str, Mapping[str, Outcome]]) -> Comparison:
    """`outcomes` are by policy and pool. Pools that were sent nothing are left out."""
    pools = {
        name: PoolResult(
            capacity=scenario.settings.pools[name].capacity,
            usage_unit="GPU-hours" if _priced(scenario.settings, name) else "tokens",
            policies={policy: by_pool[name] for policy, by_pool in outcomes.items()},
        )
        for name, outcome in next(iter(outcomes.values())).items()
        if any(org.figures.requests for org in outcome.orgs.values())
    }
    replays = [source for source in scenario.sources if isinstance(source, Replay)]
    notes = [
        note for replay in replays for note in replay.notes(scenario.hardware.contexts, scenario.seconds)
    ]
    kinds = Counter(scenario.hardware.engines.values())
    return Comparison(
        seconds=scenario.seconds,
        seed=scenario.seed,
        engines=[words.engines(count, engine) for engine, count in kinds.items()],
        workload=[str(source) for source in scenario.sources],
        notes=[*scenario.notes, *notes, *([] if pools else ["No request was sent during the run."])],
        credits=sorted({replay.trace.format.credit for replay in replays} - {""}),
        pools=pools,
    )


def _priced(settings: Settings, pool: str) -> bool:
    return not any(model.prices.free for model in settings.models.values() if model.pool == pool)
