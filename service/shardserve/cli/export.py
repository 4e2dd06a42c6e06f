"""`shardserve export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from shardserve.catalog.catalog import Catalog
from shardserve.catalog.choosing import cautions, choose_dataset
from shardserve.catalog.discovery import split_source
from shardserve.convert import arguments
from shardserve.settings import load_settings

from . import console, options, writing
from .loading import converted
from .troubles import say_troubles


def export(
    path: Annotated[str, Argument(metavar="[NAME=]PATH", help="As `serve` takes it.")],
    destination: writing.Destination,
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
) -> None:
    """Write a filtered, sampled, split, shuffled, resharded or salvaged copy of a dataset."""
    from shardserve.convert.export import exporting
    from shardserve.convert.export.choice import Choice

    choice = Choice(where, sample, among, by)
    arrangement, sharding = destination.arrangement(), destination.sharding()
    settings = load_settings(paths=[path], **vars(indexing)).model_copy(update={"datasets": {}})
    catalog = Catalog(converted(settings))
    name = choose_dataset(catalog, dataset, "--dataset")
    for warning in cautions(catalog, name, dataset):
        console.say(f"Warning: {warning}")
    files = [file for entry in catalog.entries.values() for file in entry.found.shards]
    with catalog:
        console.wait_with_progress(catalog)
        snapshot = catalog.snapshot(name)
        if not snapshot.refusal():
            say_troubles(catalog.entry(name))
        with writing.reporting("Exporting") as report:
            counts = exporting.export(
                snapshot,
                destination.out,
                report,
                choice=choice,
                arrangement=arrangement,
                sharding=sharding,
                features=arguments.names(features),
                format=format,
                overwrite=destination.overwrite,
                inputs=[Path(split_source(path)[1]), *(file.path for file in files)],
            )
    writing.say_written(counts, destination.out)
