"""The rules that span several attributes or blocks. They run even when some values are invalid."""

from fractions import Fraction

from llmflow.config.diagnostics import Report, did_you_mean, quoted
from llmflow.config.section import Section

_MAX_SHARES = 1 + Fraction(1, 10**9)  # lets 0.6666666667 and 0.3333333334 pass


def check_rules(root: Section, report: Report) -> None:
    _check_shares(root.every("org"), report)
    _check_teams(root.every("org"), report)
    if "pool" not in root.garbled:
        _check_pools(root, report)
    for model in root.every("model"):
        _check_upstreams(model, report)
    if alerts := root.first("alerts"):
        _check_alerts(alerts, report)


def _check_shares(orgs: list[Section], report: Report) -> None:
    total = Fraction(0)
    for org in orgs:
        # Rounded, since an exact sum of many unlike fractions grows without bound.
        total += round(org.values.get("share", 0), 18)
        if total > _MAX_SHARES:
            detail = f"with this one the shares add up to {float(total):.12g}; the most is 1"
            report.error(org.positions["share"], "Shares exceed the cluster", detail)
            return


def _check_teams(orgs: list[Section], report: Report) -> None:
    owners: dict[str, Section] = {}
    for org in orgs:
        for team in org.every("team"):
            if (owner := owners.setdefault(team.label, org)) is not org:
                detail = f'"{team.label}" is already a team of "{owner.label}"; team names are global'
                report.error(team.at, "Duplicate team", detail)


def _check_pools(root: Section, report: Report) -> None:
    pools = {pool.label for pool in root.every("pool")}
    for model in root.every("model"):
        if model.lacks("pool") and model.label not in pools:
            detail = f'without a "pool" attribute the model needs a pool named {quoted(model.label)}'
            report.error(model.at, "Unknown pool", detail)
        elif (name := model.values.get("pool")) and name not in pools:
            detail = f'no pool is named "{name}"{did_you_mean(name, pools)}'
            report.error(model.positions["pool"], "Unknown pool", detail)


def _check_upstreams(model: Section, report: Report) -> None:
    for upstream in model.every("upstream"):
        if upstream.lacks("key_file") and model.lacks("key_file"):
            report.error(upstream.at, "Missing attribute", '"key_file" is required, here or on the model')
        if "ca_file" in upstream.positions and upstream.values.get("base_url", "").startswith("http:"):
            report.error(upstream.positions["ca_file"], "Invalid ca_file", "it needs an https:// base_url")


def _check_alerts(alerts: Section, report: Report) -> None:
    if alerts.lacks("webhook_url") and alerts.lacks("smtp"):
        report.error(alerts.at, "Missing attribute", '"webhook_url" or an "smtp" block is required')
    smtp = alerts.only("smtp")
    for given, needed in (("username", "password_file"), ("password_file", "username")):
        if given in smtp.positions and smtp.lacks(needed):
            report.error(smtp.at, "Missing attribute", f'"{needed}" is required with "{given}"')
