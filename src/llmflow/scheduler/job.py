"""A request as the scheduler sees it, the states that it goes through, and the orders given about it."""

import math
from collections.abc import Hashable
from enum import Enum, StrEnum
from typing import Any, Literal, Protocol

from msgspec import Struct

from llmflow.errors import ApiError
from llmflow.scheduler.affinity import Prompt
from llmflow.scheduler.engine import Dispatch, Engine
from llmflow.scheduler.fairshare import BORROWING, Team
from llmflow.scheduler.pool import EngineGroup
from llmflow.scheduler.reservations import Reservation


class JobState(StrEnum):
    NEW = "new"
    QUEUED = "queued"  # in the gateway, for seats
    WAITING_FOR_BUDGET = "waiting for a budget"  # other requests hold all that is left of the budget
    DISPATCHED = "dispatched"  # has seats on an engine, and its client has seen nothing yet
    STREAMING = "streaming"  # its client has seen output, so it can never be sent again
    REFUSED = "refused"  # has no seats and no place in the queue, and only `finish` remains
    DONE = "done"


# Looking up an Enum's member costs about as much as a call.
NEW, QUEUED, WAITING_FOR_BUDGET, DISPATCHED, STREAMING, REFUSED, DONE = JobState

Event = Literal["dispatch", "enqueue", "block", "unblock", "output", "refuse", "finish"]


class _Transitions(dict[tuple[JobState, Event], JobState]):
    def __missing__(self, move: tuple[JobState, Event]) -> JobState:
        raise RuntimeError(f"a job that is {move[0]} cannot take the event {move[1]!r}")


# A move is written `job.state = TRANSITIONS[job.state, event]`, which raises if the move is not listed.
TRANSITIONS = _Transitions(
    {
        (NEW, "dispatch"): DISPATCHED,
        (NEW, "enqueue"): QUEUED,
        (NEW, "refuse"): REFUSED,
        (NEW, "finish"): DONE,
        (QUEUED, "dispatch"): DISPATCHED,
        (QUEUED, "block"): WAITING_FOR_BUDGET,
        (QUEUED, "refuse"): REFUSED,
        (QUEUED, "finish"): DONE,
        (WAITING_FOR_BUDGET, "unblock"): QUEUED,
        (WAITING_FOR_BUDGET, "refuse"): REFUSED,
        (WAITING_FOR_BUDGET, "finish"): DONE,
        (DISPATCHED, "dispatch"): DISPATCHED,  # a retry, or a resend at a better priority or engine
        (DISPATCHED, "enqueue"): QUEUED,  # reclaimed, called back, or no engine could be reached
        (DISPATCHED, "output"): STREAMING,
        (DISPATCHED, "refuse"): REFUSED,  # a retry finds no engine left
        (DISPATCHED, "finish"): DONE,
        (STREAMING, "output"): STREAMING,
        (STREAMING, "refuse"): REFUSED,  # cut under `reclaim = "all"`
        (STREAMING, "finish"): DONE,
        (REFUSED, "finish"): DONE,
    }
)


def state_diagram() -> str:
    """Draw `TRANSITIONS` in Mermaid's notation, for the architecture page."""
    names = [f"{state.name}: {state}" for state in JobState]
    moves = [f"{old.name} --> {new.name}: {event}" for (old, event), new in TRANSITIONS.items()]
    return "\n    ".join(["stateDiagram-v2", *names, f"[*] --> {NEW.name}", *moves])


class BudgetHold(Protocol):
    """Budget that is set aside together with a job's seats, and given back while the job waits."""

    def blocking_budget(self) -> ApiError | Hashable | None:
        """Return a refusal, or the budget to wait for, or None if the hold can be taken."""

    def take(self) -> None: ...
    def give_back(self) -> None: ...


