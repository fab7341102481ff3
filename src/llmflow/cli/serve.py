"""The `serve` command."""

import logging
import signal
import sys
from functools import partial

import click

from llmflow.cli.config_file import config_option, load

log = logging.getLogger(__name__)


@click.command()
@config_option
def serve(config: str) -> None:
    """Run the gateway.

    SIGHUP reloads the configuration. SIGINT and SIGTERM stop the gateway, after running requests have had
    `shutdown_grace` to finish.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # an early reload must not end the process
    import uvloop

    from llmflow.logs import log_to_stderr

    loaded = load(config)
    log_to_stderr()
    for warning in loaded.warnings:
        log.warning("%s", warning)

    # The slowest import waits until the file is known to be valid.
    from llmflow.daemon import run_until_stopped

    if not uvloop.run(run_until_stopped(loaded.settings, partial(load, config), click.echo)):
        sys.exit(1)
