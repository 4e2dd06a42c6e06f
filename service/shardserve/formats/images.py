"""Decoding images to the pixels that TensorFlow gives. The format is told by content."""

import contextlib
import io
import struct

import numpy as np
import simplejpeg
from PIL import Image
from PIL.ImageFile import ImageFile

from shardserve_client.core.columns import Array
from shardserve_client.specs.decoded import BadValueError
from shardserve_client.specs.images import MAX_PIXELS

from . import jpeg, png

_JPEG_COLOURS = {1: "GRAY", 3: "RGB", 4: "RGBA"}
_GREY_WEIGHTS = np.array([9797, 19234, 3737], np.uint32)
_ORIENTATION = 0x0112
_FAILURES = (OSError, ValueError, SyntaxError, EOFError, IndexError, struct.error)


def decode_image(
    data: memoryview, channels: int, dtype: str, exif: bool, indices: bool = False
) -> Array:
    """`[H, W, channels]`. A float32 image is a PNG whose four channels are the float's bytes."""
    if dtype == "float32":
        return np.ascontiguousarray(decode_image(data, 4, "uint8", exif)).view("<f4")
    kind = _format(data)
    try:
        if kind == "PNG":
            check_size(*png.declared_size(data))
            data = memoryview(png.verified(data))
        if indices:
            pixels = _decode_indices(data, kind, dtype)
        elif kind == "JPEG":
            pixels = _decode_jpeg(data, channels)
        else:
            pixels = _decode_with_pillow(data, kind, channels, wide=dtype == "uint16")
    except Image.DecompressionBombError:
        raise BadValueError(
            f"declares more than {MAX_PIXELS:,} pixels, which is the limit"
        ) from None
    except _FAILURES as error:
        reason = "its header is bad" if "cannot identify" in str(error) else error
        raise BadValueError(f"is a {kind} image that cannot be decoded: {reason}") from None
    if dtype == "uint16" and pixels.dtype == np.uint8:
        pixels = pixels.astype(np.uint16) * 257
    return _upright(pixels, data, kind) if exif else pixels


def _format(data: memoryview) -> str:
    head = bytes(data[:12])
    for magic, kind in (
        (b"\xff\xd8\xff", "JPEG"),
        (b"\x89PNG", "PNG"),
        (b"GIF8", "GIF"),
        (b"BM", "BMP"),
    ):
        if head.startswith(magic):
            return kind
    if head.startswith(b"RIFF") and head[8:] == b"WEBP":
        return "WEBP"
    found = f"begins {head!r}" if head else "is empty"
    raise BadValueError(f"is not a JPEG, PNG, BMP, GIF or WebP image: it {found}")


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise BadValueError(f"declares {width:,} by {height:,} pixels; the limit is {MAX_PIXELS:,}")
    if not height or not width:
        raise BadValueError("has no pixels")


def _decode_jpeg(data: memoryview, channels: int) -> Array:
    if (pixels := jpeg.decode_usual(data, channels)) is not None:
        return pixels
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data, strict=False)
    except (ValueError, KeyError):  # TurboJPEG knows only the common chroma samplings.
        return _decode_with_pillow(data, "JPEG", channels, wide=False)
    check_size(height, width)
    is_inked = colours in ("CMYK", "YCCK")
    pixels = jpeg.decode_any(data, "CMYK" if is_inked else _JPEG_COLOURS[channels])
    return _from_cmyk(pixels, data, channels) if is_inked else pixels


