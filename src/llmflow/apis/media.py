"""Content parts, and the images, audio and video in them.

A message's `content` may be a list of parts, and a tool's result may hold further parts. The gateway visits
them for three reasons: the size of a medium says nothing about its tokens (`media_sizes`), vLLM fetches media
URLs from inside the cluster (`check_media_urls`), and a part's `uuid` is a cache key (see `isolation`).
"""

import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain
from typing import Any

import msgspec
from msgspec import Raw, Struct

from llmflow.apis.document import (
    NULL,
    TEXT,
    Document,
    decode_array,
    decode_object,
    encode,
    may_hold_key,
    starts_with,
    too_deep,
)
from llmflow.errors import ApiError

# A search takes about 2 µs an item.
MAX_SEARCHED_ITEMS = 20_000
# vLLM reads no deeper than a tool's result: messages, a message, its content, a part, its content, a part.
MAX_DEPTH = 6
HOLDS_PARTS = ("content", "output")


class PartSearch:
    """Calls `visit` on each content part that may have a key with one of `endings`.

    `visit` may change the part. `what` names the thing sought, for the error that refuses too many parts.
    """

    def __init__(self, what: str, endings: tuple[bytes, ...], visit: Callable[[Document], None]) -> None:
        self._what = what
        self._endings = endings
        self._visit = visit
        self._items = 0

    def run(self, fields: Document, names: Iterable[str]) -> None:
        """Search the fields called `names`, and replace them with their changed values."""
        try:
            for name in fields.keys() & names:
                fields[name] = self._search(fields[name], MAX_DEPTH, in_content=False)
        except RecursionError:
            raise too_deep() from None

    def _search(self, value: Raw, depth: int, *, in_content: bool) -> Raw:
        is_array = starts_with(value, b"[")
        if (
            not depth
            or not (is_array or starts_with(value, b"{"))
            or not may_hold_key(bytes(value), self._endings)
        ):
            return value
        if is_array:
            items = decode_array(value)
            self._items += len(items)
            if self._items > MAX_SEARCHED_ITEMS:
                raise ApiError(
                    400,
                    f"a request with {self._what} may have {MAX_SEARCHED_ITEMS} messages and parts at most",
                )
            return Raw(encode([self._search(item, depth - 1, in_content=in_content) for item in items]))
        members = decode_object(value)
        if in_content:
            self._visit(members)
        for name in members.keys() & HOLDS_PARTS:
            members[name] = self._search(members[name], depth - 1, in_content=True)
        return Raw(encode(members))


MEDIA_KEYS = (b'_url"', b'_embeds"', b'_audio"')  # the endings of `_Item`'s media keys in OpenAI's APIs
ANTHROPIC_MEDIA_KEY = b'"source"'


class _Item(Struct, gc=False):
    """A message or a content part. vLLM recognises a media part by these keys, even without a `type`."""

    content: Raw = NULL
    output: Raw = NULL  # of a tool, in the Responses API
    image_url: Raw = NULL
    image_embeds: Raw = NULL
    audio_url: Raw = NULL
    audio_embeds: Raw = NULL
    input_audio: Raw = NULL
    video_url: Raw = NULL
    video_embeds: Raw = NULL
    source: Raw = NULL  # Anthropic's


# A list of lists is a batch of conversations.
_decode_items = msgspec.json.Decoder(list[_Item | list[_Item] | str] | _Item).decode


def media_sizes(messages: Raw, depth: int = 3) -> list[int]:
    """Return the size in bytes of each medium, including those in a tool's result.

    A value that is neither a message nor a list of messages has no media.
    """
    if not depth or not (starts_with(messages, b"[") or starts_with(messages, b"{")):
        return []
    try:
        items = _decode_items(messages)
    except (msgspec.DecodeError, RecursionError):
        return []
    sizes = []
    for item in chain.from_iterable(map(_listed, _listed(items))):
        if isinstance(item, _Item):
            content, output, *media = msgspec.structs.astuple(item)
            sizes += [len(medium) for medium in media if medium is not NULL and medium != NULL]
            sizes += media_sizes(output if content is NULL else content, depth - 1)
    return sizes


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


_HOLD_A_URL = frozenset({"image_url", "audio_url", "video_url", "file_url", "source"})
# This is stricter than any URL parser, so that the engine cannot find another host in the same URL.
_REMOTE = re.compile(
    r"(?P<scheme>https?)://(?P<authority>(?:[a-z0-9_.-]{1,254}|\[[0-9a-f:]{2,39}\])(?::[0-9]{1,5})?)(?:[/?#]|\Z)",
    re.ASCII | re.IGNORECASE,
)


def check_media_urls(fields: Document, names: Iterable[str], allowed_hosts: Collection[str]) -> None:
    """Refuse the request unless each medium in the fields called `names` is inline or on an allowed host."""
    search = PartSearch("a URL", (b'url"',), partial(_check_part, allowed_hosts))
    search.run(dict(fields), names)


def _check_part(allowed_hosts: Collection[str], part: Document) -> None:
    """Check a part by its keys and not by its `type`, as vLLM does for a part that has a `uuid`."""
    for name in part.keys() & _HOLD_A_URL:
        holder, key = (decode_object(part[name]), "url") if starts_with(part[name], b"{") else (part, name)
        if key == "source" or starts_with(holder.get(key, NULL), b'"data:'):
            continue
        url = TEXT.read(holder, key, "a content part's ")
        if url and url[:5].lower() != "data:":
            _check_url(allowed_hosts, url)


def _check_url(allowed_hosts: Collection[str], url: str) -> None:
    """Refuse a URL on another host. The error quotes only the host, since the rest may be a signature."""
    found = _REMOTE.match(url)
    if found is None:
        raise ApiError(
            400, "a medium must be a data: URL, or an http(s) URL with a plain host and no user name"
        )
    host = found["authority"].lower().removesuffix(":443" if found["scheme"].lower() == "https" else ":80")
    wildcards = ("*" + host[at:] for at, letter in enumerate(host) if letter == "." and at)
    if host not in allowed_hosts and not any(wildcard in allowed_hosts for wildcard in wildcards):
        raise ApiError(400, f"media may not be fetched from {host} (allowed_hosts): send it as a data: URL")
