"""TensorProto, as `tf.io.parse_tensor` reads it."""

import math
from typing import Any

import numpy as np

from shardserve.execution.memory import claim
from shardserve_client.core.columns import Array, object_array
from shardserve_client.specs.decoded import BadValueError

from .messages import MalformedError, define, parse

MAX_TENSOR_BYTES = 1 << 30
_MAX_AXES = 32

_Tensor = define(
    "Tensor",
    single=["dtype", "content"],
    dtype=(1, "int32"),
    shape=(2, "bytes"),
    content=(4, "bytes"),
    floats=(5, "float"),
    doubles=(6, "double"),
    ints=(7, "int32"),
    strings=(8, "bytes"),
    complex_floats=(9, "float"),
    int64s=(10, "int64"),
    bools=(11, "bool"),
    complex_doubles=(12, "double"),
    halves=(13, "int32"),
    uint32s=(16, "uint32"),
    uint64s=(17, "uint64"),
)
_Shape = define("Shape", dimensions=(2, "bytes"))
_Dimension = define("Dimension", single=["size"], size=(1, "int64"))

_STRING, _BFLOAT16 = 7, 14

# TensorFlow's number: the NumPy type, the list that may hold it, and the type of that list's items.
_TYPES = {
    1: ("<f4", "floats", "<f4"),
    2: ("<f8", "doubles", "<f8"),
    3: ("<i4", "ints", "<i4"),
    4: ("u1", "ints", "u1"),
    5: ("<i2", "ints", "<i2"),
    6: ("i1", "ints", "i1"),
    _STRING: ("O", "strings", "O"),
    8: ("<c8", "complex_floats", "<f4"),
    9: ("<i8", "int64s", "<i8"),
    10: ("?", "bools", "?"),
    _BFLOAT16: ("<u2", "halves", "<u2"),
    17: ("<u2", "ints", "<u2"),
    18: ("<c16", "complex_doubles", "<f8"),
    19: ("<f2", "halves", "<u2"),
    22: ("<u4", "uint32s", "<u4"),
    23: ("<u8", "uint64s", "<u8"),
}


def decode_tensor(data: memoryview) -> Array:
    """NumPy has no bfloat16, so that becomes float32, which holds it exactly."""
    try:
        tensor = parse(_Tensor, bytes(data))
        dimensions = parse(_Shape, b"".join(tensor.shape)).dimensions
        if len(dimensions) > _MAX_AXES:
            raise BadValueError(f"declares {len(dimensions):,} axes; a tensor may have {_MAX_AXES}")
        shape = tuple(parse(_Dimension, dimension).size for dimension in dimensions)
    except MalformedError:
        raise BadValueError("is not a serialized tensor") from None
    if (number := tensor.dtype) not in _TYPES:
        raise BadValueError(
            f"is not a serialized tensor of a known type: its dtype is number {number}"
        )
    room = math.prod(size or 1 for size in shape) * np.dtype(_TYPES[number][0]).itemsize
    if number == _STRING and tensor.strings:  # The last is repeated to fill the shape.
        room += max(0, math.prod(shape) - len(tensor.strings)) * len(tensor.strings[-1])
    if min(shape, default=0) < 0 or room > MAX_TENSOR_BYTES:
        raise BadValueError(f"declares shape {shape}; a tensor may have {MAX_TENSOR_BYTES:,} bytes")
    claim(len(tensor.content) or room)
    values = _values(tensor, number, math.prod(shape))
    if number == _BFLOAT16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.reshape(shape)


def _values(tensor: Any, number: int, count: int) -> Array:
    code, list_name, item_code = _TYPES[number]
    dtype, listed = np.dtype(code), getattr(tensor, list_name)
    if content := tensor.content:
        if number == _STRING:
            raise BadValueError("is a tensor of strings in a packed form that cannot be read")
        if len(content) != count * dtype.itemsize:
            raise BadValueError(
                f"should hold {count * dtype.itemsize:,} bytes, but has {len(content):,}"
            )
        return np.frombuffer(content, "u1") != 0 if code == "?" else np.frombuffer(content, dtype)
    if number == _STRING:
        values = object_array(listed or [b""], len(listed) or 1)
    else:
        exact = np.uint64 if list_name == "uint64s" else None
        items = np.array(list(listed), exact).astype(item_code)
        per_value = dtype.itemsize // items.itemsize
        values = items[: len(items) // per_value * per_value].view(dtype)
        values = values if len(values) else np.zeros(1, dtype)
    # A short list stands for one that goes on with its last value.
    return (
        values[:count] if count <= len(values) else np.pad(values, (0, count - len(values)), "edge")
    )
