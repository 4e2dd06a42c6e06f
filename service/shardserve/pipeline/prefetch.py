"""The fetch step of a batch. An order is known in advance, so it is fetched a window at a time.

Objects that fit the cache need none of this: they are fetched when first missed, and stay. Of those
that do not, a window is fetched at once, and the next while that is read. A global shuffle has no
neighbours to fetch together, so read_ahead.py takes its records past the cache.

On a disk, nothing is done until the process has had to read from it. The block shuffle then asks
for each window's runs whole, rather than a page at a time. Other orders ask for the window after
theirs, but a global shuffle of small records has no runs, so its shards are preloaded if they fit.
"""

import contextlib
import ctypes
import math
import resource
import threading
import time
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future
from functools import cached_property, partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from shardserve.execution.executor import executor
from shardserve.settings import memory_limit
from shardserve.storage.fetcher import PAGE_BYTES, WORTH_A_REQUEST_BYTES, Fetcher
from shardserve.storage.preload import EXTENT_BYTES, Preloader
from shardserve.storage.threads import in_background
from shardserve_client.errors import RequestError, ShardserveError

from .footprint import Footprint
from .shuffle import WINDOW_BLOCKS, Shuffle, window_span
from .views.mix import Epochs
from .views.selection import Numbers

K = TypeVar("K")

_ROOM_FOR_ONE = 1.5
_ROOM_FOR_TWO = 3
"""In windows. The margins are for readers that lag, and for what is left of earlier windows."""
_UNSHUFFLED_BYTES = 32 << 20
_REMEMBERED_WINDOWS = 64
_MAX_WINDOW_BYTES = 256 << 20
"""On a disk. Larger records can be read one by one, and memory might not hold them."""
_MAX_WINDOW_RECORDS = 1 << 20
_READ_AHEAD_BYTES = 16 << 20
_SHORT_READ_BYTES = 4 << 20
"""Nothing is read ahead for a stream until it has needed so much from the disk."""
_ACTIVE_SECONDS = 0.05
"""Several batches may be fetched before any is read, and all of them count."""
_MIN_PRELOADED_BYTES = 8 * EXTENT_BYTES
_MEMORY_FOR_SHARDS = memory_limit() // 2

_windows: WeakKeyDictionary[Fetcher, dict[Hashable, Future[int]]] = WeakKeyDictionary()
"""Shared by all ranks. A result is the time at which the window's fetch began."""
_lock = threading.Lock()
_libc = ctypes.CDLL(None)


class Prefetcher:
    """The fetch step of one order. What it does not fetch, the reader does when it misses."""

    def __init__(self, view: Epochs, shuffle: Shuffle) -> None:
        self._view, self._shuffle = view, shuffle
        self._span = 0
        """The positions in a window, or zero if nothing is fetched ahead."""
        self.is_direct = False
        """Whether each step's records are instead to be downloaded, past the cache."""

    @property
    def is_idle(self) -> bool:
        """Whether `fetch` would do nothing. It can turn false again, so ask before each run."""
        return not self._span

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


def prefetcher_of(view: Epochs, shuffle: Shuffle, reads_twice: bool) -> Prefetcher:
    """The fetch step that suits the view's storage. An order that would thrash is refused.

    With `reads_twice`, records are measured before their batches are built, so they must be cached.
    """
    if any(snapshot.reader.fetcher.size for snapshot in view.table.snapshots):
        return _StoreWindows(view, shuffle, reads_twice)
    table = view.table
    size = sum(snapshot.reader.size for snapshot in table.snapshots)
    record = size / max(table.records, 1)
    if not view.count:
        return Prefetcher(view, shuffle)
    if shuffle.kind == "blocks":
        span = window_span(view.count, shuffle.block_size)
        if span <= _MAX_WINDOW_RECORDS and span * record <= _MAX_WINDOW_BYTES:
            return _DiskWindows(view, shuffle, record, span)
    if record >= WORTH_A_REQUEST_BYTES or not shuffle.kind:
        if span := int(_READ_AHEAD_BYTES / (record + 64)):
            return _DiskWindows(view, shuffle, record, span, is_ahead=True)
    elif size <= _MEMORY_FOR_SHARDS and view.count * (record + PAGE_BYTES) >= _MIN_PRELOADED_BYTES:
        return _DiskExtents(view, shuffle, record)
    return Prefetcher(view, shuffle)


class _DiskPrefetcher(Prefetcher):
    """The fetch step for local files. Threads may race, which at worst asks for something twice."""

    def __init__(self, view: Epochs, shuffle: Shuffle, record: float) -> None:
        super().__init__(view, shuffle)
        self._record, self._rows = record, 0
        self._activity, self._active_until = _disk_activity(), 0.0

    @property
    def is_idle(self) -> bool:
        return _disk_activity() == self._activity and time.monotonic() >= self._active_until

    def _note_activity(self) -> None:
        if (activity := _disk_activity()) != self._activity:
            self._activity, self._active_until = activity, time.monotonic() + _ACTIVE_SECONDS

    @property
    def _is_short(self) -> bool:
        return self._rows * (self._record + PAGE_BYTES) < _SHORT_READ_BYTES


