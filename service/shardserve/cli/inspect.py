"""Commands that look at shards, with no server."""

from dataclasses import replace
from typing import Annotated

from rich.filesize import decimal
from typer import Option

from shardserve.api.routes.datasets import DatasetInfo, SchemaInfo
from shardserve.catalog import published
from shardserve.catalog.catalog import Catalog
from shardserve.catalog.snapshot import Snapshot, describe_damage
from shardserve_client.core.schema import HEADINGS, feature_cells
from shardserve_client.specs import choose_specs

from . import console, options
from .datasets import (
    conclude,
    indexed_catalog,
    print_title,
    ray_cluster,
    say_harmless_skips,
    say_unlisted_leaves,
    snapshots_of,
    unlisted_leaves,
)


def _list(catalog: Catalog, as_json: bool) -> None:
    datasets = [DatasetInfo.of(entry, listed_damage=None) for entry in catalog.entries.values()]
    if as_json:
        skipped = [vars(file) for file in catalog.skipped]
        console.print_json({"datasets": [d.model_dump() for d in datasets], "skipped": skipped})
        return
    unlisted = unlisted_leaves(catalog)
    rows = [
        (
            d.name,
            "" if d.records is None else d.records,
            d.shards,
            decimal(d.bytes),
            d.kind or "",
            d.status,
        )
        for d in datasets
        if d.name not in unlisted
    ]
    console.print_table(("dataset", "records", "shards", "size", "kind", "status"), rows)
    say_unlisted_leaves(catalog)
    say_harmless_skips(catalog)


def _without_trees(catalog: Catalog) -> list[Snapshot]:
    """A tree's shards are those of its leaves."""
    return [s for s in snapshots_of(catalog) if not catalog.entries[s.name].found.leaves]


def ls(sources: options.Sources, as_json: options.AsJson = False) -> None:
    """List the datasets that `serve` would offer, and the files that it would skip."""
    catalog = indexed_catalog(sources)
    _list(catalog, as_json)
    conclude(catalog)


def index(
    sources: options.Sources,
    as_json: options.AsJson = False,
    publish: Annotated[
        bool, Option("--publish", help="Also write them beside the data, for other machines.")
    ] = False,
    ray: options.Ray = None,
) -> None:
    """Index shards into the cache, so that a server is ready as soon as it starts."""
    with ray_cluster(ray) as cluster:
        catalog = indexed_catalog(sources, cluster)
    _list(catalog, as_json)
    console.say(f"The indexes are in {catalog.cache.folder}.")
    if publish:
        written = published.publish(s for one in _without_trees(catalog) for s in one.shards)
        console.say(f"Published the index of {console.counted(written, 'new or changed shard')}.")
    conclude(catalog, fails_on_damage=True)


def count(sources: options.Sources, as_json: options.AsJson = False) -> None:
    """Count records: one number for one dataset, or a line for each."""
    catalog = indexed_catalog(sources)
    counts = {snapshot.name: snapshot.records for snapshot in snapshots_of(catalog)}
    is_alone = sum(not entry.found.leaves for entry in catalog.entries.values()) == 1
    if as_json:
        datasets = [{"name": name, "records": records} for name, records in counts.items()]
        total = sum(n for name, n in counts.items() if not catalog.entries[name].found.leaves)
        console.print_json({"datasets": datasets, "total": total})
    elif is_alone:
        for records in set(counts.values()):  # A tree of one partition has the same.
            print(records)
    else:
        for name, records in counts.items():
            if leaves := catalog.entries[name].found.leaves:  # Scripts add up the lines.
                among = console.counted(len(leaves), "partition")
                console.say(f"{name}: {console.counted(records, 'record')} in {among}")
            else:
                print(f"{records}\t{name}")
    conclude(catalog, fails_on_damage=True)


def schema(sources: options.Sources, as_json: options.AsJson = False) -> None:
    """Show each feature's type, lengths and presence, and the spec that reads it."""
    catalog = indexed_catalog(sources)
    snapshots = snapshots_of(catalog, is_whole=as_json)
    if as_json:
        console.print_json({"datasets": [SchemaInfo.of(s).model_dump() for s in snapshots]})
    else:
        for place, snapshot in enumerate(snapshots):
            print_title(snapshot, snapshot.schema.kind, is_first=not place)
            specs = choose_specs(list(snapshot.schema), snapshot.schema, snapshot.preset)
            console.print_table(
                (*HEADINGS, "spec"),
                [(*feature_cells(f), specs[name]) for name, f in snapshot.schema.items()],
            )
    conclude(catalog)


def verify(sources: options.Sources, as_json: options.AsJson = False) -> None:
    """Read every shard through, whatever is cached, and list all damage."""
    catalog = indexed_catalog(replace(sources, on_damage="fail"), force=True)
    _list(catalog, as_json)
    for snapshot in [] if as_json else _without_trees(catalog):
        for damage in snapshot.damage():
            print(describe_damage(*damage))
    conclude(catalog, fails_on_damage=True, has_listed_damage=True)
