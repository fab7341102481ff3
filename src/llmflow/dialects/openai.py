"""OpenAI's chat, completions and embeddings, as vLLM serves them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Raw

from llmflow.dialects.document import (
    BOOLEAN,
    COUNT,
    NULL,
    OBJECT,
    POSITIVE,
    TEXT,
    Document,
    Kind,
    decode_array,
    encode,
    open_body,
)
from llmflow.dialects.inference import BYTES_PER_TOKEN, Inference
from llmflow.dialects.isolation import MediaScoper, Scope, may_hold_uuid
from llmflow.dialects.media import may_hold_inline_media
from llmflow.dialects.stream import Relay
from llmflow.dialects.usage import Usage, usage_of_answer
from llmflow.errors import Refusal

# Field: what a client could do with it. The manual's table is tested against this one.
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

# The fields that the gateway decides on, and the type that each must have.
_READ_ALWAYS: Mapping[str, Kind[Any]] = {
    "model": TEXT,
    "cache_salt": TEXT,
    "chat_template_kwargs": OBJECT,
    "service_tier": TEXT,  # forwarded as it came: vLLM ignores it on these routes
}
_READ_FOR_POOLING: Mapping[str, Kind[Any]] = {**_READ_ALWAYS, "encoding_format": TEXT}
_READ_FOR_GENERATION: Mapping[str, Kind[Any]] = {
    **_READ_ALWAYS,
    "use_beam_search": BOOLEAN,
    "n": POSITIVE,
    "max_tokens": COUNT,
    "max_completion_tokens": COUNT,
    "stream": BOOLEAN,
    "stream_options": OBJECT,
    "stream_interval": POSITIVE,
    "include_reasoning": BOOLEAN,
}

_TRUE = Raw(b"true")
_BATCH = re.compile(rb'\[\s*["\[]')  # a list of numbers is one prompt, and a list of messages is too


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    path: str
    generates: bool
    prompt_fields: tuple[str, ...] = ()  # may hold a batch, of which each item is a sequence
    message_fields: tuple[str, ...] = ()  # may hold messages

    def parse(self, body: bytes, scope: Scope | None, max_sequences: int) -> Inference:
        """Check every field that the gateway decides on, and take out what a client may not set."""
        fields = open_body(body)
        kinds = _READ_FOR_GENERATION if self.generates else _READ_FOR_POOLING
        values: dict[str, Any] = {}
        for name in list(fields):
            if name in kinds:
                values[name] = kinds[name].read(fields, name)
            elif name in REMOVED_FIELDS:
                del fields[name]
        if not values.get("model"):
            raise Refusal(400, "model must be a non-empty string")
        arguments = values.get("chat_template_kwargs")
        if arguments and "chat_template" in arguments:
            del arguments["chat_template"]
            fields["chat_template_kwargs"] = Raw(encode(arguments))

        inference = Inference(fields, values["model"], len(body) // BYTES_PER_TOKEN, len(body))
        if may_hold_inline_media(body):
            inference.weigh_media()  # or an image would take the seats and the tokens of a book
        inference.flex = values.get("service_tier") == "flex"
        if self.generates:
            _read_generation(inference, values, chat=not self.prompt_fields)
        elif values.get("encoding_format") not in (None, "float", "base64"):
            raise Refusal(400, "encoding_format must be float or base64: other answers carry no usage")
        if self.prompt_fields:
            inference.sequences *= max(1, sum(_count(fields.get(name, NULL)) for name in self.prompt_fields))
        if inference.sequences > max_sequences:
            raise Refusal(
                400, f"the request has {inference.sequences} sequences, and max_sequences is {max_sequences}"
            )

        if scope is not None:
            salt = values.get("cache_salt")  # a client's own salt still divides its tenant's cache
            fields["cache_salt"] = scope.own(salt) if salt else scope.salt
            if self.message_fields and may_hold_uuid(body):
                for name in fields.keys() & self.message_fields:
                    fields[name] = MediaScoper(scope).conversation(fields[name])
        return inference

    def relay(self, inference: Inference, max_event_bytes: int) -> Relay:
        return Relay(inference, max_event_bytes)

    def usage(self, inference: Inference, answer: bytes | bytearray) -> Usage:
        """What a whole answer used. Raises `BadAnswer` if it is not a JSON object."""
        estimated_output = len(answer) // BYTES_PER_TOKEN if self.generates else 0
        return usage_of_answer(answer, inference, estimated_output)


def _read_generation(inference: Inference, values: Mapping[str, Any], *, chat: bool) -> None:
    if values.get("use_beam_search"):
        raise Refusal(400, "use_beam_search is not available: vLLM runs it outside the priority order")
    inference.sequences = inference.choices = values.get("n") or 1
    older, newer = values.get("max_tokens"), values.get("max_completion_tokens") if chat else None
    # Only chat knows the newer name. Given both, the larger is the one to plan for.
    inference.max_tokens = older if newer is None else max(newer, older or 0)

    options: Document = values.get("stream_options") or {}
    if options:
        inference.wants_usage = bool(BOOLEAN.read(options, "include_usage", "stream_options."))
        running = BOOLEAN.read(options, "continuous_usage_stats", "stream_options.")
        inference.wants_running_usage = inference.wants_usage and bool(running)  # as vLLM reads them
    if values.get("stream"):
        inference.stream = True
        inference.tokens_per_event = values.get("stream_interval") or 1
        inference.hides_reasoning = values.get("include_reasoning") is False
        options["include_usage"] = options["continuous_usage_stats"] = _TRUE
        inference.fields["stream_options"] = Raw(encode(options))


def _count(prompt: Raw) -> int:
    if prompt == NULL:
        return 0
    return len(decode_array(prompt)) if _BATCH.match(prompt) else 1


DIALECTS = (
    Dialect(path="/v1/chat/completions", generates=True, message_fields=("messages",)),
    Dialect(path="/v1/completions", generates=True, prompt_fields=("prompt", "prompt_embeds")),
    Dialect(
        path="/v1/embeddings",
        generates=False,
        prompt_fields=("input", "messages"),
        message_fields=("input", "messages"),
    ),
)
