"""Keeps tenants out of each other's entries in vLLM's prefix cache and media cache."""

import hashlib
import re

from msgspec import Raw

from llmflow.config.settings import CacheIsolation
from llmflow.dialects.document import (
    TEXT,
    Document,
    decode_array,
    decode_object,
    encode,
    starts_with,
)
from llmflow.tenancy.keys import Key

# Text cannot hold a bare quote, so a key named uuid is either spelt out or has an escaped letter.
_ESCAPED_LETTER = re.compile(rb"\\u00(?:75|69|64)")


class Isolation:
    def __init__(self, level: CacheIsolation, secret: str) -> None:
        self._level = level
        self._secret = hashlib.blake2b(secret.encode(), person=b"cache salt").digest()

    def scope(self, key: Key) -> bytes | None:
        """A secret that the tenants who may share caches have in common. None if everyone may."""
        if self._level == "none":
            return None
        name = key.org if self._level == "org" else key.team if self._level == "team" else key.id
        return hashlib.blake2b(f"{self._level}/{name}".encode(), key=self._secret).digest()


def scoped(scope: bytes, chosen: str) -> Raw:
    """A client's choice of name, made its tenant's own. In hex, since vLLM refuses a `/` in a salt."""
    return Raw(b'"%b"' % hashlib.blake2b(chosen.encode(), key=scope, digest_size=16).hexdigest().encode())


def may_hold_uuid(body: bytes) -> bool:
    return b'"uuid"' in body or (b"\\u00" in body and _ESCAPED_LETTER.search(body) is not None)


def scope_media(conversation: Raw, scope: bytes, *, batched: bool = True) -> Raw:
    """Scope the `uuid` of every content part: vLLM's media cache uses it as it stands, without the salt."""
    if not starts_with(conversation, b"["):
        return conversation
    items = decode_array(conversation)
    for index, item in enumerate(items):
        if starts_with(item, b"{"):
            items[index] = _scope_message(decode_object(item), scope)
        elif batched:
            items[index] = scope_media(item, scope, batched=False)
    return Raw(encode(items))


def _scope_message(message: Document, scope: bytes) -> Raw:
    if "content" in message and starts_with(message["content"], b"["):
        parts = [_scope_part(part, scope) for part in decode_array(message["content"])]
        message["content"] = Raw(encode(parts))
    return Raw(encode(message))


def _scope_part(raw: Raw, scope: bytes) -> Raw:
    if not starts_with(raw, b"{"):
        return raw
    part = decode_object(raw)
    uuid = TEXT.read(part, "uuid", "a content part's ")
    if uuid is not None:
        part["uuid"] = scoped(scope, uuid)
    return Raw(encode(part))
