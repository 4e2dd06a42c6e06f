"""`shardserve convert KIND`. Each kind's own flags are the fields of its options."""

from typing import Annotated

from typer import Argument, Option, Typer

from shardserve.convert.options import KINDS, Options
from shardserve.settings import available_cores
from shardserve_client.core.arguments import whole_number

from . import spreading, writing
from .groups import with_groups

app = Typer(help="Convert other formats to TFRecord.", no_args_is_help=True, rich_markup_mode=None)


def _convert(
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="Files, folders or globs.")],
    destination: writing.Destination,
    options: Options,
    threads: Annotated[
        int | None, Option(metavar="N", help="Threads that decode files [one a core].")
    ] = None,
    ray: spreading.Ray = None,
) -> None:
    from shardserve.convert.conversion import convert

    with spreading.joined(ray) as cluster, writing.reporting("Converting") as report:
        counts = convert(
            sources,
            options,
            destination.out,
            report,
            sharding=destination.sharding(),
            arrangement=destination.arrangement(),
            threads=whole_number("--threads", available_cores() if threads is None else threads, 1),
            overwrite=destination.overwrite,
            new_reading=spreading.new_reading(cluster, sources),
        )
    writing.say_written(counts, destination.out, report.skipped)


for name, kind in KINDS.items():
    app.command(name, help=kind.__doc__)(with_groups(_convert, options=kind))
