"""Which borrowers to preempt before a step. Values go in and a decision comes out: nothing here knows vLLM.

vLLM admits waiting requests in order, and one that lacks a slot, blocks or the step's tokens holds up the
rest. The decision plays that ahead for the owners, and takes a borrower only where it changes the outcome.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

LAST_OWNER = 1
FIRST_BORROWER = 10


class Block(NamedTuple):
    number: int
    users: int  # the running requests that hold it; with none it is cached, and counts as free


@dataclass(frozen=True, kw_only=True)
class Running:
    name: str
    priority: int
    arrival: float
    blocks: Callable[[], Iterable[Block]]  # asked of few: listing every request's would slow the step
    step_tokens: int = 1  # that it computes in this step
    step_blocks: int = 0  # that it takes in this step
    ending: bool = False  # its last token is on its way


@dataclass(frozen=True, kw_only=True)
class Owner:
    name: str
    tokens: int  # to compute
    new_blocks: int
    cached: Sequence[Block] = ()
    shareable: Sequence[Hashable] = ()  # names of the new blocks that a later owner could reuse


@dataclass(frozen=True, kw_only=True)
class Room:
    """What is free before the running requests take their part of the step."""

    slots: int
    blocks: int
    tokens: int
    block_size: int
    chunked: bool = True  # a prompt may start with whatever tokens are left


def choose_victims(room: Room, running: Sequence[Running], owners: Iterable[Owner]) -> dict[str, list[str]]:
    """For each owner that needs it, in their order of admission, the borrowers that make way."""
    ledger = _Ledger(room, running)
    borrowers = [each for each in running if each.priority >= FIRST_BORROWER and not each.ending]
    borrowers.sort(key=lambda each: (each.priority, each.arrival))  # the worst is last
    chosen = {}
    for owner in owners:
        tokens = ledger.seat(owner)
        victims = _make_way(ledger, borrowers)
        if ledger.short or ledger.tokens < (1 if room.chunked else tokens):
            break
        ledger.tokens -= tokens
        if victims:
            chosen[owner.name] = [victim.name for victim in victims]
    return chosen


def _make_way(ledger: "_Ledger", borrowers: list[Running]) -> list[Running]:
    """Take from the end of `borrowers` until nothing is short, or none is left."""
    victims = []
    while ledger.short and borrowers:
        victims.append(borrowers.pop())
        ledger.release(victims[-1])
    if not ledger.short:
        for victim in reversed(victims[:-1]):  # a large one may have made a small one needless
            ledger.restore(victim)
            if ledger.short:
                ledger.release(victim)
            else:
                victims.remove(victim)
                borrowers.append(victim)
    return victims


class _Ledger:
    """What would be left after the step, given who is released and who is seated."""

    def __init__(self, room: Room, running: Sequence[Running]) -> None:
        self.tokens = room.tokens - sum(each.step_tokens for each in running)
        self._slots = room.slots
        self._blocks = room.blocks - sum(each.step_blocks for each in running)
        self._block_size = room.block_size
        self._released: Counter[int] = Counter()  # by block, its users that have gone
        self._reused: set[int] = set()
        self._computed: set[Hashable] = set()
        for each in running:
            if each.ending:  # waiting one step for its room costs less than a preemption
                self.release(each)

    @property
    def short(self) -> bool:
        return self._slots < 0 or self._blocks < 0

    def seat(self, owner: Owner) -> int:
        """Take an owner's slot and blocks, even if they are not there. Returns the tokens that it needs."""
        shared = len(self._computed.intersection(owner.shareable))
        self._computed.update(owner.shareable)
        self._slots -= 1
        self._blocks -= owner.new_blocks - shared
        for block in owner.cached:
            self._blocks -= self._is_free(block)
            self._reused.add(block.number)
        return owner.tokens - shared * self._block_size

    def release(self, request: Running) -> None:
        self._move(request, 1)

    def restore(self, request: Running) -> None:
        self._move(request, -1)

    def _move(self, request: Running, sign: int) -> None:
        self._slots += sign
        self.tokens += sign * request.step_tokens
        self._blocks += sign * request.step_blocks
        for block in request.blocks():
            was_free = self._is_free(block)
            self._released[block.number] += sign
            self._blocks += self._is_free(block) - was_free

    def _is_free(self, block: Block) -> bool:
        return self._released[block.number] == block.users and block.number not in self._reused
