"""The batch stream: frames in TFRecord framing, each payload in the safetensors layout.

docs/http.md is the specification.
"""

import hashlib
import json
import math
import struct
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import numpy as np
from crc32c import crc32c

from .columns import Array, Column

MEDIA_TYPE = "application/vnd.shardserve.batches"
VERSION = "1"
INDICES = ":indices"
PLACES = ":places"
MAX_FRAME_BYTES = 1 << 33

HEADER = struct.Struct("<QI")
CHECKSUM = struct.Struct("<I")
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
_MAX_AXES = 64
_SMALL = 1 << 14
_OPENING = '{"__metadata__":'
_parse_json_at = json.JSONDecoder().raw_decode

_DTYPES = {
    name: np.dtype(code)
    for name, code in {
        "BOOL": "?", "U8": "u1", "I8": "i1", "U16": "<u2", "I16": "<i2", "U32": "<u4",
        "I32": "<i4", "U64": "<u8", "I64": "<i8", "F16": "<f2", "F32": "<f4", "F64": "<f8",
    }.items()
}  # fmt: skip
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

Piece = bytes | memoryview
_Form = tuple[str, np.dtype[Any], tuple[int, ...]]


class FrameError(Exception):
    """A stream that was cut or corrupted on the way. Another request may succeed."""


@dataclass
class Frame:
    """One message of the stream: a batch's columns, an error or the end."""

    metadata: dict[str, str]
    tensors: dict[str, Array] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum([tensor.nbytes for tensor in self.tensors.values()])


def plan_id(body: bytes) -> str:
    """The hash by which each frame names its request."""
    return hashlib.sha256(body).hexdigest()[:16]


def mask(crc: int) -> int:
    """A CRC32C, masked as TFRecord stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def record_header(length: int) -> bytes:
    return HEADER.pack(length, mask(crc32c(_LENGTH.pack(length))))


@lru_cache(maxsize=1 << 16)
def tensor_names(output: str, number: int = 0) -> tuple[str, ...]:
    """Names for the parts of an output's first, or later, column."""
    name = quote(output, safe="/", errors="surrogatepass").replace("__meta", "%5F_meta")
    name += f":{number}" if number else ""
    return (name, *(f"{name}:{part}" for part in Column._fields[1:]))


def put_column(tensors: dict[str, Array], names: Sequence[str], column: Column) -> None:
    for name, part in zip(names, column, strict=True):
        if part is not None:
            tensors[name] = part


def get_column(tensors: Mapping[str, Array], names: Sequence[str]) -> Column:
    return tuple.__new__(Column, map(tensors.get, names))


def encode_frame(frame: Frame) -> list[Piece]:
    """Pieces to send in order. Large tensors are not copied. Names must need no JSON escapes."""
    tensors = frame.tensors
    order, entries, size = _lay_out(tuple([(n, t.dtype, t.shape) for n, t in tensors.items()]))
    header = f"{_OPENING}{json.dumps(frame.metadata)}{entries}".encode()
    header += b" " * (-(len(header) + _LENGTH.size) % _ALIGNMENT)

    pieces: list[Piece] = []
    small: list[Any] = [_LENGTH.pack(len(header)), header]
    for name in order:
        tensor = np.ascontiguousarray(tensors[name])
        if tensor.nbytes < _SMALL:
            small.append(tensor)
        else:
            pieces += b"".join(small), tensor.data.cast("B")
            small = []
    pieces.append(b"".join(small))
    crc = 0
    for piece in pieces:
        crc = crc32c(piece, crc)
    length = _LENGTH.size + len(header) + size
    return [record_header(length), *filter(len, pieces), CHECKSUM.pack(mask(crc))]


