"""Runs a gateway as a service: obeys signals, and tells systemd when it is ready, reloading or stopping."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from llmflow import __version__, process
from llmflow.admin.reloader import Reloader
from llmflow.app import Gateway
from llmflow.clock import Clock
from llmflow.config.load import Loaded
from llmflow.config.memory import MemoryPlan
from llmflow.config.settings import Settings
from llmflow.errors import ApiError
from llmflow.store.db.file_systems import danger_of
from llmflow.store.migration_process import migrate_in_child
from llmflow.tasks import unless_stopped

log = logging.getLogger(__name__)

STOP_SECONDS = 28.0  # after `shutdown_grace`; more than the stop's own waits together
PINGS_PER_WATCHDOG = 4


async def run_until_stopped(
    settings: Settings, read_config: Callable[[], Loaded], announce: Callable[[str], None]
) -> bool:
    """Serve until SIGINT or SIGTERM. Return False if a request had to be cut or a record is left unstored.

    `read_config` reads the configuration again for each reload. `announce` prints the bound addresses.
    """
    stop, hangup = process.stop_signal(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
    process.raise_file_limit()
    # While a store thread holds the GIL, every callback of a stream waits for this long. The default is 5 ms.
    sys.setswitchinterval(0.001)

    clock = Clock()
    await unless_stopped(migrate_in_child(settings.store, clock), stop)
    if stop.is_set():  # A migration is one transaction, so the next start finds the store whole.
        log.info("stopped before the start")
        return True
    gateway = await Gateway.start(settings, clock)
    gateway.reloader.read = read_config
    _warn_of_unsafe_disks(gateway)
    if (available := process.available_memory()) < MemoryPlan.of(settings.limits).total_bytes:
        log.warning(
            "the gateway has less memory than max_memory_bytes, so a flood could have it killed",
            extra={"available_bytes": available},
        )
    # The libraries' objects live as long as the process. A collection that walked them would stall streams.
    gc.collect()
    gc.freeze()
    # A full collection walks every connection too, and finds little, since requests leave no cycles behind.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    log.info("started", extra={"version": __version__, "listen": str(gateway.address)})
    announce(f"listening on {gateway.address}")
    if settings.admin_listen:
        announce(f"administration on {gateway.admin_address}")
    _notify_ready(f"listening on {gateway.address}")

    gateway.supervisor.start("reload_signal", partial(_reload_on_hangup, hangup, gateway.reloader))
    if microseconds := os.environ.get("WATCHDOG_USEC"):
        gateway.supervisor.start("watchdog", partial(_ping_watchdog, int(microseconds) / 1e6, gateway.clock))
    await stop.wait()
    gateway.supervisor.cancel("reload_signal")

    _notify_systemd("STOPPING=1", "STATUS=draining")
    grace = gateway.settings.shutdown_grace
    log.info("draining", extra={"grace_seconds": grace})
    _exit_after(grace + STOP_SECONDS)
    clean = await gateway.stop(grace)
    log.info("stopped", extra={"clean": clean})
    return clean


def _warn_of_unsafe_disks(gateway: Gateway) -> None:
    database, journal = gateway.settings.store.path, gateway.recorder.journal
    for path in database, journal.folder.path if journal else None:
        if path and (danger := danger_of(Path(path))):
            log.warning("records are not safe here: use a local disk", extra={"cause": danger})


async def _ping_watchdog(seconds: float, clock: Clock) -> None:
    """systemd restarts the gateway if these messages stop, as they do when a write to a disk hangs."""
    while True:
        _notify_systemd("WATCHDOG=1")
        await clock.sleep(seconds / PINGS_PER_WATCHDOG)


def _exit_after(seconds: float) -> None:
    """End the process even if a thread or the event loop waits for a hung disk. That is as safe as a kill."""

    def give_up() -> None:
        log.error("the stop has hung, probably on a disk, so the process ends now")
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()


async def _reload_on_hangup(hangup: asyncio.Event, reloader: Reloader) -> None:
    """Any number of signals that arrive during a reload lead to one more reload."""
    while await hangup.wait():
        hangup.clear()
        _notify_systemd(
            "RELOADING=1", f"MONOTONIC_USEC={time.clock_gettime_ns(time.CLOCK_MONOTONIC) // 1000}"
        )
        try:
            pending = ", ".join((await reloader.reload("signal:SIGHUP")).needs_restart)
            status = f"reloaded, but a restart is needed for {pending}" if pending else "reloaded"
        except ApiError as error:
            status = f"reload refused: {error.message}"
        except Exception:  # systemd must still hear that the reload has ended
            log.exception("a reload failed")
            status = "a reload failed: see the log"
        _notify_ready(status)


def _notify_ready(status: str) -> None:
    _notify_systemd("READY=1", "STATUS=" + " ".join(status.split())[:500])


def _notify_systemd(*lines: str) -> None:
    """Send a message as sd_notify(3) does. Outside a systemd unit, do nothing."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.setblocking(False)
            message = "\n".join(lines).encode(errors="replace")
            sender.sendto(message, "\0" + address[1:] if address.startswith("@") else address)
    except OSError as error:
        log.warning("systemd could not be notified", extra={"error": str(error)})
