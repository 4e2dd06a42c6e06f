"""Commands that look at shards, with no server."""

from collections.abc import Callable
from typing import Annotated

from rich.filesize import decimal
from typer import Option

from shardserve.api.models import DatasetInfo, SchemaInfo
from shardserve.catalog import portable
from shardserve.catalog.catalog import Catalog
from shardserve.catalog.snapshot import describe_damage
from shardserve_client import display
from shardserve_client.specs import choose_specs

from . import console, options, spreading
from .cache import cache
from .head import head
from .loading import indexed_catalog, indexed_on
from .reporting import conclude, print_title, snapshots_of
from .stats import stats


def _command(
    force: bool = False, fails_on_damage: bool = True
) -> Callable[[Callable[[Catalog, bool], None]], Callable[..., None]]:
    """Make a command that indexes its paths, reports, and exits with 1 if a dataset is unfit."""

    def decorate(report: Callable[[Catalog, bool], None]) -> Callable[..., None]:
        def command(
            paths: options.Paths = None,
            as_json: options.AsJson = False,
            config: options.Config = None,
            cache_dir: options.CacheDir = None,
            cache_size: options.CacheSize = None,
            on_damage: options.OnDamage = None,
            threads: options.Threads = None,
        ) -> None:
            catalog = indexed_catalog(
                config,
                force,
                paths=paths,
                cache_dir=cache_dir,
                cache_size=cache_size,
                on_damage="fail" if force else on_damage,
                threads=threads,
            )
            report(catalog, as_json)
            conclude(catalog, fails_on_damage)

        command.__name__, command.__doc__ = report.__name__, report.__doc__
        return command

    return decorate


def _list(catalog: Catalog, as_json: bool) -> None:
    datasets = [DatasetInfo.of(entry, listed_damage=None) for entry in catalog.entries.values()]
    if as_json:
        skipped = [vars(file) for file in catalog.skipped]
        console.print_json({"datasets": [d.model_dump() for d in datasets], "skipped": skipped})
        return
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
    ]
    console.print_table(("dataset", "records", "shards", "size", "kind", "status"), rows)
    console.say_skipped(catalog)


@_command(fails_on_damage=False)
def ls(catalog: Catalog, as_json: bool) -> None:
    """List the datasets that `serve` would offer, and the files that it would skip."""
    _list(catalog, as_json)


def index(
    paths: options.Paths = None,
    as_json: options.AsJson = False,
    config: options.Config = None,
    cache_dir: options.CacheDir = None,
    cache_size: options.CacheSize = None,
    on_damage: options.OnDamage = None,
    threads: options.Threads = None,
    publish: Annotated[
        bool, Option("--publish", help="Also write them beside the data, for other machines.")
    ] = False,
    ray: spreading.Ray = None,
) -> None:
    """Index shards into the cache, so that a server is ready as soon as it starts."""
    flags = {"cache_dir": cache_dir, "cache_size": cache_size, "on_damage": on_damage}
    with spreading.joined(ray) as cluster:
        catalog = indexed_on(cluster, config, False, paths=paths, threads=threads, **flags)
    _list(catalog, as_json)
    console.say(f"The indexes are in {catalog.cache.folder}.")
    if publish:
        written = portable.publish(s for snapshot in snapshots_of(catalog) for s in snapshot.shards)
        console.say(f"Published the index of {console.counted(written, 'new or changed shard')}.")
    conclude(catalog, True)


@_command()
def count(catalog: Catalog, as_json: bool) -> None:
    """Count records: one number for one dataset, or a line for each."""
    counts = {snapshot.name: snapshot.records for snapshot in snapshots_of(catalog)}
    if as_json:
        datasets = [{"name": name, "records": records} for name, records in counts.items()]
        console.print_json({"datasets": datasets, "total": sum(counts.values())})
        return
    for name, records in counts.items():
        print(records if len(catalog.entries) == 1 else f"{records}\t{name}")


@_command(fails_on_damage=False)
def schema(catalog: Catalog, as_json: bool) -> None:
    """Show each feature's type, lengths and presence, and the spec that reads it."""
    snapshots = snapshots_of(catalog)
    if as_json:
        console.print_json({"datasets": [SchemaInfo.of(s).model_dump() for s in snapshots]})
        return
    for place, snapshot in enumerate(snapshots):
        print_title(snapshot, snapshot.schema.kind, is_first=not place)
        specs = choose_specs(list(snapshot.schema), snapshot.schema, snapshot.preset)
        console.print_table(
            (*display.HEADINGS, "spec"),
            [(*display.describe(f), specs[name]) for name, f in snapshot.schema.items()],
        )


@_command(force=True)
def verify(catalog: Catalog, as_json: bool) -> None:
    """Read every shard through, whatever is cached, and list all damage."""
    _list(catalog, as_json)
    for snapshot in [] if as_json else snapshots_of(catalog):
        for damage in snapshot.damage():
            print(describe_damage(*damage))


COMMANDS = (ls, index, count, schema, head, stats, verify, cache)
