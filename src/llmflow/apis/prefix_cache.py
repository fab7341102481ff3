"""Estimates how much of a prompt an engine had in its prefix cache.

vLLM reports cached tokens only at the end of an answer, so the gateway never learns them for an aborted
stream. It therefore remembers a digest of each prompt that an engine has lately computed for a sender (a key,
or an end user of a front end's key). If an aborted request repeats or continues such a prompt, that prompt's
tokens are charged as cached. For example, an agent sends 10,000 tokens, then the same messages with 200 more
tokens, and disconnects: 10,000 of the second request's tokens count as cached.

An average hit rate would be simpler, but would sell any prompt at the cached price to whoever leaves early.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct
from stringzilla import hash as digest

from llmflow.apis.document import NULL, Document, encode
from llmflow.apis.parsed_request import ParsedRequest

KEPT_SECONDS = 600.0  # how long a prompt is assumed to stay in the engine's cache
PROMPTS_PER_SENDER = 32  # enough for an agent's parallel conversations
MAX_SENDERS = 4096  # Beyond this, the sender that has been quiet for longest is forgotten.
LEAST_TOKENS = 64  # A shorter prompt saves less than its digest costs.
MAX_PENDING_BYTES = 1 << 20  # of prompts that wait for their digest
MAX_ADDED_OBJECTS = 100_000  # in a prompt's continuation; checking this many takes a few milliseconds

# These fields do not affect the prefix cache.
# Any other field may change how the prompt begins (`tools`) or whether the cache is used (`cache_salt`).
_IGNORED_FIELDS = frozenset(
    {"stream", "stream_options", "stream_interval", "max_tokens", "n", "seed", "stop"}
    | {"max_completion_tokens", "temperature", "top_p", "top_k", "user", "metadata", "service_tier"}
    | {"max_output_tokens", "stop_sequences", "safety_identifier", "client_metadata"}
)
_BILLING_LINE = "x-anthropic-billing-header"
_DEFEAT_THE_CACHE = frozenset({"prompt_logprobs", "truncate_prompt_tokens", "truncation"})


class _AddedMessage(Struct, gc=False):
    # A system message is not accepted, because a chat template may move it to the front of the prompt.
    role: Literal["user", "assistant", "tool"] = "tool"


_decode_added = msgspec.json.Decoder(list[_AddedMessage]).decode


class _Computed(NamedTuple):
    """A prompt that the engine has computed: its length in bytes, digest, token count and time."""

    length: int
    digest: int
    tokens: int
    at: float


_Pending = tuple[ParsedRequest, int, float]  # the arguments of `remember`, after the sender


def _latest_prompts() -> deque[Any]:
    return deque(maxlen=PROMPTS_PER_SENDER)


class PrefixCacheEstimate:
    """The prompts that one engine has lately computed. Their text is kept only until `digest_pending`.

    The digests are not cryptographic, since SHA-256 takes as long as parsing the request. Their seed is
    secret.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._pending: defaultdict[Hashable, deque[_Pending]] = defaultdict(_latest_prompts)
        self._pending_bytes = 0
        self._by_sender: OrderedDict[Hashable, deque[_Computed]] = OrderedDict()

    def remember(self, sender: Hashable, parsed: ParsedRequest, tokens: int, now: float) -> None:
        """Record that the engine has computed this request's prompt, which has `tokens` tokens.

        Few prompts are ever needed, so the digest is left until later, and made in a batch.
        """
        if tokens >= LEAST_TOKENS:
            self._pending[sender].append((parsed, tokens, now))
            self._pending_bytes += parsed.size
            if self._pending_bytes > MAX_PENDING_BYTES:
                self.digest_pending()

    def digest_pending(self) -> None:
        """Replace the remembered prompts by their digests."""
        pending, self._pending, self._pending_bytes = self._pending, defaultdict(_latest_prompts), 0
        for sender, prompts in pending.items():
            for prompt in prompts:
                self._digest(sender, *prompt)

    def _digest(self, sender: Hashable, parsed: ParsedRequest, tokens: int, now: float) -> None:
        if not _DEFEAT_THE_CACHE.isdisjoint(parsed.fields):
            return
        text, seed = _text_and_seed(parsed, self._seed)
        computed = self._by_sender.pop(sender, None) or _latest_prompts()
        computed.append(_Computed(len(text), digest(text, seed), tokens, now))
        self._by_sender[sender] = computed
        if len(self._by_sender) > MAX_SENDERS:
            self._by_sender.popitem(last=False)

    def cached(self, sender: Hashable, parsed: ParsedRequest, sent_at: float) -> int:
        """Return the tokens of the longest prompt that this request repeats or continues.

        Only a prompt whose request had ended by `sent_at` counts.
        """
        self.digest_pending()
        text, seed = _text_and_seed(parsed, self._seed)
        for earlier in sorted(self._by_sender.get(sender, ()), reverse=True):
            possible = earlier.length <= len(text) and 0 <= sent_at - earlier.at <= KEPT_SECONDS
            if possible and digest(text[: earlier.length], seed) == earlier.digest:
                continued = not parsed.layout.messages or _only_appends(text[earlier.length :])
                return earlier.tokens if continued else 0
        return 0


