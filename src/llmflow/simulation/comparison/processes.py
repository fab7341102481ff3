"""A process for each policy, since the runs share nothing."""

import contextlib
import gc
import multiprocessing
import signal
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait

from llmflow.errors import OperatorError
from llmflow.simulation.comparison.results import Outcome
from llmflow.simulation.comparison.run import Scenario, run


@contextlib.contextmanager
def started(scenario: Scenario, policies: Iterable[str]) -> Iterator[dict[str, Connection]]:
    """Forks, so that a large trace is not copied: enter it before starting any thread."""
    context = multiprocessing.get_context("fork")
    readers = {}
    with contextlib.ExitStack() as stack:
        for policy in policies:
            readers[policy], writer = context.Pipe(duplex=False)
            stack.enter_context(readers[policy])
            with writer:
                process = context.Process(target=_work, args=(scenario, policy, writer, readers.values()))
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield readers


def gather(readers: dict[str, Connection], advance: Callable[[str], object]) -> dict[str, dict[str, Outcome]]:
    outcomes: dict[str, dict[str, Outcome]] = {}
    while running := {policy: reader for policy, reader in readers.items() if policy not in outcomes}:
        ready = wait(list(running.values()))
        for policy in (policy for policy, reader in running.items() if reader in ready):
            try:
                message = running[policy].recv()
            except EOFError:
                raise OperatorError(f'the process that simulated "{policy}" died') from None
            if message is None:
                advance(policy)
            else:
                outcomes[policy] = message
    return {policy: outcomes[policy] for policy in readers}


def _work(scenario: Scenario, policy: str, writer: Connection, readers: Iterable[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends this process
    for reader in readers:
        reader.close()  # so that the pipe breaks if the parent is killed
    gc.freeze()  # a collection would touch, and so copy, every page that was inherited
    with contextlib.suppress(BrokenPipeError):
        writer.send(run(scenario, policy, lambda: writer.send(None)))
