"""Reading whole columns of a snapshot, a run of records at a time, whatever they hold."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardserve.catalog.snapshot import Snapshot
from shardserve.execution.parallel import ordered_map
from shardserve.formats import example
from shardserve.pipeline.views.selection import Everything, Selection
from shardserve_client.core.columns import Array, Column, Layout, offsets_of
from shardserve_client.core.schema import Feature
from shardserve_client.errors import DataError

from .stored import read_steps, stored_features

T = TypeVar("T")
Indices = NDArray[np.int64]

_MAX_THREADS = 4
"""Each holds a run of records, and more would only wait for the one that takes their results."""
_RUN_BYTES = 16 << 20
_RUN_RECORDS = 1 << 16
_RUN_CELLS = 4 << 20


class Stored(NamedTuple):
    """One feature of a run of records."""

    column: Column
    mistyped: int = 0
    """Records whose values are not of the feature's usual type, and are left out."""

    @property
    def counts(self) -> Array:
        """Values in each record; for a feature list, in each step."""
        assert self.column.counts is not None
        return self.column.counts

    def row_ends(self) -> Array:
        """For each record, how many values there are up to its end."""
        offsets, steps = offsets_of(self.counts), self.column.steps
        return offsets[1:] if steps is None else offsets[offsets_of(steps)[1:]]


class Runs:
    """Cuts records, in stored order, into runs that fit in memory however their sizes vary."""

    def __init__(self, snapshot: Snapshot, features: int = 1) -> None:
        self._reader = snapshot.reader
        self._longest = max(1, min(_RUN_RECORDS, _RUN_CELLS // max(features, 1)))
        self._largest = max((s.summary.record_sizes[1] for s in snapshot.shards), default=0)
        self._starts, records, size = {}, 0, 0
        for shard in snapshot.shards:
            self._starts[id(shard)] = size
            if shard.summary.records:
                records += shard.summary.records
                size = self._end(records - 1)

    def of(self, chosen: Selection) -> Iterator[Indices]:
        start, length = 0, self._longest
        while start < chosen.count:
            indices = chosen.records(np.arange(start, min(start + length, chosen.count)))
            while len(indices) > 1 and self._most_bytes(indices) > _RUN_BYTES:
                indices = indices[: len(indices) // 2]
            yield indices
            start, length = start + len(indices), min(2 * len(indices), self._longest)

    def _most_bytes(self, indices: Indices) -> int:
        after_first = self._end(int(indices[-1])) - self._end(int(indices[0]))
        return min(after_first, len(indices) * self._largest)

    def _end(self, index: int) -> int:
        """Where a record would end if the shards were one file."""
        place = self._reader.place(index)
        return self._starts[id(place.shard)] + place.offset + place.length


def scan(
    snapshot: Snapshot,
    features: Sequence[Feature],
    digest: Callable[[list[Stored]], T],
    among: Selection | None = None,
) -> Iterator[tuple[int, T]]:
    """Each run's length, and what `digest` makes of it on another thread, in stored order."""

    def work(indices: Indices) -> tuple[int, T]:
        return len(indices), digest(read_run(snapshot, features, indices))

    runs = Runs(snapshot, len(features)).of(among or Everything(snapshot.records))
    return ordered_map(work, runs, _MAX_THREADS)


def read_run(snapshot: Snapshot, features: Sequence[Feature], indices: Indices) -> list[Stored]:
    """Only a feature that some record stores wrongly is read the slow way."""
    if not features:
        return []
    layouts = [Layout(f.name, f.type or "bytes", keep_steps=f.feature_list) for f in features]
    try:
        return [Stored(column) for column in snapshot.columns(layouts).read(indices)]
    except DataError as error:
        if error.code != "bad_feature":
            raise
    if half := len(features) // 2:
        halves = features[:half], features[half:]
        return [stored for some in halves for stored in read_run(snapshot, some, indices)]
    return [_read_leniently(snapshot, features[0], indices)]


def _read_leniently(snapshot: Snapshot, feature: Feature, indices: Indices) -> Stored:
    key, type = snapshot.keys[feature.name], feature.type or "bytes"
    values: list[Any] = []
    counts: list[int] = []
    step_counts, mistyped = [], 0
    for index in indices.tolist():
        try:
            parts = stored_features(snapshot.reader.record(index)).get(key)
            steps = [] if parts is None else read_steps(key, parts)
        except example.MalformedError:
            steps = []
        if any(len(step.items) and step.type != type for step in steps):
            steps, mistyped = [], mistyped + 1
        if not steps and not feature.feature_list:
            steps = [example.NO_VALUES]
        step_counts.append(len(steps))
        for step in steps:
            counts.append(len(step.items))
            values.extend(step.items)
    if type == "bytes":
        sizes = np.array([len(value) for value in values], np.int64)
        column = Column(np.frombuffer(b"".join(values), np.uint8), sizes)
    else:
        column = Column(np.array(values, type))
    column = column._replace(
        counts=np.array(counts, np.int64),
        steps=np.array(step_counts, np.int64) if feature.feature_list else None,
    )
    return Stored(column, mistyped)
