"""Every pool's fair share, each counting usage in one unit."""

from collections.abc import Iterable

from llmflow.config.settings import Settings
from llmflow.scheduling.fair_share import FairShare, Standing
from llmflow.usage.cost import MILLION, NANO
from llmflow.usage.decay import PastUsage, decayed


class Pools:
    """A pool counts GPU-hours if all its models have prices, and millions of tokens otherwise.

    The two cannot be added, and in GPU-hours an organisation could flood a free model and keep its rank.
    """

    def __init__(self, settings: Settings, now: float) -> None:
        shares = {org.name: org.share for org in settings.orgs.values()}
        self._half_life = settings.half_life
        self._counting_tokens = {model.pool for model in settings.models.values() if model.prices.free}
        self._pools = {
            pool.name: FairShare(pool.capacity, shares, settings.half_life, now)
            for pool in settings.pools.values()
        }

    def __getitem__(self, pool: str) -> FairShare:
        return self._pools[pool]

    def charge(self, pool: str, org: str, cost: float, tokens: float, now: float) -> None:
        amount = tokens / MILLION if pool in self._counting_tokens else cost / NANO
        self._pools[pool].charge(org, amount, now)

    def restore(self, history: Iterable[PastUsage], unix_time: float, now: float) -> None:
        """Take up the usage from before a restart. It went on decaying while the gateway was down."""
        for past in history:
            if past.pool in self._pools:
                left = decayed(1.0, unix_time - past.at, self._half_life)
                self.charge(past.pool, past.org, past.cost * left, past.tokens * left, now)

    def standings(self, now: float) -> dict[str, list[Standing]]:
        return {name: pool.standings(now) for name, pool in self._pools.items()}
