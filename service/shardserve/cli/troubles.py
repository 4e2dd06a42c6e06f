"""Saying what is wrong with a catalog's files and datasets."""

from shardserve.catalog.catalog import Catalog, Entry
from shardserve.catalog.snapshot import Snapshot, describe_damage
from shardserve.formats import sidecar

from .console import counted, say

_SHOWN = 10


def say_skipped(catalog: Catalog) -> None:
    """Our own sidecar is no shard, but it is read."""
    files = [skipped for skipped in catalog.skipped if not skipped.file.endswith(sidecar.NAME)]
    for skipped in files[:_SHOWN]:
        say(f"Skipped {skipped.file}: {skipped.reason}.")
    if len(files) > _SHOWN:
        say(f"Skipped {len(files) - _SHOWN:,} more; `shardserve ls --json` lists them.")


def say_troubles(entry: Entry, has_listed_damage: bool = False) -> None:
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
