"""Telling from its first bytes whether a file is a shard, and if not, what it is."""

import re
from dataclasses import dataclass
from typing import BinaryIO

from .compression import Compression, InflateError, inflate, suspected_compression
from .framing import HEADER_SIZE, claimed_length

_HEAD_BYTES = 512

_SIGNATURES = {
    rb"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the data)",
    rb"/annex/objects/": "a git-annex pointer (`git annex get` fetches the data)",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)": "an HTML page",
    rb"(\xef\xbb\xbf)?\s*<\?xml": "an XML document",
    rb"PAR1": "a Parquet file",
    rb"ARROW1": "an Arrow file",
    rb"PK\x03\x04": "a ZIP archive",
    rb"(?s).{257}ustar": "a tar archive",
    rb"\x28\xb5\x2f\xfd": "Zstandard data",
    rb"BZh[1-9]1AY": "bzip2 data",
    rb"\xfd7zXZ": "XZ data",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x89PNG": "a PNG image",
    rb"\xff\xd8\xff": "a JPEG image",
    rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": "an ArrayRecord file",
    rb"[^\x00-\x08\x0e-\x1f]{8,}\Z": "text",
}


@dataclass(frozen=True)
class Content:
    compression: Compression
    is_shard: bool
    is_empty: bool = False
    looks_like: str | None = None
    """None where the file is a shard, or might be one with a damaged start."""


def sniff(file: BinaryIO) -> Content:
    """A checksum outranks a magic number, which some plain shards have by chance."""
    head = file.read(_HEAD_BYTES)
    if not head or claimed_length(head) is not None:
        return Content("none", is_shard=True, is_empty=not head)
    compression = suspected_compression(head)
    if compression != "none":
        inflated, whole = _inflate_head(file, compression)
        if claimed_length(inflated) is not None or (whole and not inflated):
            return Content(compression, is_shard=True, is_empty=not inflated)
        if len(inflated) >= HEADER_SIZE or head.startswith(b"\x1f\x8b\x08"):
            inner = _recognise(inflated)
            if not inner and inflated.startswith(b"\x1f\x8b\x08"):
                inner = "gzip data"
            return Content(compression, False, looks_like=inner and f"{inner}, in {compression}")
    return Content("none", False, looks_like=_recognise(head))


def _inflate_head(file: BinaryIO, compression: Compression) -> tuple[bytes, bool]:
    head = b""
    try:
        for piece in inflate(file, compression, _HEAD_BYTES):
            head += piece
            if len(head) >= _HEAD_BYTES:
                return head, False
    except InflateError:
        return head, False
    return head, True


def _recognise(head: bytes) -> str | None:
    return next((name for pattern, name in _SIGNATURES.items() if re.match(pattern, head)), None)
