"""What every team was billed, including those that used nothing."""

from sqlalchemy import Connection, select

from llmflow.store.schema import orgs, teams
from llmflow.store.totals import spend


def cost_by_team(connection: Connection, start: float, end: float) -> dict[tuple[str, str], int]:
    """Nano-GPU-hours by organisation and team. An organisation with no team has the team ''."""
    known = select(orgs.c.name, teams.c.name).join_from(orgs, teams, isouter=True)
    costs = {(org, team or ""): 0 for org, team in connection.execute(known)}
    return costs | {
        (org, team): sums.cost for (org, team), sums in spend(connection, start, end, ["org", "team"]).items()
    }
