"""Anthropic's Messages API, as vLLM serves it."""

import re

import msgspec
from msgspec import Raw, Struct

from llmflow.apis.api import COMMON_FIELDS, PART_KEYS, Api, FieldValues
from llmflow.apis.document import BOOLEAN, COUNT, NULL, decode_leniently, encode
from llmflow.apis.error_format import TOO_LONG, ErrorFormat, as_api_error
from llmflow.apis.media import ANTHROPIC_MEDIA_KEY
from llmflow.apis.parsed_request import BYTES_PER_TOKEN, ParsedRequest, PromptLayout
from llmflow.apis.streams import ASK_AGAIN, EventRelay, named_event
from llmflow.apis.usage import TokenCount
from llmflow.domain.cost import Tokens
from llmflow.errors import ApiError

# vLLM reports this in place of the real reason when it fails to parse its own error event.
_LOST_REASON = b"validation errors for ChatCompletionStreamResponse"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_PROMPT_TOKENS = re.compile(r"(?:contains (?:at least )?|[Ii]nput length \(|\(length )(\d+)( characters)?")
_OUTPUT_TOKENS = re.compile(r"requested (\d+) output tokens")


class AnthropicErrorFormat(ErrorFormat):
    """Writes errors as `{"type": "error", "error": {"type": ..., "message": ...}}`."""

    def body(self, refusal: ApiError) -> bytes:
        kind = _ERROR_TYPES.get(
            refusal.status, "invalid_request_error" if refusal.status < 500 else "api_error"
        )
        body = {"type": "error", "error": {"type": kind, "message": refusal.text}}
        return encode(body | {"request_id": self.request_id} if self.request_id else body)

    def event(self, refusal: ApiError) -> bytes:
        return named_event(b"error", self.body(refusal))

    def upstream_body(self, status: int, body: bytes) -> bytes:
        """Convert vLLM's errors, which have its own types, and even OpenAI's shape if validation failed."""
        if status < 500 and _LOST_REASON in body:
            return self.body(ApiError(status, f"vLLM refused the request: {ASK_AGAIN}"))
        error = as_api_error(status, body)
        if status == 400 and (too_long := TOO_LONG.search(error.message)):
            error = ApiError(status, _too_long(error.message, int(too_long["context"])))
        return self.body(error)

    def upstream_event(self, status: int, body: bytes) -> bytes:
        return named_event(b"error", self.upstream_body(status, body))


def _too_long(message: str, context: int) -> str:
    """Say that a prompt does not fit in Anthropic's words, on which Claude Code compacts its conversation.

    Some releases of vLLM keep room for `max_tokens`, and stop counting at the first token that is too many.
    """
    output, prompt = _OUTPUT_TOKENS.search(message), _PROMPT_TOKENS.search(message)
    most = context - int(output[1]) if output else context
    tokens = int(prompt[1]) // (BYTES_PER_TOKEN if prompt[2] else 1) if prompt else 0
    return f"prompt is too long: {max(tokens, most + 1)} tokens > {most} maximum. {message}"


class _Reported(Struct, gc=False):
    input_tokens: TokenCount
    output_tokens: TokenCount
    cache_read_input_tokens: TokenCount | None = None
    cache_creation_input_tokens: TokenCount | None = None


class _Message(Struct, gc=False):
    usage: Raw = NULL


class _Delta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None


class _Event(Struct, gc=False):
    type: str
    message: _Message | None = None
    delta: _Delta | None = None
    usage: Raw = NULL


_decode_reported = msgspec.json.Decoder(_Reported).decode
_decode_event = msgspec.json.Decoder(_Event).decode


def _read_tokens(usage: Raw | bytes) -> Tokens | None:
    """Read a `usage` object. Its `input_tokens` excludes the tokens read from or written to the cache."""
    try:
        reported = _decode_reported(usage)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    cached = reported.cache_read_input_tokens or 0
    prompt = reported.input_tokens + cached + (reported.cache_creation_input_tokens or 0)
    return Tokens(prompt, reported.output_tokens, cached) if prompt < 2**31 else None


class MessagesRelay(EventRelay):
    """Relays a Messages stream, which counts the prompt at its start and the output at its end."""

    __slots__ = ()

    def _read(self, payload: bytes) -> bool:
        event = decode_leniently(_decode_event, payload)
        match event.type:
            case "content_block_delta" if event.delta is not None:
                if piece := event.delta.text or event.delta.thinking or event.delta.partial_json:
                    self._count(piece)
            case "message_start" if event.message is not None:  # It comes with the first token.
                self._opening = self._parsed.billable(_read_tokens(event.message.usage))
            case "message_delta":
                self._final = self._parsed.billable(_read_tokens(event.usage))
            case "message_stop":
                self.ended = True
            case "error":
                self.ended, self.error = True, payload
        return event.type != "ping"


def _prepare(parsed: ParsedRequest, values: FieldValues) -> None:
    parsed.max_tokens = values.get("max_tokens")
    parsed.stream = bool(values.get("stream"))


_PART_KEYS = (*PART_KEYS, ANTHROPIC_MEDIA_KEY)

MESSAGES = Api(
    path="/v1/messages",
    layout=PromptLayout("messages", conversation="messages", messages=("messages",)),
    field_types={**COMMON_FIELDS, "max_tokens": COUNT, "stream": BOOLEAN},
    prepare=_prepare,
    generates=True,
    relay=MessagesRelay,
    read_tokens=_read_tokens,
    error_format=AnthropicErrorFormat,
    part_keys=_PART_KEYS,
    id_header=b"Request-Id",
)
COUNT_TOKENS = Api(
    path="/v1/messages/count_tokens",
    layout=PromptLayout("count_tokens", messages=("messages",)),
    field_types=COMMON_FIELDS,
    scheduled=False,
    error_format=AnthropicErrorFormat,
    part_keys=_PART_KEYS,
    id_header=b"Request-Id",
)
