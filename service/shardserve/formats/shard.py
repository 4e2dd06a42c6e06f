"""One pass over an uncompressed shard, stepping round whatever is damaged."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from shardserve import native

from .framing import (
    ENTRY,
    FRAMING_SIZE,
    HEADER_SIZE,
    MAX_RECORD_SIZE,
    claimed_length,
    find_header,
    is_header,
)
from .scanner import Scanner, Stop

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Damage:
    """`size` bytes that cannot be served, from where record number `record` should start."""

    record: int
    offset: int
    size: int
    problem: str


def scan_shard(file: BinaryIO, scanner: Scanner) -> Iterator[bytes | Damage]:
    """Runs of index entries for the sound records, and the damage between them, in order."""
    descriptor = file.fileno()
    end = os.fstat(descriptor).st_size
    offset = record = 0
    wanted = _CHUNK_BYTES
    buffer = memoryview(b"")
    while offset < end:
        wanted = min(wanted, end - offset)
        if len(buffer) < wanted + native.SLACK:
            buffer = memoryview(bytearray(wanted + native.SLACK))
        size = _read_at(descriptor, buffer[:wanted], offset)
        if size < wanted:
            end = offset + size
        taken, stop, entries = scanner.scan(buffer, size, offset)
        if entries:
            yield entries
        offset += taken
        record += len(entries) // ENTRY.size
        if offset == end:
            return

        header = os.pread(descriptor, HEADER_SIZE, offset)
        length = int.from_bytes(header[:8], "little")
        if stop == Stop.NEED_MORE and offset + FRAMING_SIZE + length <= end:
            # A length that has not been verified yet must not size a buffer.
            wanted = max(_CHUNK_BYTES, length + FRAMING_SIZE if is_header(header) else 0)
            continue
        resume = _next_record(descriptor, offset, length, end)
        yield Damage(record, offset, resume - offset, _diagnose(stop, header, end - offset))
        # Damage may be dense, and what follows it in the buffer is read again.
        offset, record, wanted = resume, record + 1, 1 << 14


def _read_at(descriptor: int, into: memoryview, offset: int) -> int:
    done = 0
    while done < len(into) and (count := os.preadv(descriptor, [into[done:]], offset + done)):
        done += count
    return done


def _diagnose(stop: Stop, header: bytes, available: int) -> str:
    if stop == Stop.PAYLOAD:
        return "the payload fails its checksum"
    if stop == Stop.NOT_EXAMPLE:
        return "the record is not an Example, unlike the others"
    if len(header) < HEADER_SIZE:
        return f"the file is cut short in a record's length, {len(header)} of its 12 bytes in"
    length = claimed_length(header)
    if length is None:
        return "the length fails its checksum" if any(header) else "zeros stand in for a record"
    if length > MAX_RECORD_SIZE:
        return f"the length is {length}, and no record may exceed {MAX_RECORD_SIZE} bytes"
    part = "payload" if available < HEADER_SIZE + length else "checksum"
    return (
        f"the file is cut short in a record's {part}: the record takes {length + FRAMING_SIZE} "
        f"bytes, and {available} remain"
    )


def _next_record(descriptor: int, offset: int, length: int, end: int) -> int:
    """Trust the length if it leads to a record: a search might find one nested in the payload."""
    after = offset + FRAMING_SIZE + length
    if after == end or (after < end and is_header(os.pread(descriptor, HEADER_SIZE, after))):
        return after
    at, size = offset + 1, 1 << 14
    while len(data := os.pread(descriptor, size, at)) >= HEADER_SIZE:
        if (found := find_header(data)) >= 0:
            return at + found
        at, size = at + len(data) - HEADER_SIZE + 1, _CHUNK_BYTES
    return end
