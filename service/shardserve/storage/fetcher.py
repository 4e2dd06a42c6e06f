"""Bringing byte ranges near before they are read: into the block cache, or into memory."""

import contextlib
import os
import sys
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardserve.formats.compression import Compression, InflateError, contents

from .block_cache import MAX_RANGE_BYTES, Range, ensure_size, in_ranges, locked
from .cache import Cache, CacheError, Slot
from .download import Extent, RangeRequest
from .protocol import File, Retry
from .threads import run_all

PAGE_BYTES = 4096
"""Holes come in whole pages, so ranges do too."""

WORTH_A_REQUEST_BYTES = 32 << 10
"""A record of this size is read as fast alone as with its neighbours."""

_BRIDGED_BYTES = 16 << 10
_LOCKS = 512
_FULL_SECONDS = 600.0
"""Once a download has found the cache full, the next ones do not search it for so long."""
_IDLE_NANOSECONDS = 3600 * 10**9
_YIELDED_BYTES = 256 << 20
"""Other datasets give up so much at a time to downloads, of what has been idle for so long."""
_BRIDGED_RECORDS = 3
"""Local records with so few between them, as a filter leaves them, count as one run."""
_MIN_RUN = 8
_ADVICE_BYTES = 128 << 10
"""Linux cuts advice to the device's read-ahead, which may be this little."""


@dataclass(frozen=True, eq=False)
class ShardData:
    """The uncompressed bytes of a shard, which its index's offsets point into."""

    file: File
    slot: Slot
    compression: Compression
    size: int

    @property
    def path(self) -> Path:
        """Where they are read from."""
        if not self.file.local_path:
            return self.slot.sparse
        return self.file.local_path if self.compression == "none" else self.slot.inflated

    @cached_property
    def name(self) -> str:
        """What the block cache and downloads know it by."""
        return self.slot.sparse.name


Spans = tuple[ShardData, NDArray[np.int64], NDArray[np.int64]]
"""Where some records of a shard start and stop, in order."""


