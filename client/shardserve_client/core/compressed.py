"""The compressed batch stream: the bytes of the plain one, in blocks of Zstandard.

Each block follows a skippable frame that gives its size, so that a reader never waits for bytes
that are not coming. The plain stream's checksums cover the rest. docs/http.md is the specification.
"""

import struct
import sys
from collections.abc import Callable, Iterable, Iterator

from . import wire

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MEDIA_TYPE = f"{wire.MEDIA_TYPE}+zstd"
BLOCK_BYTES = 1 << 20

_LEVEL = 1  # Negative levels are hardly faster on tables, and shrink them far less.
_SKIPPABLE = struct.pack("<II", 0x184D2A50, wire.HEADER.size)
_SAMPLE_BYTES = 1 << 18


def compress(pieces: Iterable[wire.Piece]) -> Iterator[bytes]:
    """The blocks of whole frames. None spans two, so the bytes do not depend on the grouping."""
    compressor = zstd.ZstdCompressor(_LEVEL)
    for parts in _grouped(pieces):
        data = parts[0] if len(parts) == 1 else b"".join(parts)
        block = compressor.compress(data, compressor.FLUSH_FRAME)
        yield _SKIPPABLE + wire.record_header(len(block)) + block


def estimate_ratio(frame: wire.Frame) -> float:
    """How many times smaller the frame would be, by a sample of each tensor."""
    share = min(1, _SAMPLE_BYTES / max(frame.nbytes, 1))
    parts = [t.reshape(-1)[: int(t.size * share)].tobytes() for t in frame.tensors.values()]
    return sum(map(len, parts)) / len(zstd.compress(b"".join(parts), _LEVEL))


class Decompressor:
    """The plain stream's `readinto`, given that of the compressed one. It holds one block."""

    def __init__(self, readinto: Callable[[memoryview], int]) -> None:
        self._readinto = readinto
        self._rest = memoryview(b"")

    def __call__(self, memory: memoryview) -> int:
        rest = self._rest or memoryview(self._next_block())
        count = min(len(memory), len(rest))
        memory[:count], self._rest = rest[:count], rest[count:]
        return count

    def _next_block(self) -> bytes:
        header = self._read(len(_SKIPPABLE) + wire.HEADER.size)
        size = wire.HEADER.unpack_from(header, len(_SKIPPABLE))[0]
        if header != _SKIPPABLE + wire.record_header(size) or size > 2 * BLOCK_BYTES:
            raise wire.FrameError("a compressed block's header is corrupt")
        decompressor = zstd.ZstdDecompressor()
        try:
            block = decompressor.decompress(self._read(size), BLOCK_BYTES + 1)
        except zstd.ZstdError as error:
            raise wire.FrameError(f"a compressed block is corrupt: {error}") from error
        if not decompressor.eof or len(block) > BLOCK_BYTES:
            raise wire.FrameError("a compressed block is incomplete or too large")
        return block

    def _read(self, size: int) -> bytearray:
        wire._fill(self._readinto, memoryview(data := bytearray(size)))
        return data


def _grouped(pieces: Iterable[wire.Piece]) -> Iterator[list[memoryview]]:
    """The parts of each block. A frame's header lies within one piece."""
    parts: list[memoryview] = []
    left = room = 0  # Of the frame, and of the block.
    for whole in pieces:
        piece = memoryview(whole)
        while piece:
            left = left or wire.HEADER.size + wire.HEADER.unpack_from(piece)[0] + wire.CHECKSUM.size
            room = room or min(left, BLOCK_BYTES)
            parts.append(part := piece[:room])
            piece, left, room = piece[room:], left - len(part), room - len(part)
            if not room:
                yield parts
                parts = []
