"""The reuse of large arrays' memory, which would otherwise be faulted in anew for each batch."""

import contextlib
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_POOLED_BYTES = 1 << 22
"""The allocator itself reuses smaller blocks."""
_CLEARED_BYTES = 1 << 28
_SPARE_BLOCKS = 3
_CACHE_LINE = 64

memory_claim: ContextVar[Callable[[int], None] | None] = ContextVar("memory_claim", default=None)
"""Told of the bytes that padding, casting and inflating take, where a server shapes batches."""
_current: ContextVar["BufferPool | None"] = ContextVar("buffer_pool", default=None)


class BufferPool:
    """The blocks of memory that a stream's batches have used, and nothing refers to any more."""

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=_SPARE_BLOCKS)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Have `empty` take from this pool; but not in a server, whose limits it would escape."""
        token = _current.set(None if memory_claim.get() else self)
        try:
            yield
        finally:
            _current.reset(token)

    def take(self, size: int) -> Array:
        block = self._spare_block(size)
        if block is None:
            block = np.empty(size + _CACHE_LINE, np.uint8)
        # Every view refers to this array and not to the block, as a memoryview lies between.
        lease = np.frombuffer(block.data, np.uint8, size, -block.ctypes.data % _CACHE_LINE)
        weakref.finalize(lease, _give_back, weakref.ref(self), block).atexit = False
        return lease

    def _spare_block(self, size: int) -> Array | None:
        with contextlib.suppress(IndexError):  # Another thread took the last.
            for _ in range(len(self._spare)):
                block = self._spare.pop()
                if size <= len(block) - _CACHE_LINE <= size + size // 4:
                    return block
                self._spare.appendleft(block)
        return None


def _give_back(owner: "weakref.ref[BufferPool]", block: Array) -> None:
    if pool := owner():
        pool._spare.append(block)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """As `np.empty`, but from the pool that is in use if the array is large."""
    size = math.prod(shape) * dtype.itemsize
    if size < _POOLED_BYTES or dtype.hasobject or not (pool := _current.get()):
        return np.empty(shape, dtype)
    return pool.take(size).view(dtype).reshape(shape)


def zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """As `np.zeros`, which is left to make vast arrays, as it need not touch their pages."""
    size = math.prod(shape) * dtype.itemsize
    if not (_POOLED_BYTES <= size <= _CLEARED_BYTES and (pool := _current.get())):
        return np.zeros(shape, dtype)
    memory = pool.take(size)
    memory.fill(0)
    return memory.view(dtype).reshape(shape)


def cast(items: Array, dtype: np.dtype[Any]) -> Array:
    """As `astype` without a needless copy, but into memory from `empty`."""
    if items.dtype == dtype or items.size * dtype.itemsize < _POOLED_BYTES:
        return items.astype(dtype, copy=False)
    result = empty(items.shape, dtype)
    np.copyto(result, items, "unsafe")
    return result