def normalise(parsed: ParsedRequest) -> Document:
    """Return the fields that vLLM rewrites before it computes the prompt, as vLLM rewrites them.

    This is slow, so the result is kept on the request.
    """
    if parsed.normalised is None:
        parsed.normalised = _normalise_messages(parsed.fields) if parsed.layout.api == "messages" else {}
    return parsed.normalised


def _text_and_seed(parsed: ParsedRequest, seed: int) -> tuple[memoryview, int]:
    """Return the prompt's text, and a seed that covers the other fields that affect the cache."""
    if normalised := normalise(parsed):
        parsed = msgspec.structs.replace(parsed, fields=parsed.fields | normalised)
    return _open_ended(parsed), digest(_other_fields(parsed), seed)


def _normalise_messages(fields: Document) -> Document:
    """Remove what Claude Code changes in every request and vLLM drops: cache marks and a billing line."""

    def blocks(content: Any) -> list[dict[str, Any]]:
        listed = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
        return [{name: block[name] for name in sorted(block) if name != "cache_control"} for block in listed]

    try:
        sent = msgspec.json.decode(fields["messages"])
        system = msgspec.json.decode(fields.get("system", NULL))
        if isinstance(system, list):
            system = [block for block in blocks(system) if not block["text"].startswith(_BILLING_LINE)]
        messages = [{"role": each["role"], "content": blocks(each["content"])} for each in sent]
        return {"messages": Raw(encode(messages)), "system": Raw(encode(system))}
    except (msgspec.DecodeError, RecursionError, TypeError, LookupError, AttributeError):
        return {}  # vLLM refuses such a request.


def _open_ended(parsed: ParsedRequest) -> memoryview:
    """Return the prompt's JSON without its closing bracket or quote, as a continuation would begin."""
    text = parsed.conversation[:-1]
    return text[: len(text) - 16 + len(bytes(text[-16:]).rstrip())] if len(text) >= 16 else text


def _other_fields(parsed: ParsedRequest) -> bytes:
    """Encode the fields that affect the cache, and the API, since APIs read different fields."""
    fields, layout = parsed.fields, parsed.layout
    relevant = sorted(fields.keys() - _IGNORED_FIELDS - {layout.conversation})
    return encode([layout.api, {name: fields[name] for name in relevant}])


def _only_appends(added: memoryview) -> bool:
    """Return whether the added messages leave the beginning of the rendered prompt as it was."""
    listed = b"[%b]" % bytes(added).lstrip().removeprefix(b",")
    if listed.count(b"{") > MAX_ADDED_OBJECTS:
        return False
    try:
        _decode_added(listed)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
