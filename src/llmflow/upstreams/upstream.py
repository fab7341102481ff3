"""The engines behind each model."""

from llmflow.clock import Clock
from llmflow.config.settings import Settings, UpstreamSettings
from llmflow.http.client import Origin
from llmflow.scheduling.routing import Health


class Upstream:
    def __init__(self, settings: UpstreamSettings, cooldown: float, clock: Clock) -> None:
        self.origin = Origin(settings.base_url, clock, settings.ca_pem)
        self.authorization = b"Authorization: Bearer %b\r\n" % settings.key.encode()
        self.health = Health(cooldown)
        self.inflight = 0


class Fleet:
    """Models that name the same URL and key share one `Upstream`, and so its load and its health."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        shared: dict[tuple[str, str, str | None], Upstream] = {}
        self.by_model: dict[str, list[Upstream]] = {}
        for model in settings.models.values():
            upstreams = self.by_model[model.name] = []
            for declared in model.upstreams:
                identity = (declared.base_url, declared.key, declared.ca_pem)
                if identity not in shared:
                    shared[identity] = Upstream(declared, settings.health.cooldown, clock)
                if shared[identity] not in upstreams:
                    upstreams.append(shared[identity])
        self.upstreams = list(shared.values())

    def close(self) -> None:
        for upstream in self.upstreams:
            upstream.origin.close()
