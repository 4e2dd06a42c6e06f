"""Stored values in bulk: what the server parses, the wire carries and a spec shapes."""

import io
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .schema import ValueType

Array = NDArray[Any]

_COPIED_BYTES = 1 << 16
_NUMBERS: dict[str, np.dtype[Any]] = {"int64": np.dtype(np.int64), "float32": np.dtype(np.float32)}
_OBJECT = np.dtype(object)


@dataclass(frozen=True)
class Layout:
    """The form of a column: which stored feature it holds, and what is demanded of that."""

    key: str | None
    """None stands for the whole serialized record."""
    type: ValueType
    width: int | None = None
    """The exact number of values in each row; with `keep_steps`, in each step."""
    keep_steps: bool = False
    """Otherwise a feature list's steps are joined."""
    required: bool = True
    """Otherwise a row without values is left as `width` zeros or empty strings."""

    @property
    def is_ragged(self) -> bool:
        return self.width is None or self.keep_steps


class Column(NamedTuple):
    """One feature of every row. Integers may be of any type that holds them."""

    values: Array
    """Numbers, or bytes values end to end. If two-dimensional, one bytes value to a row,
    padded with zeros, and no value ends in a zero of its own."""
    sizes: Array | None = None
    """The size of each bytes value."""
    counts: Array | None = None
    """Values in each row, or in each step; only where the layout has no width."""
    steps: Array | None = None
    """Steps in each row."""
    present: Array | None = None
    """Which rows had values; only where the layout has a width and is not required."""


def offsets_of(counts: Array) -> NDArray[np.int64]:
    offsets = np.zeros(len(counts) + 1, np.int64)
    offsets[1:] = counts
    return np.add.accumulate(offsets, out=offsets)


def reuse_freed_memory() -> None:
    """Have the allocator keep batch-sized blocks, rather than fault in new pages for each.

    Glibc does so for blocks up to the size of the largest that it has seen freed.
    """
    np.empty(31 << 20, np.uint8)


def object_array(items: Any, count: int) -> Array:
    """A flat array of the items, whatever their own shapes."""
    return np.fromiter(items, object, count)


def packed_bytes(column: Column) -> tuple[Array, NDArray[np.int64]]:
    """A bytes column's values end to end, and their sizes."""
    values = column.values
    if column.sizes is not None:
        return values, column.sizes.astype(np.int64)
    sizes = np.char.str_len(values.view(f"S{values.shape[1]}")[:, 0]).astype(np.int64)
    return values[np.arange(values.shape[1]) < sizes[:, None]], sizes


def stored_values(column: Column, type: ValueType) -> Array:
    """A flat array of int64, float32 or `bytes` objects."""
    values, sizes = column.values, column.sizes
    if type != "bytes":
        # Labels that a caller keeps must not keep a whole frame of pixels alive.
        return values.astype(_NUMBERS[type], copy=values.nbytes < _COPIED_BYTES)
    if sizes is None:
        return values.view(_string_type(values.shape[1])).ravel().astype(_OBJECT)
    if len(values) and len(values) == int(sizes[0]) * len(sizes) and (sizes == sizes[0]).all():
        return values.view(f"V{sizes[0]}").astype(object)
    return object_array(map(io.BytesIO(values.data).read, sizes.tolist()), len(sizes))


@lru_cache
def _string_type(width: int) -> np.dtype[Any]:
    return np.dtype(f"S{width}")
