"""Reading records by number: a batch at a time in C, or one at a time in Python."""

import contextlib
import os
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardserve import native
from shardserve.execution.executor import executor
from shardserve.execution.memory import claim, require_within_limit
from shardserve.formats.columns import ColumnSizes, Request, Tallies, parse_columns
from shardserve.formats.framing import ENTRY, ENTRY_DTYPE, FRAMING_SIZE, HEADER_SIZE, checksum
from shardserve.native import Status
from shardserve.storage.cache import Cache
from shardserve.storage.download import Extent, downloaded
from shardserve.storage.fetcher import Fetcher, Spans
from shardserve.storage.preload import Preloader
from shardserve_client.core.columns import Column
from shardserve_client.core.source import describe_place
from shardserve_client.core.wire import Piece
from shardserve_client.errors import (
    DataError,
    RecordIndexError,
    RowError,
    UnavailableError,
)

from .index import OFFSET_MASK, masks_of
from .indexer import Shard

_NEIGHBOURHOOD = 4096
"""Index entries that are worth reading together."""
_RUN_BYTES = 32 << 20
_SMALL_BATCH_BYTES = 4 << 20
"""A batch that cannot take more is not worth measuring."""
_ROW_BYTES = 24
"""What the kernel needs for each row while it reads."""
_MISFITS = {Status.MALFORMED, Status.WRONG_KIND, Status.WRONG_COUNT, Status.NO_RECORD}

T = TypeVar("T")


class Place(NamedTuple):
    """Where a record is stored. In a compressed shard, offsets count inflated bytes."""

    shard: Shard
    record: int
    offset: int
    length: int
    checksum: int

    @property
    def extent(self) -> Extent:
        start = self.offset + HEADER_SIZE
        return self.shard.data.name, start, start + self.length

    def holds(self, record: bytes) -> bool:
        return len(record) == self.length and checksum(record) == self.checksum

    def __str__(self) -> str:
        return describe_place(self.shard.file.label, self.record, self.offset)


class ShardSizes(NamedTuple):
    """A number for each shard."""

    records: NDArray[np.int64]
    in_cache: NDArray[np.int64]
    """The bytes that it takes once fetched; none for a local file."""
    is_compressed: NDArray[np.bool_]


