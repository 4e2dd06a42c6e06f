"""Preloading: reading local shards into the page cache in large sequential requests."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from .fetcher import ShardData
from .threads import in_background

EXTENT_BYTES = 4 << 20

_READS_AN_EXTENT = 16
"""So many scattered reads cost a disk about as much as half an extent in one request."""
_THREADS = 4
_IDLE_SECONDS = 1.0
_PROBES = 4


class Preloader:
    """A loader of the extents of a dataset that one stream keeps reading from.

    Extents are cut from the shards laid end to end. Each is loaded at most once, and loading
    stops soon after the stream does.
    """

    def __init__(self, shards: Sequence[ShardData], starts: Sequence[int]) -> None:
        self._shards, self._starts = shards, np.array(starts, float)
        self._offsets = np.cumsum([0, *(data.size for data in shards)], dtype=float)
        self._reads = np.zeros(int(self._offsets[-1]) // EXTENT_BYTES + 1, np.int64)
        self._queue: deque[int] = deque()
        self._lock = threading.Lock()
        self._running, self._deadline = 0, 0.0

    @property
    def is_idle(self) -> bool:
        return not self._queue

    def note(self, records: NDArray[np.int64]) -> None:
        """Count reads of those records. Numbers out of range are ignored."""
        records = records[(records >= 0) & (records < self._starts[-1])]
        places = np.interp(records, self._starts, self._offsets).astype(np.int64)
        extents, reads = np.unique(places // EXTENT_BYTES, return_counts=True)
        with self._lock:
            lacking = _READS_AN_EXTENT - self._reads[extents]
            self._reads[extents] += reads
            self._queue += extents[(lacking > 0) & (lacking <= reads)].tolist()
            self._deadline = time.monotonic() + _IDLE_SECONDS
            while self._running < min(_THREADS, len(self._queue)):
                self._running += 1
                in_background("preload", self._load_queued)

    def _load_queued(self) -> None:
        buffer = memoryview(np.empty(EXTENT_BYTES, np.uint8).data)
        while (extent := self._take()) is not None:
            for data, start, stop in self._ranges(extent):
                # Faults are left to the reading.
                with contextlib.suppress(OSError), data.path.open("rb", buffering=0) as file:
                    if not _is_resident(file.fileno(), start, stop, buffer[:1]):
                        os.preadv(file.fileno(), [buffer[: stop - start]], start)

    def _take(self) -> int | None:
        with self._lock:
            if self._queue and time.monotonic() < self._deadline:
                return self._queue.popleft()
            self._running -= 1
            return None

    def _ranges(self, extent: int) -> Iterable[tuple[ShardData, int, int]]:
        start, stop = extent * EXTENT_BYTES, (extent + 1) * EXTENT_BYTES
        first = int(np.searchsorted(self._offsets, start, "right")) - 1
        for number in range(first, int(np.searchsorted(self._offsets[:-1], stop))):
            data, offset = self._shards[number], int(self._offsets[number])
            if data.size and data.file.local_path:
                yield data, max(0, start - offset), min(data.size, stop - offset)


def _is_resident(descriptor: int, start: int, stop: int, byte: memoryview) -> bool:
    """Judged by a few pages. False where the system cannot tell."""
    with contextlib.suppress(OSError, AttributeError):
        places = range(stop - 1, start, -max(4096, (stop - start) // _PROBES))
        return all(os.preadv(descriptor, [byte], at, os.RWF_NOWAIT) for at in places)
    return False
