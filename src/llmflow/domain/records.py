"""The usage record that is stored for each request, and the trace that explains a record to its sender."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from llmflow.domain.cost import NANO, Prices, Tokens
from llmflow.domain.times import rfc3339
from llmflow.errors import CLIENT_LEFT

BATCH_PRIORITY = 110  # The lines of batches run at this priority or a worse one, and no other request does.


class Record(Struct, frozen=True, gc=False, omit_defaults=True):
    """One admitted request. Absent text is the empty string. The journal stores these field names."""

    request_id: str
    ended_at: float  # Unix seconds
    org: str
    team: str
    project: str
    key_id: str
    owner: str
    tags: tuple[str, ...]
    model: str
    pool: str
    upstream: str
    tokens: Tokens
    prices: Prices
    cost: int  # nano-GPU-hours
    estimated: bool  # The engine gave no final count, so `tokens` is the gateway's estimate.
    status: int
    latency_ms: int
    priority: int
    borrowing: bool
    stream: bool
    # These fields have defaults because the journal of an earlier release lacks them.
    queue_ms: int = 0
    first_token_ms: int = 0  # from the request's arrival; 0 if no stream began
    attempts: int = 0  # how often the request was sent to an engine; 0 also in an earlier release's record
    reclaims: int = 0  # how often the request was closed to free a seat for a guaranteed request
    parked: bool = False  # The request waited because other requests held the rest of a budget.
    front_end: bool = False  # `owner` is an end user of a front end's key.
    engine_wait_ms: int = 0  # estimated: at the engines, before the work that it was charged for began

    @property
    def began_at(self) -> float:
        return self.ended_at - self.latency_ms / 1000

    @property
    def batch(self) -> bool:
        """Whether the request was a line of a batch, and so has its model's `batch_prices`."""
        return self.priority >= BATCH_PRIORITY


TraceState = Literal["waiting", "running", "ended"]


class RequestTrace(Struct, kw_only=True, omit_defaults=True):
    """Where a request's time went, and what it cost. Until the request ends, the figures are partial."""

    id: str
    state: TraceState
    explanation: Annotated[list[str], Meta(description="the figures in words")]
    began_at: str
    status: Annotated[int | None, Meta(description="once it has ended; 499 if its client left")] = None
    reason: Annotated[str, Meta(description="why the gateway refused it, while that is remembered")] = ""
    org: str
    team: str
    project: str = ""
    key_id: str
    owner: str = ""
    front_end: Annotated[bool, Meta(description="`owner` is a person whom the key named")] = False
    tags: tuple[str, ...] = ()
    model: str
    pool: str
    upstream: Annotated[str, Meta(description="shown only to proxy_admin and proxy_viewer")] = ""
    stream: bool
    priority: Annotated[int | None, Meta(description="once it has been sent to an engine")] = None
    borrowing: bool
    latency_ms: int
    queue_ms: int
    engine_wait_ms: Annotated[int, Meta(description="estimated, and beside `queue_ms`")] = 0
    first_token_ms: Annotated[int | None, Meta(description="of a stream, from its arrival")] = None
    attempts: int
    reclaims: int
    waited_for_budget: bool
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    gpu_hours: float
    estimated: bool


_AS_RECORDED = (
    *("org", "team", "project", "key_id", "owner", "front_end", "tags", "model", "pool"),
    *("stream", "borrowing", "latency_ms", "queue_ms", "engine_wait_ms", "attempts", "reclaims", "estimated"),
)


def trace_of(
    record: Record, state: TraceState = "ended", *, show_upstream: bool = False, reason: str = ""
) -> RequestTrace:
    """Explain a record. A request that has not ended is passed as the record it would leave so far."""
    return RequestTrace(
        **{name: getattr(record, name) for name in _AS_RECORDED},
        id=record.request_id,
        state=state,
        explanation=[*_time_spent(record, state), *_outcome(record, state, reason)],
        reason=reason,
        began_at=rfc3339(record.began_at),
        status=record.status if state == "ended" else None,
        upstream=record.upstream if show_upstream else "",
        priority=record.priority if _was_sent(record) else None,
        first_token_ms=record.first_token_ms or None,
        waited_for_budget=record.parked,
        prompt_tokens=record.tokens.prompt,
        completion_tokens=record.tokens.completion,
        cached_tokens=record.tokens.cached,
        gpu_hours=record.cost / NANO,
    )


def _was_sent(record: Record) -> bool:
    return bool(record.attempts or record.upstream)


def _time_spent(record: Record, state: TraceState) -> Iterator[str]:
    if record.upstream and not record.attempts:
        yield "It was recorded by an earlier release, which did not keep its waits."
    elif record.queue_ms or state == "waiting":
        waited = "has waited" if state == "waiting" else "waited"
        cause = "for a seat"
        if record.parked:
            cause = "at least partly because other requests held what was left of a budget"
        yield f"It {waited} {_seconds(record.queue_ms)} in the gateway's queue, {cause}."
    elif record.attempts and not record.engine_wait_ms:
        yield "It did not wait in the gateway's queue."
    if record.engine_wait_ms:
        whole = f", which makes {_seconds(record.queue_ms + record.engine_wait_ms)} in all" * bool(
            record.queue_ms
        )
        yield f"It waited about {_seconds(record.engine_wait_ms)} at the engines before it started{whole}."
    if not _was_sent(record):
        return
    if record.batch:
        yield "It was a line of a batch, so every other request went first."
    elif record.borrowing:
        yield f"It borrowed a seat beyond the share of {record.org}, so guaranteed requests went first."
    else:
        yield f"It was within the share of {record.org}."
    if record.reclaims:
        other = "another" if record.batch else "a guaranteed"
        yield f"It gave its seat to {other} request {_times(record.reclaims)}, and had to start again."
    if (others := record.attempts - 1 - record.reclaims) > 0:
        yield f"It was sent again {_times(others)}, after an engine failed or to shorten its wait."
    if record.first_token_ms:
        rest = _seconds(record.latency_ms - record.first_token_ms)
        yield f"Its first token came after {_seconds(record.first_token_ms)}, and the rest in {rest}."
    elif record.attempts:
        yield f"It spent {_seconds(record.latency_ms - record.queue_ms)} with the engines."


def _outcome(record: Record, state: TraceState, reason: str) -> Iterator[str]:
    if state != "ended":
        yield "It is charged when it ends."
        return
    if record.status == CLIENT_LEFT:
        yield "Its client left before the end."
    elif record.status >= 400:
        yield f"It failed with status {record.status}{reason and ': '}{reason}."
    if not _was_sent(record):
        yield "It reached no engine, and cost nothing."
        return
    tokens, cost = record.tokens, f"{record.cost / NANO:.9f}".rstrip("0").rstrip(".")
    yield (
        f"It cost {cost} GPU-hours, for {tokens.prompt:,} prompt tokens ({tokens.cached:,} of them cached) "
        f"and {tokens.completion:,} output tokens."
    )
    if record.estimated:
        yield "The engine gave no final count, so the tokens are an estimate."


def _seconds(milliseconds: int) -> str:
    return f"{milliseconds} ms" if milliseconds < 1000 else f"{milliseconds / 1000:,.1f} s"


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"
