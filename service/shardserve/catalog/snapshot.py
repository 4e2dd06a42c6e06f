"""A dataset as it was when indexed. It never changes."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse
from pathlib import Path

from shardserve.formats.columns import Request, Tallies
from shardserve.formats.scanner import Damage
from shardserve.formats.sniff import format_named_by, is_placeholder
from shardserve.storage.cache import Cache, digest
from shardserve.storage.protocol import read_sidecar
from shardserve_client.core.columns import Layout
from shardserve_client.core.schema import Schema, find_feature
from shardserve_client.core.source import Description, describe_place
from shardserve_client.errors import DataError, RequestError
from shardserve_client.specs import Spec, bind

from . import trees
from .collector import paused_collector
from .discovery import Found
from .indexer import Shard
from .key_columns import KeyColumns, KeyedReader
from .key_runs import Run, runs_of
from .label_maps import LabelNames, is_label_map, read_label_names
from .reader import ColumnReader, Reader
from .roster import Roster
from .schema import Contents, StoredKey, infer_schema
from .sidecars import refine

_MAX_SIDECAR_BYTES = 64 << 20


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A dataset's schema, shards and reader."""

    name: str
    fingerprint: str
    roster: str
    schema: Schema
    preset: Mapping[str, Spec]
    keys: Mapping[str, StoredKey]
    tallies: Tallies
    shards: Sequence[Shard]
    reader: Reader
    warnings: Sequence[str]
    skips_damage: bool
    label_names: LabelNames
    key_runs: Sequence[Run]
    is_tree: bool

    @property
    def records(self) -> int:
        return len(self.reader)

    @property
    def description(self) -> Description:
        facts = self.name, self.fingerprint, self.records, self.schema, self.preset
        return Description(*facts, roster=self.roster)

    @cached_property
    def partition_keys(self) -> KeyColumns:
        return KeyColumns(self.key_runs, self.schema)

    @cached_property
    def _damaged(self) -> list[Shard]:
        """Found once, because each request asks, and there may be very many shards."""
        return [shard for shard in self.shards if shard.summary.damage_count]

    @property
    def damage_count(self) -> int:
        return sum(shard.summary.damage_count for shard in self._damaged)

    def damage(self) -> Iterator[tuple[Shard, Damage]]:
        return ((shard, damage) for shard in self._damaged for damage in shard.summary.damage)

    def refusal(self) -> DataError | None:
        """Why batches are not served, if they are not."""
        if (self.skips_damage and self.records) or not (first := next(self.damage(), None)):
            return None
        others = self.damage_count - 1
        more = f" There {'is' if others == 1 else 'are'} {others:,} more." if others else ""
        advice = "With --on-damage skip, the valid records are served."
        advice += f" {trees.WAY_ROUND}" if self.is_tree else ""
        return DataError(
            f"{self.name!r} is damaged: {describe_damage(*first)}.{more} "
            f"{advice if self.records else 'It has no valid record.'}",
            "damaged",
        )

    def columns(
        self, layouts: Sequence[Layout], compact: bool = False
    ) -> ColumnReader | KeyedReader:
        keys = self.partition_keys
        requests = [self._request(layout) for layout in layouts if layout.key not in keys]
        stored = ColumnReader(self.reader, requests, compact, self.tallies)
        return stored if len(requests) == len(layouts) else KeyedReader(keys, layouts, stored)

    def _request(self, layout: Layout) -> Request:
        if layout.key is not None:
            find_feature(self.schema, layout.key)
        if layout.key is not None and layout.key in self.keys:
            return Request(layout, *self.keys[layout.key])
        if layout.type != "bytes":
            raise RequestError(f"A whole record is bytes, and cannot be read as {layout.type}.")
        return Request(layout, None, False)


def describe_damage(shard: Shard, damage: Damage) -> str:
    place = describe_place(shard.file.label, damage.record, damage.offset)
    return f"{place}{' once inflated' if shard.summary.inflated_stamp else ''}: {damage.problem}"


