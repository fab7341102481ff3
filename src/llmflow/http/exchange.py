"""One request and its answer, as a handler sees them.

A handler is either a coroutine function, or a plain function that returns None and carries on in callbacks.
The second kind needs no task, which is what makes the request path fast. Such a handler writes whatever may
have to wait as `Steps`, and calls `release` when it has finished.
"""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Generator
from functools import partial
from http import HTTPStatus
from typing import Protocol, TypeVar

from llmflow.clock import Deadline
from llmflow.errors import ApiError, internal_error
from llmflow.fairness.accounts import Account
from llmflow.fairness.tenants import Tenant
from llmflow.http.reader import IncomingRequest

log = logging.getLogger(__name__)

T = TypeVar("T")

JSON = b"Content-Type: application/json\r\n"
TEXT = b"Content-Type: text/plain; charset=utf-8\r\n"

_STATUS_LINES = {s.value: b"HTTP/1.1 %d %s\r\n" % (s, s.phrase.encode()) for s in HTTPStatus}
_BODILESS = (204, 304)
COPIED_BYTES = 64 << 10  # Under this, joining a body to its head costs less than a second write.
UNCOUNTED_BYTES = 16 << 10  # A connection's account allows for this much, so most requests count nothing.
LARGE_READ_BYTES = 64 << 10  # After such a read, a socket waits for its tenant's next turn on the loop.
STREAM_PART_BYTES = 128 << 10  # A streamed body must bring this much within each `read_timeout`.

# A generator that waits by `yield from` one of the exchange's `wait_for` methods. Each yielded value is a
# function, which arranges for its argument to be called once the wait is over.
Steps = Generator[Callable[[Callable[[], None]], object], None, T]


def run_steps(steps: Steps[None]) -> None:
    """Run `steps` to their next wait, and continue after it. Whatever they raise becomes the answer."""
    if wait := next(steps, None):
        wait(partial(run_steps, steps))


def as_answer(error: Exception, request_id: bytes) -> ApiError:
    """Return the answer for what a handler has raised. Any exception but `ApiError` is a bug, and logged."""
    if not isinstance(error, ApiError):
        log.error("request failed", exc_info=error, extra={"request_id": request_id.decode()})
        return internal_error()
    error.__traceback__ = error.__context__ = None  # Their frames would keep a body until a collection.
    return error


class Producer(Protocol):
    """The source of a streamed answer, which must stop while the client is not reading."""

    def pause(self) -> None: ...
    def resume(self) -> None: ...


class _Writable(asyncio.Event):
    """A producer that is set while the client is reading."""

    pause = asyncio.Event.clear
    resume = asyncio.Event.set


class ServerSide(Protocol):
    """What an exchange needs of its connection. `llmflow.http.connection.Connection` explains each method."""

    account: Account
    peer: str
    secure: bool
    deadline: Deadline
    transport: asyncio.Transport
    written: int
    producer: Producer | None
    writing_paused: bool
    reading: bool
    date_header: Callable[[], bytes]
    error_body: Callable[[str, ApiError], bytes]

    def await_body(self, limit: int, then: Callable[[], object]) -> None: ...
    def regulate_reading(self) -> None: ...
    def await_turn(self, then: Callable[[], object]) -> None: ...
    def hold(self, size: int) -> None: ...
    def count_unsent(self, size: int) -> None: ...
    def resume_after(self, awaitable: Awaitable[None], then: Callable[[], object]) -> None: ...
    def release(self) -> None: ...


