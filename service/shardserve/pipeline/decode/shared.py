"""The cache of decoded images, and the decoding threads, which all of a process's streams share."""

import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from shardserve.settings import Settings
from shardserve_client.columns import Array

_SLAB_BYTES = 32 << 20
_ENTRY_BYTES = 600
"""What Python spends on a key and an array's description."""


class Cached(NamedTuple):
    pixels: Array
    summary: tuple[float, ...]


class PixelCache:
    """Admits until it is full, and never evicts.

    An epoch visits every image once, so evicting would only ever drop what is needed next.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = 0
        self.is_full = False
        """Set when an image finds no room and little is left."""
        self.lock = threading.Lock()
        self._entries: dict[Hashable, Cached] = {}
        self._slab: Array = np.empty(0, np.uint8)

    def get(self, key: Hashable) -> Cached | None:
        return self._entries.get(key)

    def put(self, key: Hashable, pixels: Array, summary: tuple[float, ...] = ()) -> None:
        size = -(-pixels.nbytes // 64) * 64
        with self.lock:
            if key in self._entries or not self._make_room(size):
                return
            memory, self._slab = self._slab[:size], self._slab[size:]
        copy: Array = np.ndarray(pixels.shape, pixels.dtype, memory)
        copy[...] = pixels
        copy.flags.writeable = False
        self._entries[key] = Cached(copy, summary)

    def _make_room(self, size: int) -> bool:
        """Memory comes in slabs, which are large enough to be given huge pages."""
        free = self.budget - self.used - _ENTRY_BYTES
        grant = 0 if size <= len(self._slab) else max(size, min(_SLAB_BYTES, free // 2))
        if grant > free:
            self.is_full = free < _SLAB_BYTES
            return False
        if grant:
            self._slab = np.empty(grant, np.uint8)
        self.used += grant + _ENTRY_BYTES
        return True


class _Shared:
    def __init__(self, settings: Settings) -> None:
        self.cache = PixelCache(settings.decode_cache)
        self.threads = settings.threads
        self.pool = ThreadPoolExecutor(self.threads, "shardserve-decode")
        self.busy: set[int] = set()
        """The threads that are decoding now."""


_shared: _Shared | None = None


def configure(settings: Settings) -> None:
    """Size the cache and the threads. Until then, they follow the SHARDSERVE_* variables."""
    global _shared
    wanted = (settings.decode_cache, settings.threads)
    if _shared is None or (_shared.cache.budget, _shared.threads) != wanted:
        _shared = _Shared(settings)


def _current() -> _Shared:
    if _shared is None:
        configure(Settings())
    assert _shared is not None
    return _shared


def cache() -> PixelCache:
    return _current().cache


def for_each(work: Callable[[int], Any], count: int, in_parallel: bool) -> None:
    """Call `work` on each number below `count`. Small jobs would only fight for Python's lock."""
    shared, numbers = _current(), iter(range(count))

    def drain(is_helper: bool) -> None:
        shared.busy.add(threading.get_ident())
        try:
            # When other batches have taken up the cores, helping would only add to the fight.
            while not is_helper or len(shared.busy) <= shared.threads:
                if (number := next(numbers, None)) is None:
                    break
                work(number)
        finally:
            shared.busy.discard(threading.get_ident())

    helpers = min(shared.threads - len(shared.busy), count) - 1 if in_parallel else 0
    futures = [shared.pool.submit(drain, True) for _ in range(helpers)]
    drain(False)
    for future in futures:
        if not future.cancel():
            future.result()


def _after_fork() -> None:
    if _shared is not None:  # The parent's threads are gone, and one may have held the lock.
        _shared.pool = ThreadPoolExecutor(_shared.threads, "shardserve-decode")
        _shared.busy.clear()
        _shared.cache.lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
