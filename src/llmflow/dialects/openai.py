"""OpenAI's chat, completions and embeddings, as vLLM serves them."""

import re
from dataclasses import dataclass

from msgspec import Raw

from llmflow.dialects.document import (
    BOOLEAN,
    COUNT,
    NULL,
    OBJECT,
    POSITIVE,
    TEXT,
    Document,
    decode_array,
    encode,
    open_body,
)
from llmflow.dialects.inference import BYTES_PER_TOKEN, Inference
from llmflow.dialects.isolation import may_hold_uuid, scope_media, scoped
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

_TRUE = Raw(b"true")
_BATCH = re.compile(rb'\[\s*["\[]')  # a list of numbers is one prompt, and a list of messages is too


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    path: str
    generates: bool
    prompt_fields: tuple[str, ...] = ()  # may hold a batch, of which each item is a sequence
    message_fields: tuple[str, ...] = ()  # may hold messages

    def parse(self, body: bytes, scope: bytes | None, max_sequences: int) -> Inference:
        """Check every field that the gateway decides on, and take out what a client may not set."""
        fields = open_body(body)
        model = TEXT.read(fields, "model")
        if not model:
            raise Refusal(400, "model must be a non-empty string")
        for name in REMOVED_FIELDS.keys() & fields.keys():
            del fields[name]
        _remove_nested_template(fields)

        inference = Inference(fields, model, len(body) // BYTES_PER_TOKEN)
        if self.generates:
            _read_generation(inference)
        if self.prompt_fields:
            inference.prompts = max(1, sum(_count(fields.get(name, NULL)) for name in self.prompt_fields))
        if inference.sequences > max_sequences:
            raise Refusal(
                400, f"the request has {inference.sequences} sequences, and max_sequences is {max_sequences}"
            )
        if scope is not None:
            self._isolate(fields, body, scope)
        return inference

    def relay(self, inference: Inference, max_event_bytes: int) -> Relay:
        return Relay(inference, max_event_bytes)

    def usage(self, inference: Inference, answer: bytes | bytearray) -> Usage:
        """What a whole answer used. Raises `BadAnswer` if it is not a JSON object."""
        estimated_output = len(answer) // BYTES_PER_TOKEN if self.generates else 0
        return usage_of_answer(answer, inference, estimated_output)

    def _isolate(self, fields: Document, body: bytes, scope: bytes) -> None:
        # A client's own salt still divides its tenant's cache.
        fields["cache_salt"] = scoped(scope, TEXT.read(fields, "cache_salt") or "")
        if self.message_fields and may_hold_uuid(body):
            for name in fields.keys() & self.message_fields:
                fields[name] = scope_media(fields[name], scope)


def _read_generation(inference: Inference) -> None:
    fields = inference.fields
    if BOOLEAN.read(fields, "use_beam_search"):
        raise Refusal(400, "use_beam_search is not available: vLLM runs it outside the priority order")
    inference.choices = POSITIVE.read(fields, "n") or 1
    older, newer = COUNT.read(fields, "max_tokens"), COUNT.read(fields, "max_completion_tokens")
    # Which of the two an engine obeys depends on the route, so the larger is the one to plan for.
    inference.max_tokens = older if newer is None else max(newer, older or 0)
    inference.stream = bool(BOOLEAN.read(fields, "stream"))

    options = OBJECT.read(fields, "stream_options") or {}
    inference.wants_usage = bool(BOOLEAN.read(options, "include_usage", "stream_options."))
    if inference.stream:
        if not inference.wants_usage:
            options.pop("continuous_usage_stats", None)  # it did nothing until we asked for usage
        options["include_usage"] = _TRUE
        fields["stream_options"] = Raw(encode(options))


def _remove_nested_template(fields: Document) -> None:
    arguments = OBJECT.read(fields, "chat_template_kwargs")
    if arguments and "chat_template" in arguments:
        del arguments["chat_template"]
        fields["chat_template_kwargs"] = Raw(encode(arguments))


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
