"""The connections to each engine."""

from collections.abc import Callable, Mapping, Sequence

from llmflow.clock import Clock
from llmflow.config.settings import Model
from llmflow.http.client import Origin
from llmflow.scheduling.load import Load
from llmflow.upstreams.pulse import Pulse


class Upstream:
    def __init__(self, load: Load, clock: Clock) -> None:
        self.load = load
        self.origin = Origin(load.upstream.base_url, clock, load.upstream.ca_pem)
        self.authorization = b"Authorization: Bearer %b\r\n" % load.upstream.key.encode()
        self.pulse = Pulse()
        self.contexts: dict[str, int] = {}  # in tokens, by the name that it serves
        self.abandons: set[Callable[[str], None]] = set()  # each ends one request there, given the cause


class Fleet:
    def __init__(self, by_model: Mapping[str, Sequence[Load]], clock: Clock) -> None:
        loads = dict.fromkeys(load for of_model in by_model.values() for load in of_model)
        self.upstreams = {load: Upstream(load, clock) for load in loads}
        self.serving = {model: [self.upstreams[load] for load in by_model[model]] for model in by_model}

    def context(self, model: Model) -> int:
        """As configured, or else the longest that one of its engines has stated, or else 0."""
        longest = model.max_model_len or 0
        if not longest:
            for upstream in self.serving[model.name]:
                longest = max(longest, upstream.contexts.get(model.upstream_model, 0))
        return longest

    def close(self) -> None:
        for upstream in self.upstreams.values():
            upstream.origin.close()
