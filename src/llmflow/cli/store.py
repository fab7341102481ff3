from pathlib import Path

import click

from llmflow.cli.config_file import load
from llmflow.errors import OperatorError


@click.group()
def store() -> None:
    """Look after the database."""


@store.command()
@click.option("--from", "source", required=True, metavar="FILE", help="A configuration with a sqlite store.")
@click.option("--to", "target", required=True, metavar="FILE", help="One with an empty postgres store.")
def copy(source: str, target: str) -> None:
    """Move a site from SQLite to PostgreSQL. Stop its gateway first."""
    from llmflow.store.copy import copy_store

    old, new = load(source).settings.store, load(target).settings.store
    if old.kind != "sqlite" or old.path is None:
        raise OperatorError(f'--from needs a store of kind "sqlite", and {source} has "{old.kind}"')
    if new.kind != "postgres" or new.dsn is None:
        raise OperatorError(f'--to needs a store of kind "postgres", and {target} has "{new.kind}"')
    copied = copy_store(Path(old.path), new.dsn, lambda table: click.echo(f"copying {table}", err=True))
    for table, rows in copied.rows.items():
        click.echo(f"{rows:>12}  {table}")
    click.echo(f"ok: {sum(copied.rows.values())} rows copied and counted")
    if copied.source_changed:
        click.echo(
            "warning: the source was written to meanwhile, and the copy lacks those changes; "
            "stop its gateway and copy again, into an empty database",
            err=True,
        )