def _from_cmyk(stored: Array, data: memoryview, channels: int) -> Array:
    inks = (stored if jpeg.has_adobe_marker(data) else ~stored).astype(np.uint16)
    return _with_channels((inks[..., :3] * inks[..., 3:] // 255).astype(np.uint8), channels)


def _open(data: memoryview, kind: str) -> ImageFile:
    # These two decoders set their canvas aside as they open the file.
    if kind == "GIF":
        check_size(*struct.unpack_from("<2H", data, 6)[::-1])
    elif kind == "WEBP":
        check_size(*_webp_size(bytes(data[:30])))
    image = Image.open(io.BytesIO(data), formats=[kind])
    check_size(image.height, image.width)
    return image


def _webp_size(head: bytes) -> tuple[int, int]:
    # Where the two sizes start, the bits from one to the next, their own bits, and their bias.
    at, step, bits, bias = {b"VP8X": (24, 24, 24, 1), b"VP8L": (21, 14, 14, 1)}.get(
        head[12:16], (26, 16, 14, 0)
    )
    packed = int.from_bytes(head[at:], "little")
    return (packed >> step) % (1 << bits) + bias, packed % (1 << bits) + bias


def _decode_with_pillow(data: memoryview, kind: str, channels: int, wide: bool) -> Array:
    file = _open(data, kind)
    if kind == "PNG" and data[24] == 16:
        pixels = _with_channels(_sixteen_bits(data, file), channels)
        return pixels if wide else (pixels >> 8).astype(np.uint8)
    if file.mode == "CMYK":  # Pillow inverts every such JPEG, whatever its markers say.
        return _from_cmyk(~np.asarray(file), data, channels)
    has_alpha = file.has_transparency_data
    mode = "RGBA" if has_alpha else "L" if file.mode in ("1", "L") else "RGB"
    image = file if file.mode == mode else file.convert(mode)
    pixels = np.asarray(image).reshape(image.height, image.width, -1)
    if kind == "GIF" and has_alpha:  # TensorFlow draws on black.
        pixels = pixels * (pixels[..., 3:] > 0)
    return _with_channels(pixels, channels)


def _decode_indices(data: memoryview, kind: str, dtype: str) -> Array:
    """Each pixel's place in the palette. A grey image holds its labels as its levels."""
    file = _open(data, kind)
    if file.mode == "I;16" and dtype != "uint16":
        raise BadValueError("has 16-bit labels; give stored_dtype='uint16'")
    if file.mode not in ("P", "1", "L", "I;16"):
        raise BadValueError(f"is a {kind} image of {file.mode} pixels, with no palette indices")
    return np.asarray(file).astype(dtype)[..., None]


def _sixteen_bits(data: memoryview, image: ImageFile) -> Array:
    """Pillow keeps only the high bytes of colour, but can be told that the low ones are those."""
    if image.mode.startswith("I"):
        return np.asarray(image).astype(np.uint16)[..., None]
    again, stored = _open(data, "PNG"), str(image.tile[0][3])
    is_grey = stored.startswith("LA")
    other_half = "RGBA" if is_grey else stored.replace("16B", "16L")
    # Before Pillow 11, tiles were plain tuples.
    again.tile = [(*tile[:3], other_half) for tile in again.tile]  # type: ignore[misc]
    low = np.asarray(again)[..., [1, 1, 1, 3]] if is_grey else np.asarray(again)
    pixels: Array = np.asarray(image).astype(np.uint16) << 8 | low
    return pixels


def _with_channels(pixels: Array, channels: int) -> Array:
    """Alpha is dropped, never blended; or added, opaque."""
    stored = pixels.shape[2]
    if stored == channels:
        return pixels
    if channels == 1:
        rounding = 1 << 14 if pixels.itemsize == 2 else 0  # As libpng does.
        grey: Array = (pixels[..., :3] @ _GREY_WEIGHTS + rounding) >> 15
        return grey.astype(pixels.dtype)[..., None]
    result = np.full((*pixels.shape[:2], channels), np.iinfo(pixels.dtype).max, pixels.dtype)
    result[..., :3] = pixels[..., :3]
    return result


def _upright(pixels: Array, data: memoryview, kind: str) -> Array:
    orientation = 1
    with contextlib.suppress(*_FAILURES):  # Unreadable EXIF says nothing.
        orientation = _open(data, kind).getexif().get(_ORIENTATION, 1)
    if orientation in (5, 6, 7, 8):
        pixels = pixels.transpose(1, 0, 2)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::rows, ::columns])
