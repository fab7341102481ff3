"""Keeps tenants out of each other's entries in vLLM's prefix cache and media cache."""

import hashlib
import re
from collections.abc import Callable

from msgspec import Raw

from llmflow.config.settings import CacheIsolation
from llmflow.dialects.document import (
    TEXT,
    decode_array,
    decode_object,
    encode,
    starts_with,
    too_deep,
)
from llmflow.errors import Refusal
from llmflow.tenancy.keys import Key

# Searching a conversation for uuids holds up every other request, for about 2 µs an item.
MAX_SEARCHED_ITEMS = 20_000

# Text cannot hold a bare quote, so a key named uuid is either spelt out or has an escaped letter.
_ESCAPED_LETTER = re.compile(rb"\\u00(?:75|69|64)")


class Scope:
    """The tenants who may share cache entries."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self.salt = self.own("")

    def own(self, chosen: str) -> Raw:
        """A client's choice of name, made this scope's own. In hex, since vLLM refuses a `/` in a salt."""
        digest = hashlib.blake2b(chosen.encode(), key=self._secret, digest_size=16)
        return Raw(encode(digest.hexdigest()))


class Isolation:
    def __init__(self, level: CacheIsolation, secret: str) -> None:
        self._level = level
        self._secret = hashlib.blake2b(secret.encode(), person=b"cache salt").digest()
        self._scopes: dict[str, Scope] = {}  # at most one for each key that was used

    def scope(self, key: Key) -> Scope | None:
        """None if everyone shares the caches."""
        if self._level == "none":
            return None
        name = key.org if self._level == "org" else key.team if self._level == "team" else key.id
        if name not in self._scopes:
            secret = hashlib.blake2b(f"{self._level}/{name}".encode(), key=self._secret).digest()
            self._scopes[name] = Scope(secret)
        return self._scopes[name]


def may_hold_uuid(body: bytes) -> bool:
    return body.find(b'"uuid"') >= 0 or (body.find(b"\\u00") >= 0 and bool(_ESCAPED_LETTER.search(body)))


class MediaScoper:
    """Scopes the `uuid` of every content part: vLLM's media cache uses it as it stands, without the salt."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._items = 0

    def conversation(self, messages: Raw) -> Raw:
        """Or a batch of them, which embeddings accept."""
        try:
            return self._each(messages, lambda item: self._each(self._message(item), self._message))
        except RecursionError:
            raise too_deep() from None

    def _each(self, array: Raw, scoped: Callable[[Raw], Raw]) -> Raw:
        if not starts_with(array, b"["):
            return array
        items = decode_array(array)
        self._items += len(items)
        if self._items > MAX_SEARCHED_ITEMS:
            raise Refusal(
                400, f"a request with a uuid may have {MAX_SEARCHED_ITEMS} messages and parts at most"
            )
        return Raw(encode([scoped(item) if may_hold_uuid(bytes(item)) else item for item in items]))

    def _message(self, raw: Raw) -> Raw:
        if not starts_with(raw, b"{"):
            return raw
        message = decode_object(raw)
        if "content" in message:
            message["content"] = self._each(message["content"], self._part)
        return Raw(encode(message))

    def _part(self, raw: Raw) -> Raw:
        if not starts_with(raw, b"{"):
            return raw
        part = decode_object(raw)
        uuid = TEXT.read(part, "uuid", "a content part's ")
        if uuid is not None:
            part["uuid"] = self._scope.own(uuid)
        return Raw(encode(part))
