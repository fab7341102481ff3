"""Which borrowers to close, so that the owners waiting in an engine can start."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from llmflow.scheduling.claim import Claim
from llmflow.scheduling.gauges import Gauges
from llmflow.scheduling.load import Load
from llmflow.scheduling.zone import Stake

# An organisation whose owners each wait briefly, but without a break, is short of seats all the same.
SHORT_FOR = 4  # times `reclaim_after`
# The others go on filling the cache while the owners' prompts are computed, and would take what was freed.
GROWTH_SECONDS = 1.0


class Plan(NamedTuple):
    victims: list[Claim]
    helped: list[Claim]
    stranded: list[Claim]  # owners for which too little can be closed here


def yielding(load: Load, owner: Claim) -> Iterator[Claim]:
    """The running borrowers that could give way to this owner, the latest sent first."""
    gauges, org = load.room.gauges, owner.stake.account.org
    preempts = gauges is not None and gauges.plugin
    for claim in reversed(load.borrowers):
        stake = claim.stake
        if claim.lined or claim.ending or stake.account.org == org:
            continue
        rule = stake.zone.pool.settings.reclaim
        closable = rule == "all" or (rule == "unsent" and not claim.started)
        if preempts or (closable and stake.held - stake.lined > stake.reserved):
            yield claim


def note_shortages(load: Load, now: float) -> None:
    for claim in load.line.waiting:
        if claim.owner and claim.stake.short_since is None:
            claim.stake.short_since = now


def plan(load: Load, now: float) -> Plan:
    """Goes down the line as far as the last owner that is due, since the engine admits in that order.

    An engine that is short of neither slots nor KV cache is busy with prompts, and a close would not help.
    """
    found, gauges = Plan([], [], []), load.room.gauges
    if gauges is None or not gauges.waiting or gauges.plugin:
        return found
    due = [claim for claim in load.line.waiting if _is_due(claim, now)]
    if not due:
        return found
    slots = 0 if load.out_of_slots else load.line.sequences  # free ones; the latter is as good as unlimited
    tokens = (1 - gauges.kv_usage) * gauges.kv_tokens
    picker = _Picker(load, now)
    if tokens < sum(_cache_needed(claim, gauges) for claim in due):
        tokens -= picker.growth * GROWTH_SECONDS
    for claim in load.line.waiting[: load.line.waiting.index(due[-1]) + 1]:
        slots -= claim.sequences
        tokens -= _cache_needed(claim, gauges)
        if claim not in due or (slots >= 0 and tokens >= 0):
            continue
        victims = picker.covering(claim, -slots, -tokens)
        if victims is None:
            found.stranded.extend(due[due.index(claim) :])  # it blocks those behind it
            break
        found.victims.extend(victims)
        found.helped.append(claim)
        slots += sum(victim.sequences for victim in victims)
        tokens += sum(map(picker.footprint, victims))
    return found


def _cache_needed(claim: Claim, gauges: Gauges) -> int:
    """An estimate past the whole cache is of media or of a long list, and says nothing."""
    return claim.prompt_tokens if claim.prompt_tokens < gauges.kv_tokens else 0


def _is_due(owner: Claim, now: float) -> bool:
    stake = owner.stake
    if not owner.owner or owner.started or owner.ending or stake.held - stake.lined >= stake.reserved:
        return False
    since = stake.short_since
    patience = SHORT_FOR * stake.zone.pool.settings.reclaim_after
    return now >= owner.reclaim_at or (since is not None and now >= since + patience)


class _Picker:
    def __init__(self, load: Load, now: float) -> None:
        self._load = load
        self._now = now
        self._taken: set[Claim] = set()
        self._seats_taken: Counter[Stake] = Counter()
        # The cache in use is the prompts, and output that grew at one rate for all.
        gauges = load.room.gauges
        used = gauges.kv_usage * gauges.kv_tokens if gauges else 0
        prompts = sum(claim.prompt_tokens for claim in load.line.running)
        ages = sum(map(self._age, load.line.running))
        self._per_prompt_token = min(1.0, used / prompts) if prompts else 0.0
        self._per_second = max(0.0, used - prompts) / ages if ages else 0.0

    @property
    def growth(self) -> float:
        """Of the cache in use, in tokens a second."""
        return self._per_second * (self._load.line.sequences - self._load.line.lined)

    def footprint(self, claim: Claim) -> float:
        """The tokens of KV cache that closing it is expected to free."""
        return claim.prompt_tokens * self._per_prompt_token + self._age(claim) * self._per_second

    def covering(self, owner: Claim, slots: int, tokens: float) -> list[Claim] | None:
        """The victims that lose least and free this much, or None, taking nothing, if they all would not."""
        chosen: list[Claim] = []
        seats_taken = self._seats_taken.copy()
        for claim in sorted(yielding(self._load, owner), key=_least_loss):
            stake = claim.stake
            if claim in self._taken or stake.held - stake.lined - seats_taken[stake] <= stake.reserved:
                continue
            chosen.append(claim)
            seats_taken[stake] += claim.seats
            slots -= claim.sequences
            tokens -= self.footprint(claim)
            if slots <= 0 and tokens <= 0:
                break
        # One slot starts an owner of many sequences, but its whole prompt must fit.
        if not chosen or tokens > 0 or slots >= owner.sequences:
            return None
        self._taken.update(chosen)
        self._seats_taken = seats_taken
        return chosen

    def _age(self, claim: Claim) -> float:
        return (self._now - claim.running_since) * claim.sequences


def _least_loss(claim: Claim) -> tuple[bool, int, float]:
    """A stream is cut only as a last resort, and nobody is closed again while another can be."""
    return claim.started, claim.reclaims, -claim.running_since
