"""`shardserve convert KIND`. Each kind's own flags are the fields of its options."""

import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from shardserve.convert.options import KINDS, Options
from shardserve.convert.output import Arrangement, parse_splits
from shardserve.convert.shards import Sharding
from shardserve.settings import available_cores
from shardserve_client.arguments import whole_number

from . import spreading, writing

app = Typer(help="Convert other formats to TFRecord.", no_args_is_help=True, rich_markup_mode=None)


def _convert(
    options: Options,
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="Files, folders or globs.")],
    out: writing.Out,
    split: writing.Split = None,
    shuffle: writing.Shuffle = False,
    seed: writing.Seed = 0,
    compression: writing.Compression = "none",
    shard_size: writing.ShardSize = None,
    shard_records: writing.ShardRecords = None,
    shards: writing.Shards = None,
    overwrite: writing.Overwrite = False,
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
            Path(out),
            report,
            sharding=Sharding.of(compression, shard_size, shard_records, shards),
            arrangement=Arrangement(parse_splits(split), shuffle, seed),
            threads=whole_number("--threads", available_cores() if threads is None else threads, 1),
            overwrite=overwrite,
            new_reading=spreading.new_reading(cluster, sources),
        )
    writing.say_written(counts, out, report.skipped)


def _command(kind: type[Options]) -> Callable[..., None]:
    fields = dataclasses.fields(kind)

    def command(**flags: Any) -> None:
        _convert(kind(**{field.name: flags.pop(field.name) for field in fields}), **flags)

    _, sources, out, *shared = inspect.signature(_convert).parameters.values()
    own = [
        out.replace(
            name=field.name,
            default=field.default,
            annotation=Annotated[field.type, Option(**field.metadata)],
        )
        for field in sorted(fields, key=lambda field: field.name)
    ]
    command.__signature__ = inspect.Signature([sources, out, *own, *shared])  # type: ignore[attr-defined]
    command.__annotations__ = {}
    return command


for name, kind in KINDS.items():
    app.command(name, help=kind.__doc__)(_command(kind))
