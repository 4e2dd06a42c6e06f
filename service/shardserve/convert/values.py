"""How Python and NumPy values are stored, and the form that gives them back."""

import contextlib
import math
import struct
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shardserve_client import Ragged
from shardserve_client.core.columns import Array
from shardserve_client.core.schema import ValueType
from shardserve_client.errors import RowError
from shardserve_client.specs import Audio, Image, Raw, Spec, Tensor, Text, Video
from shardserve_client.specs.numbers import checked_cast

from . import protobuf

Storage = Literal["int64", "float32", "bytes", "raw", "tensor"]


class Unstorable(Exception):
    """A value that cannot be stored. The message follows the feature's name: "holds a dict"."""


class Form(NamedTuple):
    """A value's storage, dtype and shape."""

    storage: Storage | None
    """None for an empty list, which suits any."""
    dtype: str
    """A NumPy name, "text" or "bytes"."""
    shape: tuple[int, ...]
    """-1 where records differ."""

    @property
    def type(self) -> ValueType | None:
        return "bytes" if self.storage == "raw" or self.storage == "tensor" else self.storage


_INTEGER, _FLOAT = Form("int64", "int64", ()), Form("float32", "float32", ())
_TEXT, _BYTES = Form("bytes", "text", ()), Form("bytes", "bytes", ())
_EMPTY = Form(None, "", (0,))


def encode_value(value: Any, spec: Spec | None, known: Form | None) -> tuple[Form, bytes]:
    """One record's value as a body. `known` is the form of the feature's earlier values."""
    if isinstance(value, bytes | bytearray | memoryview):
        return _BYTES, protobuf.delimited(1, bytes(value))
    if isinstance(value, str):
        return _TEXT, protobuf.delimited(1, _utf8(value))
    if spec is None:
        if type(value) is int and known in (None, _INTEGER) and -(2**63) <= value < 2**63:
            return _INTEGER, protobuf.varint(value)
        if type(value) is float and known in (None, _FLOAT) and abs(value) < 1e38:
            return _FLOAT, struct.pack("<f", value)
    array = _as_array(value, spec, known)
    if array is None:
        return _EMPTY, b""
    if array.dtype.kind in "OSUT":
        return _encode_strings(array)
    form = _form_of(array.dtype, array.shape, spec)
    if form.storage == "int64" and array.size < 100:
        return form, b"".join(map(protobuf.varint, array.ravel().tolist()))
    return form, _numeric_bodies(array[None], form, spec)[0]


def encode_regular(
    column: Any, spec: Spec | None, known: Form | None
) -> tuple[Form, Sequence[bytes]] | None:
    """A column's bodies all at once; or None, if its rows must be looked at one by one."""
    if isinstance(column, Ragged):
        return _encode_ragged(column, spec)
    if hasattr(column, "mask"):
        return None
    if isinstance(column, np.ndarray) and column.dtype.kind not in "OSUT":
        form = _form_of(column.dtype, column.shape[1:], spec)
        return form, _numeric_bodies(column, form, spec)
    types = set(map(type, column))
    if types <= {int, float, list, tuple}:  # Together, so that [1, 2.5] is all floats.
        with contextlib.suppress(Unstorable):
            array = _as_array(list(column), spec, known)
            if array is not None and array.dtype.kind not in "OSUT":
                return encode_regular(array, spec, known)
    if types == {str}:
        return _TEXT, protobuf.bytes_bodies(list(map(_utf8, column)))
    return (_BYTES, protobuf.bytes_bodies(column)) if types == {bytes} else None


def _encode_ragged(column: Ragged, spec: Spec | None) -> tuple[Form, Sequence[bytes]] | None:
    items, lengths = column.values, column.lengths
    if isinstance(items, Ragged) or items.dtype.kind in "OSUT":
        return None
    length = int(lengths[0]) if (lengths == lengths[0]).all() else -1
    form = _form_of(items.dtype, (length, *items.shape[1:]), spec)
    offsets = (column.offsets - column.offsets[0]) * math.prod(items.shape[1:])
    items = items[column.offsets[0] : column.offsets[-1]]
    if form.storage == "int64":
        return form, protobuf.integer_bodies(items, offsets)
    if form.storage == "float32":
        return form, protobuf.cut(np.ascontiguousarray(items, "<f4"), 4 * np.diff(offsets))
    return None


def _form_of(dtype: np.dtype[Any], shape: tuple[int, ...], spec: Spec | None) -> Form:
    """TensorFlow's own lists where they lose nothing, except for arrays of single bytes."""
    name = dtype.name
    if dtype.kind not in "biufc" and name != "bfloat16":
        raise Unstorable(f"is of type {dtype}; convert it to numbers, text or bytes")
    if isinstance(spec, Raw):
        if all(isinstance(size, int) and size > 0 for size in spec.shape) and (
            math.prod(spec.shape) != math.prod(shape)
        ):
            raise Unstorable(f"has shape {shape}, but its spec says {spec.shape}")
        return Form("raw", np.dtype(spec.stored_dtype).name, shape)
    if isinstance(spec, Tensor):
        return Form("tensor", name, shape)
    if isinstance(spec, Image | Video) and spec.stored_shape and name == spec.stored_dtype:
        return Form("raw", name, shape)
    if isinstance(spec, Image | Video | Audio | Text):
        raise Unstorable(f"holds numbers, but {spec!r} reads encoded bytes; arrays need no spec")
    if name == "float32":
        return Form("float32", name, shape)
    is_listed = dtype.kind in "biu" and name != "uint64" and not (name == "uint8" and shape)
    return Form("int64" if is_listed else "raw", name, shape)


