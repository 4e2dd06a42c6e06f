"""Saying what is wrong with a catalog's files and datasets."""

from fnmatch import fnmatchcase

from shardserve.catalog.catalog import Catalog, Entry
from shardserve.catalog.choosing import left_out
from shardserve.catalog.files import LeftOut
from shardserve.catalog.snapshot import Snapshot, describe_damage
from shardserve.formats import sidecar

from .console import counted, say

_SHOWN = 10


def say_skipped(catalog: Catalog) -> None:
    """What discovery did that its datasets do not show."""
    say_harmless_skips(catalog)
    say_left_out(catalog)
    _say_renamed(catalog)


def say_left_out(catalog: Catalog) -> None:
    for warning in left_out(catalog):
        say(f"Warning: {warning}")


def _say_renamed(catalog: Catalog) -> None:
    scopes = [patterns for _, patterns in catalog.settings.all_tokens() if patterns]
    for found in (entry.found for entry in catalog.entries.values()):
        for name in found.former_names:
            say(f"{found.name} is also served under its former name, {name}.")
        if any(
            fnmatchcase(found.name, pattern) and not found.is_in_scope(patterns)
            for patterns in scopes
            for pattern in patterns
        ):
            say(
                f"Warning: a token's pattern matches {found.name} but not its former name, "
                f"{' and '.join(found.formerly_in)}. To grant it, list {found.name} itself."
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
