"""The demo from start to end: find an engine, start a gateway, show it at work, and print the bill."""

import asyncio
import logging
import sys
import tempfile
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

from llmflow.app import Gateway
from llmflow.clock import Clock
from llmflow.config.settings import Address
from llmflow.errors import OperatorError
from llmflow.simulation.server import EngineSettings, SimulatedVllm
from llmflow.tasks import unless_stopped
from llmflow.tools.demo import history, terminal
from llmflow.tools.demo.cluster import DemoAccess, DemoEngine, cluster_settings, discover
from llmflow.tools.demo.figures import LastLogLine, SnapshotReader, read_bill
from llmflow.tools.demo.login import DemoLogin
from llmflow.tools.demo.traffic import Traffic

FRAME_SECONDS = 0.25
GRACE_SECONDS = 1.0  # for a visitor's request that is under way at the end


@dataclass(frozen=True, kw_only=True)
class DemoOptions:
    """The command's options. None means that an option was not given."""

    listen: Address
    capacity: int
    load: bool | None  # whether the institutions send requests
    seconds: int | None
    open_browser: bool | None
    upstream: str | None  # None for the simulated engine
    upstream_key: str | None = field(repr=False)


async def run_demo(options: DemoOptions, stop: asyncio.Event) -> None:
    """Run until `stop` is set or the time is up. Raises `OperatorError`."""
    clock, log = Clock(), LastLogLine()
    logging.basicConfig(handlers=[log], level=logging.WARNING, force=True)
    # An engine's recovery is logged as information, and must replace the warning on the dashboard.
    logging.getLogger("llmflow.gateway.engines").setLevel(logging.INFO)
    logging.getLogger("llmflow.gateway.guarantee").setLevel(logging.ERROR)  # the console shows the verdict
    logging.captureWarnings(True)

    async with AsyncExitStack() as stack:
        if options.upstream is None:
            simulated = SimulatedVllm(EngineSettings(slots=options.capacity), clock)
            await simulated.start()
            stack.push_async_callback(simulated.close)
            engine = DemoEngine(simulated.url, simulated.settings.model, simulated=True)
        elif found := await unless_stopped(discover(options.upstream, options.upstream_key, clock), stop):
            engine = found
        else:
            return
        settings = cluster_settings(engine, options.capacity, options.listen, _temporary_folder(stack))
        gateway = await Gateway.start(settings, clock)
        try:
            await _show(gateway, engine, options, log, stop)
        finally:
            await gateway.stop(GRACE_SECONDS)
        terminal.open_console().print(terminal.bill(await read_bill(settings.store, clock)))


async def _show(
    gateway: Gateway, engine: DemoEngine, options: DemoOptions, log: LastLogLine, stop: asyncio.Event
) -> None:
    clock, console = gateway.clock, terminal.open_console()
    access = await DemoAccess.create(gateway, engine.model)
    await history.invent_history(gateway, engine.model)
    login = DemoLogin(gateway.console, access.url)
    # Only the terminal wraps this text, so that the curl command is still one line when it is copied.
    console.print(
        terminal.welcome(engine, options.capacity, access, login.link(reusable=True)), soft_wrap=True
    )
    if options.open_browser or (options.open_browser is None and sys.stdout.isatty()):
        login.open_in_browser()

    reader = SnapshotReader(gateway, engine.model, log)
    load = engine.simulated if options.load is None else options.load
    traffic = Traffic(access, options.capacity if load else 0, clock)
    began = clock.monotonic()
    try:
        with terminal.open_live_view(console, options.capacity) as show:
            while not stop.is_set():
                elapsed = clock.monotonic() - began
                show(elapsed, traffic.phase.caption, reader.read())
                if options.seconds is not None and elapsed >= options.seconds:
                    break
                await clock.sleep(FRAME_SECONDS)
    finally:
        await traffic.close()


def _temporary_folder(stack: AsyncExitStack) -> Path:
    try:
        return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="llmflow-demo-")))
    except OSError as error:
        raise OperatorError(f"cannot make a temporary folder (set TMPDIR): {error.strerror}") from None