class _DiskWindows(_DiskPrefetcher):
    """Asks the disk for the window that is being read, or with `is_ahead`, for the next."""

    def __init__(
        self, view: Epochs, shuffle: Shuffle, record: float, span: int, is_ahead: bool = False
    ) -> None:
        super().__init__(view, shuffle, record)
        self._span, self._is_ahead = span, is_ahead
        self._requested: deque[tuple[int, int]] = deque(maxlen=4)
        self._rows_before = 0

    def fetch(self, cursors: Numbers) -> None:
        if not self.is_idle:
            self._rows += len(cursors)
            super().fetch(cursors)

    def _fetch_positions(self, epoch: int, least: int, greatest: int) -> None:
        if self._is_ahead and self._is_short:
            self._note_activity()
        elif (window := (epoch, greatest // self._span)) not in self._requested:
            # Noted first, so that a window that needs the disk has the next one requested.
            self._note_activity()
            self._requested.append(window)
            rows, self._rows_before = self._rows - self._rows_before, self._rows
            if not self._is_ahead:
                self._fetch_window(*window, is_awaited=False)
            # One rank of many would read the others' records, perhaps on another machine.
            elif 2 * rows >= self._span:
                in_background("window", partial(self._fetch_window, epoch, window[1] + 1, False))


class _DiskExtents(_DiskPrefetcher):
    """Preloads the parts of shards that a shuffle keeps coming back to."""

    @cached_property
    def _preloaders(self) -> list[Preloader]:
        snapshots = self._view.table.snapshots
        shared = {snapshot: snapshot.reader.preloader() for snapshot in set(snapshots)}
        return [shared[snapshot] for snapshot in snapshots]

    @property
    def is_idle(self) -> bool:
        return super().is_idle and (self._is_short or all(p.is_idle for p in self._preloaders))

    def fetch(self, cursors: Numbers) -> None:
        if self.is_idle or not len(cursors):
            return
        self._note_activity()
        self._rows += len(cursors)
        if not self._is_short:
            epoch = int(cursors[0, 0])
            records = self._view.records(cursors[cursors[:, 0] == epoch, 1], epoch, self._shuffle)
            for snapshot, loader in zip(self._view.table.snapshots, self._preloaders, strict=True):
                loader.note(records)
                records = records - snapshot.records


class _StoreWindows(Prefetcher):
    """The fetch step for objects, which waits until their records are in the block cache."""

    def __init__(self, view: Epochs, shuffle: Shuffle, reads_twice: bool) -> None:
        super().__init__(view, shuffle)
        self._stored = {s.reader.fetcher: s for s in view.table.snapshots if s.reader.fetcher.size}
        self._first = next(iter(self._stored))
        footprint = Footprint(view)
        self._room, self._record = self._first.cache.room(footprint.size), footprint.record
        self._begun: dict[tuple[int, int], Future[int]] = {}
        if footprint.size <= self._room:
            footprint.expect_whole(self._room)
        else:
            self._span, self._fetches_next = self._plan(footprint)
            if self._span and shuffle.kind is True and not reads_twice:
                self._span, self.is_direct = 0, True

    def _plan(self, footprint: Footprint) -> tuple[int, bool]:
        """The positions in a window, and whether there is room to fetch the next one ahead."""
        shuffle, count, record = self._shuffle, self._view.count, self._record
        size, whole, largest = footprint.size, footprint.inflated, footprint.largest_inflated
        fits, room = self._can_have(whole if shuffle.kind else largest), self._room
        if not fits:
            alternative = "store the shards uncompressed" if largest > room else "use shuffle=False"
            raise self._refusal(
                "Inflating the compressed objects of",
                whole if shuffle.kind else largest,
                f"Raise --cache-size, or {alternative}.",
            )
        if shuffle.kind is True:
            if (needed := min(size, whole + count * (record + PAGE_BYTES))) <= room:
                return 0, False
            if record < (least := executor.settings.min_fetch_size):
                if self._can_have(needed):
                    return 0, False
                raise self._refusal(
                    "A global shuffle of",
                    needed,
                    'Use shuffle="blocks", or raise --cache-size. Or, to make a request for each '
                    f"record though they average {int(record):,} bytes, lower --min-fetch-size "
                    f"(SHARDSERVE_MIN_FETCH_SIZE) from {least:,} to 0.",
                )
        if shuffle.kind != "blocks":
            span = max(1, int(min(_UNSHUFFLED_BYTES, room / 4) / record))
            return span, 2 * largest < room

        span = window_span(count, shuffle.block_size)
        window = span * record + -(-span // shuffle.block_size) * PAGE_BYTES
        if (needed := window * _ROOM_FOR_ONE) <= room:
            return span, window * _ROOM_FOR_TWO <= room
        if record >= WORTH_A_REQUEST_BYTES:  # Then a part of a window can be fetched alone.
            return max(1, int(room / 4 / record)), True
        if self._can_have(needed):
            return span, False
        fitting = int((room / _ROOM_FOR_ONE / WINDOW_BLOCKS - PAGE_BYTES) / record)
        smaller = f"Use block_size={fitting} or less, or raise" if fitting > 0 else "Raise"
        raise self._refusal(
            f"With block_size={shuffle.block_size}, a window of", needed, f"{smaller} --cache-size."
        )

    def _can_have(self, needed: float) -> bool:
        """Whether there is so much room, for a request that is otherwise refused."""
        if needed > self._room:
            self._room = self._first.cache.overdraw(math.ceil(needed))
        return needed <= self._room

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
        if not self._can_have(needed := (greatest - least + 1) * self._record):
            what = f"Reading {greatest - least + 1:,} records at once from"
            advice = "Raise --cache-size or, unless you are packing, lower the batch size."
            raise self._refusal(what, needed, advice)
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
    """Major faults and blocks read. Not by `resource`, which keeps the GIL in the system call."""
    usage = (ctypes.c_long * 18)()  # struct rusage
    _libc.getrusage(resource.RUSAGE_SELF, usage)
    return int(usage[9] + usage[11])
