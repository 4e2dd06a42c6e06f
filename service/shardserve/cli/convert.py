"""`shardserve convert KIND` and `shardserve export`: the commands that write records."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from shardserve.catalog.catalog import Catalog
from shardserve.catalog.choosing import cautions, choose_dataset
from shardserve.catalog.discovery import split_source
from shardserve.convert.options import KINDS, Options, parse_list
from shardserve.convert.output import UNSPLIT, Arrangement, parse_splits
from shardserve.convert.reading import Reading
from shardserve.convert.shards import Sharding
from shardserve.convert.sources import expand
from shardserve.execution.executor import executor
from shardserve.pipeline.transforms.chain import Chain
from shardserve.pipeline.transforms.pool import load_transforms
from shardserve.settings import Settings, available_cores, load_settings
from shardserve_client.core.arguments import whole_number
from shardserve_client.errors import RequestError

from . import console, options
from .datasets import converted, ray_cluster, say_problems
from .options import with_groups

app = Typer(help="Convert other formats to TFRecord.", no_args_is_help=True, rich_markup_mode=None)


@dataclass(frozen=True)
class Destination:
    """The flags that say where records are written, and how."""

    out: Annotated[Path, Option(metavar="DIR", help="The folder to make.")]
    split: Annotated[
        str | None, Option(metavar="NAME=FRACTION,...", help="Such as train=0.8,test=0.2.")
    ] = None
    shuffle: Annotated[bool, Option("--shuffle", help="Put the records in a random order.")] = False
    seed: Annotated[int, Option(metavar="N", help="Decides every random choice.")] = 0
    compression: Annotated[
        Literal["none", "gzip", "zlib"], Option(case_sensitive=False, help="Of each whole shard.")
    ] = "none"
    shard_size: Annotated[
        str | None, Option(metavar="BYTES", help="The most in a shard, uncompressed [256MiB].")
    ] = None
    shard_records: Annotated[
        int | None, Option(metavar="N", help="The most records in a shard.")
    ] = None
    shards: Annotated[int | None, Option(metavar="N", help="Make so many, of equal length.")] = None
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the shards that are in --out.")
    ] = False

    def arrangement(self) -> Arrangement:
        return Arrangement(parse_splits(self.split), self.shuffle, self.seed)

    def sharding(self) -> Sharding:
        return Sharding.of(self.compression, self.shard_size, self.shard_records, self.shards)


def _say_written(counts: Mapping[str, int], out: Path, skipped: int = 0) -> None:
    splits = ", ".join(f"{name} {count:,}" for name, count in counts.items())
    detail = "" if list(counts) == [UNSPLIT] else f" ({splits})"
    left = f", and skipped {skipped:,}" if skipped else ""
    console.say(f"Wrote {console.counted(sum(counts.values()), 'record')}{detail} to {out}{left}.")


def _convert(
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="Files, folders or globs.")],
    destination: Destination,
    kind_options: Options,
    threads: Annotated[
        int | None, Option(metavar="N", help="Threads that decode files [one a core].")
    ] = None,
    ray: options.Ray = None,
) -> None:
    from shardserve.convert.conversion import convert

    threads = whole_number("--threads", available_cores() if threads is None else threads, 1)
    executor.configure(Settings.model_construct(threads=threads))
    with ray_cluster(ray) as cluster, console.progress("Converting") as report:
        new_reading: Callable[..., Reading] = Reading
        if cluster:
            from shardserve.cluster.converting import ClusterReading

            cluster.require_visible(expand(sources))
            new_reading = partial(ClusterReading, cluster)
        counts = convert(
            sources,
            kind_options,
            destination.out,
            report,
            sharding=destination.sharding(),
            arrangement=destination.arrangement(),
            threads=threads,
            overwrite=destination.overwrite,
            new_reading=new_reading,
        )
    _say_written(counts, destination.out, report.skipped)


def export(
    path: Annotated[str, Argument(metavar="[NAME=]PATH", help="As `serve` takes it.")],
    destination: Destination,
    indexing: options.Indexing,
    dataset: Annotated[
        str | None, Option(metavar="NAME", help="Which one, if the path holds several.")
    ] = None,
    format: Annotated[
        Literal["tfrecord", "jsonl", "parquet", "npz"], Option(help="What to write.")
    ] = "tfrecord",
    where: Annotated[str | None, Option(metavar="EXPR", help="Keep records that pass.")] = None,
    sample: Annotated[float | None, Option(metavar="FRACTION", help="Keep so many.")] = None,
    among: Annotated[
        str | None, Option(metavar="EXPR", help="Sample only these, and keep all the others.")
    ] = None,
    features: Annotated[str | None, Option(metavar="NAME,...", help="Keep only these.")] = None,
    by: Annotated[
        str | None, Option(metavar="FEATURE", help="Records that agree on it share a split.")
    ] = None,
    apply: Annotated[
        list[str] | None,
        Option(metavar="NAME[=JSON]", help="Write this transform's results. May be repeated."),
    ] = None,
    transforms: options.Transforms = None,
    ray: options.Ray = None,
) -> None:
    """Write a filtered, sampled, split, shuffled, resharded or salvaged copy of a dataset."""
    from shardserve.convert.export import applied, exporting

    filter = exporting.Filter(where, sample, among, by)
    arrangement, sharding = destination.arrangement(), destination.sharding()
    if not apply and (transforms or ray):
        raise RequestError(f"{'--transforms' if transforms else '--ray'} needs --apply.")
    settings = load_settings(paths=[path], transforms=transforms, **vars(indexing))
    settings, chain = settings.model_copy(update={"datasets": {}}), None
    if apply:
        executor.configure(settings)
        applies = list(map(applied.parse_apply, apply))
        chain = Chain(applies, load_transforms(settings.transforms), destination.seed)
    catalog = Catalog(converted(settings))
    name = choose_dataset(catalog, dataset, "--dataset")
    for warning in cautions(catalog, name, dataset):
        console.say(f"Warning: {warning}")
    files = [file for entry in catalog.entries.values() for file in entry.found.shards]
    with catalog:
        console.wait_with_progress(catalog)
        snapshot = catalog.snapshot(name)
        if not snapshot.refusal():
            say_problems(catalog.entry(name))
        with ray_cluster(ray) as cluster, console.progress("Exporting") as report:
            counts = exporting.export(
                snapshot,
                destination.out,
                report,
                filter=filter,
                arrangement=arrangement,
                sharding=sharding,
                features=parse_list(features),
                format=format,
                overwrite=destination.overwrite,
                inputs=[Path(split_source(path)[1]), *(file.path for file in files)],
                chain=chain,
                map_batches=cluster.map if cluster else None,
            )
    _say_written(counts, destination.out, report.skipped)


# Each kind's own flags are the fields of its options.
for name, kind in KINDS.items():
    app.command(name, help=kind.__doc__)(with_groups(_convert, kind_options=kind))
