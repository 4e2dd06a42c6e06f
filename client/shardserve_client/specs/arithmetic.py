"""Chains of elementwise operations over a whole batch, at the least cost in CPU and GIL.

Taking each block through all the operations while it is in the CPU's cache saves a third of the
time. But NumPy gives up the GIL in every call, and a busy thread then keeps it for milliseconds,
so as soon as this thread has to wait, the rest is done in one call for each operation.
"""

import math
import sys
from collections.abc import Sequence

import numpy as np

from ..core.columns import Array

Operation = tuple[np.ufunc, Array]
"""A binary function, and its second operand, which broadcasts to the shape of one item."""

_RUN = 1 << 13
"""The values in an inner loop. NumPy copies shorter ones to a buffer first."""
_BLOCK_BYTES = 3 << 17
_MAX_WAITS = 1


def apply_in_turn(operations: Sequence[Operation], items: Array, out: Array) -> None:
    """Fill the contiguous `out` with the results for `items`, computing in the type of `out`."""
    if items.size > _RUN:
        shape = _run_shape(items.shape, max(operand.ndim for _, operand in operations))
        operations = [(function, _tiled(operand, shape)) for function, operand in operations]
        items, out = items.reshape(-1, *shape), out.reshape(-1, *shape)
        done = _apply_in_blocks(operations, items, out)
        items, out = items[done:], out[done:]
    for function, operand in operations:
        items = function(items, operand, out=out, dtype=out.dtype)


def _run_shape(shape: tuple[int, ...], operand_axes: int) -> tuple[int, ...]:
    """The operands' axes, after as many repeats of them as make a long run and divide `shape`."""
    split = len(shape) - operand_axes
    period, repeats = shape[split:], 1
    for axis in reversed(range(split)):
        least, size = -(-_RUN // (repeats * math.prod(period))), shape[axis]
        divisors = (n for n in range(least, least + 64) if not size % n)
        repeats *= next(divisors, size if axis else 1)
    return (repeats, *period)


def _tiled(operand: Array, shape: tuple[int, ...]) -> Array:
    """The operand in that shape, unless it is constant along the inner loop."""
    if operand.size == 1 or (operand.shape[-1] == 1 and math.prod(shape[1:]) > _RUN):
        return operand
    period = np.broadcast_to(operand, shape[1:]).tobytes()
    return np.frombuffer(period * shape[0], operand.dtype).reshape(shape)


if sys.platform == "linux":
    import resource

    def _apply_in_blocks(operations: Sequence[Operation], items: Array, out: Array) -> int:
        """Gives the number of items finished."""
        step = max(1, _BLOCK_BYTES // out[0].nbytes)
        most = _waits() + _MAX_WAITS
        for start in range(0, len(out), step):
            block = out[start : start + step]
            block[...] = items[start : start + step]
            for function, operand in operations:
                if _waits() > most:
                    return start
                function(block, operand, out=block)
        return len(out)

    def _waits() -> int:
        """The times that this thread has slept. A clock would count other processes' turns too."""
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

else:

    def _apply_in_blocks(operations: Sequence[Operation], items: Array, out: Array) -> int:
        """None, as only Linux counts a thread's waits."""
        return 0
