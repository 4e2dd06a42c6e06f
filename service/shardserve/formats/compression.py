"""Decompression of shards: GZIP, ZLIB, bzip2, Zstandard, and Hadoop's Snappy and LZ4.

A file may hold any number of streams, end to end.
"""

import bz2
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Literal, cast

from isal import isal_zlib

from . import hadoop

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Compression = Literal["none", "gzip", "zlib", "bzip2", "zstd", "snappy", "lz4"]

IsalError = cast(type[Exception], isal_zlib.error)
_MAGIC: dict[Compression, bytes] = {
    "gzip": rb"\x1f\x8b\x08",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",  # A block, or the end.
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # A frame, or a skippable one.
}
_WINDOW_BITS = {"gzip": 31, "zlib": 15}
_INPUT_BYTES = 1 << 17
_OUTPUT_BYTES = 1 << 20


class InflateError(Exception):
    """A corrupt or truncated stream. It is raised after all that could be inflated."""


def compression_by_magic(head: bytes) -> Compression | None:
    """A plain shard can begin with the same bytes."""
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


def possible_compressions(head: bytes) -> list[Compression]:
    """Those worth trying, where the first bytes are not a record's."""
    if compression := compression_by_magic(head):
        return [compression]
    is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    found: list[Compression] = ["zlib"] if is_zlib else []
    # Trying a codec reads a whole chunk. A shard's shows a zero of its first length early on.
    return [*found, "snappy", "lz4"] if 0 in head[8:24] or hadoop.suspected_codec(head) else found


def inflate(
    file: BinaryIO, compression: Compression, piece: int = _OUTPUT_BYTES
) -> Iterator[bytes]:
    """The file's contents, at most `piece` bytes at a time."""
    file.seek(0)
    if compression == "snappy" or compression == "lz4":
        return _inflate_blocks(file, compression, piece)
    return _inflate_streams(file, compression, piece)


def contents(file: BinaryIO, compression: Compression) -> Iterator[bytes]:
    """The same for a file that may be uncompressed."""
    if compression != "none":
        return inflate(file, compression)
    file.seek(0)
    return iter(lambda: file.read(_OUTPUT_BYTES), b"")


def _inflate_blocks(file: BinaryIO, codec: hadoop.Codec, piece: int) -> Iterator[bytes]:
    try:
        for chunk in hadoop.read_chunks(file, codec):
            for start in range(0, len(chunk), piece):
                yield bytes(chunk[start : start + piece])
    except EOFError:
        raise InflateError(f"the {codec} stream is cut short, inside a block") from None
    except hadoop.BlockError as error:
        raise InflateError(_corruption(file, codec, error)) from None


def _inflate_streams(file: BinaryIO, compression: Compression, piece: int) -> Iterator[bytes]:
    given, step = 0, min(_INPUT_BYTES, 8 * piece)
    try:
        for data in _streams(isal_zlib, compression, lambda: file.read(step), piece):
            given += len(data)
            yield data
        return
    except (_Rejected, InflateError):
        trouble = file.tell() - 2 * step

    # A failing call keeps its output to itself. So go again, a byte at a time near the fault,
    # and with zlib, whose verdict TensorFlow shares.
    def read_slowly() -> bytes:
        return file.read(max(1, min(step, trouble - file.tell())))

    file.seek(0)
    pending, fault = bytearray(), None
    try:
        for data in _streams(zlib, compression, read_slowly, piece):
            pending += data[given:]
            given = max(0, given - len(data))
            if len(pending) >= piece:
                yield bytes(pending[:piece])
                del pending[:piece]
    except InflateError as error:
        fault = str(error)
    except _Rejected as error:
        fault = _corruption(file, compression, error)
    if pending:
        yield bytes(pending)
    if fault:
        raise InflateError(fault)


class _Rejected(Exception):
    """A decompressor's error. That of bzip2 is an OSError, as a failed read's is."""


def _corruption(file: BinaryIO, compression: Compression, error: Exception) -> str:
    reason = str(error).rpartition(": ")[2]
    return f"the {compression} stream is corrupt near its byte {file.tell()} ({reason})"


def _streams(
    deflate: Any, compression: Compression, read: Callable[[], bytes], piece: int
) -> Iterator[bytes]:
    """`deflate` is the library for GZIP and ZLIB."""
    data = read()
    while data:
        stream = _decompressor(deflate, compression)
        while not stream.eof:
            # zlib hands back the input that it has not used. The others keep it.
            if wants_input := getattr(stream, "needs_input", True):
                data = data or read()
            try:
                output = stream.decompress(data, piece)
            except (IsalError, zlib.error, zstd.ZstdError, OSError) as error:
                raise _Rejected(error) from None
            if output:
                yield output
            elif wants_input and not data and not stream.eof:
                raise InflateError(f"the {compression} stream is cut short, before its trailer")
            data = getattr(stream, "unconsumed_tail", b"")
        data = stream.unused_data or read()


def _decompressor(deflate: Any, compression: Compression) -> Any:
    if compression == "bzip2":
        return bz2.BZ2Decompressor()
    if compression == "zstd":
        return zstd.ZstdDecompressor()
    return deflate.decompressobj(_WINDOW_BITS[compression])
