"""The life of an inference request, from its admission to its record. It is the same for every API.

Once `intake` has found the key and parsed the body, one `InferenceRequest` goes through these steps:

1. **Admission**: check the budgets and the key's limits, and submit a `Job` to the scheduler. From here on
   the request must end in `_finish`, whatever happens.
2. **Waiting and sending**: `_advance` looks at the job, and waits, sends an `Attempt`, or fails. It runs
   again after each order of the scheduler and after each failed attempt.
3. **The end**: `_finish` journals the record, sends the answer's last bytes, and releases all that was held.

Each step calls the next directly, from a socket's callback. A task is needed only to open a connection, to
check the key again after a wait, or to question an engine after a cut answer.

The request's state is its job's (see `llmflow.scheduler.job`), which only the scheduler writes.
"""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from urllib.parse import quote

from msgspec.structs import replace

from llmflow.apis.api import Api
from llmflow.apis.error_format import ErrorFormat
from llmflow.apis.parsed_request import ParsedRequest
from llmflow.apis.usage import NO_USAGE, BadAnswer, TooLarge, Usage
from llmflow.clock import Clock
from llmflow.config.settings import FallbackReason, Model
from llmflow.domain.keys import Key, request_tags
from llmflow.domain.ledger import Ledger
from llmflow.domain.rate_limits import KeyLimits, KeyUse
from llmflow.domain.records import Record
from llmflow.errors import ApiError, internal_error, no_such_model, shutting_down
from llmflow.fairness.accounts import Accounts
from llmflow.gateway.accounting.recorder import Recorder
from llmflow.gateway.admission import DENIAL_REASONS, Admission
from llmflow.gateway.answers import begin_stream, send_answer, send_error, send_heartbeat
from llmflow.gateway.attempt import Attempt
from llmflow.gateway.auth import Authenticator
from llmflow.gateway.availability import Availability
from llmflow.gateway.config import LiveConfig
from llmflow.gateway.counters import Counters
from llmflow.gateway.engines.upstream import Upstreams
from llmflow.gateway.estimates import LEAST_COUNTED_BYTES, AbortEstimator
from llmflow.gateway.parser import Parser
from llmflow.gateway.profiles import KeyProfile, Profiles
from llmflow.gateway.replicas.coordinator import Coordinator
from llmflow.gateway.retry import Failures, Remedy, choose_remedy, may_have_ended
from llmflow.http.client import ConnectionFailed, TransportError
from llmflow.http.exchange import Exchange, as_answer
from llmflow.scheduler.engine import Engine
from llmflow.scheduler.fairshare import BORROWING
from llmflow.scheduler.job import QUEUED, SEND, Job, Order
from llmflow.scheduler.pool import Unavailable
from llmflow.scheduler.scheduler import RETRY_SECONDS, Scheduler

log = logging.getLogger(__name__)

UNSERVED = "no upstream could serve the request"
UNREADABLE = "upstream response unreadable or too large"
CUT_BY_THE_END = "send the request again, since the engine ended during this answer, which is not billed"
_SCHEDULING_HEADERS = b"X-Llmflow-Priority: %d\r\nX-Llmflow-Queue-Ms: %d\r\n%b"
_NO_RETRY = b"x-should-retry: false\r\n"  # OpenAI's and Anthropic's SDKs obey it.


@dataclass(slots=True, kw_only=True)
class Services:
    """The parts of the gateway that every request works with."""

    config: LiveConfig
    authenticator: Authenticator
    profiles: Profiles
    accounts: Accounts
    parser: Parser
    admission: Admission
    scheduler: Scheduler
    upstreams: Upstreams
    availability: Availability
    recorder: Recorder
    ledger: Ledger
    counters: Counters
    coordinator: Coordinator | None  # None unless the gateway is one of several replicas
    clock: Clock
    running: dict[bytes, "InferenceRequest"] = field(default_factory=dict)  # admitted, by id
    estimators: defaultdict[tuple[str, Engine], AbortEstimator] = field(  # by model and engine
        default_factory=lambda: defaultdict(AbortEstimator)
    )

    def review_engines(self) -> None:
        """React to a change in some engine's health. Requests that no engine is left for may fall back."""
        now = self.clock.monotonic()
        carry_out(self.scheduler.review(now))
        if stranded := self.scheduler.stranded(now):
            for request in list(self.running.values()):
                if request.job and request.job.queued_at is not None and request.job.group in stranded:
                    request.fall_back("unavailable")


