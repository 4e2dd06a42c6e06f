"""Reading records by number: a batch at a time in C, or one at a time in Python."""

import contextlib
import os
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate, pairwise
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
from shardserve.storage.cache import Cache, stamp_of
from shardserve_client.core.columns import Column
from shardserve_client.core.source import describe_place
from shardserve_client.errors import (
    DataError,
    RecordIndexError,
    RowError,
    UnavailableError,
)

from .fetcher import Fetcher
from .indexer import Shard
from .seals import seal_of, seals_of

MAX_BATCH_BYTES = 2 << 30

_NEIGHBOURHOOD = 4096
"""Index entries that are worth reading together."""
_RUN_GAP = 4
"""Records so near each other, as a filter leaves them, count as one run."""
_MIN_RUN = 8
_ADVICE_BYTES = 128 << 10
"""Linux cuts advice to the device's read-ahead, which may be this little."""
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

    def holds(self, record: bytes) -> bool:
        return len(record) == self.length and checksum(record) == self.checksum

    def __str__(self) -> str:
        return describe_place(self.shard.file.label, self.record, self.offset)


class Reader:
    """Every read is checked against the index, so a shard that has changed is never served.

    `repair` is given a shard whose cached files have gone bad, and makes them anew or raises.
    """

    def __init__(
        self, shards: Sequence[Shard], repair: Callable[[Shard], None], cache: Cache
    ) -> None:
        self._shards = shards
        self.repair = repair
        self._starts = [0, *accumulate(shard.summary.records for shard in shards)]
        self.last_read = time.monotonic()
        is_remote = any(shard.file.remote for shard in shards)
        self.fetcher = Fetcher(shards, self._starts, cache) if is_remote else None
        self.handle = self._open() if native.enabled else None

    def _open(self) -> "native.kernels.Handle":
        files = [(bytes(s.data), bytes(s.slot.index), s.summary.records) for s in self._shards]
        return native.kernels.open_shards(tuple(files), _max_maps())

    def __len__(self) -> int:
        return self._starts[-1]

    @cached_property
    def size(self) -> int:
        """The bytes of all shards, once inflated."""
        return sum(shard.size for shard in self._shards)

    @cached_property
    def largest_record(self) -> int:
        return max((shard.summary.record_sizes[1] for shard in self._shards), default=0)

    def fetch(self, indices: NDArray[np.int64]) -> bool:
        """Bring those records into the cache, and say whether any was missing."""
        return bool(self.fetcher and self.fetcher.fetch(indices))

    def size_of(self, indices: NDArray[np.int64]) -> int:
        """The bytes of those records, framing included."""
        if (handle := self.handle) and (size := native.kernels.stored_size(handle, indices)):
            return size
        for index in indices[(indices < 0) | (indices >= len(self))][:1].tolist():
            raise self._no_record(index)
        ordered = np.sort(indices)
        groups = self._groups(ordered, np.diff(ordered // _NEIGHBOURHOOD) > 0)
        return sum(
            self._mending(partial(_stored_size, shard, numbers), shard, shard.file.label)
            for shard, numbers in groups
        )

    def read_ahead(self, ordered: NDArray[np.int64]) -> None:
        """Have the disk start on the runs among these records. Faults are left to the reading."""
        if not hasattr(os, "posix_fadvise"):
            return
        for shard, numbers in self._groups(ordered, np.diff(ordered) > _RUN_GAP, _MIN_RUN):
            first, last = (_entry(shard, int(number)) for number in numbers[[0, -1]])
            if first and last:
                _advise(shard.data, first[0], last[0] + FRAMING_SIZE + last[1])

    def _groups(
        self, ordered: NDArray[np.int64], breaks: NDArray[np.bool_], least: int = 1
    ) -> Iterator[tuple[Shard, NDArray[np.int64]]]:
        """Cut the records at `breaks` and between shards, and number each group in its shard."""
        shards = np.searchsorted(self._starts, ordered, "right") - 1
        cuts = np.flatnonzero(breaks | (np.diff(shards) > 0)) + 1
        for start, end in pairwise([0, *cuts.tolist(), len(ordered)]):
            if end - start >= least:
                which = shards[start]
                yield self._shards[which], ordered[start:end] - self._starts[which]

    def place(self, index: int) -> Place:
        if not 0 <= index < len(self):
            raise self._no_record(index)
        which = bisect_right(self._starts, index) - 1
        shard, number = self._shards[which], index - self._starts[which]
        where = f"{shard.file.label}, record {number}"
        offset, length, expected = self._mending(lambda: _entry(shard, number), shard, where)
        dropped = sum(damage.offset < offset for damage in shard.summary.damage)
        return Place(shard, number + dropped, offset, length, expected)

    def record(self, index: int) -> bytes:
        place = self.place(index)
        if (record := self._sound_record(index, place)) is not None:
            return record
        return self._mending(
            lambda: self._sound_record(index, self.place(index)), place.shard, place
        )

    def remap(self, stale: object) -> None:
        """Files that have been made anew are not those that the `stale` handle mapped."""
        if self.handle is stale:
            self.handle = self._open()

    def _sound_record(self, index: int, place: Place) -> bytes | None:
        shard, start = place.shard, place.offset + HEADER_SIZE
        for _ in range(2):  # A disk or a network mount may get it right the second time.
            if place.holds(record := _read_at(shard.data, start, place.length)):
                return record
            if self.fetcher and shard.file.remote:
                self.fetcher.fetch(np.array([index]))
        if self.fetcher and shard.file.remote:
            self.fetcher.forget(shard, (start, start + place.length))
            if place.holds(record := self.fetcher.read(shard, start, start + place.length)):
                return record
        return None

    def _no_record(self, index: int) -> RecordIndexError:
        return RecordIndexError(f"There is no record {index}: the dataset has {len(self):,}.")

    def _mending(self, read: Callable[[], T | None], shard: Shard, where: object) -> T:
        """If the shard is as it was, the cache is at fault."""
        if (found := read()) is not None:
            return found
        try:
            changed = not shard.file.remote and stamp_of(shard.file.path) != shard.slot.stamp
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
            reader.fetch(indices)
            return self.read_with_protobuf(indices)
        result = self.read_natively(indices)  # Before any fetch, so cached data costs no more.
        if isinstance(result, Fault) and result.status is Status.MISSING:
            reader.fetch(indices)
            result = self.read_natively(indices)
        return self._recover(indices, result) if isinstance(result, Fault) else result

    def read_natively(self, indices: NDArray[np.int64]) -> list[Column] | Fault:
        assert self._reader.handle is not None
        result = native.kernels.read_batch(
            self._reader.handle, self._compiled, indices, self._compact, np.frombuffer
        )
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
    offset ^= seal_of(number)
    return (offset, length, expected) if offset + FRAMING_SIZE + length <= shard.size else None


def _stored_size(shard: Shard, numbers: NDArray[np.int64]) -> int | None:
    """Of records that lie near each other, in order."""
    first, count = int(numbers[0]), int(numbers[-1] - numbers[0]) + 1
    data = _read_at(shard.slot.index, first * ENTRY.size, count * ENTRY.size)
    if len(data) < count * ENTRY.size:
        return None
    entries = np.frombuffer(data, ENTRY_DTYPE)[numbers - first]
    offsets, sizes = (
        entries["offset"] ^ seals_of(numbers),
        entries["length"].astype(np.uint64) + FRAMING_SIZE,
    )
    is_sound = ((offsets < shard.size) & (offsets + sizes <= shard.size)).all()
    return int(sizes.sum()) if is_sound else None


def _advise(path: Path, start: int, end: int) -> None:
    with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
        for at in range(start, end, _ADVICE_BYTES):
            size = min(_ADVICE_BYTES, end - at)
            os.posix_fadvise(file.fileno(), at, size, os.POSIX_FADV_WILLNEED)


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
