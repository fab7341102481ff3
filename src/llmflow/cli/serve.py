import logging
import sys
from typing import TYPE_CHECKING

import click

from llmflow.cli.config_file import config_option, load

if TYPE_CHECKING:
    from llmflow.config.settings import Settings

log = logging.getLogger(__name__)


@click.command()
@config_option
def serve(config: str) -> None:
    """Run the gateway until SIGINT or SIGTERM."""
    import uvloop

    from llmflow.logs import log_to_stderr

    loaded = load(config)
    log_to_stderr()
    for warning in loaded.warnings:
        log.warning("%s", warning)
    if not uvloop.run(_serve(loaded.settings)):
        sys.exit(1)


async def _serve(settings: "Settings") -> bool:
    from llmflow import __version__
    from llmflow.app import Gateway
    from llmflow.cli import process
    from llmflow.clock import Clock

    stop = process.stop_signal()
    process.raise_file_limit()
    process.shorten_thread_turns()
    gateway = await Gateway.start(settings, Clock())
    process.exempt_start_up_from_collection()
    log.info("started", extra={"version": __version__, "listen": str(gateway.address)})
    click.echo(f"listening on {gateway.address}")
    await stop.wait()
    log.info("draining", extra={"grace_seconds": settings.shutdown_grace})
    clean = await gateway.stop(settings.shutdown_grace)
    log.info("stopped", extra={"clean": clean})
    return clean
