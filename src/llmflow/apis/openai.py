"""OpenAI's chat completions, completions and embeddings APIs, as vLLM serves them.

The gateway asks for a running count of tokens in every event of a stream, so that a stream which is cut
short can be billed exactly. The count is cut out again, as bytes, unless the client asked for it too.
"""

import math
import re

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace
from stringzilla import contains

from llmflow.apis.api import COMMON_FIELDS, POOLING_FIELDS, Api, FieldTypes, FieldValues, prepare_pooling
from llmflow.apis.document import (
    BOOLEAN,
    COUNT,
    NULL,
    OBJECT,
    POSITIVE,
    TEXT,
    TRUNCATION,
    Document,
    decode_array,
    decode_leniently,
    decode_object,
    encode,
    starts_with,
)
from llmflow.apis.parsed_request import BYTES_PER_TOKEN, ParsedRequest, PromptLayout
from llmflow.apis.streams import Relay, data_event, data_of
from llmflow.apis.usage import Usage, estimate, reported_tokens
from llmflow.domain.cost import Tokens
from llmflow.errors import ApiError

DONE = b"data: [DONE]\n\n"
# A quote inside generated text is escaped, so text cannot pass for any of these.
_BEFORE_USAGE = b'}],"usage":{'  # A choice ends just before a running count; the final total has no choice.
_NESTED = re.compile(rb"\{[^{}]*+(?:\{[^{}]*+\}[^{}]*+)*+\}")
_INDEX = re.compile(rb'"choices":\[\{"index":(\d{1,9})[,}]')


class _Choice(Struct, gc=False):
    index: int = 0


_decode_choices = msgspec.json.Decoder(list[_Choice] | None).decode


