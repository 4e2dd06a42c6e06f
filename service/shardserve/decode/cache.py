"""The cache of decoded images, which all of a process's streams share.

An epoch visits every image once, so evicting the least recently used would only ever drop what
is needed next. Instead, images belong to the workload that last used them, and a workload never
evicts its own. A full cache evicts only those of an idle workload: one that has been absent for
more look-ups than the cache has images, and for twice as many as ever before. The second
condition is what lets training and validation alternate.
"""

import os
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardserve.execution.executor import executor
from shardserve_client.core.columns import Array

from .augment import IDENTITY, Transform

_SLAB_BYTES = 32 << 20
_ENTRY_BYTES = 600
"""What Python spends on a key and an array's description."""
_IDLE_SECONDS = 3600
"""After this, a workload is idle whatever its history, which is forgotten."""


@dataclass(eq=False)
class Workload:
    """One view, read with one set of image options. Its ages are counted in look-ups."""

    last_lookup: int = 0
    last_time: float = -_IDLE_SECONDS
    longest_absence: int = 0


@dataclass(eq=False)
class _Slab:
    """The unit of allocation and eviction. Large ones are given huge pages, which fill faster."""

    workload: Workload
    memory: Array
    filled: int = 0
    keys: list[Hashable] = field(default_factory=list)


class Entry(NamedTuple):
    """A cached image."""

    pixels: Array
    transform: Transform
    slab: _Slab


class PixelCache:
    """Images by key, within a budget of bytes."""

    def __init__(self, budget: int) -> None:
        self.budget, self.used = budget, 0
        self.is_full = False
        """Whether an image has found no room, and no workload has been seen idle since."""
        self.lock = threading.Lock()
        self._entries: dict[Hashable, Entry] = {}
        self._slabs: set[_Slab] = set()
        self._filling: dict[Workload, _Slab] = {}
        self._workloads = lru_cache(1024)(lambda key: Workload())
        self._lookups = 0

    def begin_batch(self, workload_key: Hashable, lookups: int) -> Workload:
        with self.lock:
            workload, now = self._workloads(workload_key), time.monotonic()
            absence = max(workload.longest_absence, self._lookups - workload.last_lookup)
            workload.longest_absence = absence if now - workload.last_time < _IDLE_SECONDS else 0
            self._lookups += lookups
            workload.last_lookup, workload.last_time = self._lookups, now
            self.is_full = self.is_full and not self._idle_slab(workload)
        return workload

    def get(self, key: Hashable, workload: Workload) -> Entry | None:
        if entry := self._entries.get(key):
            entry.slab.workload = workload
        return entry

    def put(
        self, key: Hashable, workload: Workload, pixels: Array, transform: Transform = IDENTITY
    ) -> None:
        size = -(-pixels.nbytes // 64) * 64
        with self.lock:
            if self.is_full or key in self._entries or not (slab := self._room(workload, size)):
                return
            copy: Array = np.ndarray(pixels.shape, pixels.dtype, slab.memory, slab.filled)
            slab.filled += size
            slab.keys.append(key)
        copy[...] = pixels
        copy.flags.writeable = False
        with self.lock:
            if slab in self._slabs:
                self._entries[key] = Entry(copy, transform, slab)

    def _room(self, workload: Workload, size: int) -> _Slab | None:
        """A slab with `size` bytes to spare. Each of a workload's is up to twice its last."""
        slab = self._filling.get(workload)
        if slab:
            slab.workload = workload
        needed = 0 if slab and slab.filled + size <= len(slab.memory) else size
        while (free := self.budget - self.used - _ENTRY_BYTES) < needed:
            if size > self.budget or not (idle := self._idle_slab(workload)):
                self.is_full = free < self.budget // 2  # Not for one outsize image.
                return None
            self._evict(idle)
        if needed:
            most = min(2 * len(slab.memory) if slab else 0, _SLAB_BYTES, self.budget // 16)
            needed *= max(1, min(most, free) // size)
            slab = self._filling[workload] = _Slab(workload, np.empty(needed, np.uint8))
            self._slabs.add(slab)
        self.used += needed + _ENTRY_BYTES
        return slab

    def _idle_slab(self, active: Workload) -> _Slab | None:
        by_workload = {slab.workload: slab for slab in self._slabs if slab.workload is not active}
        for workload, slab in by_workload.items():
            allowed = max(len(self._entries), 2 * workload.longest_absence)
            is_old = time.monotonic() - workload.last_time >= _IDLE_SECONDS
            if is_old or self._lookups - workload.last_lookup > allowed:
                return slab
        return None

    def _evict(self, slab: _Slab) -> None:
        self._slabs.remove(slab)
        self._filling = {key: other for key, other in self._filling.items() if other is not slab}
        self.used -= len(slab.memory) + _ENTRY_BYTES * len(slab.keys)
        for key in slab.keys:
            self._entries.pop(key, None)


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