class Reader:
    """A dataset's records, by number. Each is checked against the index as it is read.

    `repair` is given a shard whose cached files have gone bad, and makes them anew or raises.
    """

    def __init__(
        self, shards: Sequence[Shard], repair: Callable[[Shard], None], cache: Cache
    ) -> None:
        self._shards = shards
        self.repair = repair
        self._starts = [0, *accumulate(shard.summary.records for shard in shards)]
        self.last_read = time.monotonic()
        self.fetcher = Fetcher((shard.data for shard in shards if shard.summary.records), cache)
        self.handle = self._open() if native.enabled else None

    def _open(self) -> "native.kernels.Handle":
        files = [
            (bytes(s.data.path), os.fsencode(s.slot.index_name), s.summary.records)
            for s in self._shards
        ]
        return native.kernels.open_shards(tuple(files), _max_maps())

    def __len__(self) -> int:
        return self._starts[-1]

    @cached_property
    def size(self) -> int:
        """The bytes of all shards, once inflated."""
        return sum(shard.size for shard in self._shards)

    @cached_property
    def shard_sizes(self) -> ShardSizes:
        data = [shard.data for shard in self._shards]
        return ShardSizes(
            np.diff(self._starts).astype(np.int64),
            np.array([0 if one.file.local_path else one.size for one in data], np.int64),
            np.array([one.compression != "none" for one in data], bool),
        )

    def expect_whole(self, shards: NDArray[np.bool_]) -> None:
        """Note that a view reads only those shards, which fit in the cache."""
        self.fetcher.expect_whole(self._shards[at].data for at in np.flatnonzero(shards).tolist())

    @cached_property
    def largest_record(self) -> int:
        return max((shard.summary.record_sizes[1] for shard in self._shards), default=0)

    def fetch(self, indices: NDArray[np.int64]) -> bool:
        """Bring those records into the cache, and say whether any was missing."""
        if parts := self.downloaded(indices):
            indices = indices[[part is None for part in parts]]
        return self.fetcher.fetch(self._spans(indices))

    def extents(self, indices: NDArray[np.int64]) -> list[Extent]:
        """Where each of those records lies, without its framing."""
        indices = np.ascontiguousarray(indices, np.int64)
        found = np.empty((len(indices), 3), np.int64)
        if (handle := self.handle) and native.kernels.locate(handle, indices, found):
            shards = self._shards
            return [(shards[which].data.name, start, stop) for which, start, stop in found.tolist()]
        return [self.place(index).extent for index in indices.tolist()]

    def downloaded(self, indices: NDArray[np.int64]) -> tuple[memoryview | None, ...]:
        """Each record, if it has been downloaded for this batch. Empty if nothing has."""
        parts = downloaded()
        return tuple(map(parts.get, self.extents(indices))) if parts and self.fetcher.size else ()

    def fetch_ahead(self, indices: NDArray[np.int64], is_awaited: bool) -> None:
        """The same for records that will be read soon. Numbers out of range are ignored."""
        self.fetcher.fetch_ahead(list(self._spans(indices)), is_awaited)

    def preloader(self) -> Preloader:
        return Preloader([shard.data for shard in self._shards], self._starts)

    def size_of(self, indices: NDArray[np.int64]) -> int:
        """The bytes of those records, framing included."""
        if (handle := self.handle) and (size := native.kernels.stored_size(handle, indices)):
            return size
        for index in indices[(indices < 0) | (indices >= len(self))][:1].tolist():
            raise self._no_record(index)
        spans = (
            self._repairing(partial(_spans_of, shard, numbers), shard, shard.file.label)
            for shard, numbers in self._by_shard(indices)
        )
        return sum(int((stops - starts).sum()) for _, starts, stops in spans)

    def _spans(self, indices: NDArray[np.int64]) -> Iterator[Spans]:
        """A corrupt index is passed over. Reading meets it, and has it rebuilt."""
        for shard, numbers in self._by_shard(indices):
            if spans := _spans_of(shard, numbers):
                yield spans

    def _by_shard(self, indices: NDArray[np.int64]) -> Iterator[tuple[Shard, NDArray[np.int64]]]:
        """The records of each shard, sorted and numbered within it."""
        ordered = np.sort(indices)
        edges = np.searchsorted(ordered, self._starts)
        for which in np.flatnonzero(np.diff(edges)).tolist():
            yield (
                self._shards[which],
                ordered[edges[which] : edges[which + 1]] - self._starts[which],
            )

    def place(self, index: int) -> Place:
        if not 0 <= index < len(self):
            raise self._no_record(index)
        which = bisect_right(self._starts, index) - 1
        shard, number = self._shards[which], index - self._starts[which]
        where = f"{shard.file.label}, record {number}"
        offset, length, expected = self._repairing(lambda: _entry(shard, number), shard, where)
        dropped = sum(damage.offset < offset for damage in shard.summary.damage)
        return Place(shard, number + dropped, offset, length, expected)

    def record(self, index: int) -> bytes:
        place = self.place(index)
        if (record := self._valid_record(index, place)) is not None:
            return record
        return self._repairing(
            lambda: self._valid_record(index, self.place(index)), place.shard, place
        )

    def remap(self, stale: object) -> None:
        """Files that have been made anew are not those that the `stale` handle mapped."""
        if self.handle is stale:
            self.handle = self._open()

    def _valid_record(self, index: int, place: Place) -> bytes | None:
        data, start = place.shard.data, place.offset + HEADER_SIZE
        if (parts := downloaded()) and place.holds(record := bytes(parts.get(place.extent, b""))):
            return record
        for _ in range(2):  # A disk or a network mount may get it right the second time.
            if place.holds(record := _read_at(data.path, start, place.length)):
                return record
            self.fetch(np.array([index]))
        record = self.fetcher.read_past_cache(data, start, start + place.length)
        return record if place.holds(record) else None

    def _no_record(self, index: int) -> RecordIndexError:
        return RecordIndexError(f"There is no record {index}: the dataset has {len(self):,}.")

    def _repairing(self, read: Callable[[], T | None], shard: Shard, where: object) -> T:
        """If the shard is as it was, the cache is at fault."""
        if (found := read()) is not None:
            return found
        try:
            changed = shard.file.source.current().stamp != shard.slot.stamp
        except OSError as error:
            message = f"{where}: the file cannot be read ({error.strerror})."
            raise DataError(message, "changed") from None
        if changed:
            raise DataError(f"{where}: the file has changed since it was indexed.", "changed")
        self.repair(shard)
        if (found := read()) is not None:
            return found
        raise UnavailableError(
            f"{where}: the record does not match its index, which is being rebuilt.", "reindexing"
        )


class Fault(NamedTuple):
    """Why the kernel could not read a batch, and at which row."""

    status: Status
    row: int


