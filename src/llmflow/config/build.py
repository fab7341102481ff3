"""Valid sections to settings. What a file leaves out takes the default of its field."""

import math
from fractions import Fraction
from typing import Any

from llmflow.config.section import Section
from llmflow.config.settings import (
    AlertSettings,
    HealthSettings,
    Limits,
    Model,
    Org,
    Pool,
    Settings,
    SmtpSettings,
    StoreSettings,
    TagSettings,
    UpstreamSettings,
)
from llmflow.usage.cost import NANO, Prices


def build_settings(root: Section) -> Settings:
    tags, alerts = root.first("tags"), root.first("alerts")
    return Settings(
        **root.settings(),
        **root.only("fairshare").settings(),
        store=StoreSettings(**root.only("store").settings()),
        limits=Limits(**root.only("limits").settings()),
        health=HealthSettings(**root.only("health").settings()),
        tags=TagSettings(**tags.settings()) if tags else None,
        alerts=_alerts(alerts) if alerts else None,
        orgs={org.label: _org(org) for org in root.every("org")},
        pools={pool.label: Pool(name=pool.label, **pool.settings()) for pool in root.every("pool")},
        models={model.label: _model(model) for model in root.every("model")},
    )


def nano_gpu_hours(price: Fraction) -> int:
    """Rounded half up."""
    return math.floor(price * NANO + Fraction(1, 2))


def _alerts(alerts: Section) -> AlertSettings:
    smtp = alerts.first("smtp")
    return AlertSettings(**alerts.settings(), smtp=SmtpSettings(**smtp.settings()) if smtp else None)


def _org(org: Section) -> Org:
    return Org(name=org.label, teams=tuple(team.label for team in org.every("team")), **org.settings())


def _model(model: Section) -> Model:
    settings: dict[str, Any] = {"upstream_model": model.label, "pool": model.label} | model.settings()
    inherited = {"key": settings.pop("key", None)}
    prices = {name: nano_gpu_hours(price) for name, price in model.only("cost").settings().items()}
    upstreams = tuple(
        UpstreamSettings(name=upstream.label, **inherited | upstream.settings())
        for upstream in model.every("upstream")
    )
    return Model(name=model.label, prices=Prices(**prices), upstreams=upstreams, **settings)
