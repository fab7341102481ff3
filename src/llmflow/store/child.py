"""Runs heavy reads in a child process. On a thread they would share the interpreter with every stream."""

import asyncio
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from llmflow.clock import Clock
from llmflow.config.settings import StoreSettings
from llmflow.store.errors import StoreUnavailable

P = ParamSpec("P")
T = TypeVar("T")

MAX_RESULT_BYTES = 64 << 20  # the gateway holds it until its client has read it


class _Process:
    """One life of the child. Its methods block, and run on one thread, except `kill`."""

    def __init__(self, settings: StoreSettings, max_bytes: int) -> None:
        self._opening = pickle.dumps((settings, max_bytes))  # by the pipe, since it may hold a password
        self._popen: subprocess.Popen[bytes] | None = None
        self._killed = threading.Event()

    def exchange(self, call: bytes) -> Any:
        try:
            message = pickle.dumps(call)
            if self._popen is None or self._popen.poll() is not None:
                self.reap()
                self._popen, message = _spawn(), self._opening + message
            if self._killed.is_set():  # while it was being started
                raise EOFError
            assert self._popen.stdin
            assert self._popen.stdout
            self._popen.stdin.write(message)
            self._popen.stdin.flush()
            # Straight from the pipe: the interpreter is given up at every read, and bytes are not copied.
            return pickle.load(self._popen.stdout)
        except Exception as error:
            self.reap()
            cause = (
                "ended" if isinstance(error, EOFError | BrokenPipeError | pickle.PickleError) else "failed"
            )
            raise StoreUnavailable(f"the store's child process {cause} ({type(error).__name__})") from None

    def kill(self) -> None:
        self._killed.set()
        if popen := self._popen:
            popen.kill()

    def reap(self) -> None:
        if popen := self._popen:
            with suppress(BrokenPipeError), popen:  # leaving closes the pipes, and waits
                popen.kill()
            self._popen = None


def _spawn() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "llmflow.store.child_main"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        process_group=0,  # out of reach of the terminal's Ctrl-C, from its first instruction
    )


class Child:
    """Calls take turns in one process, which the first of them starts."""

    def __init__(
        self,
        settings: StoreSettings,
        clock: Clock,
        *,
        backlog: int,
        deadline: float,
        max_bytes: int = MAX_RESULT_BYTES,
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._backlog = backlog
        self._deadline = deadline
        self._max_bytes = max_bytes
        self._process = _Process(settings, max_bytes)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store-child")
        self._turn = asyncio.Lock()
        self._calls = 0
        self._closed = False

    async def run(
        self, function: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a module-level `function` in one read-only transaction. The deadline includes its wait.

        It may raise `Refusal` or `NotFound`; any other failure is `StoreUnavailable`. A large result should
        be bytes, ready to send: many small objects would be built here again, and collected here.
        """
        if self._calls >= self._backlog:
            raise StoreUnavailable("too many reports and listings are waiting for the store")
        call = pickle.dumps((function, args, kwargs))
        self._calls += 1
        result: T
        try:
            async with self._clock.timeout(self._deadline), self._turn:
                failure, result = await self._exchange(call)
        except TimeoutError:
            raise StoreUnavailable(f"the store did not answer within {self._deadline:g} s") from None
        finally:
            self._calls -= 1
        if failure:
            raise _rebuilt(*failure)
        return result

    async def close(self) -> None:
        """Calls still under way fail."""
        if not self._closed:
            self._closed = True
            self._replace_process()
        await asyncio.to_thread(self._thread.shutdown)

    async def _exchange(self, call: bytes) -> Any:
        if self._closed:
            raise StoreUnavailable("the store is closed")
        try:
            return await asyncio.wrap_future(self._thread.submit(self._process.exchange, call))
        except asyncio.CancelledError:
            if not self._closed:
                self._replace_process()  # nobody wants its answer, and others may be waiting
            raise

    def _replace_process(self) -> None:
        self._process.kill()
        self._thread.submit(self._process.reap)
        self._process = _Process(self._settings, self._max_bytes)


def _rebuilt(kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind, *args)
    vars(error).update(attributes)
    return error
