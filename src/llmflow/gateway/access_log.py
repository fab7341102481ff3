"""The access log: a line of JSON for each request that has ended, written without holding up the loop.

A health check or a scrape of `/metrics` gets a line only if it fails.
"""

import asyncio
import logging
import os
import re
import threading
from collections import deque
from datetime import UTC, datetime

import msgspec

from llmflow.clock import Clock
from llmflow.config.settings import Model
from llmflow.domain.cost import NANO
from llmflow.domain.keys import Key
from llmflow.domain.records import Record
from llmflow.errors import CLIENT_LEFT, OperatorError
from llmflow.http.exchange import Exchange

log = logging.getLogger(__name__)

STANDARD_OUTPUT = "-"
MAX_WAITING_LINES = 50_000  # about 30 MB
LINES_AT_ONCE = 2000
INTERVAL = 0.25
CLOSE_SECONDS = 2.0


class LineFile:
    """Appends lines to a file, in batches.

    The file is opened for each batch, so it may be renamed, truncated or removed at any time. A dedicated
    daemon thread writes, so that a hung disk delays neither other work nor the exit.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._waiting: deque[bytes] = deque()
        self._overflowed = 0  # counted by the loop
        self._unwritten = 0  # by the thread
        self._failing = self._torn = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="access-log", daemon=True)

    @property
    def dropped(self) -> int:
        return self._overflowed + self._unwritten

    async def check(self) -> None:
        try:
            os.close(await asyncio.to_thread(self._open))
        except OSError as error:
            raise OperatorError(f"cannot write the access log {self.path}: {error.strerror}") from None

    def start(self) -> None:
        self._thread.start()

    def add(self, line: bytes) -> None:
        if len(self._waiting) < MAX_WAITING_LINES:
            self._waiting.append(line)
        else:
            self._overflowed += 1

    async def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            await asyncio.to_thread(self._thread.join, CLOSE_SECONDS)

    def _run(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(INTERVAL)
            while count := min(len(self._waiting), LINES_AT_ONCE):
                self._write([self._waiting.popleft() for _ in range(count)])

    def _write(self, lines: list[bytes]) -> None:
        data, written = b"\n" * self._torn + b"\n".join(lines) + b"\n", 0
        try:
            descriptor = self._open()
            try:
                os.set_blocking(descriptor, True)
                while written < len(data):
                    written += os.write(descriptor, data[written:])
            finally:
                os.close(descriptor)
        except OSError as error:
            self._unwritten += min(len(lines), data.count(b"\n", written))
            if not self._failing:
                log.error("the access log is failing", extra={"path": self.path, "cause": error.strerror})
            self._failing = True
        else:
            if self._failing:
                log.info("the access log has recovered", extra={"dropped": self.dropped})
            self._failing = False
        if written:
            self._torn = data[written - 1 : written] != b"\n"  # the next batch then begins on a new line

    def _open(self) -> int:
        if self.path == STANDARD_OUTPUT:
            return os.dup(1)
        # Without O_NONBLOCK, opening a FIFO waits for a reader.
        return os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o640)


MAX_PATH = 256
_PROBES = frozenset({"/healthz", "/metrics", "/health/liveliness", "/health/liveness", "/health/readiness"})
_STATUSES_WITH_SAFE_MESSAGES = (401, 408, 429, 503, 504)  # any other refusal's message may quote the request
# People paste a secret where its id belongs. A request's id has the same prefix as a key.
_SECRET = re.compile(r"\b(?!llmf-[0-9a-f]{24}(?![\w-]))(?:llmf|llma|sk)-[\w-]{16,}")


class AccessLog:
    def __init__(self, file: LineFile, clock: Clock) -> None:
        self.file = file
        self._clock = clock

    def write(self, exchange: Exchange, began: float) -> None:
        subject, refusal = exchange.subject, exchange.error or exchange.interruption
        # A stream that fails has sent 200 already.
        status = subject.status if isinstance(subject, Record) else exchange.status or CLIENT_LEFT
        if status == 200 and exchange.path in _PROBES:
            return
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(self._clock.time(), UTC),
            "request_id": exchange.id.decode(),
            "client": exchange.peer,
            "method": exchange.method,
            "path": _SECRET.sub("[secret]", exchange.path[:MAX_PATH].encode(errors="replace").decode()),
            "status": status,
            "duration_ms": round((self._clock.monotonic() - began) * 1000),
        }
        if refusal is not None and refusal.status == status != CLIENT_LEFT:
            line["error"] = refusal.kind
            if status in _STATUSES_WITH_SAFE_MESSAGES:
                line["reason"] = refusal.message
        match subject:
            case Record():
                line |= _tenant(subject, subject.key_id) | _outcome(subject)
            case Key() as key, Model() as model:
                line |= _tenant(key, key.id) | {"model": model.name}
            case Key():
                line |= _tenant(subject, subject.id)
        self.file.add(msgspec.json.encode(line))


def _tenant(payer: Key | Record, key_id: str) -> dict[str, object]:
    return {
        "org": payer.org,
        "team": payer.team,
        "project": payer.project,
        "key": key_id,
        "user": payer.owner,
    }


def _outcome(record: Record) -> dict[str, object]:
    waited = {"model": record.model, "pool": record.pool, "queue_ms": record.queue_ms}
    if not record.attempts:
        return {**waited, "attempts": 0}
    return {
        **waited,
        "attempts": record.attempts,
        "reclaims": record.reclaims,
        "priority": record.priority,
        "borrowing": record.borrowing,
        "upstream": record.upstream,
        "stream": record.stream,
        "first_token_ms": record.first_token_ms or None,
        "tags": record.tags,
        "prompt_tokens": record.tokens.prompt,
        "completion_tokens": record.tokens.completion,
        "cached_tokens": record.tokens.cached,
        "estimated": record.estimated,
        "gpu_hours": record.cost / NANO,
    }