class ColumnReader:
    """A reader of the same columns of any records. With `compact`, integers may come narrowed."""

    def __init__(
        self,
        reader: Reader,
        requests: Sequence[Request],
        compact: bool = False,
        tallies: Tallies | None = None,
    ) -> None:
        self._reader, self._requests, self._compact = reader, requests, compact
        self._sizes = ColumnSizes(requests, tallies or {}, reader.largest_record)
        self._small_bytes = min(_SMALL_BATCH_BYTES, executor.settings.batch_memory // 8)
        require_within_limit(self._sizes.most(1, 0), 1)
        if reader.handle is not None:
            self._compiled = native.kernels.compile_requests(
                tuple(r.for_kernel() for r in requests)
            )

    def read(self, indices: NDArray[np.int64]) -> list[Column]:
        """The columns of those records. Their memory is claimed first."""
        reader, rows = self._reader, len(indices)
        indices = np.ascontiguousarray(indices, np.int64)
        reader.last_read = time.monotonic()
        if (size := rows * self._sizes.most_in_a_row) > self._small_bytes:
            size = self._sizes.most(rows, reader.size_of(indices))
        claim(size + rows * _ROW_BYTES)
        if reader.handle is None:
            if not downloaded():  # Otherwise the rest were found in the cache.
                reader.fetch(indices)
            return self.read_with_protobuf(indices)
        result = self.read_natively(indices)  # Before any fetch, so cached data costs no more.
        if isinstance(result, Fault) and result.status is Status.MISSING:
            reader.fetch(indices)
            result = self.read_natively(indices)
        return self._recover(indices, result) if isinstance(result, Fault) else result

    __call__ = read

    def most_frames(self, rows: int) -> int:
        """How many batches of that size `read_frames` may be given: none without the kernel."""
        settings = executor.settings
        room = min(_RUN_BYTES, settings.stream_memory // 16, settings.batch_memory // 8)
        return room // self._frame_bytes(rows) if self._reader.handle is not None else 0

    def read_frames(
        self, indices: NDArray[np.int64], names: tuple[bytes, ...], metadata: tuple[bytes, ...]
    ) -> tuple[list[Piece], int]:
        """Equal batches as frames, and how many: the kernel stops at a fault, for `read`."""
        reader = self._reader
        assert reader.handle is not None
        reader.last_read = time.monotonic()
        executor.reserve(len(metadata) * self._frame_bytes(len(indices) // len(metadata)))
        return native.kernels.read_frames(
            reader.handle, self._compiled, indices, self._compact, names, metadata
        )

    def _frame_bytes(self, rows: int) -> int:
        return (
            rows * (int(self._sizes.most_in_a_row) + _ROW_BYTES) + 512 * len(self._requests) + 512
        )

    def read_natively(self, indices: NDArray[np.int64]) -> list[Column] | Fault:
        assert self._reader.handle is not None
        arguments = self._reader.handle, self._compiled, indices, self._compact, np.frombuffer
        if in_memory := self._reader.downloaded(indices):
            result = native.kernels.read_batch(*arguments, in_memory)
        else:
            result = native.kernels.read_batch(*arguments)
        if isinstance(result, tuple):
            return Fault(Status(result[0]), result[1])
        return list(map(Column._make, result))

    def read_with_protobuf(self, indices: NDArray[np.int64]) -> list[Column]:
        reader, numbers = self._reader, indices.tolist()
        try:
            return parse_columns(map(reader.record, numbers), self._requests)
        except RowError as error:
            place = reader.place(numbers[error.row])
            raise DataError(f"{place}: {error.problem}.", "bad_feature") from None

    def _recover(self, indices: NDArray[np.int64], fault: Fault) -> list[Column]:
        """Python's reader words each error, and repairs the cached files that it finds corrupt."""
        reader, handle = self._reader, self._reader.handle
        if fault.status in _MISFITS or not reader.fetch(indices):  # Or it had been evicted.
            self.read_with_protobuf(indices[fault.row : fault.row + 1])
            reader.remap(handle)
        if not isinstance(result := self.read_natively(indices), Fault):
            return result
        columns = self.read_with_protobuf(indices)  # Several shards are at fault.
        reader.remap(reader.handle)
        return columns


def _entry(shard: Shard, number: int) -> tuple[int, int, int] | None:
    data = _read_at(shard.slot.index, number * ENTRY.size, ENTRY.size)
    if len(data) < ENTRY.size:
        return None
    offset, length, expected = ENTRY.unpack(data)
    offset ^= (number + 1) * OFFSET_MASK % 2**64
    return (offset, length, expected) if offset + FRAMING_SIZE + length <= shard.size else None


def _spans_of(shard: Shard, numbers: NDArray[np.int64]) -> Spans | None:
    """Where a shard's records lie, given in order; None if its index is corrupt."""
    parts = []
    for near in np.split(numbers, np.flatnonzero(np.diff(numbers // _NEIGHBOURHOOD)) + 1):
        first, count = int(near[0]), int(near[-1] - near[0]) + 1
        data = _read_at(shard.slot.index, first * ENTRY.size, count * ENTRY.size)
        if len(data) < count * ENTRY.size:
            return None
        parts.append(np.frombuffer(data, ENTRY_DTYPE)[near - first])
    entries, size = np.concatenate(parts), shard.size
    starts = np.minimum(entries["offset"] ^ masks_of(numbers), size).astype(np.int64)
    stops = starts + entries["length"] + FRAMING_SIZE
    return (shard.data, starts, stops) if stops.max() <= size else None


def _read_at(path: Path, offset: int, size: int) -> bytes:
    """What can be read of the range, which may be nothing."""
    try:
        with path.open("rb") as file:
            if offset + size > os.fstat(file.fileno()).st_size:
                return b""
            file.seek(offset)
            return file.read(size)
    except OSError:
        return b""


@lru_cache
def _max_maps() -> int:
    """Three quarters of what the kernel allows a process: the allocator needs some too."""
    limit = 65_530
    with contextlib.suppress(OSError, ValueError):
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    return limit * 3 // 4