class Fetcher:
    """The fetcher of one dataset's shards. Local files need no fetch, and no room in the cache."""

    def __init__(self, shards: Iterable[ShardData], cache: Cache) -> None:
        self.cache = cache
        self._objects = {data.path: data for data in shards if not data.file.local_path}
        self.size = sum(data.size for data in self._objects.values())
        """The room that they take in the block cache, once all is fetched."""
        self._whole: frozenset[ShardData] = frozenset()
        self._plain = {d.name: d for d in self._objects.values() if d.compression == "none"}
        self._full_until = 0.0
        with cache.writing():
            for path, data in self._objects.items():
                ensure_size(path, data.size)

    def bytes_at_once(self) -> int:
        """What each of a scan's threads may read without evicting what the others wait for."""
        return self.cache.room() // 8 if self.size else sys.maxsize

    def expect_whole(self, shards: Iterable[ShardData]) -> None:
        """Fetch for those as if all could stay; for earlier ones too, while they fit together."""
        if not (new := frozenset(shards)) <= self._whole:
            both = new | self._whole
            self._whole = both if sum(data.size for data in both) <= self.cache.room() else new

    def fetch(self, spans: Iterable[Spans]) -> bool:
        """Fetch for a reader that is waiting, and say whether anything was missing.

        If all can stay, the records' neighbours come too.
        """
        if not self.size:
            return False
        all_fit = self.size <= self.cache.room()
        wanted: dict[Path, list[Range]] = {}
        for own in spans:
            unit = MAX_RANGE_BYTES if all_fit or own[0] in self._whole else PAGE_BYTES
            wanted |= self._ranges([own], unit, 0)
        return self._fetch(wanted, "fetch")

    def fetch_ahead(self, spans: Sequence[Spans], is_awaited: bool) -> None:
        """Fetch records that will all be read soon. Small gaps are bridged, to save requests."""
        for data, starts, stops in spans:
            if data.path not in self._objects:
                _advise(data, starts, stops)
        if not self.size:
            return
        wanted = self._ranges(spans, PAGE_BYTES, _BRIDGED_BYTES)
        size = sum(stop - start for ranges in wanted.values() for start, stop in ranges)
        if 2 * size > self.cache.room():
            wanted = self._ranges(spans, PAGE_BYTES, 0)
        self._fetch(wanted, "fetch" if is_awaited else "prefetch")

    def requests(self, extents: Iterable[Extent]) -> list[RangeRequest]:
        """The requests for what the cache lacks of the extents that are in uncompressed objects.

        Their responses are kept while there is room, and evict none of this dataset's. In a random
        order no record is likelier than another, so a fixed share saves as much as any would.
        """
        plain = self._plain
        wanted = sorted({e for e in extents if e[0] in plain and e[1] < e[2] <= plain[e[0]].size})
        if not wanted:
            return []
        with self.cache.writing():
            wanted = self.cache.blocks.lacking(wanted)
            keeps = bool(wanted) and self._has_room(max(stop - start for _, start, stop in wanted))
        requests, unit = [], PAGE_BYTES if keeps else 1
        for stop, near in _neighbours(wanted):
            data, start = plain[near[0][0]], near[0][1] // unit * unit
            read = partial(self._download, data, keeps)
            requests.append(
                RangeRequest(read, start, min(-(-stop // unit) * unit, data.size), near)
            )
        return requests

    def _has_room(self, size: int) -> bool:
        def is_free() -> bool:
            free = self.cache.room() - self.cache.blocks.totals()[0]
            return free >= min(size + 2 * PAGE_BYTES, MAX_RANGE_BYTES)

        if time.monotonic() < self._full_until:
            return False
        if not is_free():
            idle_since = time.time_ns() - _IDLE_NANOSECONDS
            self.cache.blocks.evict_idle(_YIELDED_BYTES, idle_since, self._plain)
            if not is_free():
                self._full_until = time.monotonic() + _FULL_SECONDS
                return False
        return True

    def _download(
        self, data: ShardData, keeps: bool, start: int, stop: int, cancelled: threading.Event
    ) -> bytes:
        response = data.file.read(start, stop, Retry(self.cache.outage_seconds, cancelled))
        if keeps:
            with contextlib.suppress(CacheError, OSError):  # The batch does not need the copy.
                ensure_size(data.path, data.size)
                for first, last in _cut([(start, stop)]):
                    piece = response[first - start : last - start]
                    self.cache.keep(data.path, first, piece, evicts=False)
        return response

    def read_past_cache(self, data: ShardData, start: int, stop: int) -> bytes:
        """Bytes that the block cache has wrong, or cannot keep; none for a local file."""
        if data.path not in self._objects:
            return b""
        with self.cache.writing():
            self.cache.blocks.forget(data.path, (start, stop))
        if data.compression == "none":
            return data.file.read(start, stop, Retry(self.cache.outage_seconds))
        parts = []
        for offset, piece in self._inflated(data):
            parts.append(piece[max(0, start - offset) : stop - offset])
            if offset + len(piece) >= stop:
                break
        return b"".join(parts)

    def _ranges(self, spans: Iterable[Spans], unit: int, gap: int) -> dict[Path, list[Range]]:
        """The spans of objects, widened to whole units and joined over gaps of up to `gap`."""
        wanted = {}
        for data, starts, stops in spans:
            if data.path in self._objects:
                starts, stops = starts // unit * unit, -(-stops // unit) * unit
                wanted[data.path] = _runs(starts, np.minimum(stops, data.size), gap)
        return wanted

    def _fetch(self, wanted: Mapping[Path, list[Range]], purpose: str) -> bool:
        calls = []
        with self.cache.writing():
            for path, ranges in self.cache.blocks.missing(wanted).items():
                data = self._objects[path]
                ensure_size(path, data.size)
                if data.compression == "none":
                    calls += [partial(self._fetch_range, data, span) for span in _cut(ranges)]
                else:
                    calls.append(partial(self._fetch_inflated, data, ranges))
        return bool(run_all(purpose, calls))

    def _fetch_range(self, data: ShardData, span: Range) -> None:
        with self._gaps(data, span[0], [span]) as gaps:
            for start, stop in gaps:
                piece = data.file.read(start, stop, Retry(self.cache.outage_seconds))
                self._keep(data, start, piece)

    def _fetch_inflated(self, data: ShardData, ranges: list[Range]) -> None:
        """Compressed data can only be read from its start, so all of it is kept."""
        with self._gaps(data, 0, ranges) as gaps:
            if gaps:
                self.cache.require(data.size, f"Inflating {data.file}")
                for offset, piece in self._inflated(data):
                    self._keep(data, offset, piece)

    @contextlib.contextmanager
    def _gaps(self, data: ShardData, start: int, ranges: list[Range]) -> Iterator[list[Range]]:
        """What is missing, under a lock: of those who want a range at once, one fetches it."""
        blocks = self.cache.blocks
        number = zlib.crc32(f"{data.path.name} {start}".encode()) % _LOCKS
        with self.cache.writing(), locked(blocks.folder / "locks" / str(number)):
            yield blocks.missing({data.path: ranges}).get(data.path, [])

    def _inflated(self, data: ShardData) -> Iterator[tuple[int, bytes]]:
        retry = Retry(self.cache.outage_seconds)
        # The index already lists any damage, and no record lies beyond it.
        with contextlib.suppress(InflateError), data.file.open(retry, in_full=True) as file:
            yield from in_ranges(contents(file, data.compression))

    def _keep(self, data: ShardData, start: int, piece: bytes) -> None:
        if not self.cache.keep(data.path, start, piece, evicts=True):
            self.cache.require(len(piece), f"Reading {data.file}")


def _runs(
    starts: NDArray[np.int64], stops: NDArray[np.int64], gap: int, least: int = 1
) -> list[Range]:
    """The spans, joined over gaps of up to `gap`. Runs of fewer than `least` are left out."""
    firsts = np.r_[0, np.flatnonzero(starts[1:] > stops[:-1] + gap) + 1]
    lasts = np.r_[firsts[1:], len(starts)] - 1
    kept = lasts - firsts + 1 >= least
    return list(zip(starts[firsts[kept]].tolist(), stops[lasts[kept]].tolist(), strict=True))


def _neighbours(extents: Iterable[Extent]) -> Iterator[tuple[int, list[Extent]]]:
    """Sorted extents in groups that are worth one request, each with where it stops."""
    group: list[Extent] = []
    end = 0
    for extent in extents:
        name, start, stop = extent
        if group:
            is_near = start - end < _BRIDGED_BYTES and stop - group[0][1] <= MAX_RANGE_BYTES
            if name != group[0][0] or not (is_near or start < end):
                yield end, group
                group, end = [], 0
        group.append(extent)
        end = max(end, stop)
    if group:
        yield end, group


def _advise(data: ShardData, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> None:
    """Have the disk start on the runs among these records. Faults are left to the reading."""
    record = (stops - starts).mean()
    gap, least = int(_BRIDGED_RECORDS * record), _MIN_RUN
    if record >= WORTH_A_REQUEST_BYTES:
        gap, least = 0, 1
    with contextlib.suppress(OSError, AttributeError), data.path.open("rb", buffering=0) as file:
        for start, stop in _runs(starts, stops, gap, least):
            for at in range(start, stop, _ADVICE_BYTES):
                size = min(_ADVICE_BYTES, stop - at)
                os.posix_fadvise(file.fileno(), at, size, os.POSIX_FADV_WILLNEED)


def _cut(ranges: list[Range]) -> Iterator[Range]:
    """Long ranges are cut at the same places by everyone, so that their claims meet."""
    for start, stop in ranges:
        while stop - start > MAX_RANGE_BYTES:
            edge = (start // MAX_RANGE_BYTES + 1) * MAX_RANGE_BYTES
            yield start, edge
            start = edge
        yield start, stop
