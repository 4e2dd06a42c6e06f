"""Bringing the records of a dataset's objects into their mirrors."""

import contextlib
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardserve.formats.compression import InflateError
from shardserve.formats.framing import ENTRY, ENTRY_DTYPE, FRAMING_SIZE
from shardserve.storage.block_cache import MAX_RANGE_BYTES, Range, ensure_mirror, locked
from shardserve.storage.cache import Cache
from shardserve.storage.object_store import Patience
from shardserve.storage.objects import in_background, results_of

from .indexer import Shard
from .seals import seals_of
from .streaming import contents, in_ranges

Numbers = NDArray[np.int64]

PAGE_BYTES = 4096
"""Holes come in whole pages, so ranges do too."""

_BRIDGED_BYTES = 16 << 10
_BRIDGED_ENTRIES = 1024
_LOCKS = 512


class Fetcher:
    def __init__(self, shards: Sequence[Shard], starts: Sequence[int], cache: Cache) -> None:
        self.cache = cache
        self._shards, self._starts = shards, np.array(starts)
        remote = [shard for shard in shards if shard.file.remote and shard.summary.records]
        self._owners = {shard.data: shard for shard in remote}
        self.size = sum(shard.size for shard in remote)
        """What the mirrors take once full."""
        self.records = sum(shard.summary.records for shard in remote)
        inflated = [shard.size for shard in remote if shard.summary.inflated_stamp]
        self.inflated_size, self.largest_inflated = sum(inflated), max(inflated, default=0)
        with cache.writing():
            for shard in remote:
                ensure_mirror(shard.data, shard.size)

    def fetch(self, records: Numbers) -> bool:
        """For a reader that is waiting; says whether any was missing.

        If all can stay, the records' neighbours come too.
        """
        unit = MAX_RANGE_BYTES if self.size <= self.cache.room() else PAGE_BYTES
        return self._fetch(self._ranges(records, unit, 0), "fetch")

    def bytes_at_once(self) -> int:
        """What each of a scan's threads may read without evicting what the others wait for."""
        return self.cache.room() // 8

    def fetch_window(self, records: Numbers, is_awaited: bool) -> None:
        """Records that will all be read soon. Small gaps are bridged, to save requests."""
        wanted = self._ranges(records, PAGE_BYTES, _BRIDGED_BYTES)
        size = sum(stop - start for ranges in wanted.values() for start, stop in ranges)
        if 2 * size > self.cache.room():
            wanted = self._ranges(records, PAGE_BYTES, 0)
        self._fetch(wanted, "fetch" if is_awaited else "prefetch")

    def forget(self, shard: Shard, span: Range) -> None:
        """The mirror does not hold what the ledger says."""
        with self.cache.writing():
            self.cache.ledger.forget(shard.data, span)

    def read(self, shard: Shard, start: int, stop: int) -> bytes:
        """Straight from the store, for when the cache cannot keep a record until it is read."""
        remote = shard.file.remote
        assert remote is not None
        if not shard.summary.inflated_stamp:
            self.cache.fetched_bytes += stop - start
            return remote.read(start, stop, self._patience)
        parts = []
        for offset, data in self._inflated(shard):
            parts.append(data[max(0, start - offset) : stop - offset])
            if offset + len(data) >= stop:
                break
        return b"".join(parts)

    @property
    def _patience(self) -> Patience:
        return Patience(self.cache.outage_seconds)

    def _ranges(self, records: Numbers, unit: int, bridged: int) -> dict[Path, list[Range]]:
        records = np.unique(records[(records >= 0) & (records < self._starts[-1])])
        owners = np.searchsorted(self._starts, records, "right") - 1
        wanted: dict[Path, list[Range]] = defaultdict(list)
        for first, stop in _runs(np.diff(owners) > 0, len(owners)):
            shard = self._shards[owners[first]]
            if not shard.file.remote:
                continue
            entries = _entries(shard, records[first:stop] - self._starts[owners[first]])
            offsets = np.minimum(entries["offset"], shard.size).astype(np.int64)
            starts = offsets // unit * unit
            stops = np.minimum(
                -(-(offsets + entries["length"] + FRAMING_SIZE) // unit) * unit, shard.size
            )
            for one, after in _runs(starts[1:] > stops[:-1] + bridged, len(starts)):
                wanted[shard.data].append((int(starts[one]), int(stops[after - 1])))
        return wanted

    def _fetch(self, wanted: Mapping[Path, list[Range]], purpose: str) -> bool:
        with self.cache.writing():
            missing = self.cache.ledger.missing(wanted)
        tasks = []
        for mirror, ranges in missing.items():
            shard = self._owners[mirror]
            with self.cache.writing():
                ensure_mirror(mirror, shard.size)
            if shard.summary.inflated_stamp:
                tasks.append(partial(self._fetch_inflated, shard, ranges))
            else:
                tasks += [partial(self._fetch_range, shard, span) for span in _cut(ranges)]
        results_of([in_background(purpose, task) for task in tasks])
        return bool(tasks)

    def _fetch_range(self, shard: Shard, span: Range) -> None:
        with self._claim(shard, span[0], [span]) as gaps:
            for start, stop in gaps:
                self._keep(shard, start, self.read(shard, start, stop))

    def _fetch_inflated(self, shard: Shard, ranges: list[Range]) -> None:
        """Compressed data can only be read from its start, so all of it is kept."""
        with self._claim(shard, 0, ranges) as gaps:
            if gaps:
                self.cache.require(shard.size, f"Inflating {shard.file.remote}")
                for offset, data in self._inflated(shard):
                    self._keep(shard, offset, data)

    @contextlib.contextmanager
    def _claim(self, shard: Shard, start: int, ranges: list[Range]) -> Iterator[list[Range]]:
        """Of those who want a range at once, one fetches it, and the others then find it held."""
        ledger = self.cache.ledger
        number = zlib.crc32(f"{shard.data.name} {start}".encode()) % _LOCKS
        with self.cache.writing(), locked(ledger.folder / "locks" / str(number)):
            yield ledger.missing({shard.data: ranges}).get(shard.data, [])

    def _inflated(self, shard: Shard) -> Iterator[tuple[int, bytes]]:
        remote = shard.file.remote
        assert remote is not None
        self.cache.fetched_bytes += remote.size
        # The index already lists any damage, and no record lies beyond it.
        with contextlib.suppress(InflateError), remote.open(self._patience, in_full=True) as file:
            yield from in_ranges(contents(file, shard.summary.compression))

    def _keep(self, shard: Shard, start: int, data: bytes) -> None:
        if not self.cache.keep(shard.data, start, data, evicts=True):
            self.cache.require(len(data), f"Reading {shard.file.remote}")


def _runs(breaks: NDArray[np.bool_], count: int) -> Iterator[Range]:
    """The stretches of `count` items, where `breaks[i]` parts item `i` from the next."""
    edges = [0, *(np.flatnonzero(breaks) + 1).tolist(), count] if count else []
    return pairwise(edges)


def _entries(shard: Shard, numbers: Numbers) -> NDArray[np.void]:
    """Those that can be read. A reader meets the others, and has the index rebuilt."""
    parts = [np.empty(0, ENTRY_DTYPE)]
    with contextlib.suppress(OSError, ValueError, IndexError), shard.slot.index.open("rb") as file:
        for first, stop in _runs(np.diff(numbers) > _BRIDGED_ENTRIES, len(numbers)):
            run = numbers[first:stop] - numbers[first]
            file.seek(int(numbers[first]) * ENTRY.size)
            entries = np.frombuffer(file.read((int(run[-1]) + 1) * ENTRY.size), ENTRY_DTYPE)[run]
            entries["offset"] ^= seals_of(numbers[first:stop])
            parts.append(entries[entries["offset"] < shard.size])
    return np.concatenate(parts)


def _cut(ranges: list[Range]) -> Iterator[Range]:
    """Long ranges are cut at the same places by everyone, so that their claims meet."""
    for start, stop in ranges:
        while stop - start > MAX_RANGE_BYTES:
            edge = (start // MAX_RANGE_BYTES + 1) * MAX_RANGE_BYTES
            yield start, edge
            start = edge
        yield start, stop
