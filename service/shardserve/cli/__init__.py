"""The `shardserve` command."""

import sys
from typing import Annotated

import typer

from shardserve import __version__, native
from shardserve_client.errors import ShardserveError

from . import cache, convert, demo, head, inspect, serve, stats
from .console import say
from .options import with_groups

app = typer.Typer(
    help="Serve TFRecord shards as shuffled NumPy batches, without TensorFlow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(serve.serve, demo.demo, inspect.ls, inspect.index, inspect.count, inspect.schema),
    *(head.head, stats.stats, inspect.verify, cache.cache, convert.export),
):
    app.command()(with_groups(command))
app.add_typer(convert.app, name="convert")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"shardserve {__version__}, parser: {native.describe()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and stop.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="shardserve")
    except ShardserveError as error:
        say(f"Error: {error}")
        sys.exit(1)
