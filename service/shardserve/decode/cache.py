"""The cache of decoded images, which all of a process's streams share."""

import os
import threading
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from shardserve.execution.executor import executor
from shardserve_client.core.columns import Array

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


_cache: PixelCache | None = None


def cache() -> PixelCache:
    global _cache
    if _cache is None or _cache.budget != executor.settings.decode_cache:
        _cache = PixelCache(executor.settings.decode_cache)
    return _cache


def _after_fork() -> None:
    if _cache is not None:  # One of the parent's threads may have held the lock.
        _cache.lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
