"""A key's *profile* holds what is the same for all of its requests, and is built at its first request.

A profile lasts until the key is read from the store again, or until the scheduler is configured again, which
every reload does. Budgets are read from the store more often than that, so a profile keeps only the *payer*:
the tuple under which the ledger lists the budgets.
"""

from msgspec import Struct

from llmflow.config.settings import Model
from llmflow.domain.keys import Key
from llmflow.domain.ledger import Payer
from llmflow.domain.rate_limits import KeyLimits, KeyUses
from llmflow.errors import ApiError, no_such_model
from llmflow.gateway.config import GatewayConfig, LiveConfig
from llmflow.scheduler.job import Association
from llmflow.scheduler.scheduler import Scheduler

MAX_PROFILES = 50_000  # Past this, all are dropped. Working a profile out again takes a few microseconds.


class ModelAccess(Struct, frozen=True):
    """A model as one key uses it."""

    model: Model
    payer: Payer
    association: Association  # has the reservation, and makes the jobs
    several_engines: bool  # Only then is a prompt's prefix worth routing by.


class KeyProfile(dict[str, ModelAccess]):
    """A key's limits and cache salt, and its access to each model, by the name that a client may ask for.

    Asking for any other name raises the `ApiError` for an unknown model. The empty name stands for the key's
    only model.
    """

    __slots__ = ("_scheduler", "cache_scope", "key", "key_use", "limits", "sender", "settings")

    def __init__(self, key: Key, config: GatewayConfig, scheduler: Scheduler, key_uses: KeyUses) -> None:
        self.key = key
        self.sender = key.sender_id
        self.settings = config.settings
        self.cache_scope = config.isolation.scope(key)
        self.limits = KeyLimits.of(key)
        self.key_use = key_uses.permanent(key)  # None for an end user
        self._scheduler = scheduler

    def __missing__(self, name: str) -> ModelAccess:
        key, model = self.key, self.settings.models_by_name.get(name) if name else self._only_model()
        if model is None or not key.allows(model.name):
            raise no_such_model()
        self[name] = ModelAccess(
            model=model,
            payer=(key.org, key.team, key.project, key.owner, key.id, key.tags, model.name),
            association=self._scheduler.association(model.name, key.org, key.team, self.sender),
            several_engines=len(self._scheduler.engines_by_model[model.name]) > 1,
        )
        return self[name]

    def _only_model(self) -> Model:
        allowed = [model for model in self.settings.models.values() if self.key.allows(model.name)]
        if len(allowed) != 1:
            raise ApiError(400, "model must be a non-empty string, unless the key may use only one model")
        return allowed[0]


class Profiles:
    """The profiles of the keys in use. After any wait, ask again before making a job from a profile."""

    def __init__(self, config: LiveConfig, scheduler: Scheduler, key_uses: KeyUses) -> None:
        self._config = config
        self._scheduler = scheduler
        self._key_uses = key_uses
        self._by_sender: dict[tuple[str, str], KeyProfile] = {}
        self._generation = scheduler.generation

    def of(self, key: Key) -> KeyProfile:
        if self._generation != self._scheduler.generation:
            self._by_sender, self._generation = {}, self._scheduler.generation
        profile = self._by_sender.get((key.id, key.owner))
        if profile is None or profile.key is not key:  # Each lookup in the store gives a new `Key`.
            if len(self._by_sender) >= MAX_PROFILES:
                self._by_sender.clear()
            profile = KeyProfile(key, self._config.current, self._scheduler, self._key_uses)
            self._by_sender[key.id, key.owner] = profile
        return profile
