"""Decides whether a request is let in: it must be recordable, and within its budgets and its key's limits."""

import copy
import itertools
from collections import Counter, deque
from collections.abc import Callable, Collection
from functools import partial

from llmflow.apis.document import NULL
from llmflow.apis.parsed_request import ParsedRequest
from llmflow.config.settings import Model
from llmflow.domain.cost import NANO, Prices, Tokens
from llmflow.domain.keys import Key
from llmflow.domain.ledger import Hold, Payer
from llmflow.domain.rate_limits import KeyUse, KeyUses
from llmflow.domain.records import Record
from llmflow.errors import ApiError, shutting_down
from llmflow.gateway.accounting.budgets import Budgets
from llmflow.gateway.accounting.recorder import UNREACHABLE, Recorder
from llmflow.gateway.counters import Counters
from llmflow.gateway.engines.upstream import Upstreams
from llmflow.gateway.profiles import KeyProfile, ModelAccess
from llmflow.scheduler.affinity import FIRST_OFFSET, Prompt
from llmflow.scheduler.engine import Engine
from llmflow.scheduler.job import BudgetHold, Job
from llmflow.scheduler.scheduler import Scheduler

WAITING_OVERHEAD_BYTES = 8 << 10  # what a waiting request keeps in memory besides its body
MAX_UNSERVED = 10_000
# For each organisation. A tokenizer request takes milliseconds, and a coding agent sends dozens together.
MAX_TOKENIZING = 256
MAX_HOLD_PART = 0.5  # of an organisation's budget, for one request of several sequences

# The `reason` label of `llmflow_denied_total`, by the kind of the scheduler's error. Any other is "queue".
DENIAL_REASONS = {
    "permission_denied": "no_share",
    "insufficient_quota": "budget",
    "service_unavailable": "no_upstream",
    "model_not_found": "no_upstream",
}


