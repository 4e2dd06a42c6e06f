"""The cache of decoded images, which all streams of all a server's workers share.

An epoch visits every image once, so evicting the least recently used would only ever drop what
is needed next. Instead, images belong to the workload (a view, read with one set of image options)
that last used them, and a workload never evicts its own. A full cache evicts only those of an idle
workload: one that has been absent for an hour, or for more look-ups than the cache has images and
twice as many as ever before. The last condition is what lets training and validation alternate.

Fresh memory costs a large part of what decoding a JPEG does. So, beyond the first few megabytes,
a JPEG is kept only when it is asked for a second time, and a single pass pays nothing. The
exception is a frame of a window, which its neighbours will ask for in the same pass.

This module provides the memory. All that is in it belongs to native/pixel_cache.c.
"""

import contextlib
import mmap
import os
import tempfile
from multiprocessing.reduction import DupFd
from resource import RLIM_INFINITY, RLIMIT_FSIZE, getrlimit
from typing import Any, NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from shardserve import native
from shardserve.execution.executor import executor
from shardserve.settings import memory_limit
from shardserve_client.core.columns import Array

_TABLE_BYTES = 128 << 10
_SECRET_BYTES = 4096
"""They key the hash, so that nobody can craft an image to pass for another."""


class WorkloadCache(NamedTuple):
    """The cache as one workload uses it. The kernels take this tuple."""

    memory: mmap.mmap
    workload: int
    form: int
    is_eager: bool = False
    """Whether even a JPEG is kept the first time."""

    @classmethod
    def begin_batch(
        cls, view_key: object, form: str, lookups: int, is_eager: bool = False
    ) -> Self | None:
        """None if there is no cache. `form` names the options that the pixels depend on."""
        if (memory := _memory()) is None:
            return None
        name = xxh3_64_intdigest(repr((view_key, form)).encode())
        workload = native.kernels.cache_begin_batch(memory, name, lookups)
        return cls(memory, workload, xxh3_64_intdigest(form.encode()), is_eager)

    def get(self, encoded: memoryview, dtype: np.dtype[Any]) -> tuple[Array, int, int] | None:
        """A flat copy of the pixels, and the height and width of the stored image."""
        found = native.kernels.cache_get(self, encoded)
        return None if found is None else (np.frombuffer(found[0], dtype), found[1], found[2])

    def offer(self, encoded: memoryview, pixels: Array, height: int, width: int) -> None:
        native.kernels.cache_offer(self, encoded, np.ascontiguousarray(pixels), height, width)


class SharedCache:
    """A server's cache, as its parent holds it. Pickled for a worker, it is an `AttachedCache`.

    The file has no name, so it ends with the last process that has it, however that ends.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        if hasattr(os, "memfd_create"):
            self._descriptor = os.memfd_create("shardserve-decode-cache")
        else:
            with tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())
        os.write(self._descriptor, os.urandom(_SECRET_BYTES))
        os.ftruncate(self._descriptor, _size_for(budget))

    def __reduce__(self) -> tuple[Any, ...]:
        return AttachedCache, (DupFd(self._descriptor), self._budget)


class AttachedCache(NamedTuple):
    """A server's cache, as a worker receives it."""

    descriptor: Any
    budget: int

    def use(self) -> None:
        descriptor = self.descriptor.detach()
        _mapped[self.budget] = _map(descriptor, 0, mmap.MAP_SHARED)
        os.close(descriptor)


_mapped: dict[int, mmap.mmap | None] = {}
"""This process's cache, by its budget."""


def _size_for(budget: int) -> int:
    size, largest = _TABLE_BYTES + min(budget, memory_limit()), getrlimit(RLIMIT_FSIZE)[0]
    return size if largest == RLIM_INFINITY else min(size, largest)


def _memory() -> mmap.mmap | None:
    if not (budget := executor.settings.decode_cache) or not native.enabled:
        return None
    if budget not in _mapped:
        for former in _mapped.copy().keys() - {budget}:
            _mapped.pop(former, None)
        return _mapped.setdefault(budget, _private_memory(budget))  # Threads may race to make it.
    return _mapped.get(budget)


def _private_memory(budget: int) -> mmap.mmap | None:
    if (memory := _map(-1, _size_for(budget), mmap.MAP_PRIVATE)) is not None:
        memory.write(os.urandom(_SECRET_BYTES))
        # Huge pages fill three times as fast. The index, at the start, is too sparse for them.
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE, len(memory) // 100 // mmap.PAGESIZE * mmap.PAGESIZE)
    return memory


def _map(descriptor: int, size: int, flags: int) -> mmap.mmap | None:
    """None if that many addresses are refused, as under `ulimit -v`."""
    try:
        return mmap.mmap(descriptor, size, flags)
    except OSError:
        return None


# A copy of the parent's cache could hold its lock.
os.register_at_fork(after_in_child=lambda: _mapped.clear())
