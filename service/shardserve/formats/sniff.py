"""Telling from its first bytes whether a file is a shard, and if not, what it is."""

import re
from dataclasses import dataclass
from typing import BinaryIO

from . import hadoop
from .compression import (
    Compression,
    InflateError,
    compression_by_magic,
    inflate,
    possible_compressions,
)
from .framing import HEADER_SIZE, claimed_length

_HEAD_BYTES = 512

_PLACEHOLDERS = {
    rb"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the data)",
    rb"/annex/objects/": "a git-annex pointer (`git annex get` fetches the data)",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)": "an HTML page",
    rb"(\xef\xbb\xbf)?\s*<\?xml": "an XML document",
    rb"[^\x00-\x08\x0e-\x1f]{8,}\Z": "text",
}
"""What a failed download leaves where a shard should be."""

_FORMATS = {
    rb"PAR1": "a Parquet file",
    rb"ARROW1": "an Arrow file",
    rb"PK\x03\x04": "a ZIP archive",
    rb"(?s).{257}ustar": "a tar archive",
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive",
    rb"Rar!\x1a\x07": "a RAR archive",
    rb"Obj\x01": "an Avro file",
    rb"ORC[\x00-\x1f]": "an ORC file",
    rb"SEQ[\x04-\x06]": "a Hadoop SequenceFile",
    rb"SQLite format 3\x00": "an SQLite database",
    rb"(?s).{16}\xde\xc0\xef\xbe": "an LMDB database",
    rb"\x0a\x23\xd7\xce": "an MXNet RecordIO file",
    rb"\x04\x22\x4d\x18|LZ4Block": "LZ4 data that is not in Hadoop's format",
    rb"\xff\x06\x00\x00sNaPpY|\x82SNAPPY": "Snappy data that is not in Hadoop's format",
    rb"\x89LZO": "LZO data",
    rb"\xfd7zXZ": "XZ data",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x89PNG": "a PNG image",
    rb"\xff\xd8\xff": "a JPEG image",
    rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": "an ArrayRecord file",
}

_ZSTD_LIMITS = {
    "too much memory": "Zstandard data with a window of over 128 MiB",
    "Dictionary mismatch": "Zstandard data that needs a dictionary",
}
"""Valid frames that the library refuses, by its words."""

_NOT_TFRECORD = "this is not a TFRecord file; it looks like "


@dataclass(frozen=True)
class Content:
    """What a file's first bytes say that it is."""

    compression: Compression
    is_shard: bool
    is_empty: bool = False
    looks_like: str | None = None
    """None where the file is a shard, or might be one with a damaged start."""

    @property
    def problem(self) -> str | None:
        """What an index records of a file that is something else."""
        return self.looks_like and _NOT_TFRECORD + self.looks_like


def format_named_by(problem: str) -> str | None:
    """The `looks_like` of a `Content.problem`, and None for any other problem."""
    return problem.removeprefix(_NOT_TFRECORD) if problem.startswith(_NOT_TFRECORD) else None


def is_placeholder(looks_like: str) -> bool:
    return looks_like.partition(", in ")[0] in _PLACEHOLDERS.values()


def sniff(file: BinaryIO) -> Content:
    """A checksum outranks a magic number, which some plain shards have by chance."""
    head = file.read(_HEAD_BYTES)
    if not head or claimed_length(head) is not None:
        return Content("none", is_shard=True, is_empty=not head)
    if head == hadoop.EMPTY_BLOCK:  # The same under either codec.
        return Content("snappy", is_shard=True, is_empty=True)
    for compression in possible_compressions(head):
        inflated, fault = _inflate_head(file, compression)
        if claimed_length(inflated) is not None or (any(head) and not inflated and not fault):
            return Content(compression, is_shard=True, is_empty=not inflated)
        if len(inflated) >= HEADER_SIZE or compression_by_magic(head):
            return Content(compression, False, looks_like=_inside(compression, inflated, fault))
    looks_like = _recognise(head)
    # A plain shard passes for Hadoop's if the upper half of its first length is corrupt.
    is_plain = looks_like or claimed_length(head[:4] + bytes(4) + head[8:]) is not None
    codec = None if is_plain else hadoop.suspected_codec(head)
    return Content(codec or "none", False, looks_like=looks_like)


def _inflate_head(file: BinaryIO, compression: Compression) -> tuple[bytes, str]:
    """The first bytes, and the fault that ended them, if one did."""
    head = b""
    try:
        for piece in inflate(file, compression, _HEAD_BYTES):
            head += piece
            if len(head) >= _HEAD_BYTES:
                break
    except InflateError as error:
        return head, str(error)
    return head, ""


def _inside(compression: Compression, inflated: bytes, fault: str) -> str | None:
    nested = compression_by_magic(inflated)
    if inner := _recognise(inflated) or (nested and f"{nested} data"):
        return f"{inner}, in {compression}"
    return next((name for words, name in _ZSTD_LIMITS.items() if words in fault), None)


def _recognise(head: bytes) -> str | None:
    signatures = (_FORMATS | _PLACEHOLDERS).items()
    return next((name for pattern, name in signatures if re.match(pattern, head)), None)
