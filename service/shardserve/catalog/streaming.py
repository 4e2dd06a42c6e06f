"""Reading a shard from a store in one pass, needing no room on the disk."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

from shardserve import native
from shardserve.formats.compression import Compression, inflate
from shardserve.formats.framing import HEADER_SIZE, is_header
from shardserve.formats.scanner import Scanner, Stop
from shardserve.storage.block_cache import MAX_RANGE_BYTES


class Unsound(Exception):
    """Stepping round damage takes a file that can be read in any order."""


def contents(file: BinaryIO, compression: Compression) -> Iterator[bytes]:
    if compression != "none":
        return inflate(file, compression)
    file.seek(0)
    return iter(lambda: file.read(MAX_RANGE_BYTES), b"")


def in_ranges(pieces: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """The same bytes, cut evenly, each with its offset. What came before an error is given."""
    pending, offset, failure = bytearray(), 0, None
    try:
        for piece in pieces:
            pending += piece
            while len(pending) >= MAX_RANGE_BYTES:
                yield offset, bytes(pending[:MAX_RANGE_BYTES])
                del pending[:MAX_RANGE_BYTES]
                offset += MAX_RANGE_BYTES
    except Exception as error:
        failure = error
    if pending:
        yield offset, bytes(pending)
    if failure:
        raise failure


def scan_stream(pieces: Iterable[bytes], scanner: Scanner) -> Iterator[bytes]:
    """Runs of index entries. Raises Unsound at the first damage."""
    pending, offset = bytearray(), 0
    for piece in pieces:
        pending += piece
        size = len(pending)
        pending += bytes(native.SLACK)
        with memoryview(pending) as view:
            taken, stop, entries = scanner.scan(view, size, offset)
        del pending[size:], pending[:taken]
        offset += taken
        if entries:
            yield entries
        has_bad_length = len(pending) >= HEADER_SIZE and not is_header(bytes(pending[:HEADER_SIZE]))
        if pending and (stop != Stop.NEED_MORE or has_bad_length):
            raise Unsound
    if pending:
        raise Unsound
