"""An exchange without a socket, for a request that the process makes of its own handlers."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import cast

from llmflow.clock import Clock, Deadline
from llmflow.errors import ApiError
from llmflow.fairness.accounts import Accounts
from llmflow.fairness.tenants import Tenant
from llmflow.http.exchange import Exchange, ServerSide, Steps, as_answer, run_steps
from llmflow.http.reader import IncomingRequest, RequestHead

ErrorBody = Callable[[str, ApiError], bytes]  # formats an error for a path


class LocalExchange(Exchange):
    """Collects the answer of a handler that works by callbacks. `interrupt` stands for a client leaving."""

    __slots__ = ("_accounts", "_local", "answer", "answer_headers", "on_write")

    def __init__(
        self,
        head: RequestHead,
        body: bytes,
        request_id: bytes,
        accounts: Accounts,
        clock: Clock,
        error_body: ErrorBody,
    ) -> None:
        self._accounts = accounts
        self._local = _NoConnection(self, request_id, clock, error_body)
        request = IncomingRequest(head, len(body), body, complete=True)
        super().__init__(cast(ServerSide, self._local), request, request_id)
        self.answer = bytearray()
        self.answer_headers = b""
        self.on_write: Callable[[], object] | None = None  # is called whenever a stream's `answer` has grown

    async def run(self, steps: Steps[None]) -> None:
        """Run a handler's steps, and wait until the handler has released the exchange, interrupted or not."""
        self._local.call(partial(run_steps, steps))
        try:
            await self._local.released.wait()
        except asyncio.CancelledError:
            self.interrupt(ApiError(503, "the request was withdrawn"))
            raise

    # The request takes turns on the loop like any other. Whoever makes the request bounds its memory.

    def charge_to(self, tenant: Tenant) -> None:
        pass

    def take_turn(self, tenant: Tenant) -> bool:
        return False

    def wait_for_turn(self, tenant: Tenant) -> Steps[None]:
        yield lambda then: self._accounts.in_turn(tenant, partial(self._local.call, then))

    def read_in_turn(self, resume_reading: Callable[[], object]) -> None:
        asyncio.get_running_loop().call_soon(resume_reading)

    def hold(self, size: int) -> None:
        pass

    # Answering

    def respond(self, status: int, headers: bytes = b"", body: bytes | bytearray = b"") -> None:
        self.status, self.answer_headers, self.finished = status, headers, True
        self.answer += body

    def start(self, status: int, headers: bytes, first: bytes = b"") -> None:
        self.status, self.answer_headers = status, headers
        self.write(first)

    def write(self, data: bytes) -> None:
        self.answer += data
        if self.on_write is not None:
            self.on_write()

    def end(self, last: bytes = b"") -> None:
        self.write(last)
        self.finished = True


class _NoConnection:
    """The part of `ServerSide` that an exchange uses if its body is whole and its answer is collected."""

    peer = ""
    secure = reading = True
    writing_paused = False

    def __init__(self, exchange: Exchange, request_id: bytes, clock: Clock, error_body: ErrorBody) -> None:
        self.error_body = error_body
        self.deadline = Deadline(clock)
        self.released = asyncio.Event()
        self._exchange: Exchange | None = exchange
        self._request_id = request_id
        self._task: asyncio.Task[None] | None = None

    def call(self, step: Callable[[], object]) -> None:
        try:
            step()
        except Exception as error:
            self._fail(error)

    def resume_after(self, awaitable: Awaitable[None], then: Callable[[], object]) -> None:
        self._task = asyncio.create_task(self._await(awaitable, then))

    def release(self) -> None:
        if self._exchange is not None:  # Without these references, the request needs no garbage collection.
            self._exchange.on_interrupt = None
            self._exchange = self._task = None
        self.deadline.close()
        self.released.set()

    async def _await(self, awaitable: Awaitable[None], then: Callable[[], object]) -> None:
        try:
            await awaitable
            then()
        except asyncio.CancelledError:
            self.release()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        answer = as_answer(error, self._request_id)
        if self._exchange is not None and not self._exchange.started:
            self._exchange.refuse(answer)
        self.release()
