"""TFRecord framing: a length and its checksum, the payload, and the payload's checksum."""

import struct

import numpy as np
from crc32c import crc32c

from shardserve import native
from shardserve_client.core.wire import CHECKSUM, HEADER, mask

HEADER_SIZE = HEADER.size
FRAMING_SIZE = HEADER.size + CHECKSUM.size
MAX_RECORD_SIZE = 2**31 - 1
"""Protobuf's own limit."""

ENTRY = struct.Struct("<QII")
"""A record in an index: where its framing starts, its payload's length, and its checksum."""
ENTRY_DTYPE = np.dtype([("offset", "<u8"), ("length", "<u4"), ("checksum", "<u4")])


def checksum(data: bytes | memoryview) -> int:
    return mask(crc32c(data))


def claimed_length(header: bytes | memoryview) -> int | None:
    """The length that a header gives, if its checksum holds."""
    if len(header) < HEADER_SIZE:
        return None
    length, expected = HEADER.unpack_from(header)
    return int(length) if checksum(header[:8]) == expected else None


def is_header(header: bytes | memoryview) -> bool:
    length = claimed_length(header)
    return length is not None and length <= MAX_RECORD_SIZE


def find_header(data: bytes) -> int:
    """The offset of the first record header in `data`, or -1."""
    if native.enabled:
        return native.kernels.find_header(data)
    at = 0
    while (zeros := data.find(bytes(4), at + 4)) >= 0:  # The upper half of any legal length.
        at = zeros - 4
        if is_header(data[at : at + HEADER_SIZE]):
            return at
        at += 1
    return -1
