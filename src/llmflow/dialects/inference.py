"""A checked and rewritten request, whatever API it came through."""

from msgspec import Struct

from llmflow.dialects.document import Document, encode

BYTES_PER_TOKEN = 4
# Held against a key's tokens per minute when a request sets no maximum: about a typical chat answer.
ASSUMED_OUTPUT_TOKENS = 256
MAX_ESTIMATED_OUTPUT = 1 << 20  # tokens a sequence


class Inference(Struct):
    fields: Document
    model: str
    estimated_prompt: int  # tokens
    sequences: int = 1  # prompts times choices
    choices: int = 1  # per prompt
    max_tokens: int | None = 0  # per sequence; None leaves it to the engine
    stream: bool = False
    flex: bool = False  # its client asked for it to be scheduled as batch work
    wants_usage: bool = False
    tokens_per_event: int = 1

    @property
    def estimated_tokens(self) -> int:
        output = ASSUMED_OUTPUT_TOKENS if self.max_tokens is None else self.max_tokens
        return self.estimated_prompt + output * self.sequences

    def bounded_output(self, estimate: int) -> int:
        """An estimate of the output tokens, held to what the request allowed."""
        most = MAX_ESTIMATED_OUTPUT if self.max_tokens is None else min(self.max_tokens, MAX_ESTIMATED_OUTPUT)
        return min(estimate, most * self.sequences)

    def body(self, upstream_model: str, priority: int) -> bytes:
        """For one attempt. The priority goes in the body too, since embeddings ignore the header."""
        return encode({**self.fields, "model": upstream_model, "priority": priority})
