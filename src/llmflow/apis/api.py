"""`Api` describes what differs between client APIs. The rest of a request's life is the same for all."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Raw

from llmflow.apis.document import (
    OBJECT,
    TEXT,
    TRUNCATION,
    Body,
    FieldType,
    encode,
    may_hold_key,
    open_body,
)
from llmflow.apis.error_format import ErrorFormat
from llmflow.apis.isolation import UUID_KEY, CacheScope
from llmflow.apis.media import MEDIA_KEYS, check_media_urls
from llmflow.apis.parsed_request import BYTES_PER_TOKEN, ParsedRequest, PromptLayout
from llmflow.apis.streams import Relay
from llmflow.apis.usage import NO_USAGE, TokenReader, Usage, reported_tokens, usage_of_answer
from llmflow.errors import ApiError

# These fields are removed from every request. Each value says what a client could otherwise do.
REMOVED_FIELDS = {
    "priority": "choose its own priority",
    "extra_body": "carry any of these past a proxy that unpacks it",
    "request_id": "choose the handle by which a request is aborted",
    "session_id": "write into the engine's cache events",
    "kv_transfer_params": "read remote KV caches, or replace the prompt unseen",
    "ec_transfer_params": "reach the engine's connectors",
    "vllm_xargs": "reach the engine's extensions",
    "chat_template": "run its own template on the server",
}

PART_KEYS = (*MEDIA_KEYS, UUID_KEY)

FieldTypes = Mapping[str, FieldType[Any]]
FieldValues = Mapping[str, Any]

# The gateway reads these fields in every API.
COMMON_FIELDS: FieldTypes = {
    "model": TEXT,
    "cache_salt": TEXT,
    "chat_template_kwargs": OBJECT,
    "service_tier": TEXT,  # The field is forwarded unchanged, since vLLM does not schedule by it.
}
# The APIs that run an embedding model or a reranker have these too.
POOLING_FIELDS: FieldTypes = {**COMMON_FIELDS, "padding": TEXT, "truncate_prompt_tokens": TRUNCATION}


def prepare_pooling(parsed: ParsedRequest, values: FieldValues) -> None:
    """Note whether the engine will pad or cut each input. It bills the tokens that it then has."""
    parsed.truncate_to(values.get("truncate_prompt_tokens"))
    if values.get("padding") == "max_length":
        parsed.padded = parsed.may_fill_context = True


@dataclass(frozen=True, slots=True, kw_only=True)
class Api:
    """One client API, such as chat completions."""

    path: str  # the same at the gateway and at the engine
    layout: PromptLayout
    field_types: FieldTypes  # the fields that the gateway reads, and the type that each must have
    # `prepare` is given the values of those fields. It sizes and rewrites the request, or raises `ApiError`.
    prepare: Callable[[ParsedRequest, FieldValues], None] | None = None
    generates: bool = False  # whether an answer has output tokens
    scheduled: bool = True  # False for the tokenizer routes, which take no seat and are not charged
    relay: Callable[[ParsedRequest, int], Relay] | None = None  # The int is `max_response_bytes`.
    read_tokens: TokenReader = reported_tokens  # reads an answer's `usage`
    error_format: type[ErrorFormat] = ErrorFormat
    # The endings of the keys for which content parts are visited. Each costs a search of the whole body.
    part_keys: tuple[bytes, ...] = PART_KEYS
    needs_model: bool = True  # If False, a key that may use only one model need not name it.
    long_answers: bool = False  # whether an answer may be relayed by a `LongAnswerRelay`
    id_header: bytes = b""  # another header that carries the request's id, for this API's SDKs

    def is_plain(self, body: Body) -> bool:
        """Return whether the body can be handled without visiting each of its messages.

        Visiting them is slow when they are many and tiny, so the gateway leaves that to a child process.
        """
        return self.layout.api != "messages" and not self._may_have_parts(body)

    def parse(
        self,
        body: Body,
        scope: CacheScope | None,
        max_sequences: int,
        media_hosts: Collection[str] | None = None,
        *,
        known_plain: bool = False,
    ) -> ParsedRequest:
        """Check the fields that the gateway reads, and remove those that a client may not set.

        `scope` is None if all clients share vLLM's caches, and `media_hosts` is None if any host is allowed.
        `known_plain` says that `is_plain` has already returned True. A bad request raises `ApiError`.
        """
        fields, field_types = open_body(body), self.field_types
        values: dict[str, Any] = {}
        for name in list(fields):
            if name in field_types:
                value = values[name] = field_types[name].read(fields, name)
                if value is None:  # vLLM refuses null in some fields, and must read what the gateway read.
                    del fields[name]
            elif name in REMOVED_FIELDS:
                del fields[name]
        model = values.get("model")
        if not model and (self.needs_model or model is not None):
            raise ApiError(400, "model must be a non-empty string")
        arguments = values.get("chat_template_kwargs")
        if arguments and "chat_template" in arguments:
            del arguments["chat_template"]
            fields["chat_template_kwargs"] = Raw(encode(arguments))

        parsed = ParsedRequest(fields, model or "", len(body) // BYTES_PER_TOKEN, len(body), self.layout)
        if arguments and "padding" in arguments:  # The template's arguments can reach the tokenizer.
            parsed.may_fill_context = True
        has_parts = not known_plain and self._may_have_parts(body)
        if has_parts:
            parsed.count_media()  # An inline image would otherwise count as a very long prompt.
            parsed.may_fill_context |= may_hold_key(body, (b'"prompt_embeds"',))
        if "service_tier" in values:
            parsed.flex = values["service_tier"] == "flex"
        if self.prepare is not None:
            self.prepare(parsed, values)
        if parsed.sequences > max_sequences:
            raise ApiError(
                400, f"the request has {parsed.sequences} sequences, and max_sequences is {max_sequences}"
            )
        if has_parts and media_hosts is not None:
            check_media_urls(parsed.fields, parsed.layout.messages, media_hosts)

        if scope is not None:
            salt = values.get("cache_salt")  # A client's own salt subdivides the cache of its scope.
            fields["cache_salt"] = scope.scoped(salt) if salt else scope.salt
            if has_parts:
                scope.scope_media_uuids(fields, self.layout.messages)
        return parsed

    def usage(self, parsed: ParsedRequest, answer: bytes | bytearray) -> Usage:
        """Return the usage of an answer that was not streamed. An unusable answer raises `BadAnswer`."""
        if not self.scheduled:
            return NO_USAGE
        estimated_output = len(answer) // BYTES_PER_TOKEN if self.generates else 0
        return usage_of_answer(answer, parsed, estimated_output, self.read_tokens)

    def _may_have_parts(self, body: Body) -> bool:
        return bool(self.layout.messages) and may_hold_key(body, self.part_keys)