class Exchange:
    """Answer with `respond`, or with `start`, `write` and `end`.

    Response headers are whole lines, each ending in CRLF. The framing headers are added here.
    """

    __slots__ = (
        "_body_bytes",
        "_chunked",
        "_connection",
        "_request",
        "deadline",
        "error",
        "finished",
        "head",
        "headers",
        "id",
        "interruption",
        "keep_alive",
        "method",
        "on_interrupt",
        "on_release",
        "path",
        "peer",
        "secure",
        "standing_headers",
        "status",
        "subject",
    )

    def __init__(self, connection: ServerSide, request: IncomingRequest, request_id: bytes) -> None:
        self.id = request_id
        self.peer = connection.peer
        self.secure = connection.secure
        self.head = head = request.head
        self.method = head.method
        self.path = head.path
        self.headers = head.headers  # Later requests may share these, so nothing may change them.
        self.keep_alive = head.keep_alive
        self.deadline = connection.deadline  # for the handler to use, once it has the body
        self.standing_headers = b"X-Request-Id: %b\r\n" % request_id if request_id else b""  # of any answer
        self.status = 0  # until the answer's head is sent
        self.finished = False
        self.error: ApiError | None = None  # if that was the answer
        self.subject: object = None  # what the handler has learnt of the request, for the server's `on_end`
        self.interruption: ApiError | None = None
        self.on_interrupt: Callable[[], object] | None = None
        self.on_release: Callable[[], object] | None = None  # is called once the handler has finished
        self._body_bytes = 0  # as counted by `hold`
        self._connection = connection
        self._request = request
        self._chunked = False

    @property
    def query(self) -> bytes:
        return self.head.query

    @property
    def started(self) -> bool:
        return self.status != 0

    # Sharing the gateway (see `llmflow.fairness`)

    def charge_to(self, tenant: Tenant) -> None:
        """Say whose request this is. It is anonymous until then."""
        self._connection.account.charge_to(tenant)

    def take_turn(self, tenant: Tenant) -> bool:
        """`charge_to`, for a handler without a task. If this returns False, `wait_for_turn`."""
        account = self._connection.account
        account.charge_to(tenant)
        return not account.group.time.used_up

    def wait_for_turn(self, tenant: Tenant) -> Steps[None]:
        while not self.take_turn(tenant):
            yield self._connection.await_turn

    def read_in_turn(self, resume_reading: Callable[[], object]) -> None:
        """Resume a socket that the handler has paused, in the tenant's next turn on the loop."""
        self._connection.account.read_in_turn(resume_reading)

    def hold(self, size: int) -> None:
        """Count bytes that the handler keeps until it ends, or give some back with a negative number.

        Raises `ApiError` if memory is short, and the request's tenant is using the most.
        """
        self._connection.hold(size)

    # Reading and waiting

    def body_may_exceed(self, size: int) -> bool:
        """Judge by the head whether the body may be longer than `size`, once it is inflated."""
        headers = self.headers
        return (
            self._request.length > size or b"content-encoding" in headers or b"transfer-encoding" in headers
        )

    def take_body(self, limit: int) -> bytes | bytearray | None:
        """Return the whole body, or None if the handler must `wait_for_body` and then ask again.

        Raises `ApiError` for a faulty body, and for one over `limit` as soon as that is known.
        """
        request = self._request
        body = request.body
        if request.length > limit or len(body) > limit:
            raise ApiError(413, "request body too large")
        if request.body_fault is not None:
            raise request.body_fault
        # A body counts from its head, and twice, since a handler parses it or sends a copy on.
        size = 2 * (request.length or len(body))
        if size > UNCOUNTED_BYTES and size > self._body_bytes:
            self.hold(size - self._body_bytes)
            self._body_bytes = size
        if request.complete:
            request.body = b""
            if not self._connection.reading:
                self._connection.regulate_reading()
            return body
        self._invite_body()
        return None

    def wait_for_body(self, limit: int) -> Steps[None]:
        yield partial(self._connection.await_body, limit)

    async def read(self, limit: int) -> bytes:
        """`take_body`, for a handler that is a coroutine."""
        arrived = asyncio.Event()
        while (body := self.take_body(limit)) is None:
            self._connection.await_body(limit, arrived.set)
            await arrived.wait()
        return bytes(body)

    async def read_parts(self, limit: int) -> AsyncIterator[bytes]:
        """Yield the body in parts, for one that is too large to hold. The client waits while the caller does.

        Raises `ApiError` as `take_body` does, also after some parts have been yielded.
        """
        request, arrived, size = self._request, asyncio.Event(), 0
        while True:
            if max(request.length, size + len(request.body)) > limit:
                raise ApiError(413, "request body too large")
            if request.body_fault is not None:
                raise request.body_fault
            if request.complete and not request.body:
                return
            if request.complete or len(request.body) > STREAM_PART_BYTES:
                part, request.body = bytes(request.body), b""
                size += len(part)
                self._connection.regulate_reading()
                yield part
            else:
                if not size:
                    self._invite_body()
                arrived.clear()
                self._connection.await_body(STREAM_PART_BYTES, arrived.set)
                await arrived.wait()

    def _invite_body(self) -> None:
        unsent = not self._request.body and not self.status
        if unsent and b"expect" in self.headers and self.head.version == "1.1":
            self._send(b"HTTP/1.1 100 Continue\r\n\r\n")

    def wait_for(self, awaitable: Awaitable[T]) -> Steps[T]:
        """Await this in a task, and return its result. An exception ends the steps, and is the answer."""
        results: list[T] = []

        async def keep_result() -> None:
            results.append(await awaitable)

        yield partial(self._connection.resume_after, keep_result())
        return results.pop()

    def release(self) -> None:
        """Tell the connection that a handler which works by callbacks has finished."""
        self._connection.release()

    # Interruption

    def interrupt(self, reason: ApiError) -> None:
        """Say that the client has left or the server is stopping. Only the first reason counts."""
        if self.interruption is None and not self.finished:
            self.interruption = reason
            if self.on_interrupt is not None:
                self.on_interrupt()

    def allow_interruption(self) -> None:
        """Let an interruption cancel the calling coroutine, which otherwise runs to its end."""
        if self.interruption is not None:
            raise self.interruption
        task = asyncio.current_task()
        assert task is not None
        self.on_interrupt = task.cancel

    # Answering

    def respond(self, status: int, headers: bytes = b"", body: bytes | bytearray = b"") -> None:
        size, self.finished = len(body), True
        if status in _BODILESS:
            self._send(self._head(status, headers))
            return
        headers = b"%bContent-Length: %d\r\n" % (headers, size)
        if self.method == "HEAD":
            self._send(self._head(status, headers))
        elif size < COPIED_BYTES:
            self._send(self._head(status, headers, body))
        else:
            self._send(self._head(status, headers))
            self._send(body)

    async def respond_in_parts(self, status: int, headers: bytes, parts: AsyncIterable[bytes]) -> None:
        """Send an answer that is too large to hold, taking each part only once the client has the last."""
        writable = _Writable()
        writable.set()
        self.on_interrupt = writable.set
        self.throttle(writable)
        self.start(status, headers)
        async for part in parts:
            self.write(part)
            await asyncio.sleep(0)  # A fast client must not keep the loop from other requests.
            if self.interruption is None:
                await writable.wait()
            if self.interruption is not None:
                raise self.interruption
        self.end()

    def refuse(self, error: ApiError) -> None:
        self.error = error
        self.respond(error.status, JSON + error.headers, self._connection.error_body(self.path, error))

    def start(self, status: int, headers: bytes, first: bytes = b"") -> None:
        """Begin an answer whose length is not known yet."""
        if self.head.version == "1.1":
            self._chunked = self.method != "HEAD"
            headers += b"Transfer-Encoding: chunked\r\n"
        else:
            self.keep_alive = False  # HTTP/1.0 can end a stream only by closing the connection.
        self._send(self._head(status, headers, self._frame(first)))
        self.standing_headers = b""

    def write(self, data: bytes) -> None:
        if not self.finished:  # A late write would land in the next request's answer.
            self._send(self._frame(data))

    def chunk_writer(self) -> Callable[[bytes], None] | None:
        """Return a function that writes whole chunks, framed by its caller, if the answer is chunked."""
        return self._connection.transport.write if self._chunked else None

    def end(self, last: bytes = b"") -> None:
        self.finished = True
        self._send(self._frame(last) + (b"0\r\n\r\n" if self._chunked else b""))

    def throttle(self, producer: Producer | None) -> None:
        """Pause `producer` whenever the client reads more slowly than we write."""
        self._connection.producer = producer
        if producer is not None and self._connection.writing_paused:
            producer.pause()

    def _send(self, data: bytes | bytearray) -> None:
        connection = self._connection
        if not connection.transport.is_closing():
            connection.written += len(data)
            connection.transport.write(data)
            if connection.writing_paused:
                connection.count_unsent(len(data))

    def _frame(self, data: bytes) -> bytes:
        if self._chunked and data:
            return b"%x\r\n%b\r\n" % (len(data), data)
        return b"" if self.method == "HEAD" else data

    def _head(self, status: int, headers: bytes, body: bytes | bytearray = b"") -> bytes:
        """Return the answer's head, followed by as much of the body as is to be sent with it."""
        self.status = status
        if not self._request.complete:
            self.keep_alive = False  # The rest of the body would be taken for the next request.
        if not self.keep_alive:
            headers += b"Connection: close\r\n"
        elif self.head.version == "1.0":
            headers += b"Connection: keep-alive\r\n"
        line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        return b"".join((line, self._connection.date_header(), headers, self.standing_headers, b"\r\n", body))


Handler = Callable[[Exchange], Awaitable[None] | None]
