"""Virtual keys, found by the hash of their secret."""

from typing import Any

from msgspec.structs import asdict, replace
from sqlalchemy import Connection, Row, bindparam, exists, select

from llmflow.store.errors import NotFound
from llmflow.store.lane import Lane
from llmflow.store.schema import keys, orgs, projects, teams
from llmflow.tenancy.keys import Key
from llmflow.tenancy.names import is_name

_KEYS = select(teams.c.org, *(column for column in keys.c if column.name in Key.__struct_fields__)).join_from(
    keys, teams
)
# The chain is checked on use, so that no race with the disabling of a parent leaves a key working.
_LIVE_KEY = _KEYS.join(orgs).where(
    keys.c.hash == bindparam("hash"),
    ~keys.c.revoked,
    ~teams.c.disabled,
    ~orgs.c.disabled,
    (keys.c.project == "")
    | exists().where(projects.c.team == keys.c.team, projects.c.name == keys.c.project, ~projects.c.disabled),
)


class Keys:
    """Text that is not a name matches nothing and is never sent: databases differ on what they refuse."""

    def __init__(self, lookups: Lane, writes: Lane, reads: Lane) -> None:
        self._lookups = lookups
        self._writes = writes
        self._reads = reads

    async def create(self, key: Key, secret_hash: bytes) -> Key:
        """Store `key`, and return it with the organisation of its team."""

        def insert(connection: Connection) -> Key:
            org = _org_of_live_team(connection, key.team)
            if key.project:
                _check_live_project(connection, key.team, key.project)
            row = asdict(key) | {"hash": secret_hash}
            del row["org"], row["team_models"]
            connection.execute(keys.insert(), row)
            return replace(key, org=org)

        return await self._writes.run(insert)

    async def find(self, secret_hash: bytes) -> Key | None:
        """The key, if it is not revoked and nothing above it is disabled."""
        row = await self._lookups.run(
            lambda connection: connection.execute(_LIVE_KEY, {"hash": secret_hash}).one_or_none()
        )
        return None if row is None else _key(row)

    async def revoke(self, key_id: str) -> None:
        update = keys.update().where(keys.c.id == key_id).values(revoked=True)
        known = is_name(key_id) and await self._writes.run(lambda c: c.execute(update).rowcount > 0)
        if not known:
            raise NotFound("the key does not exist")

    async def list(self, team: str | None = None) -> list[Key]:
        """By id, revoked ones too."""
        if team is not None and not is_name(team):
            return []
        query = _KEYS if team is None else _KEYS.where(keys.c.team == team)
        # Sorted here, since a database's order depends on its locale.
        return await self._reads.run(
            lambda connection: sorted(map(_key, connection.execute(query)), key=lambda key: key.id)
        )


def _key(row: Row[Any]) -> Key:
    return Key(**row._asdict())


def _org_of_live_team(connection: Connection, team: str) -> str:
    live = select(teams.c.org).join(orgs).where(teams.c.name == team, ~teams.c.disabled, ~orgs.c.disabled)
    org: str | None = connection.scalar(live) if is_name(team) else None
    if org is None:
        raise NotFound(f'team "{team}" does not exist or is disabled')
    return org


def _check_live_project(connection: Connection, team: str, project: str) -> None:
    live = exists().where(projects.c.team == team, projects.c.name == project, ~projects.c.disabled)
    if not (is_name(project) and connection.scalar(select(live))):
        raise NotFound(f'project "{project}" of team "{team}" does not exist or is disabled')
