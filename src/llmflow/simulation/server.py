"""Serves the model of vLLM's scheduler over vLLM's HTTP interface, in the time of a `Clock`."""

import asyncio
import secrets
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import msgspec

from llmflow.clock import Clock, Timer
from llmflow.http.connection import ServerLimits
from llmflow.http.exchange import JSON, Exchange
from llmflow.http.server import Server
from llmflow.simulation.engine import Engine, EngineSettings, Sequence
from llmflow.simulation.vllm_api import answers, errors, metrics
from llmflow.simulation.vllm_api.messages import CountTokensBody, MessagesAnswer, MessagesBody, token_count
from llmflow.simulation.vllm_api.pooling import EmbeddingBody, PairsBody, RerankBody, ScoreBody, embeddings
from llmflow.simulation.vllm_api.requests import (
    ChatBody,
    Choice,
    CompletionBody,
    GenerationBody,
    RequestBody,
    check_model,
    parse,
    plan_generation,
    plan_pooling,
)
from llmflow.simulation.vllm_api.responses import ResponsesAnswer, ResponsesBody
from llmflow.simulation.vllm_api.tokenizer import DetokenizeBody, TokenizeBody, Vocabulary

__all__ = ["EngineSettings", "SimulatedVllm"]

EVENT_STREAM = b"Content-Type: text/event-stream; charset=utf-8\r\n"
KEEP_ALIVE_SECONDS = 5.0
PINNED_PATHS = "/v1/chat/completions", "/v1/completions", "/v1/messages"  # these obey X-data-parallel-rank

B = TypeVar("B", bound=RequestBody)
AnswerFactory = Callable[[answers.AnswerIdentity, GenerationBody, list[Choice], int], answers.GeneratedAnswer]


class EngineDriver:
    """Steps an engine on a clock for as long as the engine is busy."""

    def __init__(self, engine: Engine, clock: Clock) -> None:
        self.finished: Counter[str] = Counter()  # sequences, by their finish reason
        self._engine = engine
        self._clock = clock
        self._listeners: dict[Sequence, Callable[[], object]] = {}
        self._timer: Timer | None = None

    @property
    def load(self) -> int:
        """The sequences that run or wait."""
        return len(self._listeners)

    def submit(self, listeners: dict[Sequence, Callable[[], object]]) -> None:
        """Add sequences to the engine. Each one's listener is called after every step that advances it."""
        for sequence in listeners:
            self._engine.add(sequence)
        self._listeners.update(listeners)
        if self._timer is None:
            self._begin_step()

    def withdraw(self, sequence: Sequence) -> None:
        """Abort a sequence, unless it has finished."""
        if self._listeners.pop(sequence, None):
            self._engine.abort(sequence)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _begin_step(self) -> None:
        self._timer = self._clock.call_later(self._engine.begin_step(), self._end_step)

    def _end_step(self) -> None:
        step = self._engine.end_step()
        self._timer = None
        if self._engine.busy:
            self._begin_step()
        for sequence in step.advanced:
            self._listeners[sequence]()
        for sequence in step.finished:
            del self._listeners[sequence]


