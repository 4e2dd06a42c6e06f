"""The fetch step of a batch. An order is known in advance, so it is fetched a window at a time.

Objects that fit the cache need none of this: they are fetched when first missed, and stay. Of those
that do not, a window is fetched at once, and the next while that is read.

On a disk, the block shuffle takes a record or two from each of many runs, which would cost a
request for each page. So a window's runs are asked for whole, while the process is using the disk.
"""

import contextlib
import resource
import threading
import time
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from shardserve.storage.fetcher import PAGE_BYTES, Fetcher
from shardserve.storage.threads import in_background
from shardserve_client.errors import RequestError, ShardserveError

from .shuffle import WINDOW_BLOCKS, Shuffle, window_span
from .views.mix import Epochs
from .views.selection import Numbers

K = TypeVar("K")

_ROOM_FOR_ONE = 1.5
_ROOM_FOR_TWO = 3
"""In windows. The margins are for readers that lag, and for what is left of earlier windows."""
_UNSHUFFLED_BYTES = 32 << 20
_WORTH_A_REQUEST_BYTES = 32 << 10
_REMEMBERED_WINDOWS = 64
_MAX_WINDOW_BYTES = 256 << 20
"""On a disk. Larger records can be read one by one, and memory might not hold them."""
_MAX_WINDOW_RECORDS = 1 << 20

_windows: WeakKeyDictionary[Fetcher, dict[Hashable, Future[int]]] = WeakKeyDictionary()
"""Shared by all ranks. A result is the time at which the window's fetch began."""
_lock = threading.Lock()


class Prefetcher:
    """The fetch step of one order. What it does not fetch, the reader does when it misses."""

    def __init__(self, view: Epochs, shuffle: Shuffle) -> None:
        self._view, self._shuffle = view, shuffle
        self._span = 0
        """The positions in a window, or zero if nothing is fetched ahead."""

    def fetch(self, cursors: Numbers) -> None:
        """Bring near the records at these cursors, which are rows of an epoch and a position."""
        if self._span and len(cursors):
            epochs = cursors[:, 0]
            for epoch in sorted({int(epochs[0]), int(epochs[-1])}):
                positions = cursors[epochs == epoch, 1]
                self._fetch_positions(epoch, int(positions.min()), int(positions.max()))

    def _fetch_positions(self, epoch: int, least: int, greatest: int) -> None:
        raise NotImplementedError

    def _fetch_window(self, epoch: int, number: int, is_awaited: bool) -> int:
        """Returns the time at which it began."""
        began, start = time.time_ns(), number * self._span
        positions = np.arange(start, min(start + self._span, self._view.count))
        records = self._view.records(positions, epoch, self._shuffle)
        for snapshot in self._view.table.snapshots:
            snapshot.reader.fetch_ahead(records, is_awaited)
            records = records - snapshot.records
        return began


def prefetcher_of(view: Epochs, shuffle: Shuffle) -> Prefetcher:
    """The fetch step that suits the view's storage. An order that would thrash is refused."""
    if any(snapshot.reader.fetcher.size for snapshot in view.table.snapshots):
        return _StoreWindows(view, shuffle)
    return _DiskWindows(view, shuffle)


