"""The configuration in force: the settings, and the tables that requests would otherwise derive each time."""

from dataclasses import dataclass

from llmflow.apis.isolation import Isolation
from llmflow.config.settings import Limits, Settings


@dataclass(frozen=True, slots=True)
class GatewayConfig:
    """A reload replaces this value as a whole, so no request sees half of a configuration."""

    settings: Settings
    limits: Limits  # those of `settings`, which every request reads
    isolation: Isolation
    tags_header: bytes | None  # the request header that names tags, in lower case

    @classmethod
    def of(cls, settings: Settings) -> "GatewayConfig":
        isolation = Isolation(settings.cache_isolation, settings.cache_salt_key or settings.master_key)
        tags_header = settings.tags.header.lower().encode() if settings.tags else None
        return cls(settings, settings.limits, isolation, tags_header)


class LiveConfig:
    """Holds the configuration in force. Parts are given the method `settings`, and call it at each use."""

    __slots__ = ("current",)

    def __init__(self, settings: Settings) -> None:
        self.current = GatewayConfig.of(settings)

    def settings(self) -> Settings:
        return self.current.settings