def carry_out(orders: Iterable[Order]) -> None:
    """Hand each of the scheduler's orders to its request."""
    for action, job, error in orders:
        request: InferenceRequest = job.holder
        if action is not SEND:
            request.withdraw(error)
        request.wake()


class InferenceRequest:
    """One request to any of the client APIs.

    A `background` request is a line of a batch. It waits without a time limit, never falls back, has the
    batch prices, and is charged only for a successful answer, since its batch may send it again under the
    same id. `on_send` is called at each attempt. `overhead` is the seconds that finding the key has taken.
    """

    __slots__ = (
        "_advance_due", "_asked", "_denial", "_expires_at", "_failures", "_first_token_ms", "_gateway",
        "_heartbeat", "_now", "_on_send", "_our_headers", "_overhead", "_prices", "_profile", "_refusal",
        "_sent_at", "_server_error", "_task", "_tried_models", "_written_at", "api", "arrived_at", "attempt",
        "attempts", "background", "ended", "exchange", "held_tokens", "id", "job", "key", "key_use", "model",
        "must_recheck", "parsed", "payer", "tags",
    )  # fmt: skip

    key_use: KeyUse  # set by `admit`

    def __init__(
        self,
        gateway: Services,
        api: Api,
        exchange: Exchange,
        profile: KeyProfile,
        parsed: ParsedRequest,
        arrived_at: float,
        overhead: float,
        background: bool,
        on_send: Callable[[], object] | None,
    ) -> None:
        """Raises `ApiError` if the key may not use the model or the tags that the request names."""
        self._gateway = gateway
        self._now = gateway.clock.monotonic
        self.api = api
        self.exchange = exchange
        self.id = exchange.id
        self._profile = profile
        self.key = key = profile.key
        self.parsed = parsed
        self.arrived_at = arrived_at  # when the whole body was there
        self._overhead = overhead  # seconds spent in the gateway before the first attempt, without the queue
        self.background = background
        self._on_send = on_send

        config = gateway.config.current
        access = profile[parsed.model]
        self.model = model = access.model
        self.payer, self.tags = access.payer, key.tags
        if config.tags_header and (named := exchange.headers.get(config.tags_header)):
            assert config.settings.tags is not None
            self.tags = request_tags(key, named, config.settings.tags.allowed)
            self.payer = (*self.payer[:5], self.tags, model.name)
        self._prices = model.batch_prices if background else model.prices
        self._asked = model if model.fallbacks and api.scheduled and not background else None
        self._tried_models: tuple[str, ...] = ()

        self.job: Job | None = None  # A request for the tokenizer takes no seat, and has no job.
        self.held_tokens = 0  # against the key's tokens per minute, until the true count is known
        self.attempt: Attempt | None = None  # the latest
        self.attempts = self._first_token_ms = 0
        self.ended = False
        self.must_recheck = False  # The request has waited, so its key may have been revoked meanwhile.
        self._task: asyncio.Task[None] | None = None  # while the key is checked again, or the prompt counted
        self._advance_due = True
        self._refusal: ApiError | None = None  # the scheduler's or the coordinator's
        self._denial = ""  # that refusal's `reason` label in the metrics, if not from `DENIAL_REASONS`
        self._failures: Failures | None = None
        self._server_error: Attempt | None = None  # the latest attempt that was answered with a 5xx
        self._expires_at: float | None = None  # by `max_request_duration`
        self._heartbeat = config.limits.heartbeat_interval if parsed.stream else math.inf
        self._written_at = arrived_at

    @property
    def limits(self) -> KeyLimits:
        return self._profile.limits

    # Admission

    def admit(self) -> None:
        """Start the request, or raise `ApiError` with nothing counted and nothing held."""
        gateway, api, exchange = self._gateway, self.api, self.exchange
        key, parsed, model = self.key, self.parsed, self.model
        admission, now = gateway.admission, self._now()
        # The request itself as the subject would be a reference cycle, which keeps a refused body in memory.
        exchange.subject = key, model
        if exchange.interruption is not None:
            raise exchange.interruption
        if model.name in gateway.upstreams.restrictions and (
            refusal := admission.too_old_for(model, api.path, parsed)
        ):
            raise refusal

        job = blocking_budget = None
        admission.fit(parsed, model)
        if api.scheduled:
            job = admission.new_job(
                self, self._profile[parsed.model], self.payer, parsed, now, api.generates, self.background
            )
            blocking_budget, self.held_tokens = job.blocking_budget(), parsed.estimated_tokens
            if parsed.sequences > 1 and api.generates and not isinstance(blocking_budget, ApiError):
                admission.check_size(key, self.payer, parsed, self._prices)
        self.key_use = admission.admit(self._profile, blocking_budget, self.held_tokens, now, self.background)

        self.job = job
        gateway.running[self.id] = self
        exchange.on_interrupt = self._on_interrupt
        try:
            if job is None:
                admission.tokenizing[key.org] += 1
            else:
                carry_out(gateway.scheduler.submit(job, now, blocking_budget is None))
            if gateway.coordinator is not None:
                gateway.coordinator.admitted(self)
            if self._asked is not None and job is not None:
                self._fall_back_on_arrival(job, now)
        except Exception as bug:
            self._fail(bug)
        self._advance()

    def _fall_back_on_arrival(self, job: Job, now: float) -> None:
        if not job.group.available(now) or isinstance(self._refusal, Unavailable):
            self.fall_back("unavailable")
        elif self._refusal is not None:
            if self._refusal.status == 429:
                self.fall_back("saturated")
        elif job.state is QUEUED and job.reservation.account.waiting > self.model.saturation_waiting:
            self.fall_back("saturated")

    def fall_back(self, reason: FallbackReason) -> None:
        """Move to the first fallback that would take the request, if there is one."""
        if fallback := self._find_fallback(reason):
            self._move_to(*fallback, reason)

    def _find_fallback(self, reason: FallbackReason) -> tuple[Model, Job] | None:
        gateway, now = self._gateway, self._now()
        models = gateway.config.current.settings.models
        asked = self._asked and models.get(self._asked.name, self._asked)  # A reload may have removed it.
        if asked is None or reason not in asked.fallback_on:
            return None
        for name in asked.fallbacks:
            if name in models and name not in self._tried_models and self.key.allows(name):
                model, payer = models[name], (*self.payer[:6], name)
                if gateway.admission.too_old_for(model, self.api.path, self.parsed):
                    continue
                parsed = replace(self.parsed)
                gateway.admission.fit(parsed, model)
                access = gateway.profiles.of(self.key)[name]
                job = gateway.admission.new_job(self, access, payer, parsed, now, self.api.generates)
                if gateway.scheduler.would_take(job, now, at_once=reason == "saturated"):
                    return model, job
        return None

    def _move_to(self, model: Model, job: Job, reason: FallbackReason) -> None:
        """Give the request a new job and the new model's prices. Its key's limits do not count it again."""
        gateway, old, now = self._gateway, self.job, self._now()
        assert old is not None
        gateway.counters.fallbacks[self.model.name, model.name, reason] += 1
        carry_out(gateway.scheduler.finish(old, now, served=False))
        if self.attempts or self.must_recheck:
            gateway.scheduler.inherit_wait(job, old)
        self._tried_models += (model.name,)
        self.model, self.payer, self._prices = model, (*self.payer[:6], model.name), model.prices
        gateway.admission.fit(self.parsed, model)
        self.job, self._refusal = job, None
        carry_out(gateway.scheduler.submit(job, now))
        if gateway.coordinator is not None:
            gateway.coordinator.changed(self)
        self.wake()

    # Waiting and sending

    def wake(self) -> None:
        """Have `_advance` run soon. It never runs at once, since the caller may have more orders to give."""
        if not self._advance_due:
            self._advance_due = True
            asyncio.get_running_loop().call_soon(self._advance)

    def withdraw(self, refusal: ApiError | None) -> None:
        """The request has lost its seats, or is refused. What an engine did for it is charged to nobody."""
        self._refusal = self._refusal or refusal
        if self.attempt is not None and self.attempt.owner is not None:
            self.attempt.usage = NO_USAGE
            self.attempt.close()
            self._expires_at = None  # The time that was lost is not held against the request.

    def rate_limited(self, error: ApiError) -> None:
        """Refuse the request, because another replica's request has used up the key's limits first."""
        self._refusal, self._denial = error, "rate_limit"
        self.wake()

    def recheck_key(self) -> None:
        """Have the key checked again before the request is sent, since it may have been revoked meanwhile."""
        self.must_recheck = True

    def _advance(self) -> None:
        """Send the request if it may go now, and otherwise leave it waiting or end it."""
        self._advance_due = False
        if self.ended or self._task is not None or (self.attempt is not None and self.attempt.owner):
            return
        try:
            if self._may_send():
                self._send()
            else:
                self._set_deadline()
        except Exception as error:
            self._fail(error)

    def _may_send(self) -> bool:
        gateway, job = self._gateway, self.job
        if self.attempts:
            gateway.recorder.void_checkpoint(self.id.decode())
        if self._refusal and not self._denial and self.must_recheck and job and not job.group.serving:
            self.fall_back("unavailable")
            job = self.job
        if self._refusal is not None:
            raise self._denied(self._refusal)
        queued = job is not None and job.queued_at is not None
        if gateway.admission.stopping and job is not None and (queued or job.reclaims):
            raise shutting_down()  # A reclaimed request would start again with too little time left.
        if queued:
            self.must_recheck = True
            return False
        if gateway.coordinator is not None and not gateway.coordinator.may_send(self):
            return False
        if self.must_recheck:
            self.must_recheck = False
            if not self.attempts:
                gateway.admission.check_open(self.key)
            if (key := gateway.authenticator.cached_again(self.exchange, self.key, self._now())) is None:
                self._task = asyncio.create_task(self._recheck_key())
                return False
            self._check_access(key)
        return True

    def _check_access(self, key: Key) -> None:
        """Refuse a request that has waited, if its key as it is now would not have been admitted."""
        if key.for_end_user and (key.team, key.project) != (self.key.team, self.key.project):
            raise ApiError(503, "another team now pays for your requests: send this one again", retry_after=1)
        if not (key.allows(self.model.name) and key.allows((self._asked or self.model).name)):
            raise no_such_model()

    async def _recheck_key(self) -> None:
        try:
            self._check_access(await self._gateway.authenticator.recheck(self.exchange, self.key))
        except Exception as error:
            self._task = None
            self._fail(error)
        else:
            self._task = None
            self._advance()

    def _denied(self, error: ApiError) -> ApiError:
        if not self.attempts:
            self._gateway.counters.denied[
                self.key.team, self._denial or DENIAL_REASONS.get(error.kind, "queue")
            ] += 1
        if isinstance(error, Unavailable):
            return self._gateway.availability.refusal(self.model, error)
        return error

    def _send(self) -> None:
        gateway, job, now = self._gateway, self.job, self._now()
        config, model = gateway.config.current, self.model
        if job is None:
            dispatch, engine, priority, queued_for = None, self._tokenizer_engine(now), 0, 0.0
        else:
            dispatch, priority, queued_for = job.dispatch, job.priority, job.queued_for
            assert dispatch is not None
            engine = dispatch.engine
        if config.settings is not self._profile.settings:
            # A reload applies to the request, except for the prices, against which its budgets were checked.
            self.model = model = config.settings.models.get(model.name, model)
        upstream, limits = gateway.upstreams.by_engine[engine], config.limits
        self.attempt = attempt = Attempt(
            self, engine, upstream, dispatch, model.upstream_model, priority, limits.max_response_bytes,
            self._now, now,
        )  # fmt: skip
        attempt.start()

        # The rest is not needed for sending, so it is done while the engine is already at work.
        if not self.attempts:
            self._sent_at, self._expires_at = now, now + limits.max_request_duration
            self._overhead += now - self.arrived_at - queued_for
        elif self._expires_at is None:
            self._expires_at = min(now + limits.max_request_duration, self._latest_end())
        self.attempts += 1
        if self._on_send is not None:
            self._on_send()
        due = min(now + limits.upstream_header_timeout, self._expires_at, self._written_at + self._heartbeat)
        self.exchange.deadline.set(due, self._on_deadline)
        rate_limits = self.key_use.headers(self._profile.limits, now)
        headers = _SCHEDULING_HEADERS % (priority, round(queued_for * 1000), rate_limits)
        if self._asked is not None:
            headers += b"X-Llmflow-Model: %b\r\n" % quote(model.name, safe="/:@+=,").encode()
        if config.settings.expose_overhead_header:
            headers += b"X-Llmflow-Overhead-Ms: %.3f\r\n" % (self._overhead * 1000)
        self._our_headers = headers

    def _tokenizer_engine(self, now: float) -> Engine:
        tried = self._failures.tried if self._failures else ()
        try:
            return self._gateway.admission.tokenizer_engine(self.model.name, self.key.org, tried, now)
        except ApiError as error:
            raise self._denied(error) from None

    # Deadlines and heartbeats

    def _timeout(self) -> tuple[float, str]:
        """Return when the present wait runs out, and the setting that says so."""
        attempt, job = self.attempt, self.job
        if attempt is not None and attempt.owner is not None and self._expires_at is not None:
            head_due = attempt.started_at + self._gateway.config.current.limits.upstream_header_timeout
            if not attempt.status and head_due < self._expires_at:
                return head_due, "upstream_header_timeout"
            return self._expires_at, "max_request_duration"
        if job is not None and job.queued_at is not None:
            due = job.queued_at + self._max_wait() - job.queued_for
            return min(due, self._latest_end()), "max_wait"
        return self._latest_end(), "max_request_duration"

    def _latest_end(self) -> float:
        """Return when the request must have ended, however often it is called back and sent again."""
        return self.arrived_at + self._max_wait() + self._gateway.config.current.limits.max_request_duration

    def _max_wait(self) -> float:
        """Return the seconds that the request may spend in the queue, over all its waits."""
        if self.background:
            return math.inf
        return self.job.group.rules.max_wait if self.job else 0.0

    def _set_deadline(self) -> None:
        """The engine's headers and tokens do not move the timer: `_on_deadline` checks what is really due."""
        due = min(self._timeout()[0], self._written_at + self._heartbeat)
        if due < math.inf:
            self.exchange.deadline.set(due, self._on_deadline)

    def _on_deadline(self) -> None:
        now, (due, setting), job = self._now(), self._timeout(), self.job
        if now < due:
            self._keep_alive(now)
            self._set_deadline()
        elif setting == "max_wait" and job is not None and self.model.registration and job.group.down:
            self._finish(self._denied(Unavailable()))
        elif setting == "max_wait" and job is not None:
            self._gateway.counters.denied[self.key.team, "queue"] += 1
            self._finish(_waited_too_long(job))
        else:
            dispatch = job and job.dispatch
            gave_way = self.background and dispatch and (dispatch.waiting_in_engine or dispatch.preempted)
            self._abort(ApiError(503 if gave_way else 502, f"{UNSERVED}: {setting} has passed"))

    def _keep_alive(self, now: float) -> None:
        """Send a stream's client a comment after each silence."""
        if self.attempt is not None and self.attempt.relayed_at is not None:
            self._written_at = max(self._written_at, self.attempt.relayed_at)
        if now >= self._written_at + self._heartbeat:
            send_heartbeat(self.exchange)
            self._written_at = now

    def _on_interrupt(self) -> None:
        self._abort(self.exchange.interruption)

    def _abort(self, error: ApiError | None) -> None:
        """Stop the engine's work and end the request.

        If the engine has reported no usage yet, it is asked to count a long prompt's tokens for the bill.
        """
        attempt = self.attempt
        if (
            attempt is not None
            and attempt.owner is not None
            and self.parsed.body_bytes >= LEAST_COUNTED_BYTES
            and not self._gateway.admission.stopping
            and not (attempt.relay and attempt.relay.reported())
            and (usage := self.usage()).tokens.prompt
        ):
            attempt.usage = usage
            attempt.close()
            self._task = asyncio.create_task(self._count_and_finish(attempt, error))
        else:
            self._finish(error)

    async def _count_and_finish(self, attempt: Attempt, error: ApiError | None) -> None:
        try:
            await attempt.count_prompt(self.parsed)
        except Exception:
            log.exception("a prompt could not be counted", extra={"request_id": self.id.decode()})
        self._task = None
        self._finish(error)

    # The attempt's events

    def on_first_output(self, events: bytes) -> None:
        gateway, job, attempt = self._gateway, self.job, self.attempt
        assert job is not None
        assert attempt is not None
        begin_stream(self.exchange, attempt, self._our_headers, events)
        self._our_headers = attempt.headers = b""  # Thousands of streams may stay open for minutes.
        if not self.api.generates:
            return  # The events are the start of a long answer, which the engine has finished.
        now = self._now()
        gateway.scheduler.output(job, now)
        self._first_token_ms = max(1, round((now - self.arrived_at) * 1000))
        gateway.counters.first_token[self.model.pool, self.key.org].observe(now - job.arrived_at)

    def on_answer(self) -> None:
        attempt = self.attempt
        assert attempt is not None
        if attempt.status > 400 and attempt.misdirected:
            # The engine's own words would blame the client's key, or name another job's models.
            cause = "the gateway's key" if attempt.status == 401 else "the model's name"
            attempt.upstream.doubt.set()
            self._failures = self._failures or Failures()
            self._failures.misdirected |= attempt.engine.health.lists_models
            self.on_failure(TransportError(f"the engine does not accept {cause}"))
        elif attempt.status < 500:
            self._finish(None, engine_done=True)
        else:
            self._server_error = attempt
            self._recover(attempt, f"status {attempt.status}", None)

    def on_failure(self, error: Exception) -> None:
        attempt = self.attempt
        assert attempt is not None
        if isinstance(error, TooLarge):
            self._finish(ApiError(502, f"{UNREADABLE}: {error}"), engine_done=True)
        elif isinstance(error, TransportError | BadAnswer):
            if attempt.relayed_at is not None:
                self._server_error = None
            cause = error.detail if isinstance(error, TransportError) else f"bad answer: {error}"
            try:
                self._recover(attempt, cause, error)
            except Exception as bug:
                self._fail(bug)
        else:
            self._fail(error)

    def _recover(self, attempt: Attempt, cause: str, error: Exception | None) -> None:
        """Apply the remedy for an attempt that failed with `error`, or else with a status of 500 or more."""
        gateway, job, engine, now = self._gateway, self.job, attempt.engine, self._now()
        scheduler, failures = gateway.scheduler, self._failures or Failures()
        self._warn(attempt, cause)
        attempt.close()
        if job is not None:
            scheduler.engine_done(job)
        engine.health.failed_last = True
        failures.tried += engine.ranks  # The ranks of a server fail together.
        if isinstance(error, ConnectionFailed):
            engine.health.unreachable(now)
        else:
            failures.reached.append(engine)

        retries = gateway.config.current.settings.retries
        ended = job is not None and may_have_ended(error)
        awaits_successor = (
            ended
            and engine.registered is not None
            and (isinstance(error, ConnectionFailed) or self.attempts <= retries)
        )
        fallback = self._find_fallback("unavailable")
        remedy = choose_remedy(
            failures,
            streaming=attempt.relayed_at is not None,
            retries=retries,
            engines=scheduler.serving(self.model.name),
            has_fallback=fallback is not None,
            queued_for=job.queued_for if job else 0.0,
            max_wait=self._max_wait(),
            engine_ended=awaits_successor,
        )
        self._failures = failures if remedy is Remedy.RETRY else None
        if remedy is Remedy.FAIL:
            self._blame(failures.to_blame)
            if ended and attempt.relayed_at is not None:
                self._task = asyncio.create_task(self._probe_and_give_up(attempt, error))
                return None
            summary = UNREADABLE if attempt.status and not attempt.misdirected else UNSERVED
            return self._give_up(attempt, summary, error)
        attempt.usage = NO_USAGE
        if remedy is Remedy.RETRY:
            gateway.counters.retries[self.model.name] += 1
            carry_out(scheduler.retry(job, failures.tried, now) if job else ())
        elif fallback is not None:
            self._move_to(*fallback, "unavailable")
            self._blame(failures.to_blame)
            self.attempt = self._server_error = self._expires_at = None
        elif job is not None:
            carry_out(scheduler.requeue(job, now))
            self._expires_at = None
        return self.wake()

    async def _probe_and_give_up(self, attempt: Attempt, error: Exception | None) -> None:
        """End a broken stream, which is billed only if its engine lives on.

        The break alone does not tell: a request can also cause one, and would then get its output for free.
        """
        summary = UNREADABLE
        try:
            attempt.usage = self.usage()  # The time of the probe is no work.
            if not await attempt.upstream.is_alive(self._gateway.config.settings().health):
                attempt.usage, summary = NO_USAGE, CUT_BY_THE_END
        except Exception:
            log.exception("an engine could not be probed", extra={"request_id": self.id.decode()})
        self._task = None
        self._give_up(attempt, summary, error)

    def _give_up(self, attempt: Attempt, summary: str, error: Exception | None) -> None:
        if self._server_error is not None:  # An engine's own error says more than ours.
            self.attempt = self._server_error
            return self._finish(None)
        advice = attempt.relay.advice if attempt.relay else ""
        return self._finish(ApiError(502, f"{summary}: {error}{advice}"))

    def _blame(self, engines: list[Engine]) -> None:
        """Count a failure against these engines. The hash keeps one bad request from counting twice."""
        for engine in engines:
            engine.health.failed(hash(self.parsed.body(self.model.name, 0)), self._now())
            if upstream := self._gateway.upstreams.by_engine.get(engine):
                upstream.log_health(self._now())
        self._gateway.review_engines()

    def _warn(self, attempt: Attempt, cause: str) -> None:
        fields = {"request_id": self.id.decode(), "upstream": attempt.upstream.origin.address, "cause": cause}
        log.warning("upstream failed a request", extra=fields)

    # The end

    def record(self, status: int, usage: Usage) -> Record:
        """Describe the request as it is now."""
        key, job, attempt, tokens, prices = self.key, self.job, self.attempt, usage.tokens, self._prices
        now, upstream, engine_wait_ms = self._now(), "", 0
        if job is None:
            pool, priority, reclaims, parked, queued_for = self.model.pool, 0, 0, False, 0.0
        else:
            pool, priority, reclaims = job.group.rules.name, job.priority, job.reclaims
            parked, queued_for = job.waited_for_budget, job.queued_for
            if job.queued_at is not None:
                queued_for += now - job.queued_at
        if attempt is not None:
            upstream = attempt.upstream.origin.address
            if (sent := attempt.dispatch) is not None:
                started = now if sent.waiting_in_engine and not sent.preempted else sent.running_since
                if started > sent.sent_at or self.attempts > 1:
                    engine_wait_ms = max(0, round((started - self.arrived_at - queued_for) * 1000))
        latency_ms, queue_ms = round((now - self.arrived_at) * 1000), round(queued_for * 1000)
        # Python would pass this many keywords through a dictionary, which takes longer than all the rest.
        return Record(
            self.id.decode(), self._gateway.clock.time(),
            key.org, key.team, key.project, key.id, key.owner, self.tags,
            self.model.name, pool, upstream,
            tokens, prices, prices.cost(tokens), usage.estimated,
            status, latency_ms, priority, priority >= BORROWING, self.parsed.stream,
            queue_ms, self._first_token_ms, self.attempts, reclaims, parked, key.for_end_user, engine_wait_ms,
        )  # fmt: skip

    def usage(self) -> Usage:
        """Return what the request has used so far."""
        if (attempt := self.attempt) is None:
            return NO_USAGE
        if attempt.usage is not None:
            return attempt.usage
        estimator = self._gateway.estimators[self.model.name, attempt.engine]
        return attempt.estimate_usage(self.parsed, self._profile.sender, estimator)

    def _fail(self, error: Exception) -> None:
        self._finish(as_answer(error, self.id))

    def _finish(self, error: ApiError | None, *, engine_done: bool = False) -> None:
        """Record, reply and release, in that order. With no `error`, the latest attempt has the answer.

        The record is in the journal before the answer's last bytes leave, so a crash loses no charge.
        """
        if self.ended:
            return
        self.ended = True
        gateway, exchange, attempt, job = self._gateway, self.exchange, self.attempt, self.job
        record = stored = None
        try:
            # If a bug in the gateway kept all output from the client, the request is not charged.
            unseen_bug = (
                error is not None and error.status == 500 and not (attempt and attempt.relayed_at is not None)
            )
            status = error.status if error is not None else attempt.status if attempt else 500
            record = self.record(status, NO_USAGE if unseen_bug else self.usage())
            if self.attempts and job is not None and (status < 300 or not self.background):
                stored = record
                gateway.recorder.add(record)
            if error is None:
                assert attempt is not None
                send_answer(exchange, attempt, self._our_headers, self._error_format)
            else:
                if error.status == 502 and record.tokens.prompt and not exchange.started:
                    error.headers += _NO_RETRY  # A retry would meet the same limit, and be charged again.
                send_error(exchange, error, self._error_format)
            if attempt is not None:
                self._learn(attempt, record, served=engine_done and error is None)
        except Exception:
            log.exception("request failed", extra={"request_id": self.id.decode()})
            if not exchange.started:
                exchange.refuse(internal_error())
        self._release(record, stored, engine_done)

    def _release(self, record: Record | None, stored: Record | None, engine_done: bool) -> None:
        """No socket is read before this returns, so the client's next request finds everything settled."""
        gateway, job, now = self._gateway, self.job, self._now()
        del gateway.running[self.id]
        if self._task is not None:
            self._task.cancel()
        if self.attempt is not None:
            self.attempt.close()
        cost, tokens = (stored.cost, stored.tokens.total) if stored else (0, 0)
        served = stored is not None and (tokens > 0 or stored.status <= 400)
        try:
            if stored is not None:  # The charge comes before the hold is given back, which lets others spend.
                gateway.ledger.by_payer.charge(self.payer, cost, stored.ended_at)
            if gateway.coordinator is not None:
                gateway.coordinator.ended(self, stored, engine_done)
            self.key_use.settle(self.held_tokens, tokens, now)
            if job is None:
                gateway.admission.tokenizing[self.key.org] -= 1
            elif orders := gateway.scheduler.finish(job, now, cost, tokens, engine_done, served):
                carry_out(orders)
            if self.attempts:
                gateway.counters.count(
                    stored, job.queued_for if job else 0.0, self._overhead, now - self._sent_at
                )
            elif record is not None and not self.background:
                gateway.admission.unserved.append(record)
        finally:
            self.exchange.subject = record
            self.exchange.release()

    def _learn(self, attempt: Attempt, record: Record, *, served: bool) -> None:
        """Update the engine's health, and what is known of its speed and its prefix cache."""
        health, dispatch, prices = attempt.engine.health, attempt.dispatch, self._prices
        if served:
            doubted = health.failed_last or self._failures
            if attempt.status < 300:
                health.answered()
                if record.estimated:
                    self._warn(
                        attempt, "its token counts are missing or impossible, so the charge is estimated"
                    )
            if doubted:
                failures = self._failures
                self._blame(failures.reached if failures and not failures.misdirected else [])
        counted = attempt.relay and attempt.relay.reported() if record.estimated else record.tokens
        if counted and counted.prompt and dispatch is not None and self.api.generates:
            estimator, now = self._gateway.estimators[record.model, attempt.engine], self._now()
            # A client that leaves or reads slowly must not set the speed that others' estimates use.
            timed = not (record.estimated or attempt.was_paused)
            estimator.learn(self.parsed, counted, dispatch if timed else None, now)
            if attempt.engine.time_left < math.inf:
                attempt.engine.tokens_per_second = estimator.tokens_per_second
            if prices.cached < prices.input and self.parsed.prompt_runs == 1:
                estimator.prompts.remember(self._profile.sender, self.parsed, counted.prompt, now)

    def _error_format(self) -> ErrorFormat:
        relay = self.attempt and self.attempt.relay
        return self.api.error_format(
            string_codes=self._gateway.config.current.settings.error_codes == "string",
            request_id=self.id.decode(),
            model=self.model.name,
            created_at=int(self._gateway.clock.time()),
            sequence_number=relay.next_number if relay else 0,
        )


def _waited_too_long(job: Job) -> ApiError:
    limit = job.group.rules.max_wait
    if job.waits_for is None:
        reason = f"no seat came free within {limit:g} s (max_wait)"
    else:
        reason = f"others still hold what is left of {job.waits_for} after {limit:g} s (max_wait)"
    return ApiError(429, reason, retry_after=RETRY_SECONDS)
