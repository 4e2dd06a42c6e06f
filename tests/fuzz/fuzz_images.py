"""Images of every format: a harmed one gives pixels or a BadValueError, and never another error."""

import struct
import warnings
import zlib

from decoding.pictures import encode, picture, png16
from shardserve.formats.images import decode_image
from shardserve_client.specs.decoded import BadValueError

from .mutations import mutate_bytes

USES_C = False
SHORT = 1500
OUTCOMES = ["decoded", "refused"]

RGBA = picture(9, 11, 4)
IMAGES = [
    *(encode(RGBA, "PNG", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
    *(encode(RGBA, "BMP", mode) for mode in ("1", "P", "RGB")),
    *(encode(RGBA, "JPEG", mode, progressive=True) for mode in ("L", "RGB", "CMYK")),
    *(encode(RGBA, "WEBP", lossless=lossless) for lossless in (False, True)),
    *map(png16, (1, 2, 3, 4)),
    encode(RGBA, "GIF"),
]


def case(pick, folder):
    data = pick.choice(IMAGES)
    data = mutate_png(pick, data) if data.startswith(b"\x89PNG") else mutate_bytes(pick, data)
    channels, dtype = pick.choice([1, 3, 4]), pick.choice(["uint8", "uint16"])
    try:
        with warnings.catch_warnings(action="ignore"):
            pixels = decode_image(memoryview(data), channels, dtype, exif=pick.random() < 0.5)
    except BadValueError:
        return "refused"
    assert pixels.size and pixels.shape[2:] == (channels,) and pixels.dtype == dtype
    return "decoded"


def mutate_png(pick, data):
    """Harm, drop or repeat one chunk, and keep its checksum true."""
    chunks, at = [], 8
    while at < len(data):
        end = at + 8 + int.from_bytes(data[at : at + 4])
        chunks.append(data[at + 4 : end])
        at = end + 4
    which = pick.randrange(len(chunks))
    harmed = chunks[which][:4] + mutate_bytes(pick, chunks[which][4:])
    chunks[which : which + 1] = pick.choice([[harmed], [harmed], [], [chunks[which], harmed]])
    return data[:8] + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
