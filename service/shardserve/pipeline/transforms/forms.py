"""The forms of a transform's outputs, and the columns that rows of one form make."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from shardserve_client import Ragged
from shardserve_client.core.columns import Array, object_array, offsets_of

Value = Array | Ragged
Shape = tuple[int | None, ...]
Kind = Literal["dense", "ragged", "padded", "arrays"]
"""Rows of one shape; of any length, joined or padded to the longest; or of any shape."""


class Form(NamedTuple):
    """What every row of an output has in common."""

    kind: Kind
    dtype: str | None
    """None while only empty lists have been seen."""
    shape: Shape
    zero: Array
    """The item that fills a masked row."""

    @classmethod
    def of(cls, kind: Kind, value: Value, shape: Shape) -> "Form":
        items = _items(value)
        zero = np.zeros((), items.dtype)
        if items.dtype == object and items.size:
            zero[()] = items.flat[0][:0] if np.ndim(items.flat[0]) else type(items.flat[0])()
        varying = len(shape) if kind == "arrays" else int(kind != "dense")
        return cls(kind, dtype_of(value), (*[None] * varying, *shape[varying:]), zero)

    def check(self, value: Value, shape: Shape) -> None:
        """Raises ValueError unless rows of that type and shape have this form."""
        dtype = dtype_of(value)
        if dtype and dtype != self.dtype:
            raise ValueError(f"as {dtype}, but as {self.dtype} for other rows")
        if self.kind == "dense":
            if shape != self.shape:
                raise ValueError(
                    f"with shape {shape}, but with {self.shape} for other rows. If its length may "
                    "differ, name it in the transform's varying=[...]"
                )
        elif self.kind != "arrays":
            if not shape:
                raise ValueError("as a single value, though its length varies")
            if shape[1:] != self.shape[1:] and (dtype or shape[0] != 0):
                raise ValueError(f"with shape {shape}, but with {self.shape} for other rows")

    def stack(self, rows: Sequence[Value | None]) -> Value:
        """The column of checked rows, with a blank for each None. Padding is left to be done."""
        blank = _blank(self.shape, self.zero, self.kind != "arrays")
        filled: list[Any] = [blank if row is None or not dtype_of(row) else row for row in rows]
        if self.kind == "dense":
            return np.stack(filled)
        if self.kind == "arrays":
            return object_array(filled, len(filled))
        return Ragged(concatenate(filled), offsets_of(np.array(list(map(len, filled)))))


def as_value(given: Any) -> Value:
    """A copy of a function's output, made of numbers, text or bytes. Raises ValueError."""
    if isinstance(given, Ragged):
        rows = given[:]
        return Ragged(as_value(rows.values), rows.offsets)
    if isinstance(given, list | tuple) and not given:
        return np.empty(0, object)
    try:
        array = np.asarray(given, object if isinstance(given, str | bytes) else None)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"as something that is not an array ({error!s:.200})") from None
    if array.dtype.kind in "biuf" and array.itemsize <= 8:
        return array.astype(array.dtype.newbyteorder("="), order="C")
    if array.dtype.kind not in "OSUT":
        raise ValueError(f"as {array.dtype}, which a batch cannot hold")
    # From what was given, as NumPy's own strings lose their trailing zeros.
    items = list(map(_as_item, np.asarray(given, object).flat))
    if len(set(map(type, items))) > 1:
        raise ValueError("as a mixture of types")
    return object_array(items, len(items)).reshape(array.shape)


def _as_item(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return as_value(item)
    if isinstance(item, str | bytes):  # A subclass would need the function's module to unpickle.
        return str.__str__(item) if isinstance(item, str) else bytes(item)
    raise ValueError(f"as {type(item).__name__}, rather than as numbers, text or bytes")


def dtype_of(value: Value) -> str | None:
    items = _items(value)
    if items.dtype != object:
        return _dtype_name(items.dtype)
    if not items.size:
        return None
    return "arrays" if isinstance(items.flat[0], np.ndarray) else type(items.flat[0]).__name__


@cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # It takes NumPy microseconds.


def shape_of(value: Any) -> Shape:
    if isinstance(value, Ragged):
        return (len(value), None, *shape_of(value.values)[1:])
    return getattr(value, "shape", ())


def kind_of(column: Value) -> Kind:
    if isinstance(column, Ragged):
        return "ragged"
    return "arrays" if column.ndim == 1 and dtype_of(column) == "arrays" else "dense"


def concatenate(parts: Sequence[Any]) -> Value:
    if not isinstance(parts[0], Ragged):
        return np.concatenate(parts)
    lengths = np.concatenate([part.lengths for part in parts])
    return Ragged(concatenate([part.values for part in parts]), offsets_of(lengths))


def _items(value: Value) -> Array:
    return _items(value.values) if isinstance(value, Ragged) else value


def _blank(shape: Shape, zero: Array, is_nested: bool) -> Value:
    if is_nested and None in shape[1:]:
        return Ragged(_blank(shape[1:], zero, True), [0])
    return np.broadcast_to(zero, [size or 0 for size in shape])