class _DiskWindows(Prefetcher):
    """The fetch step for local files. Threads may race, which at worst asks for a window twice."""

    def __init__(self, view: Epochs, shuffle: Shuffle) -> None:
        super().__init__(view, shuffle)
        self._requested: deque[tuple[int, int]] = deque(maxlen=4)
        if shuffle.kind == "blocks" and view.count:
            span, table = window_span(view.count, shuffle.block_size), view.table
            record = sum(snapshot.reader.size for snapshot in table.snapshots) / table.records
            if span <= _MAX_WINDOW_RECORDS and span * record <= _MAX_WINDOW_BYTES:
                self._span, self._activity = span, _disk_activity()

    def fetch(self, cursors: Numbers) -> None:
        if self._span and _disk_activity() != self._activity:
            super().fetch(cursors)

    def _fetch_positions(self, epoch: int, least: int, greatest: int) -> None:
        if (window := (epoch, greatest // self._span)) not in self._requested:
            # Noted first, so that a window that needs the disk has the next one requested.
            self._activity = _disk_activity()
            self._requested.append(window)
            self._fetch_window(*window, is_awaited=False)


class _StoreWindows(Prefetcher):
    """The fetch step for objects, which waits until their records are in the block cache."""

    def __init__(self, view: Epochs, shuffle: Shuffle) -> None:
        super().__init__(view, shuffle)
        self._stored = {s.reader.fetcher: s for s in view.table.snapshots if s.reader.fetcher.size}
        self._first = next(iter(self._stored))
        size = sum(fetcher.size for fetcher in self._stored)
        self._room = self._first.cache.room(size)
        self._record = sum(s.reader.size for s in self._stored.values()) / sum(
            s.records for s in self._stored.values()
        )
        self._begun: dict[tuple[int, int], Future[int]] = {}
        if size > self._room:
            self._span, self._fetches_next = self._plan(size)

    def _plan(self, size: int) -> tuple[int, bool]:
        """The positions in a window, and whether there is room to fetch the next one ahead."""
        shuffle, count, room, record = self._shuffle, self._view.count, self._room, self._record
        inflated = [size for fetcher in self._stored for size in fetcher.inflated_sizes]
        whole, largest = sum(inflated), max(inflated, default=0)
        if largest > room or (shuffle.kind and whole > room):
            alternative = "store the shards uncompressed" if largest > room else "use shuffle=False"
            raise self._refusal(
                "Inflating the compressed objects of",
                whole if shuffle.kind else largest,
                f"Raise --cache-size, or {alternative}.",
            )
        if shuffle.kind is True:
            if (needed := min(size, whole + count * (record + PAGE_BYTES))) > room:
                raise self._refusal(
                    "A global shuffle of", needed, 'Use shuffle="blocks", or raise --cache-size.'
                )
            return 0, False
        if not shuffle.kind:
            span = max(1, int(min(_UNSHUFFLED_BYTES, room / 4) / record))
            return span, 2 * largest < room

        span = window_span(count, shuffle.block_size)
        window = span * record + -(-span // shuffle.block_size) * PAGE_BYTES
        if (needed := window * _ROOM_FOR_ONE) <= room:
            return span, window * _ROOM_FOR_TWO <= room
        if record >= _WORTH_A_REQUEST_BYTES:  # Then a part of a window can be fetched alone.
            return max(1, int(room / 4 / record)), True
        fitting = int((room / _ROOM_FOR_ONE / WINDOW_BLOCKS - PAGE_BYTES) / record)
        smaller = f"Use block_size={fitting} or less, or raise" if fitting > 0 else "Raise"
        raise self._refusal(
            f"With block_size={shuffle.block_size}, a window of", needed, f"{smaller} --cache-size."
        )

    def _refusal(self, what: str, needed: float, alternative: str) -> RequestError:
        names = ", ".join(repr(snapshot.name) for snapshot in self._stored.values())
        return RequestError(
            f"{what} {names} needs {round(needed):,} bytes in the cache, and "
            f"{self._first.cache.describe_room()}, so the same bytes would be fetched over and "
            f"over. {alternative}",
            "cache_too_small",
        )

    def _fetch_positions(self, epoch: int, least: int, greatest: int) -> None:
        # A batch, or a window of bucketing or packing, is read all at once.
        if (needed := (greatest - least + 1) * self._record) > self._room:
            what = f"Reading {greatest - least + 1:,} records at once from"
            raise self._refusal(what, needed, "Lower the batch size, or raise --cache-size.")
        last = greatest // self._span
        for number in range(least // self._span, last + 1):
            with contextlib.suppress(ShardserveError):  # The fault may be older than this call.
                self._begin(epoch, number, is_awaited=True).result()
                continue
            self._begin(epoch, number, is_awaited=True).result()
        is_well_in = greatest % self._span >= self._span // 4
        if self._fetches_next and is_well_in and (last + 1) * self._span < self._view.count:
            self._begin(epoch, last + 1, is_awaited=False)

    def _begin(self, epoch: int, number: int, is_awaited: bool) -> Future[int]:
        own = self._begun.get((epoch, number))
        if own and not (is_awaited and _has_failed(own)):
            return own
        cache, key = self._first.cache, (self._view.key, self._shuffle, self._span, epoch, number)
        with cache.writing():
            evicted_through = cache.blocks.totals()[1]
        with _lock:
            shared = _windows.setdefault(self._first, {})
            work = shared.pop(key, None)
            if not work or _has_failed(work) or (work.done() and work.result() <= evicted_through):
                fetch = partial(self._fetch_window, epoch, number, is_awaited)
                work = in_background("window", fetch)
            shared[key] = self._begun[epoch, number] = work
            _trim(shared)
            _trim(self._begun)
        return work


def _has_failed(work: Future[int]) -> bool:
    return work.done() and work.exception() is not None


def _trim(windows: dict[K, Future[int]]) -> None:
    if len(windows) > _REMEMBERED_WINDOWS:
        del windows[next(iter(windows))]


def _disk_activity() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt
