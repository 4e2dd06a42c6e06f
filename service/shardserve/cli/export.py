"""`shardserve export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from shardserve.catalog.catalog import Catalog
from shardserve.catalog.discovery import split_source
from shardserve.convert import arguments
from shardserve.convert.output import Arrangement, parse_splits
from shardserve.convert.shards import Sharding
from shardserve.settings import load_settings
from shardserve_client.errors import RequestError

from . import console, options, writing
from .loading import converted


def export(
    path: Annotated[str, Argument(metavar="[NAME=]PATH", help="As `serve` takes it.")],
    out: writing.Out,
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
    split: writing.Split = None,
    by: Annotated[
        str | None, Option(metavar="FEATURE", help="Records that agree on it share a split.")
    ] = None,
    shuffle: writing.Shuffle = False,
    seed: writing.Seed = 0,
    compression: writing.Compression = "none",
    shard_size: writing.ShardSize = None,
    shard_records: writing.ShardRecords = None,
    shards: writing.Shards = None,
    overwrite: writing.Overwrite = False,
    on_damage: options.OnDamage = None,
    cache_dir: options.CacheDir = None,
    cache_size: options.CacheSize = None,
    threads: options.Threads = None,
) -> None:
    """Write a filtered, sampled, split, shuffled, resharded or salvaged copy of a dataset."""
    from shardserve.convert.export import exporting
    from shardserve.convert.export.choice import Choice

    choice = Choice(where, sample, among, by)
    arrangement = Arrangement(parse_splits(split), shuffle, seed)
    sharding = Sharding.of(compression, shard_size, shard_records, shards)
    settings = load_settings(
        paths=[path],
        on_damage=on_damage,
        cache_dir=cache_dir,
        cache_size=cache_size,
        threads=threads,
    ).model_copy(update={"datasets": {}})
    catalog = Catalog(converted(settings))
    name = _choose(catalog, dataset)
    files = [file for entry in catalog.entries.values() for file in entry.found.shards]
    with catalog:
        console.wait_with_progress(catalog)
        snapshot = catalog.snapshot(name)
        if not snapshot.refusal():
            console.say_troubles(catalog.entry(name))
        with writing.reporting("Exporting") as report:
            counts = exporting.export(
                snapshot,
                out,
                report,
                choice=choice,
                arrangement=arrangement,
                sharding=sharding,
                features=arguments.names(features),
                format=format,
                overwrite=overwrite,
                inputs=[Path(split_source(path)[1]), *(file.path for file in files)],
            )
    writing.say_written(counts, out)


def _choose(catalog: Catalog, name: str | None) -> str:
    matches = [found for found in catalog.entries if name is None or found.endswith(f".{name}")]
    if name is not None and (name in catalog.entries or not matches):
        return catalog.entry(name).name
    if len(matches) > 1:
        raise RequestError(
            f"The path holds several datasets: {', '.join(matches)}. Choose one with --dataset, "
            "or join them all as NAME=PATH."
        )
    return matches[0]
