"""The process behind `Child`. Calls arrive on standard input, and each has one pickled answer."""

import os
import pickle
import queue
import signal
import sys
import threading
from typing import BinaryIO, NoReturn

from llmflow.config.settings import StoreSettings
from llmflow.errors import OperatorError, Refusal
from llmflow.store.database import Database
from llmflow.store.errors import NotFound, StoreUnavailable
from llmflow.store.opening import open_database
from llmflow.store.reading import reading

NICENESS = 10


class _Worker:
    def __init__(self, settings: StoreSettings, max_bytes: int) -> None:
        self._settings = settings
        self._max_bytes = max_bytes
        self._database: Database | None = None  # opened by a call, so that the next one tries again

    def answer(self, call: bytes) -> bytes:
        """The pickle of an error and a result, of which one is None."""
        try:
            return self._run(call)
        except (Refusal, NotFound, StoreUnavailable) as error:
            # Pickle would call the constructor with `args`, which a `Refusal` does not take.
            return pickle.dumps(((type(error), error.args, vars(error)), None))

    def _run(self, call: bytes) -> bytes:
        try:
            self._database = self._database or open_database(self._settings, read_only=True)
            with reading(self._database) as connection:
                function, args, kwargs = pickle.loads(call)
                answer = pickle.dumps((None, function(connection, *args, **kwargs)))
        except OperatorError as error:
            raise StoreUnavailable(str(error)) from None
        if len(answer) > self._max_bytes:
            raise Refusal(
                400,
                f"the answer would be larger than {self._max_bytes >> 20} MiB: ask for less at a time, "
                "with a filter, a page, a shorter period or fewer dimensions",
            )
        return answer


def _listen(calls: queue.SimpleQueue[bytes], parent: BinaryIO) -> NoReturn:
    """The pipe closes when the parent ends, however it ends, and so does this process, even mid-query."""
    try:
        while True:
            calls.put(pickle.load(parent))
    finally:
        os._exit(0)


def _serve() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # no traceback for an answer that nobody is left to read
    os.nice(NICENESS)
    parent, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    sys.stdout = sys.stderr  # a stray `print` must not corrupt an answer
    worker = _Worker(*pickle.load(parent))
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(calls, parent), daemon=True).start()
    while True:
        answers.write(worker.answer(calls.get()))
        answers.flush()


if __name__ == "__main__":
    _serve()
