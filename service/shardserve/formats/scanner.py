"""Verifying and tallying the records in a buffer, in C or with protobuf."""

from enum import IntEnum

from shardserve import native
from shardserve_client.core.wire import CHECKSUM, HEADER

from .example import MalformedError
from .framing import ENTRY, FRAMING_SIZE, HEADER_SIZE, checksum, is_header
from .tally import MAX_KEYS, FeatureTally, Tally


class Stop(IntEnum):
    NEED_MORE = 0
    HEADER = 1
    PAYLOAD = 2
    NOT_EXAMPLE = 3


class ReferenceScanner:
    """With `examples_only`, a record that does not parse stops the scan."""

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
    """The same; `data` must have `native.SLACK` bytes to spare after `size`."""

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
