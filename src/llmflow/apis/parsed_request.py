"""A request that has been checked and rewritten, and what it may cost, whichever API it came through."""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw, Struct

from llmflow.apis.defaults import missing_fields
from llmflow.apis.document import NULL, TEXT, Document, FieldType, encode
from llmflow.apis.media import media_sizes
from llmflow.apis.prompt_sample import PromptSample, sample_prompt
from llmflow.domain.cost import Prices, Tokens

BYTES_PER_TOKEN = 4  # for estimates: the gateway has no tokenizer
TOKENS_PER_MEDIUM = 1000  # for each image, audio clip or video: about what a megapixel image takes
# A request that sets no maximum counts this against its key's tokens per minute: a typical chat answer.
ASSUMED_OUTPUT_TOKENS = 256
ASSUMED_CONTEXT = 1 << 20  # tokens, until the model's context length is known
TEMPLATE_TOKENS = 1024  # allowed for what a chat template adds, such as a default system prompt
# An engine may pass `max_tokens` by this much and be believed. With `echo`, a limit of 0 gives 1 token.
OVERRUN_TOKENS = 64


class PromptLayout(Struct, frozen=True):
    """The fields in which an API keeps its prompt."""

    api: str = ""  # a short name, such as "chat"
    conversation: str = ""  # the field that a follow-up request repeats and extends
    messages: tuple[str, ...] = ()  # the fields that may hold content parts


class _Metadata(Struct, gc=False):
    user_id: Raw = NULL


_METADATA = FieldType[_Metadata](_Metadata, "an object")  # Its other keys are skipped.


