import click

from llmflow import __version__


@click.command()
def version() -> None:
    """Print the version."""
    click.echo(f"v{__version__}")
