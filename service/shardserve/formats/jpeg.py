"""Decoding JPEG: baseline files by our kernel, others by libjpeg-turbo, to the same pixels."""

import re
from typing import Any

import numpy as np
import simplejpeg

from shardserve import native
from shardserve_client.core.columns import Array
from shardserve_client.specs.images import MAX_PIXELS

_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_JFIF_VERSION = re.compile(rb"\A(\xff\xe0..JFIF\0).", re.DOTALL)
_ADOBE = re.compile(rb"\xff\xee..Adobe.{7}", re.DOTALL)
_SCAN, _END = b"\xff\xda", b"\xff\xd9"


def decode_usual(data: memoryview, channels: int) -> Array | None:
    """None unless the kernel takes it."""
    size = native.kernels.jpeg_size(data) if native.enabled and channels != 4 else None
    if not size or size[0] * size[1] > MAX_PIXELS:
        return None
    pixels = np.empty((*size, channels), np.uint8)
    return pixels if native.kernels.decode_jpeg(data, pixels) else None


def decode_any(data: memoryview, colours: str) -> Array:
    """Like TensorFlow, put up with libjpeg's warnings, but not with a missing end."""
    options: dict[str, Any] = {"colorspace": colours, "fastdct": True}
    try:
        pixels: Array = simplejpeg.decode_jpeg(data, **options)
    except ValueError:
        tidy = _with_tidy_header(bytes(data))
        if tidy.rfind(_END) < tidy.rfind(_SCAN):
            raise ValueError("it is cut short") from None
        pixels = simplejpeg.decode_jpeg(tidy, strict=False, **options)
    return pixels


def has_adobe_marker(data: memoryview) -> bool:
    """Whether the header has Adobe's APP14 segment, which says that CMYK is stored inverted."""
    return any(map(_ADOBE.match, _split_header(bytes(data))[0]))


def _with_tidy_header(jpeg: bytes) -> bytes:
    """TurboJPEG stops at stray bytes and at unknown JFIF versions, which libjpeg passes over."""
    segments, scans = _split_header(jpeg)
    kept = (_JFIF_VERSION.sub(b"\\1\1", segment) for segment in segments)
    return b"".join([jpeg[:2], *kept, scans]) if scans else jpeg


def _split_header(jpeg: bytes) -> tuple[list[bytes], bytes]:
    """The segments before the first scan, and the rest of the file."""
    segments, at = [], 2
    while (marker := _MARKER.search(jpeg, at)) and marker[0] != _SCAN:
        at = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
        segments.append(jpeg[marker.start() : at])
    return segments, jpeg[marker.start() :] if marker else b""
