"""Two kinds of traffic: clients that wait for each answer, and arrivals at set times."""

import math
from collections.abc import Callable, Iterable

from llmflow.simulation.cluster.gateways import Gateway
from llmflow.simulation.cluster.request import Request

BACK_OFF_SECONDS = 5.0  # after a refusal


def closed_loop(
    gateway: Gateway, clients: int, make: Callable[[], Request], start: float = 0.0, stop: float = math.inf
) -> None:
    def ask() -> None:
        if gateway.timeline.now >= stop:
            return
        request = make()
        request.on_end = lambda: gateway.timeline.after(BACK_OFF_SECONDS if request.refused else 0.0, ask)
        gateway.submit(request)

    for _ in range(clients):
        gateway.timeline.after(start - gateway.timeline.now, ask)


def replay(gateway: Gateway, arrivals: Iterable[tuple[float, Request]]) -> None:
    """`arrivals` are in the order of their times, and are read as those come."""
    upcoming = iter(arrivals)

    def await_next() -> None:
        if (arrival := next(upcoming, None)) is not None:
            gateway.timeline.after(max(0.0, arrival[0] - gateway.timeline.now), lambda: arrive(arrival[1]))

    def arrive(request: Request) -> None:
        gateway.submit(request)
        await_next()

    await_next()
