"""Organisations and their teams."""

from collections.abc import Iterable

from sqlalchemy import Connection, select

from llmflow.clock import Clock
from llmflow.config.settings import Org
from llmflow.errors import OperatorError
from llmflow.store import schema
from llmflow.store.lane import Lane


class Tenancy:
    def __init__(self, writes: Lane, clock: Clock) -> None:
        self._writes = writes
        self._clock = clock

    async def declare(self, orgs: Iterable[Org]) -> None:
        """Add what the configuration declares and the store lacks. What is disabled stays disabled."""
        declared, now = tuple(orgs), self._clock.time()
        await self._writes.run(lambda connection: _declare(connection, declared, now))


def _declare(connection: Connection, declared: Iterable[Org], now: float) -> None:
    orgs, teams = schema.orgs, schema.teams
    stored_orgs = set(connection.scalars(select(orgs.c.name)))
    org_of = {team.name: team.org for team in connection.execute(select(teams.c.name, teams.c.org))}
    fresh = {"created_at": now, "disabled": False}
    for org in declared:
        if org.name not in stored_orgs:
            connection.execute(orgs.insert(), {"name": org.name, **fresh})
        for team in org.teams:
            if team not in org_of:
                connection.execute(teams.insert(), {"name": team, "org": org.name, **fresh})
            elif org_of[team] != org.name:
                raise OperatorError(
                    f'team "{team}" is declared under org "{org.name}", but the store has it under '
                    f'org "{org_of[team]}"; move it back, or give the new team another name'
                )
