"""A JSON object that is decoded only one level deep.

Each value stays raw JSON until the gateway reads it, so the fields that the gateway does not know reach the
engine byte for byte, and a long prompt is never decoded.
"""

import codecs
import re
from collections.abc import Callable
from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec import Meta, Raw
from stringzilla import contains

from llmflow.errors import ApiError

T = TypeVar("T")
Body = bytes | bytearray  # as the HTTP server hands it over, without a copy
Document = dict[str, Raw]
NULL = Raw(b"null")
MAX_FIELDS = 1000  # in a request; vLLM knows about 80

decode_object = msgspec.json.Decoder(Document).decode
decode_array = msgspec.json.Decoder(list[Raw]).decode
encode = msgspec.json.Encoder().encode

_ESCAPED_LETTERS = (b"\\u005", b"\\u006", b"\\u007")  # the escapes of lower-case letters and "_"
_HIGH, _LOW = rb"[89abAB][0-9a-fA-F]{2}", rb"[c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:%b(?!\\u[dD]%b)|(?<!\\u[dD]%b\\u[dD])%b)" % (_HIGH, _LOW, _HIGH, _LOW)
)


def decode_leniently(decode: Callable[[bytes | bytearray], T], text: bytes | bytearray) -> T:
    """Decode JSON, reading a lone surrogate as U+FFFD.

    JavaScript leaves a lone surrogate where it cuts a string in the middle of an emoji.
    """
    try:
        return decode(text)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        if b"\0" in text:
            raise
        # NUL, which JSON cannot hold, stands in for each escaped backslash, so that none starts an escape.
        repaired = _LONE_SURROGATE.sub(rb"\\ufffd", text.replace(b"\\\\", b"\0"))
        return decode(repaired.replace(b"\0", b"\\\\"))


def open_body(body: Body) -> Document:
    """Decode a request body one level deep, or raise an `ApiError` that says what is wrong with it.

    The last of repeated keys wins, and escapes in keys are resolved. The gateway and the engine therefore
    cannot disagree about the value of a field.
    """
    try:
        if not body.isascii():
            body = body.removeprefix(codecs.BOM_UTF8)
            body.decode()  # msgspec does not check the encoding of the strings that it skips.
        document = decode_leniently(decode_object, body)
    except UnicodeDecodeError as error:
        raise ApiError(400, f"the request body is not valid UTF-8 (byte {error.start})") from None
    except msgspec.ValidationError:
        raise ApiError(400, "the request body must be a JSON object") from None
    except msgspec.DecodeError as error:
        raise ApiError(400, f"the request body is not one JSON object: {error}") from None
    except RecursionError:
        raise too_deep() from None
    if len(document) > MAX_FIELDS:
        raise ApiError(400, f"a request may have {MAX_FIELDS} fields at most")
    return document


def may_hold_key(text: Body, endings: tuple[bytes, ...]) -> bool:
    """Return False if the JSON certainly has no key with one of these endings, such as `b'url"'`.

    An ending includes the closing quote. A string cannot hold a bare quote, so false matches are rare. The
    search is ten times as fast as decoding, or as `bytes.find`.
    """
    for ending in endings:
        if contains(text, ending):
            return True
    return bool(contains(text, b"\\u00")) and any(contains(text, escape) for escape in _ESCAPED_LETTERS)


def too_deep() -> ApiError:
    return ApiError(400, "the request body is nested too deeply")


def starts_with(value: Raw, opening: bytes) -> bool:
    """Tell an array (`[`) or an object (`{`) from other values without decoding it."""
    return memoryview(value)[: len(opening)] == opening


class FieldType(Generic[T]):
    """The JSON type that a field must have.

    vLLM would accept `"4"` or `true` as a number. The gateway refuses them, so that it never reads a field
    differently from the engine.
    """

    def __init__(self, annotation: object, description: str) -> None:
        self._decode = msgspec.json.Decoder(annotation | None).decode  # type: ignore[operator]
        self._description = description

    def read(self, document: Document, name: str, parent: str = "") -> T | None:
        """Return the field's value, or None if it is absent or null. Errors prefix `parent` to `name`."""
        raw = document.get(name)
        if raw is None:
            return None
        try:
            value: T | None = self._decode(raw)
        except msgspec.DecodeError:
            raise ApiError(400, f"{parent}{name} must be {self._description}") from None
        return value


_INT64_MAX = 2**63 - 1
BOOLEAN = FieldType[bool](bool, "a boolean")
TEXT = FieldType[str](str, "a string")
OBJECT = FieldType[Document](Document, "an object")
COUNT = FieldType[int](Annotated[int, Meta(ge=0, le=_INT64_MAX)], "an integer of 0 or more")
POSITIVE = FieldType[int](Annotated[int, Meta(ge=1, le=_INT64_MAX)], "an integer of 1 or more")
TRUNCATION = FieldType[int](Annotated[int, Meta(ge=-1, le=_INT64_MAX)], "an integer of -1 or more")
