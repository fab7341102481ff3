"""Images, audio and video in a conversation, whose bytes say nothing of their tokens."""

import re

import msgspec
from msgspec import Raw, Struct

from llmflow.dialects.document import NULL, starts_with

SAMPLE_EVERY_BYTES = 8192  # a smaller medium cannot much inflate an estimate
_BASE64 = re.compile(rb"[A-Za-z0-9+/\\]{64}")


class _Message(Struct, gc=False):
    content: Raw = NULL


class _Part(Struct, gc=False):
    """vLLM knows a media part by these keys, even if it has no `type`."""

    image_url: Raw = NULL
    image_embeds: Raw = NULL
    audio_url: Raw = NULL
    audio_embeds: Raw = NULL
    input_audio: Raw = NULL
    video_url: Raw = NULL


_decode_messages = msgspec.json.Decoder(list[_Message]).decode
_decode_parts = msgspec.json.Decoder(list[_Part | str]).decode


def may_hold_inline_media(body: bytes) -> bool:
    """By samples, since a search of 200 KB would delay its request by 0.1 ms."""
    if len(body) < SAMPLE_EVERY_BYTES:
        return False
    return any(_BASE64.match(body, at) for at in range(SAMPLE_EVERY_BYTES, len(body), SAMPLE_EVERY_BYTES))


def media_sizes(messages: Raw) -> list[int]:
    """The bytes of each medium. What is not a list of messages has none."""
    try:
        return [
            len(medium)
            for message in _decode_messages(messages)
            if starts_with(message.content, b"[")
            for part in _decode_parts(message.content)
            if isinstance(part, _Part)
            for medium in msgspec.structs.astuple(part)
            if medium != NULL
        ]
    except (msgspec.DecodeError, RecursionError):
        return []
