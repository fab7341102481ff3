"""Virtual keys."""

import re
from typing import Annotated, Any

from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import asdict, replace

from llmflow.admin.fields import (
    Answer,
    Body,
    KeyTags,
    Label,
    Limit,
    ModelName,
    Name,
    NameOrNone,
    Stamp,
    Time,
    UserNameOrNone,
    distinct,
    expiry,
)
from llmflow.admin.transactions import Change, Reading
from llmflow.config import duration
from llmflow.config.diagnostics import Invalid
from llmflow.errors import Refusal
from llmflow.store import budget_limits, keys, tenancy, users
from llmflow.store.listings import Page
from llmflow.tenancy.keys import Key, hash_secret, new_key_id, new_key_secret
from llmflow.tenancy.permissions import Action, may
from llmflow.tenancy.roles import Caller
from llmflow.tenancy.visibility import PROXY, Place
from llmflow.usage.times import rfc3339

MAX_NAME_BYTES = 128
MAX_LIFE_DAYS = 36_500
MAX_GRACE_HOURS = 720


class NewKey(Body):
    team: Name
    project: NameOrNone = ""
    owner: UserNameOrNone = ""
    name: Label = ""
    rpm: Limit = 0
    tpm: Limit = 0
    max_inflight: Limit = 0
    tags: KeyTags = ()
    models: tuple[ModelName, ...] = ()
    expires_at: Time | None = None


class KeyChanges(Body):
    owner: UserNameOrNone | UnsetType = UNSET
    name: Label | UnsetType = UNSET
    rpm: Limit | UnsetType = UNSET
    tpm: Limit | UnsetType = UNSET
    max_inflight: Limit | UnsetType = UNSET
    tags: KeyTags | UnsetType = UNSET
    models: tuple[ModelName, ...] | UnsetType = UNSET
    expires_at: Time | UnsetType | None = UNSET


class Rotation(Body):
    grace_period: Annotated[str, Meta(description='up to "720h"', examples=["24h"])] = "0s"


class CreatedKey(Answer):
    id: str
    team: str
    project: str
    owner: str
    key: str


class RotatedKey(Answer):
    id: str
    key: str
    previous_expires_at: Stamp = ""


class ListedKey(Answer, kw_only=True):
    id: str
    org: str
    team: str
    project: str = ""
    owner: str = ""
    tags: tuple[str, ...] = ()
    name: str
    rpm: int
    tpm: int
    max_inflight: int
    created_at: Stamp
    revoked: bool
    models: tuple[str, ...] = ()
    expires_at: Stamp = ""
    last_used_at: Stamp = ""


def list_keys(reading: Reading, page: Page, team: str = "") -> list[ListedKey]:
    """List keys, without their secrets."""
    return list(map(_listed, keys.listing(reading.connection, reading.reach(Action.READ_KEYS), team, page)))


def create_key(change: Change, body: NewKey) -> CreatedKey:
    """Create a key. Its secret is shown only here."""
    place = change.team(Action.CREATE_KEYS, body.team, live=True)
    if body.project:
        change.check_project(body.team, body.project, live=True)
    fields = _checked(change, asdict(body))
    key = Key(id=new_key_id(), org=place.org, created_at=change.now, **fields)
    if body.owner in ("", change.caller.name) and not change.may(Action.CHANGE_KEYS, place):
        key = replace(key, owner=change.caller.name)
        _check_ceilings(change, key)
    elif body.owner:
        change.require(Action.CHANGE_KEYS, place)
        _check_owner(change, key)
    secret = new_key_secret()
    keys.add(change.connection, key, hash_secret(secret.encode()))
    change.audit("key.create", key.id, _place(key), body)
    return CreatedKey(key.id, key.team, key.project, key.owner, secret)


