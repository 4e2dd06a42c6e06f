"""What commands do with their datasets: convert and index them, and report their problems."""

import contextlib
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import typer

from shardserve.catalog.catalog import Catalog, Entry
from shardserve.catalog.choosing import left_out
from shardserve.catalog.discovery import Found
from shardserve.catalog.files import LeftOut
from shardserve.catalog.naming import printable
from shardserve.catalog.snapshot import Snapshot, describe_damage
from shardserve.convert.direct import with_sources_converted
from shardserve.formats import sidecar
from shardserve.settings import Settings, load_settings

from . import console, options
from .console import counted, say

if TYPE_CHECKING:
    from shardserve.cluster.tasks import Cluster

_SHOWN = 10


def ray_cluster(address: str | None) -> "contextlib.AbstractContextManager[Cluster | None]":
    """The cluster of `--ray`. Ray is imported only when the flag is given."""
    if address is None:
        return contextlib.nullcontext()
    from shardserve.cluster.tasks import connect

    return connect(address)


def converted(settings: Settings) -> Settings:
    """With whatever is not TFRecord replaced by a copy in the cache that is."""
    return with_sources_converted(settings, lambda: console.progress("Converting"))


def indexed_catalog(
    sources: options.Sources, cluster: "Cluster | None" = None, force: bool = False
) -> Catalog:
    """With `force`, shards are read through whatever is cached, and nothing is converted."""
    settings = load_settings(**vars(sources))
    catalog = Catalog(settings if force else converted(settings), force)
    if cluster:
        from shardserve.cluster.indexing import index_shards

        with console.progress("Indexing on Ray") as report:
            index_shards(cluster, catalog, report.set_share)
    with catalog:
        console.wait_with_progress(catalog)
    return catalog


def unlisted_leaves(catalog: Catalog) -> set[str]:
    """The leaves of trees that have too many to print, but for the first few that are unfit."""
    unlisted = set()
    for tree in _large_trees(catalog):
        names = [leaf.name for leaf in tree.leaves]
        unfit = [name for name in names if catalog.entries[name].trouble]
        unlisted |= set(names) - set(unfit[:_SHOWN])
    return unlisted


def say_unlisted_leaves(catalog: Catalog) -> None:
    for tree in _large_trees(catalog):
        say(
            f"{tree.name} has {len(tree.leaves):,} partitions, which are datasets too, such as "
            f"{tree.leaves[0].name}; `shardserve ls --json` lists them."
        )


def _large_trees(catalog: Catalog) -> list[Found]:
    return [entry.found for entry in catalog.entries.values() if entry.found.leaves[_SHOWN:]]


def snapshots_of(catalog: Catalog, is_whole: bool = True) -> list[Snapshot]:
    """Unless `is_whole`, a large tree stands for its leaves."""
    unlisted = () if is_whole else unlisted_leaves(catalog)
    outcomes = (entry.outcome for name, entry in catalog.entries.items() if name not in unlisted)
    return [outcome for outcome in outcomes if isinstance(outcome, Snapshot)]


def print_title(snapshot: Snapshot, note: str, is_first: bool) -> None:
    if not is_first:
        print()
    print(printable(f"{snapshot.name}: {counted(snapshot.records, 'record')}, {note}"))


def conclude(
    catalog: Catalog, fails_on_damage: bool = False, has_listed_damage: bool = False
) -> None:
    """Say what is wrong with each dataset, and exit with 1 if one is unfit."""
    say_left_out(catalog)
    unlisted = unlisted_leaves(catalog)
    for entry in catalog.entries.values():
        if entry.name not in unlisted:
            say_problems(entry, has_listed_damage)
    unfit = {"failed", "damaged"} if fails_on_damage else {"failed"}
    if any(entry.status in unfit for entry in catalog.entries.values()):
        raise typer.Exit(1)


def say_skipped(catalog: Catalog) -> None:
    """What discovery did that its datasets do not show."""
    say_harmless_skips(catalog)
    say_left_out(catalog)
    say_unlisted_leaves(catalog)
    _say_renamed(catalog)


def say_left_out(catalog: Catalog) -> None:
    for warning in left_out(catalog):
        say(f"Warning: {warning}")


def _say_renamed(catalog: Catalog) -> None:
    scopes = [patterns for _, patterns in catalog.settings.all_tokens() if patterns]
    unlisted = unlisted_leaves(catalog)
    for found in (entry.found for entry in catalog.entries.values()):
        for name in () if found.name in unlisted else found.former_names:
            say(f"{found.name} is also served under its former name, {name}.")
        if any(
            fnmatchcase(found.name, pattern) and not found.is_in_scope(patterns)
            for patterns in scopes
            for pattern in patterns
        ):
            former = f"its former name, {' and '.join(found.formerly_in)}"
            say(
                f"Warning: a token's pattern matches {found.name} but not "
                f"{'all its leaves' if found.leaves else former}. "
                f"To grant it, list {found.name} itself."
            )


def say_harmless_skips(catalog: Catalog) -> None:
    """Our own sidecar is no shard, but it is read."""
    files = [
        skipped
        for skipped in catalog.skipped
        if not isinstance(skipped, LeftOut) and not skipped.file.endswith(sidecar.NAME)
    ]
    for skipped in files[:_SHOWN]:
        say(f"Skipped {skipped.file}: {skipped.reason}.")
    if len(files) > _SHOWN:
        say(f"Skipped {len(files) - _SHOWN:,} more; `shardserve ls --json` lists them.")


def say_problems(entry: Entry, has_listed_damage: bool = False) -> None:
    """A dataset's failure, or its warnings and damage."""
    snapshot = entry.outcome
    if not isinstance(snapshot, Snapshot):
        say(f"Error: {entry.name}: {snapshot}")
        return
    for warning in snapshot.warnings:
        say(f"Warning: {entry.name}: {warning}")
    places = counted(snapshot.damage_count, "place")
    if has_listed_damage and snapshot.damage_count:
        say(f"Error: {entry.name} is damaged in {places}; --on-damage skip serves the rest.")
    elif refusal := snapshot.refusal():
        say(f"Error: {refusal}")
    elif snapshot.damage_count:
        for damage in list(snapshot.damage())[:_SHOWN]:
            say(f"Dropped from {entry.name}: {describe_damage(*damage)}.")
        lost = sum(shard.summary.damaged_bytes for shard in snapshot.shards)
        say(f"Warning: {entry.name}: dropped {counted(lost, 'byte')} in {places}.")
