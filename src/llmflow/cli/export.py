import os
import sys

import click

from llmflow.cli.config_file import config_option, load
from llmflow.errors import OperatorError, Refusal


@click.command()
@config_option
@click.option("--from", "start", required=True, metavar="TIME", help="YYYY-MM-DD (UTC) or RFC 3339.")
@click.option("--to", "end", required=True, metavar="TIME", help="Likewise; not included in the report.")
@click.option(
    "--group-by",
    default="team,pool",
    show_default=True,
    metavar="LIST",
    help="Any of org, team, project, key, model, pool and tag.",
)
@click.option(
    "--format",
    "format_name",
    default="csv",
    show_default=True,
    metavar="NAME",
    help="csv, parsable2 or json.",
)
def export(config: str, start: str, end: str, group_by: str, format_name: str) -> None:
    """Print the requests, tokens and GPU-hours of a period."""
    import asyncio

    from llmflow.accounting.formats import format_named
    from llmflow.accounting.report import Query, Report, spend_report
    from llmflow.clock import Clock
    from llmflow.store.errors import StoreUnavailable
    from llmflow.store.store import Store

    async def read(query: Query) -> Report:
        settings = load(config).settings.store
        if settings.kind == "memory":
            click.echo("warning: the memory store keeps no records, so the report is empty", err=True)
        store = await Store.open(settings, Clock(), read_only=True)
        try:
            return await spend_report(store, query)
        finally:
            await store.close()

    try:
        query, render = Query.parse(start, end, group_by), format_named(format_name).render
        _print(render(asyncio.run(read(query))))
    except (Refusal, StoreUnavailable) as error:
        raise OperatorError(str(error)) from None


def _print(report: bytes) -> None:
    try:
        sys.stdout.buffer.write(report)
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has all it wants
            sys.exit(1)
        raise OperatorError(f"cannot write the report: {error.strerror}") from None
