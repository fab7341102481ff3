"""The connections to each engine."""

from collections.abc import Iterable

from llmflow.clock import Clock
from llmflow.http.client import Origin
from llmflow.scheduling.load import Load


class Upstream:
    def __init__(self, load: Load, clock: Clock) -> None:
        self.load = load
        self.origin = Origin(load.upstream.base_url, clock, load.upstream.ca_pem)
        self.authorization = b"Authorization: Bearer %b\r\n" % load.upstream.key.encode()


class Fleet:
    def __init__(self, loads: Iterable[Load], clock: Clock) -> None:
        self.upstreams = {load: Upstream(load, clock) for load in loads}

    def close(self) -> None:
        for upstream in self.upstreams.values():
            upstream.origin.close()
