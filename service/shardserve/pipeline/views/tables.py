"""Tables: numbered records whose columns can be read, under the names that a view gives them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from shardserve.catalog.snapshot import Snapshot
from shardserve.storage.download import RangeRequest
from shardserve_client.core.columns import Column, Layout, offsets_of
from shardserve_client.core.reshaping import rename_features
from shardserve_client.core.schema import Feature, Schema
from shardserve_client.errors import MismatchError, RequestError, unknown_name
from shardserve_client.specs import Spec

from .feature_column import is_single
from .ops import Pin, Unit, key_of
from .selection import Numbers, Selection

Read = Callable[[Numbers], list[Column]]
Classes = Mapping[str, Mapping[str, int]]
"""For each feature, the numbers of some classes by name."""

_keys: WeakKeyDictionary[Snapshot, str] = WeakKeyDictionary()


class Origins(NamedTuple):
    """Where some rows of a table come from."""

    records: Numbers
    """Numbered on through the table's snapshots."""
    sources: Numbers
    steps: Numbers | None = None
    record_steps: Numbers | None = None
    """For windows and chunks: where each lies in its record, and that record's length."""


class Table:
    """The records of `snapshots`, numbered on from one to the next; or their windows or chunks."""

    key: str
    """Equal for tables that read alike."""
    schema: Schema
    preset: Mapping[str, Spec]
    classes: Classes
    """Those that the request has pinned. They outrank the schema's."""
    snapshots: Sequence[Snapshot]
    starts: Numbers = np.zeros(1, np.int64)
    """The first record of each source, if the table is that of a mix."""

    def reader(self, layouts: Sequence[Layout], compact: bool = False) -> Read:
        raise NotImplementedError

    def requests(self, rows: Numbers, layouts: Sequence[Layout]) -> list[RangeRequest]:
        """What stores must be asked for, for a reader of those layouts to read those rows."""
        raise NotImplementedError

    def records_behind(self, count: int) -> int:
        """The most stored records that so many rows may be read from, over the epochs."""
        return count

    def shards_behind(self, rows: Selection) -> NDArray[np.bool_]:
        """For each shard of each snapshot, whether those rows may be read from it."""
        counts = [snapshot.reader.shard_sizes.records for snapshot in self.snapshots]
        return rows.touches(offsets_of(np.concatenate(counts)))

    def origins(self, rows: Numbers) -> Origins:
        return Origins(rows, np.searchsorted(self.starts, rows, "right") - 1)

    def segments(self, rows: Numbers) -> tuple[Numbers, Numbers]:
        """For chunks: the numbers by which their segments are read, and which row each is in."""
        raise NotImplementedError

    def stored_names(self, name: str) -> list[str]:
        """What a feature is called in each of the snapshots."""
        return [name]

    @cached_property
    def records(self) -> int:
        return sum(snapshot.records for snapshot in self.snapshots)

    def is_key(self, name: str | None) -> bool:
        """Whether any of the snapshots has the feature as a partition key."""
        if name is None or name not in self.schema:
            return False
        pairs = zip(self.snapshots, self.stored_names(name), strict=True)
        return any(stored in snapshot.partition_keys for snapshot, stored in pairs)

    def bytes_at_once(self) -> int:
        """The most that the storage lets one thread of a scan read in one call."""
        # Chunks must fit a small cache, or the threads would evict one another's ranges.
        fetchers = (snapshot.reader.fetcher for snapshot in self.snapshots)
        return min([64 << 20, *(fetcher.bytes_at_once() for fetcher in fetchers)])


class StoredTable(Table):
    """The table of one snapshot."""

    def __init__(self, snapshot: Snapshot, pins: Mapping[str, Pin] | None = None) -> None:
        snapshot = _pinned(snapshot, pins or {})
        self.classes = {name: pin.classes for name, pin in (pins or {}).items() if pin.classes}
        self.schema, self.preset, self.snapshots = snapshot.schema, snapshot.preset, [snapshot]
        if snapshot not in _keys:
            # Sibling splits and sidecars shape the schema, and with it what an expression means.
            _keys[snapshot] = key_of(snapshot.fingerprint, list(self.schema.values()))
        moved = [
            (name, label, number)
            for name, classes in self.classes.items()
            for label, number in classes.items()
            if (self.schema[name].class_names or [])[number : number + 1] != [label] or number < 0
        ]
        self.key = key_of(_keys[snapshot], moved) if moved else _keys[snapshot]

    def reader(self, layouts: Sequence[Layout], compact: bool = False) -> Read:
        return self.snapshots[0].columns(layouts, compact)

    def requests(self, rows: Numbers, layouts: Sequence[Layout]) -> list[RangeRequest]:
        reader = self.snapshots[0].reader
        if not reader.fetcher.size or (layouts and all(self.is_key(one.key) for one in layouts)):
            return []
        return reader.fetcher.requests(reader.extents(rows))


