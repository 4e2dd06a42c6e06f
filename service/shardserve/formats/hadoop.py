"""Hadoop's block format, in which Spark writes Snappy and LZ4.

A block is its uncompressed size, then chunks that add up to it. A chunk is its compressed size,
then raw Snappy or LZ4. Sizes are four bytes, big-endian. There is no magic number or checksum.
"""

from collections.abc import Iterator
from typing import BinaryIO, Literal

import cramjam
import numpy as np

Codec = Literal["snappy", "lz4"]

EMPTY_BLOCK = bytes(4)
"""All that an empty partition's file holds."""

_USUAL_CHUNK_BYTES = 256 << 10
_MAX_CHUNK_BYTES = 64 << 20
_MAX_LZ4_RATIO = 255
_MAX_EMPTY_BLOCKS = 1023
"""In a row. A whole page of zeros is lost data."""


class BlockError(Exception):
    """An error for corrupt blocks. An `EOFError` says that they are cut short."""


def suspected_codec(head: bytes) -> Codec | None:
    """The codec of a file that opens with the sizes of a usual block of one chunk."""
    block, chunk = int.from_bytes(head[:4]), int.from_bytes(head[4:8])
    if len(head) < 12 or not 0 < block <= _USUAL_CHUNK_BYTES or not 0 < chunk <= _bound(block):
        return None
    try:
        return "snappy" if cramjam.snappy.decompress_raw_len(head[8:]) == block else "lz4"
    except cramjam.DecompressionError:
        return "lz4"


def read_chunks(file: BinaryIO, codec: Codec) -> Iterator[memoryview]:
    """Each chunk, uncompressed, so that a block of any size takes little memory."""
    empty_blocks = 0
    while start := file.read(4):
        left = int.from_bytes(start + _read(file, 4 - len(start)))
        empty_blocks = 0 if left else empty_blocks + 1
        if empty_blocks > _MAX_EMPTY_BLOCKS:
            raise BlockError("zeros stand in for a block")
        while left:
            size, most = int.from_bytes(_read(file, 4)), min(left, _MAX_CHUNK_BYTES)
            if not 0 < size <= _bound(most):
                raise BlockError(f"a chunk of {size:,} bytes does not fit its block")
            chunk = _decompress(_read(file, size), codec, min(most, size * _MAX_LZ4_RATIO))
            left -= len(chunk)
            yield chunk


def _bound(size: int) -> int:
    """The most that `size` bytes take once compressed. Snappy's bound is above LZ4's."""
    return size + size // 6 + 32


def _read(file: BinaryIO, size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise EOFError
    return data


def _decompress(data: bytes, codec: Codec, most: int) -> memoryview:
    out = np.empty(most, np.uint8).data  # Pages that are not written to take no memory.
    try:
        if codec == "snappy":
            return out[: cramjam.snappy.decompress_raw_into(data, out)]
        return out[: cramjam.lz4.decompress_block_into(data, out, output_len=most)]
    except cramjam.DecompressionError as error:
        raise BlockError(str(error)) from None
