"""The configuration in force: the settings, and the tables that requests would otherwise derive each time."""

from dataclasses import dataclass, field

from llmflow.apis.isolation import CacheScope, Isolation
from llmflow.config.settings import Limits, Model, Settings
from llmflow.domain.keys import Key
from llmflow.domain.ledger import Payer
from llmflow.errors import ApiError, no_such_model

MAX_PROFILES = 50_000  # Past this, all are dropped. Working one out again takes a few microseconds.


class KeyProfile(dict[str, tuple[Model, Payer]]):
    """What is the same for every request of one key, under one configuration.

    It maps each name that a client may ask for to the model, and to the payer by which the ledger finds the
    key's budgets for that model. Asking for any other name raises the `ApiError` for an unknown model. The
    empty name stands for the key's only model.
    """

    __slots__ = ("cache_scope", "key", "sender", "settings")

    def __init__(self, key: Key, settings: Settings, cache_scope: CacheScope | None) -> None:
        self.key = key
        self.settings = settings
        self.cache_scope = cache_scope
        self.sender = key.sender_id

    def __missing__(self, name: str) -> tuple[Model, Payer]:
        key, model = self.key, self.settings.models_by_name.get(name) if name else self._only_model()
        if model is None or not key.allows(model.name):
            raise no_such_model()
        self[name] = model, (key.org, key.team, key.project, key.owner, key.id, key.tags, model.name)
        return self[name]

    def _only_model(self) -> Model:
        allowed = [model for model in self.settings.models.values() if self.key.allows(model.name)]
        if len(allowed) != 1:
            raise ApiError(400, "model must be a non-empty string, unless the key may use only one model")
        return allowed[0]


@dataclass(frozen=True, slots=True)
class GatewayConfig:
    """A reload replaces this value as a whole, so no request sees half of a configuration."""

    settings: Settings
    limits: Limits  # those of `settings`, which every request reads
    isolation: Isolation
    tags_header: bytes | None  # the request header that names tags, in lower case
    _profiles: dict[tuple[str, str], KeyProfile] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: Settings) -> "GatewayConfig":
        isolation = Isolation(settings.cache_isolation, settings.cache_salt_key or settings.master_key)
        tags_header = settings.tags.header.lower().encode() if settings.tags else None
        return cls(settings, settings.limits, isolation, tags_header)

    def profile(self, key: Key) -> KeyProfile:
        profile = self._profiles.get((key.id, key.owner))
        if profile is None or profile.key is not key:  # Each lookup in the store gives a new `Key`.
            if len(self._profiles) >= MAX_PROFILES:
                self._profiles.clear()
            profile = KeyProfile(key, self.settings, self.isolation.scope(key))
            self._profiles[key.id, key.owner] = profile
        return profile


class LiveConfig:
    """Holds the configuration in force. Parts are given the method `settings`, and call it at each use."""

    __slots__ = ("current",)

    def __init__(self, settings: Settings) -> None:
        self.current = GatewayConfig.of(settings)

    def settings(self) -> Settings:
        return self.current.settings
