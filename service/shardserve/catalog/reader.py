"""Reading records by number: a batch at a time in C, or one at a time in Python."""

import contextlib
import os
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardserve import native
from shardserve.formats.columns import Request, parse_columns
from shardserve.formats.framing import ENTRY, ENTRY_DTYPE, FRAMING_SIZE, HEADER_SIZE, checksum
from shardserve_client.columns import Column
from shardserve_client.errors import (
    DataError,
    RecordIndexError,
    RequestError,
    RowError,
    ShardserveError,
    UnavailableError,
)
from shardserve_client.source import describe_place

from .cache import Cache, stamp_of
from .fetcher import Fetcher
from .indexer import Shard

MAX_BATCH_BYTES = 2 << 30

_NEIGHBOURHOOD = 4096
"""Index entries that are worth reading together."""
_RUN_GAP = 4
"""Records so near each other, as a filter leaves them, count as one run."""
_MIN_RUN = 8
_ADVICE_BYTES = 128 << 10
"""Linux cuts advice to the device's read-ahead, which may be this little."""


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

    `repair` is called with a shard whose cached files have gone bad.
    """

    def __init__(
        self, shards: Sequence[Shard], repair: Callable[[Shard], None], cache: Cache
    ) -> None:
        self._shards = shards
        self._repair = repair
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

    def size_of(self, indices: NDArray[np.int64]) -> int:
        """The bytes of those records, framing included."""
        for index in indices[(indices < 0) | (indices >= len(self))][:1].tolist():
            raise self._no_record(index)
        ordered = np.sort(indices)
        groups = self._groups(ordered, np.diff(ordered // _NEIGHBOURHOOD) > 0)
        lengths = (self._entries(*group)["length"].sum(dtype=np.int64) for group in groups)
        return int(sum(lengths)) + FRAMING_SIZE * len(indices)

    def read_ahead(self, ordered: NDArray[np.int64]) -> None:
        """Have the disk start on the runs among these records. Faults are left to the reading."""
        if not hasattr(os, "posix_fadvise"):
            return
        for shard, numbers in self._groups(ordered, np.diff(ordered) > _RUN_GAP, _MIN_RUN):
            first, last = (_read_entry(shard, int(number)) for number in numbers[[0, -1]])
            if first and last:
                _advise(shard.data, first[0], min(last[0] + last[1] + FRAMING_SIZE, shard.size))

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

    def _entries(self, shard: Shard, numbers: NDArray[np.int64]) -> NDArray[np.void]:
        first, count = int(numbers[0]), int(numbers[-1] - numbers[0]) + 1
        entries = _read_at(shard.slot.index, first * ENTRY.size, count * ENTRY.size)
        if len(entries) < count * ENTRY.size:
            raise self._failure(shard, f"{shard.file.label}, record {first}")
        return np.frombuffer(entries, ENTRY_DTYPE)[numbers - first]

    def place(self, index: int) -> Place:
        if not 0 <= index < len(self):
            raise self._no_record(index)
        which = bisect_right(self._starts, index) - 1
        shard, number = self._shards[which], index - self._starts[which]
        if not (entry := _read_entry(shard, number)):
            raise self._failure(shard, f"{shard.file.label}, record {number}")
        offset, length, expected = entry
        dropped = sum(damage.offset < offset for damage in shard.summary.damage)
        return Place(shard, number + dropped, offset, length, expected)

    def record(self, index: int) -> bytes:
        place = self.place(index)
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
        raise self._failure(shard, str(place))

    def mend_mirrors(self, indices: NDArray[np.int64]) -> None:
        """Fetch again those of the records that were evicted at once, or harmed in the cache."""
        assert self.fetcher is not None
        if self.fetcher.has_new_files() and self.handle is not None:
            self.handle = self._open()
        for place in map(self.place, indices.tolist()):
            shard, start = place.shard, place.offset + HEADER_SIZE
            if shard.file.remote and not place.holds(_read_at(shard.data, start, place.length)):
                self.fetcher.forget(shard, (start, start + place.length))
        self.fetcher.fetch(indices)

    def _no_record(self, index: int) -> RecordIndexError:
        return RecordIndexError(f"There is no record {index}: the dataset has {len(self):,}.")

    def _failure(self, shard: Shard, where: str) -> ShardserveError:
        try:
            changed = not shard.file.remote and stamp_of(shard.file.path) != shard.slot.stamp
        except OSError as error:
            return DataError(f"{where}: the file cannot be read ({error.strerror}).", "changed")
        if changed:
            return DataError(f"{where}: the file has changed since it was indexed.", "changed")
        self._repair(shard)
        return UnavailableError(
            f"{where}: the record does not match its index, which is being rebuilt.", "reindexing"
        )


class ColumnReader:
    """Reads the same columns of any records. With `compact`, integers may come narrowed."""

    def __init__(self, reader: Reader, requests: Sequence[Request], compact: bool = False) -> None:
        self._reader = reader
        self._requests = requests
        self._compact = compact
        self._fixed_bytes = 8 * sum(r.layout.width or 1 for r in requests)
        self._refuse_beyond_limit(self._fixed_bytes, 1)
        if reader.handle is not None:
            self._compiled = native.kernels.compile_requests(
                tuple(r.for_kernel() for r in requests)
            )

    def read(self, indices: NDArray[np.int64]) -> list[Column]:
        self._refuse_beyond_limit(self._fixed_bytes * len(indices), len(indices))
        self._reader.last_read = time.monotonic()
        if self._reader.fetcher and (columns := self._read_mirrors(indices)) is not None:
            return columns
        if self._reader.handle is not None:
            for _ in range(2):
                result = self.read_natively(indices)
                if not isinstance(result, int):
                    return result
                # The reference words the error. If it finds none, the fault was a passing one.
                self.read_with_protobuf(indices[result : result + 1])
        return self.read_with_protobuf(indices)

    def _read_mirrors(self, indices: NDArray[np.int64]) -> list[Column] | None:
        """Reading comes first, and finds out what is missing: held data costs nothing extra."""
        reader, fetcher = self._reader, self._reader.fetcher
        assert fetcher is not None
        if reader.handle is not None and not isinstance(result := self.read_natively(indices), int):
            fetcher.cache.hits += 1
            return result
        fetcher.cache.misses += 1
        fetcher.fetch(indices)
        if reader.handle is not None:
            if not isinstance(result := self.read_natively(indices), int):
                return result
            reader.mend_mirrors(indices)
        return None

    def read_natively(self, indices: NDArray[np.int64]) -> list[Column] | int:
        """The columns, or the first row at fault."""
        assert self._reader.handle is not None
        result = native.kernels.read_batch(
            self._reader.handle,
            self._compiled,
            np.ascontiguousarray(indices, np.int64),
            MAX_BATCH_BYTES,
            self._compact,
            np.frombuffer,
        )
        return result if isinstance(result, int) else list(map(Column._make, result))

    def read_with_protobuf(self, indices: NDArray[np.int64]) -> list[Column]:
        reader, numbers = self._reader, indices.tolist()
        self._refuse_beyond_limit(reader.size_of(indices), len(numbers))
        try:
            return parse_columns([reader.record(index) for index in numbers], self._requests)
        except RowError as error:
            place = reader.place(numbers[error.row])
            raise DataError(f"{place}: {error.problem}.", "bad_feature") from None

    @staticmethod
    def _refuse_beyond_limit(size: int, rows: int) -> None:
        if size > MAX_BATCH_BYTES:
            fitting = rows * MAX_BATCH_BYTES // size
            raise RequestError(
                f"A batch of {rows:,} would take {size:,} bytes; the limit is {MAX_BATCH_BYTES:,}."
                + (f" About {fitting:,} of these records fit in one." if fitting else ""),
                "batch_too_large",
            )


def _read_entry(shard: Shard, number: int) -> tuple[int, int, int] | None:
    entry = _read_at(shard.slot.index, number * ENTRY.size, ENTRY.size)
    return ENTRY.unpack(entry) if len(entry) == ENTRY.size else None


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
