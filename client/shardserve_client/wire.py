"""The batch stream: frames in TFRecord framing, each payload in the safetensors layout.

docs/http.md is the specification.
"""

import hashlib
import json
import struct
from collections.abc import Callable, Mapping, Sequence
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
MAX_FRAME_BYTES = 1 << 33

HEADER = struct.Struct("<QI")
CHECKSUM = struct.Struct("<I")
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
_SMALL = 1 << 14

_DTYPES = {
    name: np.dtype(code)
    for name, code in {
        "BOOL": "?", "U8": "u1", "I8": "i1", "U16": "<u2", "I16": "<i2", "U32": "<u4",
        "I32": "<i4", "U64": "<u8", "I64": "<i8", "F16": "<f2", "F32": "<f4", "F64": "<f8",
    }.items()
}  # fmt: skip
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

Piece = bytes | memoryview


class FrameError(Exception):
    """The stream was cut or garbled; asking again may help."""


@dataclass
class Frame:
    metadata: dict[str, str]
    tensors: dict[str, Array] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum([tensor.nbytes for tensor in self.tensors.values()])


def plan_id(body: bytes) -> str:
    """What each frame says of the request that it answers."""
    return hashlib.sha256(body).hexdigest()[:16]


def mask(crc: int) -> int:
    """TFRecord's disguise for a CRC32C."""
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
    return Column._make(map(tensors.get, names))


def encode_frame(frame: Frame) -> list[Piece]:
    """Pieces to send in order. Large tensors are not copied. Names must need no JSON escapes."""
    # Safetensors allows no gaps, so only putting wider types first keeps each tensor aligned.
    tensors = sorted(frame.tensors.items(), key=lambda item: -item[1].itemsize)
    entries = [f'{{"__metadata__":{json.dumps(frame.metadata)}']
    end = 0
    for name, tensor in tensors:
        start, end = end, end + tensor.nbytes
        entries.append(
            f'"{name}":{{"dtype":"{_DTYPE_NAMES[tensor.dtype]}","shape":{list(tensor.shape)},'
            f'"data_offsets":[{start},{end}]}}'
        )
    header = (",".join(entries) + "}").encode()
    header += b" " * (-(len(header) + _LENGTH.size) % _ALIGNMENT)

    pieces: list[Piece] = []
    small: list[Any] = [_LENGTH.pack(len(header)), header]
    for _, tensor in tensors:
        if tensor.nbytes < _SMALL:
            small.append(np.ascontiguousarray(tensor))
        else:
            pieces += b"".join(small), np.ascontiguousarray(tensor).data.cast("B")
            small = []
    pieces.append(b"".join(small))
    crc = 0
    for piece in pieces:
        crc = crc32c(piece, crc)
    length = _LENGTH.size + len(header) + end
    return [record_header(length), *filter(len, pieces), CHECKSUM.pack(mask(crc))]


def read_frame(readinto: Callable[[memoryview], int]) -> Frame:
    """Read the next frame straight into the memory that its tensors will use."""
    header = bytearray(HEADER.size)
    _fill(readinto, memoryview(header))
    length = HEADER.unpack(header)[0]
    if header != record_header(length) or length > MAX_FRAME_BYTES:
        raise FrameError("a frame's header is garbled")
    memory = np.empty(length + CHECKSUM.size, np.uint8)
    _fill(readinto, memory.data)
    payload = memory[:length]
    if mask(crc32c(payload.data)) != CHECKSUM.unpack_from(memory.data, length)[0]:
        raise FrameError("a frame fails its checksum")
    try:
        return _decode(payload)
    except (ValueError, TypeError, KeyError, AttributeError, struct.error) as error:
        raise FrameError(f"a frame is not in the safetensors layout: {error}") from error


def _fill(readinto: Callable[[memoryview], int], memory: memoryview) -> None:
    while memory:
        if not (count := readinto(memory)):
            raise FrameError("the stream stopped before its last frame")
        memory = memory[count:]


def _decode(payload: Array) -> Frame:
    start = _LENGTH.size + _LENGTH.unpack_from(payload.data)[0]
    header = json.loads(payload[_LENGTH.size : start].tobytes())
    frame = Frame(dict(header.pop("__metadata__")))
    data = payload[start:]
    for name, entry in header.items():
        first, last = entry["data_offsets"]
        tensor = data[first:last].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        # A kept label array must not keep a whole frame of pixels alive.
        frame.tensors[name] = tensor.copy() if last - first < _SMALL else tensor
    return frame
