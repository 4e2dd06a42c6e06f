"""Pieces: the byte ranges of a record that hold a feature's values, each with its checksum.

A piece is one bytes value, or a run of packed numbers. So a feature's pieces, joined, can be
decoded without the rest of the record. A feature's only bytes value may be a raw array, so it is
also listed a second time, in runs of bytes.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from crc32c import crc32c

from shardserve.execution.executor import executor
from shardserve.formats.example import VALUE_TYPES
from shardserve_client.core.columns import Array
from shardserve_client.core.schema import ValueType

PIECE_VALUES = 1024
"""The most numbers in a piece of a plain feature."""
PIECE_BYTES = 4096
"""The most in a piece of a raw array."""

_BYTES, _FLOATS = 1, 2
_MAX_VARINT_BYTES = 10


class Piece(NamedTuple):
    """A range of a record."""

    offset: int
    size: int
    checksum: int
    first: int
    """The number of its first value; in a feature list, that of its step."""
    values: int


class Located(NamedTuple):
    """The pieces of one feature of one record."""

    key: bytes
    is_list: bool
    type: ValueType | None
    length: int
    """Its values; for a feature list, its steps."""
    pieces: list[Piece]
    is_raw: bool = False
    """Whether the bytes of its one value count as its values."""


class _Irregular(Exception):
    """An encoding that writers do not use, or a malformed one. It is left to the full parser."""


def locate(record: bytes) -> list[Located] | None:
    """Every feature's pieces, or None unless the record is laid out in the usual way."""
    data, found = memoryview(record), []
    try:
        for part, *features in _fields(data, 0, len(data), 1, 2):
            for _, *entry in _fields(data, *features, 1):
                (one, key_start, key_stop), (two, *value) = _fields(data, *entry, 1, 2)
                if (one, two) != (1, 2):
                    return None
                found.append(_locate_feature(data, record[key_start:key_stop], part == 2, *value))
    except (_Irregular, IndexError, ValueError):
        return None
    if len({located[:2] for located in found}) < len(found):
        return None
    single = (one for one in found if (one.type, one.length, one.is_list) == ("bytes", 1, False))
    return [*found, *(_as_raw(data, one) for one in single)]


def _as_raw(data: memoryview, located: Located) -> Located:
    (whole,), pieces = located.pieces, list[Piece]()
    for first in range(0, whole.size, PIECE_BYTES):
        if not len(pieces) % 1024:
            executor.checkpoint()
        at, size = whole.offset + first, min(PIECE_BYTES, whole.size - first)
        pieces.append(Piece(at, size, crc32c(data[at : at + size]), first, size))
    return located._replace(length=whole.size, pieces=pieces, is_raw=True)


def decode(pieces: Array, type: ValueType) -> Array:
    """The values of an array of pieces, as numbers or as views of bytes."""
    if type == "bytes":
        return pieces
    data = np.frombuffer(bytearray().join(pieces), np.uint8)
    if type == "float32":
        return data.view("<f4")
    ends = np.flatnonzero(data < 0x80)
    values, sizes = data[ends].astype(np.int64), np.diff(ends, prepend=-1)
    longer = np.flatnonzero(sizes > 1)
    for back in range(1, sizes.max(initial=0)):
        values[longer] = values[longer] << 7 | data[ends[longer] - back] & 0x7F
        longer = longer[sizes[longer] > back + 1]
    return values


def _fields(data: memoryview, at: int, stop: int, *numbers: int) -> Iterator[tuple[int, int, int]]:
    """The number, start and stop of each field. All must be delimited, and of those numbers."""
    while at < stop:
        tag, size, shift, at = data[at], data[at + 1] & 0x7F, 7, at + 2
        while data[at - 1] > 0x7F and shift < 35:
            size, shift, at = size | (data[at] & 0x7F) << shift, shift + 7, at + 1
        if tag & 7 != 2 or tag >> 3 not in numbers or data[at - 1] > 0x7F or at + size > stop:
            raise _Irregular
        yield tag >> 3, at, at + size
        at += size


def _locate_feature(data: memoryview, key: bytes, is_list: bool, start: int, stop: int) -> Located:
    pieces: list[Piece] = []
    kinds, steps, values = set(), 0, 0
    for _, *step in _fields(data, start, stop, 1) if is_list else [(1, start, stop)]:
        for kind, *body in _fields(data, *step, 1, 2, 3):
            kinds.add(kind)
            for _, *run in _fields(data, *body, 1):
                for at, end, count in _runs(data, kind, *run):
                    if not len(pieces) % 1024:
                        executor.checkpoint()
                    first = steps if is_list else values
                    pieces.append(Piece(at, end - at, crc32c(data[at:end]), first, count))
                    values += count
        steps += 1
    if len(kinds) > 1:
        raise _Irregular
    type = VALUE_TYPES[kinds.pop() - 1] if pieces else None
    return Located(key, is_list, type, steps if is_list else values, pieces)


def _runs(data: memoryview, kind: int, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """The start, stop and number of values of each piece of one field."""
    if kind == _BYTES:
        yield start, stop, 1
        return
    ends: Sequence[int] | Array
    if kind == _FLOATS:
        ends = range(start + 4, stop + 1, 4)
    elif stop - start <= _MAX_VARINT_BYTES:  # As in most steps, where NumPy would be slower.
        ends = [at + 1 for at in range(start, stop) if data[at] < 0x80]
    else:
        ends = start + 1 + np.flatnonzero(np.frombuffer(data[start:stop], np.uint8) < 0x80)
        if np.diff(ends, prepend=start).max(initial=0) > _MAX_VARINT_BYTES:
            raise _Irregular
    for first in range(0, len(ends), PIECE_VALUES):
        count = min(PIECE_VALUES, len(ends) - first)
        end = int(ends[first + count - 1])
        yield start, end, count
        start = end
    if start != stop:
        raise _Irregular
