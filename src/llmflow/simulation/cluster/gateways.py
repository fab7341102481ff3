"""The policies that the simulator compares, each as a gateway in front of the simulated engines."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

from llmflow.apis.parsed_request import BYTES_PER_TOKEN
from llmflow.config.settings import Settings, UpstreamSettings
from llmflow.domain.cost import Tokens
from llmflow.scheduler.affinity import Prompt
from llmflow.scheduler.engine import Engine
from llmflow.scheduler.fairshare import BORROWING, borrowing_priority, within_share_priority
from llmflow.scheduler.job import Action, Job, Order
from llmflow.scheduler.scheduler import Scheduler
from llmflow.simulation.cluster.engines import SimulatedRequest, Timeline, VirtualEngine
from llmflow.simulation.engine import EngineSettings


class SimulatedGateway(ABC):
    def __init__(self, settings: Settings, settings_of: Callable[[UpstreamSettings], EngineSettings]) -> None:
        self.settings = settings
        self.timeline = Timeline()
        self.scheduler = Scheduler(settings, 0.0)
        self.nodes = {
            engine: VirtualEngine(settings_of(engine.upstream), self.timeline, self._output, self._end)
            for engine in self.scheduler.engines
        }
        self.requests: list[SimulatedRequest] = []
        # A long run replaces these, to count the requests without keeping them.
        self.on_submit: Callable[[SimulatedRequest], object] = self.requests.append
        self.on_end: Callable[[SimulatedRequest], object] = lambda _: None

    def submit(self, request: SimulatedRequest) -> None:
        request.arrived_at = self.timeline.now
        self.on_submit(request)
        self._arrive(request, batch=self.settings.models[request.model].model_class == "batch")

    def running(self) -> Counter[str]:
        """The sequences that the engines are running now, by organisation."""
        nodes = self.nodes.values()
        return Counter(node.requests[sequence].org for node in nodes for sequence in node.engine.running)

    @abstractmethod
    def _arrive(self, request: SimulatedRequest, *, batch: bool) -> None: ...

    @abstractmethod
    def _leave(self, request: SimulatedRequest, tokens: int) -> None: ...

    def _output(self, request: SimulatedRequest) -> None:  # noqa: B027 - only `Queueing` needs this event
        pass

    def _end(self, request: SimulatedRequest) -> None:
        request.ended_at = self.timeline.now
        tokens = (
            Tokens(0, 0, 0) if request.refused else Tokens(request.prompt_tokens, request.output_tokens, 0)
        )
        request.cost = self.settings.models[request.model].prices.cost(tokens)
        self._leave(request, tokens.total)
        self.on_end(request)
        if request.on_end is not None:
            request.on_end()


class NoPriorities(SimulatedGateway):
    """A plain load balancer."""

    def _arrive(self, request: SimulatedRequest, *, batch: bool) -> None:
        self._send(request, 0)

    def _leave(self, request: SimulatedRequest, tokens: int) -> None:
        pass

    def _send(self, request: SimulatedRequest, priority: int) -> None:
        nodes = (self.nodes[engine] for engine in self.scheduler.engines_by_model[request.model])
        min(nodes, key=lambda node: len(node.requests)).send(request, priority)


class PrioritiesOnly(NoPriorities):
    """The policy of our Go predecessor: every request goes at once, at a priority chosen as it arrives."""

    def __init__(self, settings: Settings, settings_of: Callable[[UpstreamSettings], EngineSettings]) -> None:
        super().__init__(settings, settings_of)
        self._within_share: Counter[tuple[str, str]] = Counter()  # by pool and organisation

    def _arrive(self, request: SimulatedRequest, *, batch: bool) -> None:
        name = self.settings.models[request.model].pool
        pool = self.scheduler.pools[name]
        account = pool.fair_share.account(request.org)
        if self._within_share[name, request.org] < pool.whole.reservation(request.org).reserved:
            self._within_share[name, request.org] += 1
            self._send(request, within_share_priority(batch=batch, waits=False))
        else:
            self._send(request, borrowing_priority(batch=batch, rank=pool.fair_share.rank(account)))

    def _leave(self, request: SimulatedRequest, tokens: int) -> None:
        name = self.settings.models[request.model].pool
        pool = self.scheduler.pools[name]
        account = pool.fair_share.account(request.org)
        pool.fair_share.charge(account, account.team(request.team), request.cost, tokens, self.timeline.now)
        if request.priority < BORROWING:
            self._within_share[name, request.org] -= 1


class Queueing(SimulatedGateway):
    """This gateway: the server's own scheduler, with its orders carried out on the simulated engines."""

    def __init__(self, settings: Settings, settings_of: Callable[[UpstreamSettings], EngineSettings]) -> None:
        super().__init__(settings, settings_of)
        self._jobs: dict[SimulatedRequest, Job] = {}
        self._placed: dict[SimulatedRequest, VirtualEngine] = {}
        for engine in self.nodes:
            self._tick(engine)

    def _arrive(self, request: SimulatedRequest, *, batch: bool) -> None:
        now = self.timeline.now
        prompt = Prompt(self._text(request), (request.model, request.org)) if request.blocks else None
        association = self.scheduler.association(request.model, request.org, request.team, request.key)
        job = self._jobs[request] = association.job(
            1, request.prompt_tokens, batch, now, holder=request, prompt=prompt, background=request.background
        )
        self._carry_out(self.scheduler.submit(job, now))
        self._limit_wait(job)

    def _text(self, request: SimulatedRequest) -> bytes:
        """Make up a prompt, so that two prompts share a prefix exactly as far as their blocks do."""
        block_size = self.nodes[self.scheduler.engines_by_model[request.model][0]].engine.settings.block_size
        times = block_size * BYTES_PER_TOKEN // 8
        text = b"".join(name.to_bytes(8, signed=True) * times for name in request.blocks)
        return text[: request.prompt_tokens * BYTES_PER_TOKEN]

    def _output(self, request: SimulatedRequest) -> None:
        self.scheduler.output(self._jobs[request], self.timeline.now)

    def _leave(self, request: SimulatedRequest, tokens: int) -> None:
        job = self._jobs.pop(request)
        self._placed.pop(request, None)
        self._carry_out(self.scheduler.finish(job, self.timeline.now, request.cost, tokens, engine_done=True))

    def _tick(self, engine: Engine) -> None:
        scheduler, now = self.scheduler, self.timeline.now
        if scheduler.wants_gauges(engine, now):
            engine.observe(self.nodes[engine].gauges(), now)
        self._carry_out(scheduler.tick(engine, now))
        self.timeline.after(scheduler.next_tick(engine, now), partial(self._tick, engine))

    def _carry_out(self, orders: Iterable[Order]) -> None:
        for action, job, _ in orders:
            request: SimulatedRequest = job.holder
            if (node := self._placed.pop(request, None)) is not None:
                node.close(request)
            if action is Action.REFUSE:
                self._refuse(request)
            elif action is Action.REQUEUE:
                self._limit_wait(job)
            elif job.engine is not None:
                node = self._placed[request] = self.nodes[job.engine]
                node.send(request, job.priority)
                if request.on_send is not None:
                    self.timeline.after(0.0, request.on_send)
                    request.on_send = None

    def _limit_wait(self, job: Job) -> None:
        def give_up() -> None:
            if job.queued_at == since:
                job.holder.refused = True
                self._end(job.holder)

        if (since := job.queued_at) is not None and not job.background:
            self.timeline.after(job.group.rules.max_wait, give_up)

    def _refuse(self, request: SimulatedRequest) -> None:
        request.refused = True
        self.timeline.after(0.0, partial(self._end, request))  # once the other orders are carried out


POLICIES: dict[str, type[SimulatedGateway]] = {
    "none": NoPriorities,
    "priorities": PrioritiesOnly,
    "queue": Queueing,
}
