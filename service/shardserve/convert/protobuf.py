"""Serializing Examples, a column at a time.

A *body* is the values of one Feature, serialized. All that goes before a body depends only on
its size, so each distinct prefix is made once, and a record is a join of ready pieces.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import repeat
from operator import add
from typing import Any

import numpy as np

from shardserve.formats.example import VALUE_TYPES
from shardserve_client.core.columns import Array, offsets_of
from shardserve_client.core.schema import ValueType

_TENSOR_DTYPES = {
    "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "complex64": 8,
    "int64": 9, "bool": 10, "bfloat16": 14, "uint16": 17, "complex128": 18, "float16": 19,
    "uint32": 22, "uint64": 23,
}  # fmt: skip


def varint(number: int) -> bytes:
    number &= 2**64 - 1
    digits = bytearray()
    while number > 127:
        digits.append(number & 127 | 128)
        number >>= 7
    digits.append(number)
    return bytes(digits)


@lru_cache(1 << 14)
def opening(field: int, size: int) -> bytes:
    """What goes before `size` bytes to make them a field."""
    return varint(field << 3 | 2) + varint(size)


def delimited(field: int, data: bytes) -> bytes:
    return opening(field, len(data)) + data


def varints(numbers: Array) -> tuple[Array, Array]:
    """Integers as varints end to end, and the size of each."""
    rest = numbers.astype(np.int64, copy=False).ravel().view(np.uint64)
    greatest = int(rest.max(initial=0))
    width = max(1, -(-greatest.bit_length() // 7))
    rest = rest.astype(np.min_scalar_type(greatest))
    digits, used = np.empty((len(rest), width), np.uint8), np.ones((len(rest), width), bool)
    sizes = np.ones(len(rest), np.uint8)
    for place in range(width - 1):
        goes_on = rest > 127
        digits[:, place] = rest.astype(np.uint8) | goes_on.view(np.uint8) * np.uint8(128)
        used[:, place + 1] = goes_on
        sizes += goes_on.view(np.uint8)
        rest >>= 7
    digits[:, -1] = rest
    return np.compress(used.ravel(), digits.ravel()), sizes


def integer_bodies(numbers: Array, offsets: Array) -> list[bytes]:
    data, sizes = varints(numbers)
    return cut(data, np.diff(offsets_of(sizes)[offsets]))


def cut(data: Array, sizes: Array) -> list[bytes]:
    """A contiguous array's bytes, in consecutive pieces."""
    data = data.reshape(-1).view(np.uint8)
    if len(data) and (sizes == sizes[0]).all():
        pieces: list[bytes] = data.view(f"V{sizes[0]}").tolist()
        return pieces
    return list(map(io.BytesIO(data.data).read, sizes.tolist()))


def bytes_bodies(values: Sequence[bytes]) -> list[bytes]:
    """A body for each single value."""
    return list(map(add, by_size(partial(opening, 1), list(map(len, values))), values))


def by_size(make: Callable[[int], bytes], sizes: Sequence[int]) -> Iterator[bytes]:
    made = {size: make(size) for size in set(sizes)}
    return map(made.__getitem__, sizes)


def feature_prefix(type: ValueType | None, size: int) -> bytes:
    if type is None:
        return b""
    packing = opening(1, size) if size and type != "bytes" else b""
    return opening(VALUE_TYPES.index(type) + 1, len(packing) + size) + packing


@lru_cache(1 << 14)
def entry_prefix(key: bytes, type: ValueType | None, size: int) -> bytes:
    """With no type, what follows is a whole value, such as a FeatureList. Size -1 is absence."""
    if size < 0:
        return b""
    feature = feature_prefix(type, size)
    inner = delimited(1, key) + opening(2, len(feature) + size) + feature
    return opening(1, len(inner) + size) + inner


def feature_list(type: ValueType | None, steps: Iterable[bytes | None]) -> bytes:
    features = (b"" if s is None else feature_prefix(type, len(s)) + s for s in steps)
    return b"".join(delimited(1, feature) for feature in features)


def join_features(
    field: int,
    count: int,
    columns: Iterable[tuple[bytes, ValueType | None, Sequence[bytes | None]]],
) -> list[bytes]:
    """Each row's map of features, as `field` of its record. A body of None is left out."""
    pieces: list[Iterable[bytes]] = []
    totals = np.zeros(count, np.int64)
    for key, type, bodies in columns:
        sizes, filled = _measure(bodies)
        prefixes = {size: entry_prefix(key, type, size) for size in set(sizes)}
        whole = {size: len(prefix) + max(size, 0) for size, prefix in prefixes.items()}
        if len(prefixes) == 1:
            totals += whole[sizes[0]]
            pieces.append(repeat(prefixes[sizes[0]]))
        else:
            totals += np.fromiter(map(whole.__getitem__, sizes), np.int64, count)
            pieces.append(map(prefixes.__getitem__, sizes))
        pieces.append(filled)
    openings = by_size(partial(opening, field), totals.tolist())
    return list(map(b"".join, zip(openings, *pieces, strict=False)))


def _measure(bodies: Sequence[Any]) -> tuple[list[int], Sequence[bytes]]:
    try:
        return list(map(len, bodies)), bodies
    except TypeError:
        return [-1 if b is None else len(b) for b in bodies], [b or b"" for b in bodies]


def tensor_proto(array: Array) -> bytes:
    """As `tf.io.serialize_tensor`, for a little-endian array of numbers."""
    shape = b"".join(delimited(2, b"\x08" + varint(size) if size else b"") for size in array.shape)
    content = delimited(4, array.tobytes()) if array.size else b""
    return b"\x08" + varint(_TENSOR_DTYPES[array.dtype.name]) + delimited(2, shape) + content