class RenamedTable(Table):
    """A table with features renamed or dropped."""

    def __init__(self, table: Table, names: Mapping[str, str | None]) -> None:
        self._table = table
        self._old_names = {new: old for old, new in names.items() if old in table.schema}
        self.key = key_of(table.key, dict(names))
        self.schema, self.preset = rename_features(table.schema, table.preset, names)
        renamed = ((names.get(name, name), classes) for name, classes in table.classes.items())
        self.classes = {name: classes for name, classes in renamed if name is not None}
        self.snapshots, self.starts = table.snapshots, table.starts
        self.records = table.records

    def origins(self, rows: Numbers) -> Origins:
        return self._table.origins(rows)

    def segments(self, rows: Numbers) -> tuple[Numbers, Numbers]:
        return self._table.segments(rows)

    def stored_names(self, name: str) -> list[str]:
        return self._table.stored_names(self._old_names.get(name, name))

    def reader(self, layouts: Sequence[Layout], compact: bool = False) -> Read:
        return self._table.reader([self._as_stored(layout) for layout in layouts], compact)

    def requests(self, rows: Numbers, layouts: Sequence[Layout]) -> list[RangeRequest]:
        return self._table.requests(rows, [self._as_stored(layout) for layout in layouts])

    def records_behind(self, count: int) -> int:
        return self._table.records_behind(count)

    def shards_behind(self, rows: Selection) -> NDArray[np.bool_]:
        return self._table.shards_behind(rows)

    def _as_stored(self, layout: Layout) -> Layout:
        if layout.key is None:
            return layout
        if layout.key not in self.schema:
            raise RequestError(unknown_name("feature", layout.key, self.schema), "unknown_feature")
        return replace(layout, key=self._old_names.get(layout.key, layout.key))


def _pinned(snapshot: Snapshot, pins: Mapping[str, Pin]) -> Snapshot:
    """The snapshot as the pins describe it; itself if they hold, so that filters are shared."""
    schema, changed, keys = snapshot.schema, {}, {}
    for name, pin in pins.items():
        feature = schema.get(name)
        if pin.partition not in (None, feature and feature.partition):
            raise MismatchError(
                f"In {snapshot.name!r}, the key {name!r} does not have the values that it had: its "
                "folders have been renamed. Open the dataset again."
            )
        if pin.absent and not (feature and feature.present):
            if not feature or (feature.type, feature.feature_list) != (pin.type, pin.feature_list):
                keys[name] = (name.encode(errors="backslashreplace"), pin.feature_list)
                feature = _absent(name, pin)
        elif not feature or feature.feature_list != pin.feature_list or pin.absent:
            raise MismatchError(
                f"In {snapshot.name!r}, {name!r} does not name the feature that it did: the "
                "features of a sibling split have changed. Open the dataset again."
            )
        if pin.stored_dtype not in (None, feature.stored_dtype):
            feature = replace(feature, stored_dtype=pin.stored_dtype)
        if (feature := measured_in(feature, pin.unit)) is not schema.get(name):
            changed[name] = feature
    if not changed:
        return snapshot
    schema = Schema(schema.kind, {**schema, **changed}.values(), schema.truncated)
    return replace(snapshot, schema=schema, keys={**snapshot.keys, **keys})


def measured_in(feature: Feature, unit: Unit | None) -> Feature:
    """The feature, such that its length is in that unit."""
    if unit in (None, "steps") or feature.feature_list or is_single(feature) == (unit == "bytes"):
        return feature
    return replace(feature, min_length=0, max_length=1 if unit == "bytes" else 2)


def _absent(name: str, pin: Pin) -> Feature:
    return Feature(
        name=name,
        type=pin.type,
        feature_list=pin.feature_list,
        present=0,
        optional=True,
        min_length=0,
        max_length=0,
    )
