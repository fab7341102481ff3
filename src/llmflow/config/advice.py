"""Warnings: what is valid, and probably not what the operator meant."""

from urllib.parse import urlsplit

from llmflow.config.build import nano_gpu_hours
from llmflow.config.diagnostics import Report, quoted
from llmflow.config.network import is_loopback
from llmflow.config.section import Section
from llmflow.config.settings import Settings


def advise(root: Section, settings: Settings, report: Report) -> None:
    if (store := root.only("store")).lacks("kind"):
        report.warn(
            store.at,
            "the store is in memory, so keys and usage records do not survive a restart; "
            'add a "store" block with kind = "sqlite" and a path',
        )
    if settings.metrics_token is None and not is_loopback(settings.listen.host):
        report.warn(
            root.positions["listen"],
            f"/metrics shows every team's activity to anyone at {settings.listen}; set metrics_token_file",
        )
    for model in root.every("model"):
        _advise_on_prices(model, report)
        _advise_on_urls(model, report)
    _advise_on_units(root, settings, report)


def _advise_on_prices(model: Section, report: Report) -> None:
    """A price written as 0 is a decision, and draws no warning."""
    cost, title = model.only("cost"), f"model {quoted(model.label)}"
    if not cost.values:
        report.warn(model.at, f"{title} has no prices, so its requests cost no GPU-hours")
    elif any(cost.values.values()) and cost.lacks("cached_per_mtok"):
        report.warn(cost.at, f"{title} has no cached_per_mtok, so its cached tokens are free")
    for name, price in cost.values.items():
        if price and not nano_gpu_hours(price):
            report.warn(cost.positions[name], f"{name} rounds to zero; prices go in steps of 1e-9")


def _advise_on_urls(model: Section, report: Report) -> None:
    for upstream in model.every("upstream"):
        if urlsplit(upstream.values["base_url"]).path.endswith("/v1"):
            report.warn(upstream.positions["base_url"], "base_url ends in /v1, so requests go to /v1/v1/...")


def _advise_on_units(root: Section, settings: Settings, report: Report) -> None:
    free = {model.pool: model.name for model in settings.models.values() if model.prices.free}
    priced = {model.pool for model in settings.models.values() if not model.prices.free}
    for pool in root.every("pool"):
        if pool.label in free and pool.label in priced:
            report.warn(
                pool.at,
                f'pool "{pool.label}" mixes priced models with free ones ({quoted(free[pool.label])}), '
                "so its fair-share usage is counted in tokens instead of GPU-hours",
            )
