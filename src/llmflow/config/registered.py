"""Adds the engines that have registered to the settings, as if the file had an `upstream` block for each.

The scheduler, the engines' monitor and the tools then need no second kind of engine, and an engine joins or
leaves by the same steps as in a reload.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from llmflow.config.network import Networks
from llmflow.config.settings import Settings, UpstreamSettings
from llmflow.domain.leases import Lease


@dataclass(frozen=True, kw_only=True)
class RegisteredUpstream(UpstreamSettings):
    """An engine that holds a lease."""

    seats: int  # that the engine adds to its pool, on top of the pool's `capacity`
    networks: Networks  # No connection to the engine may go to an address outside these.
    ends_at: float = math.inf  # by the scheduler's clock
    draining: bool = False  # by its own wish, and not an operator's


def upstream_of(lease: Lease, settings: Settings, epoch: float = 0.0) -> RegisteredUpstream | None:
    """Return None if the model takes no registrations. `epoch` is the Unix time of the scheduler's time 0."""
    model = settings.models.get(lease.model)
    if model is None or (registration := model.registration) is None:
        return None
    return RegisteredUpstream(
        name=lease.name,
        base_url=lease.base_url,
        key=registration.key,
        ca_pem=registration.ca_pem,
        seats=registration.engine_capacity,
        networks=registration.networks,
        ends_at=math.inf if lease.ends_at is None else lease.ends_at - epoch,
        draining=lease.draining,
    )


def with_registered(settings: Settings, leases: Iterable[Lease], epoch: float = 0.0) -> Settings:
    """Return the settings with every engine that is ready. An address that the file names is left to it."""
    models, configured = dict(settings.models), configured_urls(settings)
    for lease in leases:
        upstream = upstream_of(lease, settings, epoch)
        if upstream is not None and lease.ready_at is not None and lease.base_url not in configured:
            model = models[lease.model]
            models[lease.model] = replace(model, upstreams=(*model.upstreams, upstream))
    return settings if models == settings.models else replace(settings, models=models)


def configured_seats(settings: Settings, pool: str) -> int:
    """Return a pool's `capacity`, or 0 if that is ignored because all the pool's engines register."""
    models = [model for model in settings.models.values() if model.pool == pool]
    ignored = models and not any(configured_upstreams(model.upstreams) for model in models)
    return 0 if ignored else settings.pools[pool].capacity


def total_seats(settings: Settings, pool: str) -> int:
    """Return the seats of a pool's engines, both those in the file and those that have registered."""
    upstreams = (each for model in settings.models.values() if model.pool == pool for each in model.upstreams)
    return configured_seats(settings, pool) + sum(
        each.seats for each in upstreams if isinstance(each, RegisteredUpstream)
    )


def configured_upstreams(upstreams: Iterable[UpstreamSettings]) -> list[UpstreamSettings]:
    """Return those that come from the file."""
    return [each for each in upstreams if not isinstance(each, RegisteredUpstream)]


def configured_urls(settings: Settings) -> set[str]:
    return {
        each.base_url for model in settings.models.values() for each in configured_upstreams(model.upstreams)
    }
