"""Scans: passes over many records, cut into chunks that fit the byte budget.

Filters, splits, searches and statistics all read their columns this way.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardserve.catalog.snapshot import Snapshot
from shardserve.execution.executor import executor
from shardserve.execution.parallel import ordered_map
from shardserve_client.core.rows import rows_of
from shardserve_client.core.schema import Schema

T = TypeVar("T")
_Numbers = NDArray[np.int64]

_CHUNKS_AT_ONCE = 5
"""More would only wait for the thread that takes their results."""
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 64 << 10, 8 << 20
_MAX_CHUNK_RECORDS, _MAX_CHUNK_CELLS = 1 << 16, 1 << 20
_WINDOWS_AT_ONCE = 64
"""A window reads only a part of its record, so a chunk may have as many as a batch."""
_MAX_SPACING = 64
"""Records further apart than this cost more to look up in the index than to read few at a time."""


class Scannable(Protocol):
    """A table: the records of `snapshots`, numbered on from one to the next."""

    snapshots: Sequence[Snapshot]
    schema: Schema

    def bytes_at_once(self) -> int: ...


class Scan:
    """A pass over some of a table's records that reads so many `columns` of each."""

    def __init__(self, table: Scannable, columns: int = 1) -> None:
        snapshots = set(table.snapshots)
        self._readers = [snapshot.reader for snapshot in table.snapshots]
        sizes = (shard.summary.record_sizes[1] for s in snapshots for shard in s.shards)
        self._largest = max(sizes, default=0) + 1
        # Eight scans at once then leave two thirds of the budget to batches.
        share = int(
            np.clip(executor.settings.stream_memory >> 7, _MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES)
        )
        limit = executor.settings.batch_memory  # Each read is held to it, once parsed.
        self._bytes = min(share, limit // 32, table.bytes_at_once())
        self._safe = max(1, self._bytes // self._largest)
        """So many records fit in a chunk, whichever they are."""
        total = sum(snapshot.reader.size for snapshot in snapshots)
        usual = self._bytes * sum(snapshot.records for snapshot in snapshots) // max(total, 1)
        cells = min(_MAX_CHUNK_CELLS, limit // 256)
        most = max(1, min(_MAX_CHUNK_RECORDS, cells // max(columns, 1)))
        self._length = min(most, usual if usual > 4 * self._safe else self._safe)
        if rows_of(table.schema):  # Their numbers are not records', so `_cut` must not size them.
            self._safe = self._length = min(most, max(self._safe, _WINDOWS_AT_ONCE))

    def chunks(self, count: int, records: Callable[[_Numbers], _Numbers]) -> Iterator[_Numbers]:
        """The records at positions 0 to `count`, in order."""
        for start in range(0, count, self._length):
            executor.checkpoint()
            yield from self._cut(records(np.arange(start, min(start + self._length, count))))

    def map(
        self, work: Callable[[_Numbers], T], count: int, records: Callable[[_Numbers], _Numbers]
    ) -> Iterator[T]:
        """`work` on each chunk, on several threads, with the results in order."""
        at_once = max(2, _CHUNKS_AT_ONCE * self._bytes // max(self._bytes, self._largest, 1))
        size = min(at_once * max(self._bytes, self._largest), count * self._largest)
        executor.reserve(size)
        yield from ordered_map(work, self.chunks(count, records), at_once - 1)
        executor.reserve(-size)

    def _cut(self, records: _Numbers) -> Iterator[_Numbers]:
        if len(records) <= self._safe or (
            len(self._readers) == 1
            and np.ptp(records) < _MAX_SPACING * len(records)
            and self._readers[0].size_of(records) <= self._bytes
        ):
            yield records
        else:
            for half in np.array_split(records, 2):
                yield from self._cut(half)
