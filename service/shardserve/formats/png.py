"""Checking a PNG as libpng does. Pillow would fill missing or garbled rows in silence."""

import struct
import zlib
from collections.abc import Iterator

from isal import isal_zlib

from .compression import IsalError

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PALETTE = 3
_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
# Where each pass of an interlaced image starts, and its steps: across, then down.
_PASSES = [
    (0, 8, 0, 8),
    (4, 8, 0, 8),
    (0, 4, 4, 8),
    (2, 4, 0, 4),
    (0, 2, 2, 4),
    (1, 2, 0, 2),
    (0, 1, 1, 2),
]


def declared_size(data: memoryview) -> tuple[int, int]:
    width, height = struct.unpack_from(">II", data, 16)
    return height, width


def verified(data: memoryview) -> bytes:
    """The chunks that decide the pixels, with the rows already inflated. Raises ValueError."""
    kept, packed = [_SIGNATURE], []
    for kind, whole in _chunks(data):
        if kind == b"IDAT":
            packed.append(whole[8:-4])
        elif kind in (b"IHDR", b"PLTE", b"tRNS", b"eXIf"):
            kept.append(bytes(whole))
    kinds = [chunk[4:8] for chunk in kept[1:]]
    if bytes(data[12:16]) != b"IHDR" or kinds.count(b"IHDR") != 1:
        raise ValueError("it does not begin with its one header")
    if data[25] == _PALETTE and b"PLTE" not in kinds:
        raise ValueError("it has no palette")
    size = _inflated_size(data)
    try:
        rows = isal_zlib.decompressobj().decompress(b"".join(packed), size + 1)
    except IsalError as error:
        raise ValueError(f"its pixels are corrupt ({error})") from None
    if len(rows) < size:
        raise ValueError("it is cut short")
    return b"".join([*kept, _chunk(b"IDAT", zlib.compress(rows[:size], 0)), _chunk(b"IEND", b"")])


def _chunks(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """A chunk that fails its checksum is left out, unless the image needs it."""
    at = len(_SIGNATURE)
    while at + 12 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        whole = data[at : at + 12 + size]
        if kind == b"IEND" or len(whole) < 12 + size:
            return
        if isal_zlib.crc32(whole[4:-4]) == int.from_bytes(whole[-4:]):
            yield kind, whole
        elif not kind[:1].islower():
            raise ValueError(f"its chunk {kind.decode('latin-1')!a} fails its checksum")
        at += len(whole)


def _inflated_size(data: memoryview) -> int:
    width, height, depth, colour, interlaced = struct.unpack_from(">IIBBxxB", data, 16)
    if colour not in _SAMPLES or depth > 16:
        raise ValueError("its header is bad")
    size = 0
    for left, across, top, down in _PASSES if interlaced else [(0, 1, 0, 1)]:
        if columns := len(range(left, width, across)):
            size += len(range(top, height, down)) * (
                1 + (columns * depth * _SAMPLES[colour] + 7) // 8
            )
    return size


def _chunk(kind: bytes, body: bytes) -> bytes:
    checksum = isal_zlib.crc32(body, isal_zlib.crc32(kind))
    return b"".join([len(body).to_bytes(4), kind, body, checksum.to_bytes(4)])
