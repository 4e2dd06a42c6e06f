"""Rows of differing lengths."""

import operator
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import RequestError
from . import buffers
from .arguments import whole_number
from .columns import Array, offsets_of


class Ragged:
    """Rows of differing lengths: `values[offsets[i]:offsets[i + 1]]`. `values` may be Ragged."""

    __slots__ = ("offsets", "values")

    def __init__(self, values: "Array | Ragged", offsets: ArrayLike) -> None:
        self.values = values
        self.offsets: NDArray[np.int64] = np.asarray(offsets, np.int64)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.offsets.nbytes

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        """One row; or, given a slice, a mask or row numbers, a Ragged of those rows."""
        if not isinstance(index, slice) and np.ndim(index) == 0:
            row = range(len(self))[operator.index(index)]
            return self.values[self.offsets[row] : self.offsets[row + 1]]
        starts = self.offsets[:-1][index]
        lengths = self.offsets[1:][index] - starts
        offsets = offsets_of(lengths)
        items = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return Ragged(self.values[items], offsets)

    def __iter__(self) -> Iterator[Any]:
        return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def __repr__(self) -> str:
        return f"Ragged({len(self)} rows, {len(self.values)} items, {self.dtype})"

    def tolist(self) -> list[Any]:
        items = self.values.tolist()
        return [items[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def to_dense(self, fill: Any = 0, length: int | None = None) -> Array:
        """Pad every row to `length`, or to the longest. For bytes and text, 0 means empty."""
        items = self.values.to_dense(fill) if isinstance(self.values, Ragged) else self.values
        lengths = self.lengths
        longest = int(lengths.max(initial=0))
        length = longest if length is None else whole_number("length", length, longest)
        return pad(items, lengths, length, fill, items.dtype)


def pad(items: Array, lengths: Array, length: int, fill: Any, dtype: np.dtype[Any]) -> Array:
    """Rows of `length` that begin with so many items each, which are cast as they are copied."""
    shape = (len(lengths), length, *items.shape[1:])
    if dtype.kind in "biuf" and type(fill) is int and not fill:
        dense = buffers.zeros(shape, dtype)
    else:
        dense = buffers.empty(shape, dtype)
        dense.fill(_fill_value(fill, items, dtype))
    if items.ndim > 1 and items.size and items.dtype == dtype and not dtype.hasobject:
        # NumPy copies whole runs only where the mask has all of the array's axes.
        item = np.dtype((np.void, items[0].nbytes))
        flat = np.ascontiguousarray(items).reshape(-1).view(item)
        dense.reshape(len(lengths), -1).view(item)[_leading_mask(lengths, length)] = flat
    else:
        dense[_leading_mask(lengths, length)] = items
    return dense


def _leading_mask(lengths: Array, width: int) -> Array:
    """Row `i` is true in its first `lengths[i]` places. Copying windows beats comparing."""
    edge = b"\1" * width + bytes(width)
    mask: Array = np.ndarray((width + 1, width), bool, edge, 0, (1, 1))[width - lengths]
    return mask


def _fill_value(fill: Any, items: Array, dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "O":
        if isinstance(fill, int) and fill == 0:
            return "" if items.size and isinstance(items.flat[0], str) else b""
        return fill
    try:
        with np.errstate(all="raise"):
            value = dtype.type(fill)
        if np.ndim(value) or (dtype.kind in "iub" and value != fill):
            raise ValueError
    except (ValueError, TypeError, ArithmeticError):
        raise RequestError(f"The fill {fill!r} cannot be held by {dtype}.") from None
    return value
