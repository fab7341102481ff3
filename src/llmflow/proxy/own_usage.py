"""`/v1/me/usage`: a key holder's own spend, limits and budgets."""

from llmflow.clock import Clock
from llmflow.dialects.document import encode
from llmflow.errors import Refusal
from llmflow.http.exchange import JSON, Exchange
from llmflow.proxy.authentication import Authenticator
from llmflow.quotas.budgets import Ledger, scopes_of
from llmflow.store.budgets import spent_by_period
from llmflow.store.errors import StoreUnavailable
from llmflow.store.store import Store
from llmflow.usage.budget import Spending, period_around
from llmflow.usage.cost import NANO
from llmflow.usage.times import rfc3339

# Of the store's backlog for reads, which administrators need too. A read takes about a millisecond.
MAX_AT_ONCE = 32
# A team's members may not read these budgets, so a key holder learns only how full they are.
_SHARED_WITH_OTHER_TEAMS = ("org", "tag")


class OwnUsage:
    def __init__(self, authenticator: Authenticator, ledger: Ledger, store: Store, clock: Clock) -> None:
        self._authenticator = authenticator
        self._ledger = ledger
        self._store = store
        self._clock = clock
        self._reading = 0

    async def serve(self, exchange: Exchange) -> None:
        key = await self._authenticator.client(exchange.headers.get(b"authorization"), exchange.peer)
        now = self._clock.time()
        if self._reading >= MAX_AT_ONCE:
            raise Refusal(429, "too many usage queries at once", retry_after=1)
        self._reading += 1
        try:
            spent = await self._store.reads.run(lambda c: spent_by_period(c, ("key", key.id), now))
        except StoreUnavailable:
            raise Refusal(503, "accounting store unreachable", retry_after=1) from None
        finally:
            self._reading -= 1
        scopes = scopes_of(key, key.id, key.tags)
        if key.obtained_by:  # its holder may not be the person whose budget it spends
            scopes = [scope for scope in scopes if scope[0] != "user"]
        usage = {
            "key": {name: getattr(key, name) for name in ("id", "name", "org", "team", "project", "owner")}
            | {"expires_at": key.expires_at and rfc3339(key.expires_at)},
            "limits": {"rpm": key.rpm, "tpm": key.tpm, "max_inflight": key.max_inflight},
            "spend": {
                period: {"gpu_hours": cost / NANO, "resets_at": rfc3339(period_around(period, now)[1])}
                for period, cost in spent.items()
            },
            "budgets": [_shown(each, now) for each in self._ledger.spendings(now, scopes)],
        }
        exchange.respond(200, JSON, encode(usage))


def _shown(spending: Spending, now: float) -> dict[str, object]:
    budget = spending.budget
    limit = budget.limit(now)
    shown: dict[str, object] = {
        "kind": budget.kind,
        "name": budget.name,
        "model": budget.model,
        "period": budget.period,
        "used_pct": 10_000 * spending.spent // limit / 100 if limit else 100.0,  # 100 only when exhausted
        "resets_at": rfc3339(spending.period_end),
    }
    if budget.kind not in _SHARED_WITH_OTHER_TEAMS:
        shown |= {"spent": spending.spent / NANO, "limit": limit / NANO}
    return shown