class Admission:
    """The checks between a parsed request and the scheduler. None of them waits."""

    def __init__(
        self,
        scheduler: Scheduler,
        upstreams: Upstreams,
        budgets: Budgets,
        recorder: Recorder,
        counters: Counters,
    ) -> None:
        self.stopping = False
        self.key_uses = KeyUses()
        self.tokenizing: Counter[str] = Counter()  # requests for the tokenizer under way, by organisation
        self.unserved: deque[Record] = deque(maxlen=MAX_UNSERVED)  # never sent, and therefore never stored
        self.wrap_hold: Callable[[Hold], BudgetHold] | None = None  # lets replicas announce each hold
        self._scheduler = scheduler
        self._upstreams = upstreams
        self._budgets = budgets
        self._recorder = recorder
        self._counters = counters
        self._round_robin = itertools.count()
        self._receiving: Counter[str] = Counter()  # by key: requests between `precheck` and `admit`

    def closed(self, org: str | None = None) -> str | None:
        """Return why `fail_closed` refuses requests, if it does: they could not be checked or recorded."""
        return self._recorder.refusal(org) or (None if self._budgets.accepting else UNREACHABLE)

    def check_open(self, key: Key) -> None:
        if reason := self.closed(key.org):
            self._counters.denied[key.team, "store_unavailable"] += 1
            raise ApiError(503, reason, retry_after=1)

    def too_old_for(self, model: Model, path: str, parsed: ParsedRequest) -> ApiError | None:
        """Return the refusal, if an engine of the model runs a vLLM that cannot serve this request safely."""
        for each in self._upstreams.restrictions.get(model.name, ()):
            used = any(bytes(parsed.fields.get(name, NULL)) not in (b"null", b"{}") for name in each.fields)
            if used or path == each.path:
                return ApiError(
                    400 if used else 404,
                    f"this model is closed to {each.subject}: one of its engines runs a vLLM older than "
                    f"{each.fixed_in}, which {each.flaw}. An operator can upgrade vLLM, or set accept_risks",
                )
        return None

    def fit(self, parsed: ParsedRequest, model: Model) -> None:
        """Give the request the context length and the default parameters of a model."""
        parsed.fit(self._upstreams.context_lengths[model.name], model.defaults)

    def new_job(
        self,
        holder: object,
        access: ModelAccess,
        payer: Payer,
        parsed: ParsedRequest,
        now: float,
        generates: bool,
        background: bool = False,
    ) -> Job:
        """Describe a request to the scheduler. The job and its budget hold have taken nothing yet."""
        model, prompt_tokens = access.model, parsed.estimated_prompt
        prices = model.batch_prices if background else model.prices
        hold = Hold(self._budgets.ledger, payer, parsed.worst_case_cost(prices))
        prompt = None
        if access.several_engines and len(text := parsed.conversation) >= FIRST_OFFSET:
            prompt = Prompt(text, (model.name, bytes(parsed.fields.get("cache_salt", NULL))))
        return access.association.job(
            parsed.sequences,
            prompt_tokens,
            parsed.flex or model.model_class == "batch",
            now,
            holder,
            hold if self.wrap_hold is None else self.wrap_hold(hold),
            parsed.body_bytes + WAITING_OVERHEAD_BYTES,
            prompt_tokens + (parsed.max_tokens or 0),
            parsed.stream,
            prompt,
            generates,
            background,
        )

    def precheck(self, profile: KeyProfile, charged: bool, now: float) -> Callable[[], None]:
        """Raise `ApiError` if `admit` would refuse this key whatever the body says, which is still unread.

        Otherwise the request counts against the key's limits here, until the returned function is called.
        """
        key = profile.key
        payer = key.org, key.team, key.project, key.owner, key.id, key.tags, ""
        blocking_budget = Hold(self._budgets.ledger, payer, 0).blocking_budget() if charged else None
        self._check(profile, blocking_budget, now, self._receiving[key.id])
        self._receiving[key.id] += 1
        return partial(self._received, key.id)

    def _received(self, key_id: str) -> None:
        self._receiving[key_id] -= 1
        if not self._receiving[key_id]:
            del self._receiving[key_id]

    def check_size(self, key: Key, payer: Payer, parsed: ParsedRequest, prices: Prices) -> None:
        """Refuse a request that asks for so much that the other teams of its organisation would wait.

        The hold is not the measure: for an ordinary `n = 4` without `max_tokens`, it is four whole contexts.
        """
        ledger = self._budgets.ledger
        output = min(parsed.estimated_tokens - parsed.estimated_prompt, parsed.worst_case_output)
        nano = prices.cost(Tokens(parsed.estimated_prompt, output))
        for account in ledger.by_payer[payer]:
            budget, now = account.budget, ledger.time()
            if budget.kind == "org" and account.is_running(now) and nano > MAX_HOLD_PART * budget.limit(now):
                self._counters.denied[key.team, "budget"] += 1
                raise ApiError(
                    400,
                    f"this request could cost {nano / NANO:.3g} GPU-hours, which is over half of the budget "
                    f"of {budget}: lower n or max_tokens, or send fewer prompts at once",
                )

    def admit(
        self, profile: KeyProfile, blocking_budget: object, tokens: int, now: float, background: bool = False
    ) -> KeyUse:
        """Count the request and `tokens` against its key's limits, or raise `ApiError` and count nothing.

        The limits do not apply to a `background` request, so that a batch does not lock its own key out.
        """
        use = self._check(profile, blocking_budget, now, 0, background)
        use.take(tokens, now)
        return use

    def rehearsal(self) -> Callable[[KeyProfile, object, float], object]:
        """Return the checks of `admit`, as a function that raises the same refusals and counts nothing."""
        uncounted = copy.copy(self)
        uncounted._counters = Counters()
        return lambda profile, blocking_budget, now: uncounted._check(profile, blocking_budget, now, 0)

    def _check(
        self,
        profile: KeyProfile,
        blocking_budget: object,
        now: float,
        receiving: int,
        background: bool = False,
    ) -> KeyUse:
        key = profile.key
        if self.stopping:
            raise shutting_down()
        self.check_open(key)
        if isinstance(blocking_budget, ApiError):
            self._counters.denied[key.team, "budget"] += 1
            raise blocking_budget
        try:
            use = KeyUse() if background else (profile.key_use or self.key_uses.of(key, now))
            use.check(profile.limits, now, receiving)
        except ApiError:
            self._counters.denied[key.team, "rate_limit"] += 1
            raise
        return use

    def tokenizer_engine(self, model: str, org: str, tried: Collection[Engine], now: float) -> Engine:
        """Choose an engine for a request that takes no seat, or raise `ApiError`."""
        engines = self._scheduler.engines_for_tokenizer(model, org, tried, now)
        if not tried and self.tokenizing[org] > MAX_TOKENIZING:
            reason = f"{org} already has {MAX_TOKENIZING} requests for a tokenizer under way"
            raise ApiError(429, reason, retry_after=1)
        return engines[next(self._round_robin) % len(engines)]