class Job(Struct, eq=False):
    """One request for one model. `Association.job` makes a job, and only the scheduler writes to it."""

    model: str
    group: EngineGroup
    reservation: Reservation
    team: Team
    key: str  # the sender's id: a key, or one end user of a front end
    sequences: int
    seats: int
    prompt_tokens: int  # estimated, over all sequences
    batch: bool
    arrived_at: float
    holder: Any  # whoever carries out the job's orders, until `finish`
    hold: BudgetHold | None
    size: int  # the bytes that the request keeps in memory while it waits
    tokens: int  # the prompt, plus the most output that the request asked for
    stream: bool
    prompt: Prompt | None  # for routing by prefix: only if it is long, and there are engines to choose from
    slots: int  # that must be lendable for the job to borrow, on an engine with `preemption_slots`
    background: bool  # a line of a batch, which gives way to every other job (see `reclaim.py`)

    state: JobState = NEW
    dispatch: Dispatch | None = None  # while the job is dispatched or streaming
    queued_at: float | None = None  # while the job is queued or waiting for a budget
    waits_for: Hashable | None = None  # the budget, while the job is waiting for one
    failed_on: frozenset[Engine] = frozenset()  # the engines to avoid, if a retry has had to queue
    remote: bool = False  # the job mirrors another replica's request

    priority: int = 0  # of the latest dispatch
    dispatch_order: int = 0  # of the latest dispatch; 0 if there has been none
    queued_for: float = 0.0  # seconds, over all waits that have ended
    waited_for_budget: bool = False
    reclaims: int = 0
    moves: int = 0  # from one engine's waiting queue to another's
    arrived_guaranteed: bool = False
    wait_counted: bool = False  # the lending report has the job's wait, or should never have it

    @property
    def engine(self) -> Engine | None:
        return None if self.dispatch is None else self.dispatch.engine

    @property
    def borrowing(self) -> bool:
        """Whether the latest dispatch had a borrower's priority."""
        return self.priority >= BORROWING

    def blocking_budget(self) -> ApiError | Hashable | None:
        return None if self.hold is None else self.hold.blocking_budget()


class Association(Struct, frozen=True):
    """One sender's use of one model, with the accounts that its jobs count against. The term is Slurm's."""

    model: str
    group: EngineGroup
    reservation: Reservation
    team: Team
    sender: str  # the id of a key, or of one end user of a front end

    def job(
        self,
        sequences: int,
        prompt_tokens: int,
        batch: bool,
        now: float,
        holder: object = None,
        hold: BudgetHold | None = None,
        size: int = 0,
        tokens: int = 0,
        stream: bool = False,
        prompt: Prompt | None = None,
        generates: bool = True,
        background: bool = False,
    ) -> Job:
        """Make a job that holds nothing yet. `Job` explains the arguments.

        A sequence takes one seat, or with `seat_tokens` one seat for each such number of prompt tokens.
        Submit the job before the scheduler is configured again, or discard it.
        """
        seats = sequences
        if seat_tokens := self.group.rules.seat_tokens:
            seats *= max(1, math.ceil(prompt_tokens / sequences / seat_tokens))
        return Job(
            self.model,
            self.group,
            self.reservation.background if background else self.reservation,
            self.team,
            self.sender,
            sequences,
            seats,
            prompt_tokens,
            batch,
            now,
            holder,
            hold,
            size,
            tokens,
            stream,
            prompt,
            sequences if generates else 1,  # An embedding's inputs free their slots as soon as they are read.
            background,
        )


class Action(Enum):
    SEND = "send the request to the engine of `job.dispatch`, at its priority"
    REQUEUE = "close the request upstream, and wait for the next order"
    REFUSE = "close the request upstream if it is there, give its client the error, and call `finish`"


SEND, REQUEUE, REFUSE = Action

# Only `REFUSE` comes with an error. A list of orders must be carried out in sequence. A later decision can
# supersede an earlier order in the same list, so a `SEND` can find `job.dispatch` gone.
Order = tuple[Action, Job, ApiError | None]


class SchedulerListener(Protocol):
    """Receives the decisions that other replicas must hear of."""

    def job_changed(self, job: Job) -> None:
        """A local job has changed its state, its engine, or whether it is guaranteed or within share."""

    def granted(self, job: Job, engine: Engine) -> None:
        """A remote job was next in the queue, and has been given seats on this engine."""

    def reclaimed(self, job: Job, engine: Engine) -> None:
        """A borrowing job, local or remote, is about to be closed."""

    def cooldown_ended(self, engine: Engine) -> None:
        """The engine's `ReclaimCooldown` is over. Replicas still in theirs would keep emptying its queue."""
