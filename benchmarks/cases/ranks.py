"""The 32-GPU cluster as data-parallel ranks, beside the same engines as separate URLs.

The server's own `MetricsPoller` runs in virtual time. It finds the ranks in the text of a simulated
`/metrics`, which shows the moment at which it was asked for and arrives as late as vLLM's would.
"""

import math
import random
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from benchmarks.cases import Row
from benchmarks.cases.simulated import CHAT, ENGINE, LONG, PRICES, SEATS, SLOTS, Run
from llmflow.clock import Clock
from llmflow.config.settings import Model, Org, Pool, Settings, UpstreamSettings
from llmflow.gateway.engines.metrics import EngineMetrics, parse_metrics
from llmflow.gateway.engines.metrics_poller import MetricsPoller
from llmflow.gateway.engines.upstream import Upstreams
from llmflow.scheduler.engine import Engine
from llmflow.scheduler.fairshare import BORROWING
from llmflow.simulation.cluster.engines import Timeline, VirtualEngine
from llmflow.simulation.cluster.gateways import PrioritiesOnly, Queueing, SimulatedGateway
from llmflow.simulation.comparison.workload import closed_loop, replay
from llmflow.simulation.engine import EngineSettings
from llmflow.simulation.vllm_api.metrics import render_metrics

# By the ranks behind a URL. Those for 1 and 8 were measured on vLLM 0.32; that for 4 lies on their curve.
READING_SECONDS = {1: 0.011, 4: 0.038, 8: 0.126}
LONE_REQUESTS = [15 + 2.03 * n for n in range(8)]  # seconds
BURSTS = 45.1, 110.17  # during the cooldown after those requests' reclaims, and after its end
END = 120
MAX_RATIO = 1.25
SEEDS = 1, 2


class VirtualClock(Clock):
    """Runs coroutines that only ever sleep on a `Timeline`."""

    def __init__(self, timeline: Timeline) -> None:
        self.monotonic = self.time = lambda: timeline.now
        self._timeline = timeline

    def call_later(self, delay: float, callback: Callable[[], object]) -> types.SimpleNamespace:
        pending = [callback]
        self._timeline.after(delay, lambda: pending and callback())
        return types.SimpleNamespace(cancel=pending.clear)

    @types.coroutine
    def sleep(self, delay: float) -> Generator[float, None, None]:
        yield delay

    def run(self, coroutine: Coroutine[float, None, None]) -> None:
        self._timeline.after(coroutine.send(None), lambda: self.run(coroutine))


class VirtualServer(NamedTuple):
    """The ranks behind one URL, as `VllmClient` shows them."""

    ranks: list[VirtualEngine]
    clock: VirtualClock

    async def metrics(self, _timeout: float) -> EngineMetrics | None:
        page = render_metrics([rank.engine for rank in self.ranks], [{}] * len(self.ranks))
        await self.clock.sleep(READING_SECONDS[len(self.ranks)])
        return parse_metrics(page)


class Polling(Queueing):
    """This gateway, told only the URLs of servers that have `ranks` ranks each."""

    def __init__(self, settings: Settings, engine: EngineSettings, ranks: int) -> None:
        super().__init__(settings, lambda _: engine)
        clock = VirtualClock(self.timeline)
        self._upstreams = Upstreams(self.scheduler.engines_by_model, settings.models.values(), clock)
        for upstream in self._upstreams.all:
            nodes = [VirtualEngine(engine, self.timeline, self._output, self._end) for _ in range(ranks)]
            upstream.client, self.nodes[upstream.engine] = VirtualServer(nodes, clock), nodes[0]
            poller = MetricsPoller(
                upstream,
                self.scheduler,
                clock,
                carry_out=self._carry_out,
                on_ranks_changed=self._follow_ranks,
                on_restart=upstream.readings.record_restart,
                on_reading=lambda: None,
            )
            clock.run(poller.run())

    def _tick(self, engine: Engine) -> None:
        """The pollers tick the engines."""

    def _follow_ranks(self) -> None:
        orders = self.scheduler.configure(self.settings, self.timeline.now)
        self._upstreams.configure(self.scheduler.engines_by_model, self.settings.models.values())
        for engine, upstream in self._upstreams.by_engine.items():
            self.nodes[engine] = upstream.client.ranks[engine.rank]
        self._carry_out(orders)


class Outcome(NamedTuple):
    wait: float  # B's p99
    closes: int


def measure(urls: int, ranks: int, engine: EngineSettings, seed: int, policy: str = "queue") -> Outcome:
    """A floods the cluster. B sends lone requests, and then twice fills its seats at once."""
    upstreams = tuple(UpstreamSettings(name=str(n), base_url=f"http://{n}", key="") for n in range(urls))
    settings = Settings(
        master_key="",
        orgs={org: Org(name=org, share=Fraction(seats, 256)) for org, seats in SEATS.items()},
        pools={"p": Pool(name="p", capacity=256)},
        models={"m": Model(name="m", upstream_model="m", pool="p", upstreams=upstreams, prices=PRICES)},
    )
    gateway: SimulatedGateway = (
        Polling(settings, engine, ranks) if policy == "queue" else PrioritiesOnly(settings, lambda _: engine)
    )
    run = Run(policy, engine, random.Random(seed))
    closed_loop(gateway, 1000, run.maker("A", LONG, stream=engine.plugin), start=1)
    owner, phase = run.maker("B", CHAT), run.dice.random()  # against the readings
    replay(gateway, [(time + phase, owner()) for time in sorted([*LONE_REQUESTS, *BURSTS * SEATS["B"]])])
    gateway.timeline.run_until(END if policy == "queue" else END + 150)
    owners = [r for r in gateway.requests if r.org == "B"]
    if policy != "queue":  # B's earlier requests still wait, so the last of a burst exceed its seats
        owners = [r for r in owners if r.priority < BORROWING]
    waits = sorted(math.inf if r.wait is None else r.wait for r in owners)
    return Outcome(waits[math.ceil(0.99 * len(waits)) - 1], sum(r.closes for r in gateway.requests))


def worst(urls: int, ranks: int, *, plugin: bool, policy: str = "queue") -> Outcome:
    """The worst of each figure over the engine sizes and the seeds."""
    engines = [replace(ENGINE, slots=slots * 4 // (urls * ranks), plugin=plugin) for slots in SLOTS]
    outcomes = [measure(urls, ranks, engine, seed, policy) for engine in engines for seed in SEEDS]
    return Outcome(*map(max, zip(*outcomes, strict=True)))


def rows() -> Iterator[Row]:
    for name, urls, ranks in ("Four ranks behind one URL", 1, 4), ("Four URLs of eight ranks", 4, 8):
        control = worst(urls * ranks, 1, plugin=False, policy="priorities")
        for case, plugin in (f"{name}; B bursts", False), ("The same, streamed, with the plug-in", True):
            ours, separate = worst(urls, ranks, plugin=plugin), worst(urls * ranks, 1, plugin=plugin)
            for n, (figure, form) in enumerate(
                [("B's p99 wait", "{:.2f} s"), ("borrowers closed", "{:.0f}")]
            ):
                yield Row(
                    "The same" if n else case,
                    figure,
                    form.format(control[n]),
                    f"{form.format(ours[n])} ({form.format(separate[n])} as separate URLs)",
                    form.format(MAX_RATIO * separate[n]),
                    ours[n] <= MAX_RATIO * separate[n],
                )