class ChunkRelay(Relay):
    """Relays a stream of chat or completions: events with running counts, then the total, then `[DONE]`."""

    __slots__ = ("counted", "events", "running")

    def __init__(self, parsed: ParsedRequest, max_event_bytes: int) -> None:
        super().__init__(parsed, max_event_bytes)
        self.events = 0  # how many events have carried output
        self.counted = 0  # how many of them the engine's latest count covers
        self.running: dict[int, bytes] = {}  # each choice's latest count, unparsed

    @property
    def steady(self) -> bool:
        """Whether the stream has a single choice, and an ordinary event would only update its count."""
        plain = self._parsed.sequences == 1 and not self._parsed.wants_running_usage
        return plain and self._final is None and self._splitter.between_events

    def feed(self, data: bytes) -> bytes:
        if not self.ended and self._splitter.is_one_event(data) and (passed := self._token_event(data)):
            return passed
        return super().feed(data)

    def reported(self) -> Tokens | None:
        """Return the engine's total, or else the sum of its running counts, or None if neither is valid."""
        if self._final is not None or not self.running:
            return self._final
        prompts, completion = {}, 0
        for index, usage in self.running.items():
            if (tokens := reported_tokens(usage)) is None:
                return None
            prompts[index // self._parsed.choices] = tokens
            completion += tokens.completion
        prompt = sum(tokens.prompt for tokens in prompts.values())
        cached = sum(tokens.cached for tokens in prompts.values())
        return self._parsed.billable(Tokens(prompt, completion, cached))

    def usage(self) -> Usage:
        parsed, tokens = self._parsed, self.reported()
        if tokens is None:
            return estimate(parsed, parsed.bounded_output(self.events * parsed.tokens_per_event))
        if later := self.events - self.counted:
            output = parsed.bounded_output(tokens.completion + later * parsed.tokens_per_event)
            return Usage(replace(tokens, completion=max(output, tokens.completion)), estimated=True)
        whole = self.totalled or (self.ended and self.error is None and self.fault is None)
        return Usage(tokens, estimated=not whole)

    def unreported_prompts(self, started: int) -> int:
        parsed, listed = self._parsed, self._parsed.fields.get("prompt")
        heard = {index // parsed.choices for index in self.running}
        begun = math.ceil(started / parsed.choices)
        if listed is None or not heard or len(heard) >= begun or not starts_with(listed, b"["):
            return 0
        prompts = enumerate(decode_array(listed)[:begun])
        size = sum(len(prompt) for index, prompt in prompts if index not in heard)
        return size // BYTES_PER_TOKEN * parsed.prompt_runs

    def _token_event(self, event: bytes) -> bytes | None:
        """Return what to send for an event of output in vLLM's own form, or None if it has to be parsed."""
        if contains(event, b'"error"'):
            return None
        at = event.rfind(_BEFORE_USAGE)
        if at < 0:
            if contains(event, b'"usage"') or contains(event, b"[DONE]"):
                return None
            self.events += 1
            return event
        start = at + len(_BEFORE_USAGE) - 1
        end = event.find(b"}", start) + 1
        if event.find(b"{", start + 1, end) >= 0:  # The count has nested objects, such as token details.
            nested = _NESTED.match(event, start)
            end = nested.end() if nested else 0
        index = 0
        if self._parsed.sequences > 1:
            found = _INDEX.search(event)
            index = int(found[1]) if found else -1
        if not end or not 0 <= index < self._parsed.sequences:
            return None
        self.running[index], self._final = event[start:end], None
        self.counted = self.events = self.events + 1
        return event if self._parsed.wants_running_usage else event[: at + 2] + event[end:]

    def _pass(self, event: bytes) -> bytes:
        payload, whole = data_of(event), event + b"\n\n"
        if payload is None:
            # An SSE comment is dropped until there is output: once a byte is sent, no retry is possible.
            return whole if self.events else b""
        if payload.strip() == b"[DONE]":
            self.ended, self.last_event = True, DONE
            return b""
        if passed := self._token_event(whole):
            return passed
        if (replacement := self._parse_event(payload)) is not None:
            return replacement
        self.events += 1
        return whole

    def _parse_event(self, payload: bytes) -> bytes | None:
        """Return what to send in place of an event that reports usage or an error, and None for any other."""
        try:
            chunk = decode_leniently(decode_object, payload)
            if chunk.get("error", NULL) != NULL:
                self.ended, self.error, self.last_event = True, payload, data_event(payload)
                return b""
            choices = _decode_choices(chunk.get("choices", NULL))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None
        usage = chunk.pop("usage", NULL)
        if usage == NULL:
            return None
        if not choices:
            if (tokens := self._parsed.billable(reported_tokens(usage))) is not None:
                self._final, self.counted = tokens, self.events
            return data_event(payload) if self._parsed.wants_usage else b""
        self.events += 1
        if 0 <= choices[0].index < self._parsed.sequences:
            self.running[choices[0].index], self._final, self.counted = bytes(usage), None, self.events
        return data_event(payload if self._parsed.wants_running_usage else encode(chunk))


_READ_FOR_GENERATION: FieldTypes = {
    **COMMON_FIELDS,
    "use_beam_search": BOOLEAN,
    "n": POSITIVE,
    "max_tokens": COUNT,
    "max_completion_tokens": COUNT,
    "stream": BOOLEAN,
    "stream_options": OBJECT,
    "stream_interval": POSITIVE,
    "include_reasoning": BOOLEAN,
    "echo": BOOLEAN,
    "truncate_prompt_tokens": TRUNCATION,
}

_ZERO = Raw(b"0")
_ALL_COUNTS = {"include_usage": Raw(b"true"), "continuous_usage_stats": Raw(b"true")}
_ONLY_ALL_COUNTS = Raw(encode(_ALL_COUNTS))
# A batch is a list of strings or of lists. A list of numbers, or of messages, is a single prompt.
_BATCH = re.compile(rb'\[\s*["\[]')


def _prepare_generation(parsed: ParsedRequest, values: FieldValues, chat: bool = True) -> None:
    """Size a chat or completions request, and ask the engine for running counts in its stream.

    With running counts, a stream that is cut short can still be charged for what it used.
    """
    if values.get("use_beam_search"):
        raise ApiError(400, "use_beam_search is not available: vLLM runs it outside the priority order")
    if choices := values.get("n"):
        parsed.sequences = parsed.choices = choices
    older, newer = values.get("max_tokens"), values.get("max_completion_tokens") if chat else None
    # Only chat knows `max_completion_tokens`. If a request sets both limits, the larger counts.
    parsed.max_tokens = older if newer is None else max(newer, older or 0)
    if "truncate_prompt_tokens" in values:
        parsed.truncate_to(values["truncate_prompt_tokens"])
    if parsed.choices > 1 and _scores_prompt(parsed.fields, values, chat):
        parsed.prompt_runs = parsed.choices
        parsed.estimated_prompt *= parsed.choices

    options: Document | None = values.get("stream_options")
    if options is not None:
        parsed.wants_usage = bool(BOOLEAN.read(options, "include_usage", "stream_options."))
        running = BOOLEAN.read(options, "continuous_usage_stats", "stream_options.")
        parsed.wants_running_usage = parsed.wants_usage and bool(running)  # as vLLM reads them
    if values.get("stream"):
        parsed.stream = True
        parsed.tokens_per_event = values.get("stream_interval") or 1
        parsed.hides_reasoning = values.get("include_reasoning") is False
        parsed.fields["stream_options"] = Raw(encode(options | _ALL_COUNTS)) if options else _ONLY_ALL_COUNTS


def _scores_prompt(fields: Document, values: FieldValues, chat: bool) -> bool:
    """Whether the prompt's log probabilities are asked for. No choice then reads vLLM's prefix cache."""
    if fields.get("prompt_logprobs", NULL) != NULL:
        return True
    # On chat, `echo` asks for `top_logprobs` of them, which is 0 by default: only null asks for none.
    asked = fields.get("top_logprobs", _ZERO) if chat else fields.get("logprobs", NULL)
    return bool(values.get("echo")) and asked != NULL


def _prepare_completions(parsed: ParsedRequest, values: FieldValues) -> None:
    fields = parsed.fields
    prompts = _prompts(fields, "prompt", "prompt_embeds")
    if "suffix" in fields:
        parsed.repeat(len(fields["suffix"]), prompts - 1)
    if fields.get("prompt_embeds", NULL) != NULL:  # A tensor can be far larger than the file that holds it.
        parsed.may_fill_context = True
    _prepare_generation(parsed, values, chat=False)
    parsed.sequences *= prompts


def _prepare_embeddings(parsed: ParsedRequest, values: FieldValues) -> None:
    if values.get("encoding_format") not in (None, "float", "base64"):
        raise ApiError(400, "encoding_format must be float or base64: other answers carry no usage")
    parsed.sequences = _prompts(parsed.fields, "input", "messages")
    prepare_pooling(parsed, values)
    parsed.may_exceed_context = parsed.longest_prompt is None
    if "chat_template_kwargs" in parsed.fields:
        parsed.repeat(len(parsed.fields["chat_template_kwargs"]), parsed.sequences - 1)


def _prompts(fields: Document, *names: str) -> int:
    """Count the prompts in these fields, each of which may hold a batch."""
    given = (fields[name] for name in names if fields.get(name, NULL) != NULL)
    return max(1, sum(len(decode_array(prompt)) if _BATCH.match(prompt) else 1 for prompt in given))


CHAT = Api(
    path="/v1/chat/completions",
    layout=PromptLayout("chat", conversation="messages", messages=("messages",)),
    field_types=_READ_FOR_GENERATION,
    prepare=_prepare_generation,
    generates=True,
    relay=ChunkRelay,
)
COMPLETIONS = Api(
    path="/v1/completions",
    layout=PromptLayout("completions", conversation="prompt"),
    field_types=_READ_FOR_GENERATION,
    prepare=_prepare_completions,
    generates=True,
    relay=ChunkRelay,
)
EMBEDDINGS = Api(
    path="/v1/embeddings",
    layout=PromptLayout("embeddings", messages=("input", "messages")),
    field_types={**POOLING_FIELDS, "encoding_format": TEXT},
    prepare=_prepare_embeddings,
    long_answers=True,
)