def encode_equal_frames(
    tensors: Mapping[str, Array], repeated: Container[str], metadata: Sequence[bytes]
) -> list[Piece]:
    """A frame for each metadata: with an equal part of each tensor, or all of a `repeated` one."""
    parts = {name: 1 if name in repeated else len(metadata) for name in tensors}
    forms = [(n, t.dtype, (len(t) // parts[n], *t.shape[1:])) for n, t in tensors.items()]
    order, entries, size = _lay_out(tuple(forms))
    opening, closing = _OPENING.encode(), entries.encode()
    datas = [(np.ascontiguousarray(tensors[name]).data.cast("B"), parts[name]) for name in order]
    pieces: list[Piece] = []
    for number, own in enumerate(metadata):
        header = b"%b%b%b" % (opening, own, closing)
        header += b" " * (-(len(header) + _LENGTH.size) % _ALIGNMENT)
        header = _LENGTH.pack(len(header)) + header
        pieces.append(record_header(len(header) + size) + header)
        crc = crc32c(header)
        for data, count in datas:
            start = number % count * (share := len(data) // count)
            pieces.append(part := data[start : start + share])
            crc = crc32c(part, crc)
        pieces.append(CHECKSUM.pack(mask(crc)))
    return pieces


@lru_cache(maxsize=32)
def _lay_out(tensors: tuple[_Form, ...]) -> tuple[list[str], str, int]:
    """The tensors' order, the rest of the header, and their size. Frames often repeat these."""
    # Safetensors allows no gaps, so only putting wider types first keeps each tensor aligned.
    ordered = sorted(tensors, key=lambda tensor: -tensor[1].itemsize)
    entries, end = [], 0
    for name, dtype, shape in ordered:
        start, end = end, end + dtype.itemsize * math.prod(shape)
        entries.append(
            f',"{name}":{{"dtype":"{_DTYPE_NAMES[dtype]}","shape":{list(shape)},'
            f'"data_offsets":[{start},{end}]}}'
        )
    return [name for name, _, _ in ordered], "".join(entries) + "}", end


def read_frame(readinto: Callable[[memoryview], int]) -> Frame:
    """Read the next frame straight into the memory that its tensors will use."""
    header = bytearray(HEADER.size)
    _fill(readinto, memoryview(header))
    length = HEADER.unpack(header)[0]
    if header != record_header(length):
        raise FrameError("a frame's header is garbled")
    if length > MAX_FRAME_BYTES:
        raise FrameError(f"a frame declares {length:,} bytes; the limit is {MAX_FRAME_BYTES:,}")
    memory = np.empty(length + CHECKSUM.size, np.uint8).data
    _fill(readinto, memory)
    payload = memory[:length]
    if mask(crc32c(payload)) != CHECKSUM.unpack_from(memory, length)[0]:
        raise FrameError("a frame fails its checksum")
    try:
        return _decode(payload)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, struct.error) as error:
        raise FrameError(f"a frame is not in the safetensors layout: {error!s:.200}") from error


def _fill(readinto: Callable[[memoryview], int], memory: memoryview) -> None:
    while memory:
        if not (count := readinto(memory)):
            raise FrameError("the stream stopped before its last frame")
        memory = memory[count:]


def _decode(payload: memoryview) -> Frame:
    start = _LENGTH.size + _LENGTH.unpack_from(payload)[0]
    header = str(payload[_LENGTH.size : start], "utf-8")
    if not header.startswith(_OPENING):
        raise ValueError("the metadata does not come first")
    metadata, end = _parse_json_at(header, len(_OPENING))
    "".join(metadata.values())  # The quickest check that all are strings.
    entries, size = _parse_entries(header[end:].rstrip(" \t\r\n"))
    if start + size != len(payload):
        raise ValueError("the tensors do not fill it")
    data = payload[start:]
    tensors = {name: np.ndarray(shape, dtype, data, at) for (name, dtype, shape), at in entries}
    return Frame(metadata, tensors)


@lru_cache(maxsize=32)
def _parse_entries(entries: str) -> tuple[list[tuple[_Form, int]], int]:
    """Each tensor with its offset, and their size. They must lie end to end."""
    described = json.loads("{" + entries.removeprefix(",")).items()
    found, end = [], 0
    for name, entry in sorted(described, key=lambda item: item[1]["data_offsets"]):
        dtype, shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
        if len(shape) > _MAX_AXES or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError(f"{name!r} has no possible shape")
        start, end = end, end + dtype.itemsize * math.prod(shape)
        if entry["data_offsets"] != [start, end]:
            raise ValueError(f"{name!r} is not where its shape and the others put it")
        found.append(((name, dtype, shape), start))
    return found, end
