"""The `calibrate` command."""

from typing import Any

import click

from llmflow.cli.config_file import config_option, load
from llmflow.cli.options import count_option, option, repeatable_option
from llmflow.errors import OperatorError

MIN_OUTPUT_TOKENS = 16  # a shorter request ends between two readings of the gauges
MAX_CONCURRENCY = 16_384  # each request is a connection


@click.command()
@config_option
@option("--pool", metavar="NAME", help="Measure this pool. It is required if there are several.")
@count_option(
    "--prompt-tokens",
    1,
    None,
    help="Give each request a prompt of N tokens.  [default: 1024, or 256 for embeddings]",
)
@count_option(
    "--output-tokens", MIN_OUTPUT_TOKENS, None, default=256, help="Have each request generate N tokens."
)
@repeatable_option(
    "--gpus",
    metavar="[UPSTREAM=]N",
    help="Measure the costs too, given that each engine, or the named one, has N GPUs. You may repeat it.",
)
@count_option(
    "--max-concurrency", 1, MAX_CONCURRENCY, default=1024, help="Send an engine at most N sequences at once."
)
@count_option("--max-seconds", 1, 86_400, default=900, help="Give up after N seconds.")
@option("--allow-busy", is_flag=True, help="Load the engines even if they are serving other requests.")
@option("--json", "json_wanted", is_flag=True, help="Print JSON in place of HCL.")
def calibrate(config: str, pool: str | None, gpus: tuple[str, ...], json_wanted: bool, **limits: Any) -> None:
    """Measure a pool's capacity, seat_tokens and costs.

    The command loads the pool's engines directly, at a very low priority, and prints the settings to paste
    into the configuration. The engines should be idle. No gateway needs to run.
    """
    import uvloop

    from llmflow import process
    from llmflow.clock import Clock
    from llmflow.tasks import unless_stopped
    from llmflow.tools.calibrate import plan, results
    from llmflow.tools.calibrate.measurement import calibrate as measure
    from llmflow.tools.registered_engines import with_registered_engines

    settings = with_registered_engines(load(config).settings)
    name = plan.choose_pool(settings, pool)
    targets = plan.find_targets(settings, name, gpus)
    options = plan.CalibrationOptions(**limits)

    async def main() -> results.Calibration | None:
        stop = process.stop_signal()
        work = measure(name, targets, options, Clock(), lambda line: click.echo(line, err=True))
        return await unless_stopped(work, stop)

    process.raise_file_limit()
    if (calibration := uvloop.run(main())) is None:
        raise OperatorError("interrupted; every request is closed")
    click.echo(results.as_json(calibration) if json_wanted else results.as_hcl(calibration))