def _numeric_bodies(rows: Array, form: Form, spec: Spec | None) -> list[bytes]:
    width = math.prod(rows.shape[1:])
    if form.storage == "int64":
        return protobuf.integer_bodies(rows, np.arange(len(rows) + 1) * width)
    dtype = rows.dtype if rows.dtype.byteorder != ">" else rows.dtype.newbyteorder("<")
    if isinstance(spec, Raw):
        dtype = np.dtype(spec.stored_dtype)
        rows = _cast(rows, dtype)
    rows = np.ascontiguousarray(rows, dtype)
    if form.storage == "tensor":
        return protobuf.bytes_bodies([protobuf.tensor_proto(row) for row in rows])
    pieces = protobuf.cut(rows, np.full(len(rows), width * dtype.itemsize))
    return pieces if form.storage == "float32" else protobuf.bytes_bodies(pieces)


def _cast(array: Array, dtype: np.dtype[Any]) -> Array:
    try:
        result = checked_cast(array.reshape(-1), dtype).reshape(array.shape)
    except RowError as error:
        raise Unstorable(error.problem) from None
    if dtype.kind in "biu" and array.dtype != dtype and (result != array).any():
        raise Unstorable(f"holds {array[result != array][0]}, which {dtype} cannot hold")
    return result


def _as_array(value: Any, spec: Spec | None, known: Form | None) -> Array | None:
    """Python's numbers have no width of their own, so they take the feature's, or TensorFlow's."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise Unstorable("is partly masked; fill it first")
    if hasattr(value, "__array__"):
        value = exact_array(value)
        if value.dtype != object:
            return np.asarray(value)
    try:
        items = np.array(value.tolist() if isinstance(value, np.ndarray) else value, object)
    except ValueError:
        raise Unstorable("has rows of different shapes; write it in feature_lists") from None
    if not items.size:
        return None
    types = set(map(type, items.flat))
    if all(issubclass(t, str) for t in types) or all(issubclass(t, bytes) for t in types):
        return items
    if any(issubclass(t, list | tuple | np.ndarray) for t in types):
        raise Unstorable("has rows of different lengths; write it in feature_lists")
    if not all(issubclass(t, int | float | complex | np.number | np.bool_) for t in types):
        held = " and ".join(sorted(t.__name__ for t in types))
        raise Unstorable(f"holds {held}, but must be all numbers, all text or all bytes")
    if _has_dtype(value):
        array = np.array(value.tolist() if isinstance(value, np.ndarray) else value)
    else:
        array = _python_numbers(items, types, spec, known)
    if array.dtype.kind in "fc" and any(issubclass(t, int | np.integer) for t in types):
        for given, stored in zip(items.flat, array.ravel().tolist(), strict=True):
            if isinstance(given, int | np.integer) and int(given) != stored:
                raise Unstorable(f"holds {given}, which {array.dtype} would round")
    return array


def exact_array(value: Any) -> Array:
    """pandas, Polars and Arrow give integers with gaps as floats, which would round long ones."""
    array = np.asarray(value)
    listed = getattr(value, "to_pylist", None) or getattr(value, "to_list", None)
    if listed and array.dtype == np.float64 and (abs(array) >= 2**53).any():
        integers = [item if type(item) is int else None for item in listed()]
        if any(integers):
            return np.array(integers, object)
    return array


def _has_dtype(value: Any) -> bool:
    while isinstance(value, list | tuple) or (getattr(value, "dtype", None) == np.dtype(object)):
        value = value[0]
    return hasattr(value, "dtype")


def _python_numbers(items: Array, types: set[type], spec: Spec | None, known: Form | None) -> Array:
    wanted = known.dtype if known and known.storage in ("float32", "raw") else None
    wanted = np.dtype(spec.stored_dtype).name if isinstance(spec, Raw) else wanted
    try:
        if any(issubclass(t, complex | np.complexfloating) for t in types):
            return items.astype(np.complex128)
        if all(issubclass(t, int | np.integer) for t in types):
            own = "uint64" if wanted == "uint64" else bool if types == {bool} else np.int64
            exact = items.astype(own)
            array = exact if wanted is None else _cast(exact, np.dtype(wanted))
        else:
            wanted = wanted if (wanted and isinstance(spec, Raw)) or wanted == "float64" else None
            array = _cast(items.astype(np.float64), np.dtype(wanted or "float32"))
    except OverflowError:
        raise Unstorable("holds an integer beyond int64; write it as text or uint64") from None
    return array


def _encode_strings(array: Array) -> tuple[Form, bytes]:
    items = array.ravel().tolist()
    is_text = isinstance(items[0], str) if items else array.dtype.kind != "S"
    body = b"".join(protobuf.bytes_bodies(list(map(_utf8, items)) if is_text else items))
    return Form("bytes", "text" if is_text else "bytes", array.shape), body


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise Unstorable(f"holds {text[error.start]!r}, which UTF-8 cannot encode") from None
