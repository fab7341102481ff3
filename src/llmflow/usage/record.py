"""What is kept of a request."""

from msgspec import Struct

from llmflow.usage.cost import Prices, Tokens


class Record(Struct, frozen=True, gc=False, kw_only=True):
    """One admitted request. Absent text is the empty string."""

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
    estimated: bool
    status: int
    latency_ms: int
    priority: int
    borrowing: bool
    stream: bool