def change_key(change: Change, key_id: str, body: KeyChanges) -> ListedKey:
    """Change the fields that are given. A null `expires_at` removes the expiry."""
    before = find_key(change, Action.CHANGE_KEYS, key_id, live=True)
    fields = _checked(change, {name: value for name, value in asdict(body).items() if value is not UNSET})
    key = replace(before, **fields)
    if key.owner not in ("", before.owner):
        _check_owner(change, key)
    if fields:
        keys.update(change.connection, key_id, **fields)
    change.keys_under.add(("key", key_id))
    change.audit("key.change", key_id, _place(key), body)
    return _listed(key)


def rotate_key(change: Change, key_id: str, body: Rotation) -> RotatedKey:
    """Give a key a new secret. The one that it replaces works until the grace period ends."""
    key = find_key(change, Action.REVOKE_KEYS, key_id, live=True)
    if key.owner:
        _check_not_guest(change, key)
    grace = _grace_period(body.grace_period)
    secret, grace_ends = new_key_secret(), change.now + grace if grace else None
    keys.rotate(change.connection, key_id, hash_secret(secret.encode()), grace_ends)
    change.keys_under.add(("key", key_id))
    change.audit("key.rotate", key_id, _place(key), body)
    return RotatedKey(key_id, secret, _stamp(grace_ends))


def revoke_key(change: Change, key_id: str) -> None:
    """Revoke a key, for good."""
    key = find_key(change, Action.REVOKE_KEYS, key_id, live=False)
    keys.update(change.connection, key_id, revoked=True)
    change.keys_under.add(("key", key_id))
    change.audit("key.revoke", key_id, _place(key))


def find_key(reading: Reading, action: Action, key_id: str, *, live: bool) -> Key:
    key = keys.by_id(reading.connection, key_id)
    reading.require(action, _place(key) if key else PROXY)
    if key is None or (live and key.revoked):
        raise Refusal(404, "the key does not exist or is revoked")
    return key


def _checked(change: Change, fields: dict[str, Any]) -> dict[str, Any]:
    """A request's fields as a `Key` holds them."""
    if len(fields.get("name", "").encode()) > MAX_NAME_BYTES:
        raise Refusal(400, f"name: at most {MAX_NAME_BYTES} bytes")
    change.site.check_models(fields.get("models", ()))
    if fields.get("expires_at"):
        fields["expires_at"] = expiry(fields["expires_at"], change.now, MAX_LIFE_DAYS)
    return fields | {name: distinct(fields[name]) for name in ("tags", "models") if name in fields}


def _check_ceilings(change: Change, key: Key) -> None:
    connection = change.connection
    held = keys.count_working(connection, key.team, key.owner, change.now)
    # There is no use in guarding a tag that any request may carry in its header.
    guarded = budget_limits.budgeted_tags(connection, key.tags) - change.site.header_tags
    tenancy.ceilings_of(connection, key.team).check(key, held, guarded)


def _check_owner(change: Change, key: Key) -> None:
    owner = users.current(change.connection, Caller(key.owner))
    if owner is None or not may(owner, Action.CREATE_KEYS, _place(key)):
        raise Refusal(400, f'owner: "{key.owner}" is not a member or an admin of team "{key.team}"')
    _check_not_guest(change, key)


def _check_not_guest(change: Change, key: Key) -> None:
    """A key spends its owner's budget, which granting the owner a role must not open to the granter."""
    if users.orgs_of(change.connection, key.owner) - {key.org}:
        change.require(Action.ACT_FOR_GUESTS, _place(key))


def _grace_period(text: str) -> float:
    try:
        seconds = 0 if re.fullmatch("(0[hms]?)?", text) else duration.seconds(text)
    except Invalid as error:
        raise Refusal(400, f"grace_period: {error}") from None
    if seconds > MAX_GRACE_HOURS * 3600:
        raise Refusal(400, f'grace_period: at most "{MAX_GRACE_HOURS}h"')
    return seconds


def _place(key: Key) -> Place:
    return Place(key.org, key.team, key.owner)


def _stamp(time: float | None) -> str:
    return "" if time is None else rfc3339(time)


def _listed(key: Key) -> ListedKey:
    fields = asdict(key)
    del fields["team_models"]
    for name in "created_at", "expires_at", "last_used_at":
        fields[name] = _stamp(fields[name])
    return ListedKey(**fields)
