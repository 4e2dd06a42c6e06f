"""Recognising images, audio and video by their content, and making thumbnails.

Only formats that a browser cannot run are named, so stored bytes never become HTML or SVG.
"""

import io
import re
import struct
import warnings

import numpy as np
from PIL import Image, UnidentifiedImageError

from shardserve_client.errors import DataError

MAX_PIXELS = 64_000_000

_SIGNATURES = {
    "image/jpeg": rb"\xff\xd8\xff",
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/gif": rb"GIF8[79]a.*?[\x00-\x08]",
    "image/webp": rb"RIFF....WEBP",
    "image/bmp": rb"BM.{8}...\x00[\x0c\x28\x34\x38\x6c\x7c]\x00\x00\x00",
    "audio/wav": rb"RIFF....WAVE",
    "audio/flac": rb"fLaC[\x00\x80]",
    "audio/ogg": rb"OggS\x00",
    "audio/mpeg": rb"ID3[\x02-\x04]\x00",
    "audio/mp4": rb"\x00\x00..ftypM4A ",
    "video/mp4": rb"\x00\x00..ftyp(?:iso.|mp4.|avc1|M4V |dash)",
    "video/webm": rb"\x1a\x45\xdf\xa3",
}
_TYPES = list(_SIGNATURES)
_ANY = re.compile(b"|".join(b"(%s)" % pattern for pattern in _SIGNATURES.values()), re.DOTALL)
_HEAD_BYTES = 64
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP")
_FAILURES = (OSError, ValueError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError)

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # Ours is the limit.


def media_type(data: bytes, start: int = 0, end: int | None = None) -> str | None:
    end = len(data) if end is None else end
    found = _ANY.match(data, start, min(end, start + _HEAD_BYTES))
    return _TYPES[found.lastindex - 1] if found and found.lastindex else None


def image_size(data: bytes) -> tuple[int, int] | None:
    """Width and height, from the header alone; None if that cannot be read."""
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS).size
    except _FAILURES:
        return None


def thumbnail(data: bytes, side: int) -> tuple[bytes, str]:
    """The image within `side` pixels square, and its media type. EXIF rotation is ignored."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width} by {image.height} is over {MAX_PIXELS:,} pixels")
        is_photo = image.format == "JPEG" and max(image.size) > side
        image.draft(None, (side, side))
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.thumbnail((side, side))
    except UnidentifiedImageError:
        raise DataError("it is not an image of a known format", "bad_image") from None
    except _FAILURES as error:
        raise DataError(f"the image cannot be decoded: {error}", "bad_image") from None
    return (encode(image, "JPEG"), "image/jpeg") if is_photo else (encode(image), "image/png")


def encode(image: Image.Image, format: str = "PNG") -> bytes:
    file = io.BytesIO()
    image.info = {}
    image.save(file, format, quality=88, compress_level=1)
    return file.getvalue()