class SimulatedVllm:
    """A stand-in for one vLLM server. Its `scheduler` shows which sequences run and which wait.

    With several data-parallel `ranks`, each has these `settings` and its own entry in `schedulers`.
    """

    def __init__(self, settings: EngineSettings, clock: Clock, *, ranks: int = 1) -> None:
        self.settings = settings
        self.schedulers = [Engine(settings) for _ in range(ranks)]
        self.url = ""
        self._clock = clock
        self._drivers = [EngineDriver(scheduler, clock) for scheduler in self.schedulers]
        self.scheduler, self.driver = self.schedulers[0], self._drivers[0]
        self._vocabulary = Vocabulary()
        self._server = Server(self._handle, ServerLimits(idle_timeout=KEEP_ALIVE_SECONDS), clock)
        self.routes: dict[str, tuple[str, Callable[[Exchange], Awaitable[None]]]] = {
            "/v1/chat/completions": ("POST", partial(self._complete, ChatBody, answers.ChatAnswer)),
            "/v1/completions": ("POST", partial(self._complete, CompletionBody, answers.CompletionAnswer)),
            "/v1/embeddings": ("POST", self._embed),
            "/v1/responses": ("POST", self._responses),
            "/v1/messages": ("POST", partial(self._anthropic, MessagesBody)),
            "/v1/messages/count_tokens": ("POST", partial(self._anthropic, CountTokensBody)),
            "/v1/rerank": ("POST", partial(self._score, RerankBody)),
            "/v2/rerank": ("POST", partial(self._score, RerankBody)),
            "/v1/score": ("POST", partial(self._score, ScoreBody)),
            "/tokenize": ("POST", self._tokenize),
            "/detokenize": ("POST", self._detokenize),
            "/v1/models": ("GET", self._models),
            "/health": ("GET", self._health),
            "/version": ("GET", self._version),
            "/metrics": ("GET", self._metrics),
        }

    async def start(self, port: int = 0) -> None:
        """Listen on 127.0.0.1, at any free port unless `port` is given, and set `url`."""
        await self._server.start("127.0.0.1", port)
        self.url = f"http://127.0.0.1:{self._server.port}"

    async def close(self) -> None:
        """Stop at once, cutting the answers under way."""
        await self._server.close()
        for driver in self._drivers:
            driver.close()

    async def _handle(self, exchange: Exchange) -> None:
        try:
            self._authenticate(exchange)
            if exchange.path not in self.routes:
                raise errors.unknown_route()
            method, handler = self.routes[exchange.path]
            if exchange.method != method:
                raise errors.wrong_method()
            await handler(exchange)
        except errors.VllmError as error:
            exchange.respond(error.status, JSON, error.body)

    def _authenticate(self, exchange: Exchange) -> None:
        if self.settings.api_key and exchange.path.startswith(("/v1", "/v2")):
            scheme, _, key = exchange.headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not secrets.compare_digest(key, self.settings.api_key.encode()):
                raise errors.unauthorized()

    async def _complete(
        self, kind: type[GenerationBody], make_answer: AnswerFactory, exchange: Exchange
    ) -> None:
        await self._generate(await _read(exchange, kind), make_answer, exchange)

    async def _responses(self, exchange: Exchange) -> None:
        chat = (await _read(exchange, ResponsesBody)).as_chat()
        chat.check()
        await self._generate(chat, ResponsesAnswer, exchange)

    async def _anthropic(self, kind: type[CountTokensBody], exchange: Exchange) -> None:
        chat = (await _read(exchange, kind)).as_chat()
        try:
            if kind is MessagesBody:
                await self._generate(chat, MessagesAnswer, exchange)
            else:
                check_model(chat, self.settings)
                _respond(exchange, token_count(len(chat.prompts()[0])))
        except errors.VllmError as error:
            raise errors.in_anthropics_shape(error) from None

    async def _generate(self, body: GenerationBody, make_answer: AnswerFactory, exchange: Exchange) -> None:
        choices = plan_generation(body, _priority(exchange, body), self.settings)
        answer = make_answer(self.identity(exchange, body), body, choices, self.settings.block_size)
        driver = self._choose_rank(exchange)
        if not body.stream:
            await self.run_choices(driver, exchange, choices)
            _respond(exchange, answer.whole())
            return

        def send(events: list[bytes]) -> None:
            for event in events:  # an HTTP chunk each
                exchange.write(event)

        exchange.start(200, EVENT_STREAM)
        send(answer.opening())
        await self.run_choices(driver, exchange, choices, lambda choice: send(answer.progress(choice)))
        send(answer.closing())
        exchange.end()

    async def _embed(self, exchange: Exchange) -> None:
        body = await _read(exchange, EmbeddingBody)
        choices = plan_pooling(body, self.settings)
        identity = self.identity(exchange, body)
        await self.run_choices(self._choose_rank(exchange), exchange, choices)
        _respond(exchange, embeddings(identity, body, choices, self.settings.embedding_size))

    async def _score(self, kind: type[PairsBody], exchange: Exchange) -> None:
        body = await _read(exchange, kind)
        choices = plan_pooling(body, self.settings)
        await self.run_choices(self._choose_rank(exchange), exchange, choices)
        _respond(exchange, body.answer(self.identity(exchange, body), choices))

    async def _tokenize(self, exchange: Exchange) -> None:
        body = await _read(exchange, TokenizeBody)
        check_model(body, self.settings)
        _respond(exchange, self._vocabulary.tokenize(body, self.settings.max_model_len))

    async def _detokenize(self, exchange: Exchange) -> None:
        body = await _read(exchange, DetokenizeBody)
        check_model(body, self.settings)
        _respond(exchange, self._vocabulary.detokenize(body))

    async def _models(self, exchange: Exchange) -> None:
        _respond(exchange, answers.models(self.settings, int(self._clock.time())))

    async def _health(self, exchange: Exchange) -> None:
        exchange.respond(200)

    async def _version(self, exchange: Exchange) -> None:
        _respond(exchange, {"version": answers.VERSION})

    async def _metrics(self, exchange: Exchange) -> None:
        page = metrics.render_metrics(self.schedulers, [driver.finished for driver in self._drivers])
        exchange.respond(200, metrics.CONTENT_TYPE, page)

    def _choose_rank(self, exchange: Exchange) -> EngineDriver:
        """vLLM obeys the header on some routes, and otherwise picks by load, blind to priority."""
        try:
            rank = int(exchange.headers.get(b"x-data-parallel-rank", b""))
        except ValueError:
            rank = None
        if rank is None or exchange.path not in PINNED_PATHS:
            return min(self._drivers, key=lambda driver: driver.load)
        if not 0 <= rank < len(self._drivers):
            raise errors.bad_value(f"data_parallel_rank {rank} is out of range [0, {len(self._drivers)}).")
        return self._drivers[rank]

    def identity(self, exchange: Exchange, body: RequestBody) -> answers.AnswerIdentity:
        """Name an answer. Like `run_choices`, this is overridden by engines that record what they do."""
        header = exchange.headers.get(b"x-request-id", b"").decode("latin-1")
        chosen = header or (body.request_id or "").encode(errors="replace").decode()
        return answers.AnswerIdentity(
            chosen or secrets.token_hex(8), int(self._clock.time()), self.settings.model
        )

    async def run_choices(
        self,
        driver: EngineDriver,
        exchange: Exchange,
        choices: list[Choice],
        on_token: Callable[[Choice], None] | None = None,
    ) -> None:
        """Return when every choice has finished. If the client leaves first, abort those that have not."""
        unfinished = {choice.sequence for choice in choices}
        done = asyncio.Event()

        def advanced(choice: Choice) -> None:
            if on_token:
                on_token(choice)
            if choice.finished:
                driver.finished[choice.finish_reason] += 1
                unfinished.remove(choice.sequence)
                if not unfinished:
                    done.set()

        exchange.allow_interruption()
        driver.submit({choice.sequence: partial(advanced, choice) for choice in choices})
        try:
            await done.wait()
        finally:
            for sequence in unfinished:
                driver.withdraw(sequence)


async def _read(exchange: Exchange, kind: type[B]) -> B:
    data = await exchange.read(sys.maxsize)  # vLLM has no limit
    return parse(kind, exchange.headers.get(b"content-type", b""), data)


def _priority(exchange: Exchange, body: RequestBody) -> int:
    try:
        return int(exchange.headers[b"x-vllm-priority"])
    except (KeyError, ValueError):
        return body.priority


def _respond(exchange: Exchange, document: answers.JsonObject) -> None:
    exchange.respond(200, JSON, msgspec.json.encode(document))
