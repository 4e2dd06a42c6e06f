"""Inflating GZIP and ZLIB files, of any number of members."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Literal, cast

from isal import isal_zlib

Compression = Literal["none", "gzip", "zlib"]

IsalError = cast(type[Exception], isal_zlib.error)
_WINDOW_BITS = {"gzip": 31, "zlib": 15}
_INPUT_BYTES = 1 << 17
_OUTPUT_BYTES = 1 << 20


class InflateError(Exception):
    """Raised once everything that could be inflated has been given."""


def suspected_compression(head: bytes) -> Compression:
    """What the first bytes suggest. A plain shard can begin with the same ones."""
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return "zlib" if is_zlib else "none"


def inflate(
    file: BinaryIO, compression: Compression, piece: int = _OUTPUT_BYTES
) -> Iterator[bytes]:
    """The file's contents, at most `piece` bytes at a time."""
    given, step = 0, min(_INPUT_BYTES, 8 * piece)
    file.seek(0)
    try:
        for data in _members(isal_zlib, compression, lambda: file.read(step), piece):
            given += len(data)
            yield data
        return
    except (IsalError, InflateError):
        trouble = file.tell() - 2 * step

    # A failing call keeps its output to itself. So go again, a byte at a time near the fault,
    # with the library whose verdict TensorFlow shares.
    def read_warily() -> bytes:
        return file.read(max(1, min(step, trouble - file.tell())))

    file.seek(0)
    pending, fault = bytearray(), None
    try:
        for data in _members(zlib, compression, read_warily, piece):
            pending += data[given:]
            given = max(0, given - len(data))
            if len(pending) >= piece:
                yield bytes(pending[:piece])
                del pending[:piece]
    except InflateError as error:
        fault = str(error)
    except zlib.error as error:
        reason = str(error).rpartition(": ")[2]
        fault = f"the {compression} stream is corrupt near its byte {file.tell()} ({reason})"
    if pending:
        yield bytes(pending)
    if fault:
        raise InflateError(fault)


def _members(
    library: Any, compression: Compression, read: Callable[[], bytes], piece: int
) -> Iterator[bytes]:
    data = read()
    while data:
        member = library.decompressobj(_WINDOW_BITS[compression])
        while not member.eof:
            data = data or read()
            output = member.decompress(data, piece)
            if output:
                yield output
            elif not data and not member.eof:
                raise InflateError(f"the {compression} stream is cut short, before its trailer")
            data = member.unconsumed_tail
        data = member.unused_data or read()