@paused_collector()
def take_snapshot(
    found: Found,
    contents: Contents,
    family: Sequence[Contents],
    preset: Mapping[str, Spec],
    skips_damage: bool,
    repair: Callable[[Shard], None],
    cache: Cache,
) -> Snapshot:
    _refuse_other_formats(contents, skips_damage)
    schema, keys, schema_warnings = infer_schema(contents, family)
    schema, hinted, sidecar_warnings = _refine(found, schema, cache)
    label_names, label_warnings = read_label_names(found.sidecars, schema)
    sidecar_warnings += label_warnings
    key_runs = runs_of(contents.shards, found.sidecars, cache.folder)
    partition_keys = KeyColumns(key_runs, schema)
    schema = Schema(schema.kind, [*schema.values(), *partition_keys.features()], schema.truncated)
    schema_warnings += partition_keys.warnings
    for name, spec in preset.items():
        try:
            bind(name, spec, schema)
        except RequestError as error:
            raise DataError(f"The configured feature {name!r} does not fit: {error}") from None
    shards = contents.shards
    filled = [shard for shard in shards if shard.summary.records]
    return Snapshot(
        name=found.name,
        fingerprint=fingerprint_of(found, filled),
        roster=str(Roster.of(marks_of(filled, with_keys=bool(found.leaves)))),
        schema=schema,
        preset=preset or hinted,
        keys=keys,
        tallies=contents.total().features,
        shards=shards,
        reader=Reader(shards, repair, cache),
        warnings=[*found.warnings, *_identical(filled), *schema_warnings, *sidecar_warnings],
        skips_damage=skips_damage,
        label_names=label_names,
        key_runs=key_runs,
        is_tree=bool(found.leaves),
    )


def fingerprint_of(found: Found, filled: Sequence[Shard]) -> str:
    """That of some of a dataset's shards, which all have records.

    A tree's covers its keys. That of one partition, or of NAME=PATH, was released without them.
    """
    text = "".join(shard.summary.digest for shard in filled)
    partitions = [shard.file.partition for shard in filled] if found.leaves else []
    if len(set(partitions)) > 1:
        text += ascii(partitions)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def marks_of(filled: Sequence[Shard], with_keys: bool) -> list[str]:
    """What a roster knows each shard by. States hold rosters, so this may never change."""
    return [s.summary.digest + (ascii(s.file.partition) if with_keys else "") for s in filled]


def _refuse_other_formats(contents: Contents, skips_damage: bool) -> None:
    """A file of another format is not damage, unless it is a placeholder among real shards."""
    has_records = contents.records > 0
    others = [
        (shard.file.label, name)
        for shard in contents.shards
        for damage in shard.summary.damage[:1]
        if (name := format_named_by(damage.problem))
        and not (has_records and (skips_damage or is_placeholder(name)))
    ]
    if others:
        label, name = others[0]
        more = f" Nor are {len(others) - 1:,} more of the files." if len(others) > 2 else ""
        more = f" Nor is {others[1][0]}." if len(others) == 2 else more
        raise DataError(
            f"{label} is not a TFRecord file: it looks like {name}.{more}", "unsupported_format"
        )


def _refine(
    found: Found, schema: Schema, cache: Cache
) -> tuple[Schema, dict[str, Spec], list[str]]:
    """The sidecars of objects are read from temporary copies, laid out as they are in the store."""
    if all(file.source.local_path for file in found.shards):
        return refine([file.path for file in found.shards], schema)
    with cache.writing(), tempfile.TemporaryDirectory(dir=cache.folder) as scratch:

        def local(path: Path) -> Path:
            return Path(scratch, digest(bytes(path.parent)), path.name)

        for sidecar in filterfalse(is_label_map, found.sidecars):
            if not sidecar.local_path and sidecar.size <= _MAX_SIDECAR_BYTES:
                local(sidecar.path).parent.mkdir(exist_ok=True)
                local(sidecar.path).write_bytes(read_sidecar(sidecar))
        return refine([f.source.local_path or local(f.path) for f in found.shards], schema)


def _identical(shards: Sequence[Shard]) -> list[str]:
    first: dict[str, Shard] = {}
    twins = [(twin, s) for s in shards if (twin := first.setdefault(s.summary.digest, s)) is not s]
    if not twins:
        return []
    one, other = (shard.file.label for shard in twins[0])
    more = f", and {len(twins) - 1:,} more shards repeat another" if len(twins) > 1 else ""
    return [f"{one} and {other} hold identical records{more}."]
