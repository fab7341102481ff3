"""`/admin/keys`: create, list and revoke virtual keys."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Request
from msgspec import Meta, Struct

from llmflow.admin.bodies import read_body
from llmflow.clock import Clock
from llmflow.errors import Refusal
from llmflow.store.store import Store
from llmflow.tenancy.key_cache import KeyCache
from llmflow.tenancy.keys import MAX_TAGS, Key, hash_secret, new_key_id, new_key_secret
from llmflow.tenancy.names import NAME_RULE, is_name

MAX_NAME_BYTES = 128

Limit = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class NewKey(Struct):
    team: str
    project: str = ""
    name: str = ""
    rpm: Limit = 0
    tpm: Limit = 0
    max_inflight: Limit = 0
    tags: Annotated[list[str], Meta(max_length=MAX_TAGS)] = []

    def check(self) -> None:
        named = [("team", self.team), *(("tags", tag) for tag in self.tags)]
        for field, name in [*named, ("project", self.project)] if self.project else named:
            if not is_name(name):
                raise Refusal(400, f"{field}: a name is {NAME_RULE}")
        if len(self.name.encode()) > MAX_NAME_BYTES or "\0" in self.name:
            raise Refusal(400, f"name: at most {MAX_NAME_BYTES} bytes, and no NUL")


def key_routes(store: Store, cache: KeyCache, clock: Clock) -> APIRouter:
    router = APIRouter(prefix="/keys")

    @router.post("", status_code=201)
    async def create_key(request: Request) -> dict[str, str]:
        wanted = await read_body(request, NewKey)
        wanted.check()
        secret = new_key_secret()
        key = Key(
            id=new_key_id(),
            org="",
            team=wanted.team,
            project=wanted.project,
            name=wanted.name,
            tags=tuple(sorted(set(wanted.tags))),
            rpm=wanted.rpm,
            tpm=wanted.tpm,
            max_inflight=wanted.max_inflight,
            created_at=clock.time(),
        )
        await store.keys.create(key, hash_secret(secret.encode()))
        return {"id": key.id, "team": key.team, "project": key.project, "owner": key.owner, "key": secret}

    @router.get("")
    async def list_keys(team: str = "") -> list[dict[str, object]]:
        return [_listed(key) for key in await store.keys.list(team or None)]

    @router.delete("/{key_id}", status_code=204)
    async def revoke_key(key_id: str) -> None:
        try:
            await store.keys.revoke(key_id)
        finally:
            cache.forget(key_id)  # a write that timed out may still have been committed

    return router


def _listed(key: Key) -> dict[str, object]:
    optional = {"project": key.project, "owner": key.owner, "tags": key.tags}
    return {
        "id": key.id,
        "org": key.org,
        "team": key.team,
        **{name: value for name, value in optional.items() if value},
        "name": key.name,
        "rpm": key.rpm,
        "tpm": key.tpm,
        "max_inflight": key.max_inflight,
        "created_at": datetime.fromtimestamp(key.created_at, UTC).isoformat().replace("+00:00", "Z"),
        "revoked": key.revoked,
    }
