"""One pass over a shard that verifies and tallies its records, and steps round any damage."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import BinaryIO

from shardserve import native
from shardserve_client.core.wire import CHECKSUM, HEADER

from .example import MalformedError
from .framing import (
    ENTRY,
    FRAMING_SIZE,
    HEADER_SIZE,
    MAX_RECORD_SIZE,
    checksum,
    claimed_length,
    find_header,
    is_header,
)
from .tally import MAX_KEYS, FeatureTally, Tally

_CHUNK_BYTES = 1 << 20
_FIRST_CHUNK_BYTES = 1 << 14


@dataclass(frozen=True)
class Damage:
    """`size` bytes that cannot be served, from where record number `record` should start."""

    record: int
    offset: int
    size: int
    problem: str


class Stop(IntEnum):
    """Why a scanner took no more of a buffer."""

    NEED_MORE = 0
    HEADER = 1
    PAYLOAD = 2
    NOT_EXAMPLE = 3


class ReferenceScanner:
    """A scanner of buffers. With `examples_only`, a record that does not parse stops it."""

    def __init__(self, examples_only: bool) -> None:
        self._examples_only = examples_only
        self._tally = Tally()

    def scan(self, data: memoryview, size: int, offset: int) -> tuple[int, Stop, bytes]:
        """Take whole records from the `size` bytes that lie at `offset` in their file.

        Gives the bytes taken, the reason for stopping, and the records' index entries.
        """
        at, stop, entries = 0, Stop.NEED_MORE, bytearray()
        while size - at >= HEADER_SIZE:
            if not is_header(data[at : at + HEADER_SIZE]):
                stop = Stop.HEADER
                break
            length = HEADER.unpack_from(data, at)[0]
            if length + FRAMING_SIZE > size - at:
                break
            record = bytes(data[at + HEADER_SIZE : at + HEADER_SIZE + length])
            (expected,) = CHECKSUM.unpack_from(data, at + HEADER_SIZE + length)
            if checksum(record) != expected:
                stop = Stop.PAYLOAD
                break
            try:
                self._tally.add(record)
            except MalformedError:
                if self._examples_only:
                    stop = Stop.NOT_EXAMPLE
                    break
                self._tally.malformed += 1
            entries += ENTRY.pack(offset + at, length, expected)
            at += length + FRAMING_SIZE
        return at, stop, bytes(entries)

    def tally(self) -> Tally:
        return self._tally


class NativeScanner:
    """The same scanner in C; `data` must have `native.SLACK` bytes to spare after `size`."""

    def __init__(self, examples_only: bool) -> None:
        self._handle = native.kernels.new_scanner(examples_only, MAX_KEYS)

    def scan(self, data: memoryview, size: int, offset: int) -> tuple[int, Stop, bytes]:
        taken, stop, entries = native.kernels.scan(self._handle, data, size, offset)
        return taken, Stop(stop), bytes(entries)

    def tally(self) -> Tally:
        summary = native.kernels.scan_summary(self._handle)
        features = (FeatureTally(*row) for row in summary[5])
        return Tally(*summary[:5], {(f.key, f.is_list): f for f in features})


Scanner = NativeScanner | ReferenceScanner


def new_scanner(examples_only: bool) -> Scanner:
    return (NativeScanner if native.enabled else ReferenceScanner)(examples_only)


def scan_shard(file: BinaryIO, scanner: Scanner) -> Iterator[bytes | Damage]:
    """Runs of index entries for the valid records, and the damage between them, in order.

    `file` is uncompressed, and at its start. It needs to be seekable only if it is damaged.
    """
    offset = record = held = 0
    buffer, wanted = memoryview(bytearray()), _FIRST_CHUNK_BYTES
    while True:
        if len(buffer) < wanted + native.SLACK:
            buffer = memoryview(bytearray(buffer[:held]).ljust(wanted + native.SLACK))
        size = held + _read_into(file, buffer[held:wanted])
        taken, stop, entries = scanner.scan(buffer, size, offset)
        if entries:
            yield entries
        offset, record, held = offset + taken, record + len(entries) // ENTRY.size, size - taken
        header = bytes(buffer[taken:size][:HEADER_SIZE])
        length = int.from_bytes(header[:8], "little")
        if stop == Stop.NEED_MORE and size == wanted and (held < HEADER_SIZE or is_header(header)):
            buffer[:held] = buffer[taken:size]
            # The buffer grows with what the file holds, since a length may overstate it.
            wanted = max(_CHUNK_BYTES, min(4 * held, length + FRAMING_SIZE))
            continue
        if not held:
            return
        end = file.seek(0, os.SEEK_END)
        resume = _next_record(file, offset, length, end)
        yield Damage(record, offset, resume - offset, _diagnose(stop, header, end - offset))
        # Damage may be dense, and what follows it in the buffer is read again.
        offset, record, held, wanted = file.seek(resume), record + 1, 0, _FIRST_CHUNK_BYTES


def _read_into(file: BinaryIO, into: memoryview) -> int:
    done = 0
    while done < len(into) and (count := file.readinto(into[done:])):  # type: ignore[attr-defined]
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


def _next_record(file: BinaryIO, offset: int, length: int, end: int) -> int:
    """Trust the length if it leads to a record: a search might find one nested in the payload."""

    def read(at: int, size: int) -> bytes:
        file.seek(at)
        return file.read(size)

    after = offset + FRAMING_SIZE + length
    if after == end or (after < end and is_header(read(after, HEADER_SIZE))):
        return after
    at, size = offset + 1, _FIRST_CHUNK_BYTES
    while len(data := read(at, size)) >= HEADER_SIZE:
        if (found := find_header(data)) >= 0:
            return at + found
        at, size = at + len(data) - HEADER_SIZE + 1, _CHUNK_BYTES
    return end
