"""Values as they are stored, valid or not: those of one record, or whole columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardserve.catalog.schema import StoredKey
from shardserve.catalog.snapshot import Snapshot
from shardserve.execution.executor import executor
from shardserve.formats import example, messages
from shardserve.pipeline.scan import Scan
from shardserve.pipeline.views.selection import Numbers, Selection
from shardserve.pipeline.views.tables import StoredTable
from shardserve_client.core.columns import Array, Column, Layout, offsets_of
from shardserve_client.core.schema import Feature, ValueType, find_feature
from shardserve_client.errors import DataError, NotFoundError, RequestError

from .joining import joined

T = TypeVar("T")

_FeatureList = messages.define("FeatureList", feature=(1, "bytes"))


def stored_features(record: bytes) -> dict[StoredKey, Sequence[bytes]]:
    return {(entry.key, entry.is_list): entry.parts for entry in example.outline(record).entries}


class Steps(Sequence[example.Values]):
    """A feature's steps, each parsed when it is asked for. A plain feature has one."""

    def __init__(self, key: StoredKey, parts: Sequence[bytes]) -> None:
        self._plain = None if key[1] else example.read_feature(parts)
        self._list = _FeatureList()
        for part in parts if key[1] else ():
            self._list.MergeFrom(messages.parse(_FeatureList, part))

    def __len__(self) -> int:
        return 1 if self._plain else len(self._list.feature)

    def __getitem__(self, step: int) -> example.Values:  # type: ignore[override]
        executor.checkpoint()
        return (
            [self._plain][step] if self._plain else example.read_feature([self._list.feature[step]])
        )


def bytes_value(
    snapshot: Snapshot, index: int, name: str, step: int, item: int, joins: bool = False
) -> bytes:
    find_feature(snapshot.schema, name)
    record = snapshot.reader.record(index)
    steps: Sequence[example.Values] = [example.Values("bytes", [record])][step : step + 1]
    if name in snapshot.partition_keys:
        items: list[Any] = snapshot.partition_keys.value(name, index)
        steps = [example.Values(snapshot.schema[name].type, items)][step : step + 1]
    elif key := snapshot.keys.get(name):
        try:
            parts = stored_features(record).get(key)
            stored = [] if parts is None else Steps(key, parts)
            steps = [stored[step]] if step < len(stored) else []
        except example.MalformedError:
            place = snapshot.reader.place(index)
            raise DataError(f"{place}: {name!r} is not a valid Feature.", "bad_feature") from None
    if joins and steps:
        steps = [joined(snapshot.schema[name], steps[0]) or steps[0]]
    if not steps or item >= len(steps[0].items):
        raise NotFoundError(
            f"In record {index}, {name!r} has no item {item} at step {step}.", "unknown_value"
        )
    if steps[0].type != "bytes":
        raise RequestError(
            f"{name!r} is {steps[0].type}, not bytes: ask for the record with whole=true."
        )
    return bytes(steps[0].items[item])


class StoredColumn(NamedTuple):
    """One feature of a chunk of records."""

    column: Column
    left_out: Mapping[int, Sequence[example.Values] | bytes] = {}
    """By row: steps that are not of the feature's usual type, or bytes that are no Feature."""

    @property
    def mistyped(self) -> int:
        return sum(not isinstance(found, bytes) for found in self.left_out.values())

    @property
    def counts(self) -> Array:
        """Values in each record; for a feature list, in each step."""
        assert self.column.counts is not None
        return self.column.counts

    def row_ends(self) -> Array:
        """For each record, how many values there are up to its end."""
        offsets, steps = offsets_of(self.counts), self.column.steps
        return offsets[1:] if steps is None else offsets[offsets_of(steps)[1:]]


def scan_columns(
    snapshot: Snapshot,
    features: Sequence[Feature],
    work: Callable[[list[StoredColumn]], T],
    among: Selection,
) -> Iterator[tuple[int, T]]:
    """Each chunk's length, and what `work` makes of its columns on another thread, in order."""
    return Scan(StoredTable(snapshot), len(features)).map(
        lambda chunk: (len(chunk), work(read_columns(snapshot, features, chunk))),
        among.count,
        among.records,
    )


def read_columns(
    snapshot: Snapshot, features: Sequence[Feature], indices: Numbers
) -> list[StoredColumn]:
    """Their columns, whatever they hold. Only a feature stored wrongly is read in Python."""
    if not features:
        return []
    layouts = [Layout(f.name, f.type or "bytes", keep_steps=f.feature_list) for f in features]
    try:
        return [StoredColumn(column) for column in snapshot.columns(layouts).read(indices)]
    except DataError as error:
        if error.code != "bad_feature":
            raise
    if half := len(features) // 2:
        halves = features[:half], features[half:]
        return [stored for some in halves for stored in read_columns(snapshot, some, indices)]
    return [_read_leniently(snapshot, features[0], indices)]


def _read_leniently(snapshot: Snapshot, feature: Feature, indices: Numbers) -> StoredColumn:
    key, type = snapshot.keys[feature.name], feature.type or "bytes"
    rows = []
    left_out: dict[int, Sequence[example.Values] | bytes] = {}
    for row, index in enumerate(indices.tolist()):
        executor.checkpoint()
        record, parts = snapshot.reader.record(index), None
        try:
            parts = stored_features(record).get(key)
            steps = [] if parts is None else list(Steps(key, parts))
        except example.MalformedError:
            steps, left_out[row] = [], b"".join(parts or [record])
        if any(len(step.items) and step.type != type for step in steps):
            steps, left_out[row] = [], steps
        rows.append(steps if steps or feature.feature_list else [example.NO_VALUES])
    return StoredColumn(column_of(rows, type, feature.feature_list), left_out)


def column_of(rows: Sequence[Sequence[example.Values]], type: ValueType, is_list: bool) -> Column:
    """The column of rows of steps. Unless it is a feature list, each row has one."""
    steps = [step for row in rows for step in row]
    values = [value for step in steps for value in step.items]
    if type == "bytes":
        sizes = np.array([len(value) for value in values], np.int64)
        column = Column(np.frombuffer(b"".join(values), np.uint8), sizes)
    else:
        column = Column(np.array(values, type))
    return column._replace(
        counts=np.array([len(step.items) for step in steps], np.int64),
        steps=np.array([len(row) for row in rows], np.int64) if is_list else None,
    )
