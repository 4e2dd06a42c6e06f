"""Reading data that is in a store and larger than the cache.

An order is known in advance, so a window of it is fetched at once, and the next while that is
read. Data that fits needs none of this: it is fetched when first missed, and stays.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from shardserve.catalog.fetcher import PAGE_BYTES, Fetcher
from shardserve.storage.objects import in_background
from shardserve_client.core.columns import offsets_of
from shardserve_client.errors import RequestError, ShardserveError

from .readahead import with_readahead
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

_windows: WeakKeyDictionary[Fetcher, dict[Hashable, Future[int]]] = WeakKeyDictionary()
"""Shared by all ranks. A result is the time at which the window's fetch began."""
_lock = threading.Lock()


def with_lookahead(view: Epochs, shuffle: Shuffle) -> Epochs:
    """The view, fetching ahead if its data does not fit. An order that would thrash is refused."""
    snapshots = view.table.snapshots
    remote = {s.reader.fetcher: s.name for s in snapshots if s.reader.fetcher}
    if not (size := sum(fetcher.size for fetcher in remote)):
        return with_readahead(view, shuffle)
    cache = next(iter(remote)).cache
    if size <= (room := cache.room(size)):
        return view

    def refuse(what: str, needed: float, alternative: str) -> RequestError:
        names = ", ".join(map(repr, remote.values()))
        return RequestError(
            f"{what} {names} needs {round(needed):,} bytes in the cache, and "
            f"{cache.describe_room()}, so the same bytes would be fetched over and over. "
            f"{alternative}",
            "cache_too_small",
        )

    record = size / sum(fetcher.records for fetcher in remote)

    def check_reach(positions: int) -> None:
        """A batch, or a window of bucketing or packing, is read all at once."""
        if (needed := positions * record) > room:
            what = f"Reading {positions:,} records at once from"
            raise refuse(what, needed, "Lower the batch size, or raise --cache-size.")

    whole = sum(fetcher.inflated_size for fetcher in remote)
    largest = max(fetcher.largest_inflated for fetcher in remote)
    if largest > room or (shuffle.kind and whole > room):
        alternative = "store the shards uncompressed" if largest > room else "use shuffle=False"
        raise refuse(
            "Inflating the compressed objects of",
            whole if shuffle.kind else largest,
            f"Raise --cache-size, or {alternative}.",
        )
    if shuffle.kind is True:
        if (needed := min(size, whole + view.count * (record + PAGE_BYTES))) > room:
            raise refuse(
                "A global shuffle of", needed, 'Use shuffle="blocks", or raise --cache-size.'
            )
        return view
    if not shuffle.kind:
        span = max(1, int(min(_UNSHUFFLED_BYTES, room / 4) / record))
        return _Lookahead(view, span, check_reach, fetches_next=2 * largest < room)

    span = window_span(view.count, shuffle.block_size)
    window = span * record + -(-span // shuffle.block_size) * PAGE_BYTES
    if (needed := window * _ROOM_FOR_ONE) <= room:
        return _Lookahead(view, span, check_reach, fetches_next=window * _ROOM_FOR_TWO <= room)
    if record >= _WORTH_A_REQUEST_BYTES:  # Then a part of a window can be fetched alone.
        return _Lookahead(view, max(1, int(room / 4 / record)), check_reach, fetches_next=True)
    fitting = int((room / _ROOM_FOR_ONE / WINDOW_BLOCKS - PAGE_BYTES) / record)
    smaller = f"Use block_size={fitting} or less, or raise" if fitting > 0 else "Raise"
    raise refuse(
        f"With block_size={shuffle.block_size}, a window of", needed, f"{smaller} --cache-size."
    )


class _Lookahead:
    """A view whose records are in the cache by the time that it has named them."""

    def __init__(
        self, view: Epochs, span: int, check_reach: Callable[[int], None], fetches_next: bool
    ) -> None:
        self._check_reach = check_reach
        self.table, self.key, self.count = view.table, view.key, view.count
        self._view, self._span, self._fetches_next = view, span, fetches_next
        snapshots = view.table.snapshots
        self._starts = offsets_of(np.array([snapshot.records for snapshot in snapshots]))
        self._fetchers = [snapshot.reader.fetcher for snapshot in snapshots]
        self._first = next(filter(None, self._fetchers))
        self._begun: dict[tuple[int, int], Future[int]] = {}

    def records(self, positions: Numbers, epoch: int, shuffle: Shuffle) -> Numbers:
        if len(positions):
            least, greatest = int(positions.min()), int(positions.max())
            self._check_reach(greatest - least + 1)
            last = greatest // self._span
            for number in range(least // self._span, last + 1):
                self._await(epoch, number, shuffle)
            is_well_in = greatest % self._span >= self._span // 4
            if self._fetches_next and is_well_in and (last + 1) * self._span < self.count:
                self._begin(epoch, last + 1, shuffle, is_awaited=False)
        return self._view.records(positions, epoch, shuffle)

    def _await(self, epoch: int, number: int, shuffle: Shuffle) -> None:
        with contextlib.suppress(ShardserveError):  # The fault may be older than this call.
            self._begin(epoch, number, shuffle, is_awaited=True).result()
            return
        self._begin(epoch, number, shuffle, is_awaited=True).result()

    def _begin(self, epoch: int, number: int, shuffle: Shuffle, is_awaited: bool) -> Future[int]:
        own = self._begun.get((epoch, number))
        if own and not (is_awaited and _has_failed(own)):
            return own
        cache, key = self._first.cache, (self.key, shuffle, self._span, epoch, number)
        with cache.writing():
            evicted_through = cache.ledger.totals()[1]
        with _lock:
            shared = _windows.setdefault(self._first, {})
            work = shared.pop(key, None)
            if not work or _has_failed(work) or (work.done() and work.result() <= evicted_through):
                fetch = partial(self._fetch, epoch, number, shuffle, is_awaited)
                work = in_background("window", fetch)
            shared[key] = self._begun[epoch, number] = work
            _trim(shared)
            _trim(self._begun)
        return work

    def _fetch(self, epoch: int, number: int, shuffle: Shuffle, is_awaited: bool) -> int:
        began, start = time.time_ns(), number * self._span
        positions = np.arange(start, min(start + self._span, self.count))
        records = self._view.records(positions, epoch, shuffle)
        for fetcher, first in zip(self._fetchers, self._starts, strict=False):
            if fetcher:
                fetcher.fetch_window(records - first, is_awaited)
        return began


def _has_failed(work: Future[int]) -> bool:
    return work.done() and work.exception() is not None


def _trim(windows: dict[K, Future[int]]) -> None:
    if len(windows) > _REMEMBERED_WINDOWS:
        del windows[next(iter(windows))]
