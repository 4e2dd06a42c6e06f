"""Framing and compression: both scanners must account for every byte, and pass no bad record."""

import gzip
import io
import struct
import zlib
from unittest import mock

from hadoop_support import SUFFIXES, compress
from shardserve import native
from shardserve.formats.compression import InflateError, inflate
from shardserve.formats.framing import ENTRY
from shardserve.formats.scanner import Damage, new_scanner, scan_shard
from shardserve.formats.sniff import sniff
from support import example, framed, header, masked, write_file

from .mutations import EDGES, mutate_bytes

USES_C = True
SHORT = 300
OUTCOMES = ["valid", "damaged", "inflated", "not inflated"]


def case(pick, folder):
    native.kernels.select_instructions(pick.random() < 0.3)
    data = b"".join(draw_piece(pick) for _ in range(pick.randint(0, 8)))
    if pick.random() < 0.3:
        return pick.choice([check_inflating, check_other_codecs])(pick, data)
    data = mutate_bytes(pick, data) if pick.random() < 0.4 else data
    sniff(io.BytesIO(data))
    path = write_file(folder / "data.tfrecord", data)
    found = scan_file(path)
    with mock.patch.object(native, "enabled", False):
        assert scan_file(path) == found

    at = 0
    for item in found:
        if isinstance(item, Damage):
            assert item.offset == at and item.size > 0 and record_size(data, at) is None
            at += item.size
        else:
            assert item[:2] == (at, record_size(data, at))
            at += item[1] + 16
    assert at == len(data)

    is_valid = not any(isinstance(item, Damage) for item in found)
    assert scan_in_pieces(data, pick.choice([7, 100, 5000])) == (found if is_valid else None)
    return "valid" if is_valid else "damaged"


def draw_piece(pick):
    payload = pick.randbytes(pick.choice([0, 1, 7, 95, 96, 300, pick.randrange(20_000)]))
    match pick.randrange(16):
        case 0:  # A length that lies, under a true checksum.
            return header(pick.choice([*EDGES, len(payload) + 1])) + payload + masked(payload)
        case 1:
            return bytes(pick.choice([1, 12, 16, 2**14 - 5, 2**14 + 3]))
        case 2:
            return framed([framed([payload, b"nested"])])
        case 3 | 4 | 5:
            return framed([example({"a": payload})])
    return framed([payload])


def record_size(data, at):
    """The size of the payload of the valid record at `at`, if there is one."""
    size = struct.unpack("<Q", data[at : at + 8].ljust(8))[0]
    return size if data.startswith(framed([data[at + 12 : at + 12 + size]]), at) else None


def scan_file(path):
    found = []
    with path.open("rb") as file:
        for item in scan_shard(file, new_scanner(False)):
            found += [item] if isinstance(item, Damage) else ENTRY.iter_unpack(item)
    return found


def scan_in_pieces(data, size):
    """As from a store: short reads, and no seeking."""
    size, source = max(size, len(data) // 50), io.BytesIO(data)

    class Stream(io.RawIOBase):
        def readinto(self, buffer):
            return source.readinto(buffer[:size])

    try:
        return list(ENTRY.iter_unpack(b"".join(scan_shard(Stream(), new_scanner(False)))))
    except io.UnsupportedOperation:
        return None


def check_inflating(pick, data):
    """A stream that zlib reads must be read, and none may give other contents."""
    compression, bits = pick.choice([("gzip", 31), ("zlib", 15)])
    data = data[:3000]
    cut = pick.randint(0, len(data))
    members = pick.choice([[data], [data[:cut], data[cut:]], [data, b""]])
    packed = b"".join(zlib.compress(member, pick.choice([0, 1, 9]), bits) for member in members)
    packed = mutate_bytes(pick, packed) if pick.random() < 0.8 else packed
    sniff(io.BytesIO(packed))
    try:
        ours = b"".join(inflate(io.BytesIO(packed), compression, pick.choice([64, 512, 1 << 20])))
    except InflateError:
        ours = None
    expected = inflated_by_zlib(packed, bits)
    if expected is None and ours is not None:
        # zlib alone minds a header's reserved bits. The contents must still pass their checksum.
        expected = gzip.decompress(packed) if compression == "gzip" else data
    assert ours == expected, packed.hex()
    return "not inflated" if ours is None else "inflated"


def check_other_codecs(pick, data):
    """Valid streams must be read, and others give contents or an InflateError."""
    codec, data = pick.choice(list(SUFFIXES)), data[:3000]
    cut = pick.randint(0, len(data))
    valid = compress(data[:cut], codec) + compress(data[cut:], codec)
    packed = mutate_bytes(pick, valid) if pick.random() < 0.8 else valid
    sniff(io.BytesIO(packed))
    try:
        ours = b"".join(inflate(io.BytesIO(packed), codec, pick.choice([64, 512, 1 << 20])))
    except InflateError:
        ours = None
    assert packed != valid or ours == data, packed.hex()
    return "not inflated" if ours is None else "inflated"


def inflated_by_zlib(packed, bits):
    data = b""
    while packed:
        member = zlib.decompressobj(bits)
        try:
            data += member.decompress(packed)
        except zlib.error:
            return None
        if not member.eof:
            return None
        packed = member.unused_data
    return data