class ParsedRequest(Struct):
    """The body that will go to an engine, and what the gateway has read from it.

    The `estimated_` figures are best guesses, for rate limits and scheduling. The `worst_case_` figures are
    upper bounds, for budget holds and for capping an estimate.
    """

    fields: Document
    model: str
    estimated_prompt: int  # tokens
    size: int = 0  # bytes in the body, plus `repeated`
    layout: PromptLayout = PromptLayout()
    sequences: int = 1  # prompts times choices
    choices: int = 1  # per prompt
    max_tokens: int | None = 0  # per sequence; None leaves it to the engine
    context: int = ASSUMED_CONTEXT  # the model's context length, in tokens
    media: int = 0  # the number of images, audio clips and videos
    repeated: int = 0  # the bytes of further copies, as of a query that is scored against many documents
    prompt_runs: int = 1  # how often the engine computes each prompt, although it reports one
    longest_prompt: int | None = None  # in tokens, if the engine is told to cut each prompt
    padded: bool = False  # The engine pads each prompt to the context.
    may_fill_context: bool = False  # however small the body is
    may_exceed_context: bool = False  # An embedding model can be set to read a long input in chunks.
    stream: bool = False
    flex: bool = False  # The client asked to be scheduled as batch work (`service_tier`).
    wants_usage: bool = False  # The client asked for the total at the end of its stream.
    wants_running_usage: bool = False  # The client asked for a count in every event.
    tokens_per_event: int = 1  # vLLM's `stream_interval`
    hides_reasoning: bool = False  # The engine may generate many tokens without sending an event.
    starts_unseen: bool = False  # The engine may generate tokens even before the stream's first event.
    normalised: Document | None = None  # the cached result of `prefix_cache.normalise`
    sample: PromptSample | None = None  # the cached result of `prompt_sample`
    defaults: dict[str, Any] | None = None  # the fields that the model's defaults add
    max_tokens_is_default: bool = False

    @property
    def body_bytes(self) -> int:
        return self.size - self.repeated

    @property
    def conversation(self) -> memoryview:
        """The JSON of the messages or the prompt, as the client wrote it. Empty unless the API generates."""
        name = self.layout.conversation
        return memoryview(self.fields.get(name, b"") if name else b"")

    @property
    def end_user(self) -> str | None:
        """The person for whom the client says it asks. A value that is not a string raises `ApiError`."""
        fields = self.fields
        return (
            TEXT.read(fields, "user")
            or TEXT.read(fields, "safety_identifier")
            or TEXT.read(
                {"user_id": (_METADATA.read(fields, "metadata") or _Metadata()).user_id},
                "user_id",
                "metadata.",
            )
            or None
        )

    @property
    def estimated_tokens(self) -> int:
        output = ASSUMED_OUTPUT_TOKENS if self.max_tokens is None else self.max_tokens
        return self.estimated_prompt + output * self.sequences

    @property
    def worst_case_prompt(self) -> int:
        """The most prompt tokens. No token is shorter than a byte, but an image may fill the context."""
        prompts = self.sequences // self.choices
        most = prompts * self.context
        if not (self.media or self.may_fill_context):
            most = min(most, self.size + prompts * TEMPLATE_TOKENS)
        return (max(most, self.size) if self.may_exceed_context else most) * self.prompt_runs

    @property
    def worst_case_output(self) -> int:
        each = self.context if self.max_tokens is None else min(self.max_tokens, self.context)
        return each * self.sequences

    @property
    def worst_case_unreported(self) -> int:
        """The most output tokens that the engine may have generated since the stream's last event."""
        return (
            self.worst_case_output if self.hides_reasoning else (self.tokens_per_event - 1) * self.sequences
        )

    def worst_case_cost(self, prices: Prices) -> int:
        prompt = self.worst_case_prompt
        return prices.cost(
            Tokens(prompt, self.worst_case_output, prompt if prices.cached > prices.input else 0)
        )

    def count_media(self) -> None:
        """Count the request's media, and correct `estimated_prompt` for them."""
        sizes = [size for name in self.layout.messages for size in media_sizes(self.fields.get(name, NULL))]
        self.media = len(sizes)
        self.estimated_prompt += len(sizes) * TOKENS_PER_MEDIUM - sum(sizes) // BYTES_PER_TOKEN

    def repeat(self, size: int, copies: int) -> None:
        """Count further copies of a field of this size, which the engine puts in several prompts."""
        self.repeated += size * copies
        self.size += size * copies
        self.estimated_prompt += size * copies // BYTES_PER_TOKEN

    def truncate_to(self, tokens: int | None) -> None:
        """Note a limit on each prompt. As in vLLM, -1 stands for the context."""
        if tokens is not None and tokens >= 0:
            self.longest_prompt = min(tokens, self.longest_prompt or tokens)

    def fit(self, context: int | None, defaults: Mapping[str, Any]) -> None:
        """Take the context and the default parameters of the model that is to serve the request.

        A fallback's replace those of the first model.
        """
        self.context = context or ASSUMED_CONTEXT
        if self.padded and context:
            self.estimated_prompt = self.bounded_prompt(self.worst_case_prompt)
        if defaults or self.defaults:
            if self.max_tokens is None or self.max_tokens_is_default:
                self.max_tokens, self.max_tokens_is_default = defaults.get("max_tokens"), True
            else:  # Chat has two fields for this limit, and the client may have set the other.
                defaults = {name: value for name, value in defaults.items() if name != "max_tokens"}
            self.defaults = missing_fields(self.layout.api, self.fields, defaults)

    def prompt_sample(self) -> PromptSample:
        if self.sample is None:
            self.sample = sample_prompt(self.fields, self.layout.messages)
        return self.sample

    def counted_prompt(self, sample_tokens: int) -> int:
        """Return the prompt's tokens, given the tokenizer's count of the text of `prompt_sample`."""
        tokens = self.prompt_sample().tokens(sample_tokens, self.repeated) + self.media * TOKENS_PER_MEDIUM
        return self.bounded_prompt(tokens * self.prompt_runs)

    def billable(self, reported: Tokens | None) -> Tokens | None:
        """Return the tokens to charge for an engine's counts, or None if the request cannot have used them.

        A prompt is judged by the context and not by the body's size, since a chat template may be long.
        """
        if reported is None:
            return None
        each = self.context if self.max_tokens is None or self.max_tokens > self.context else self.max_tokens
        if reported.completion > (each + OVERRUN_TOKENS) * self.sequences:
            return None
        if reported.prompt > self.sequences // self.choices * self.context + self.size:
            return None
        if self.prompt_runs == 1:
            return reported
        return Tokens(reported.prompt * self.prompt_runs, reported.completion, reported.cached)

    def bounded_prompt(self, estimate: int) -> int:
        """Cap an estimate of the prompt tokens at what the engine can have read."""
        each = self.context if self.longest_prompt is None else min(self.longest_prompt, self.context)
        return min(estimate, self.worst_case_prompt, self.sequences // self.choices * each * self.prompt_runs)

    def bounded_output(self, estimate: int) -> int:
        """Cap an estimate of the output tokens at what the request allowed."""
        return min(estimate, self.worst_case_output)

    def body(self, upstream_model: str, priority: int) -> bytes:
        """Encode the body for one attempt.

        The priority goes in the body as well as in a header, because vLLM's pooling routes ignore the header.
        """
        return encode({**self.fields, **(self.defaults or {}), "model": upstream_model, "priority": priority})
