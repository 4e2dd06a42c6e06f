"""Image files. Each is decoded once here, so that none fails later, in training."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import PIL.Image

from shardserve.decode.augment import Axis, Geometry
from shardserve.decode.resize import render
from shardserve.formats.images import decode_image
from shardserve_client.core.columns import Array
from shardserve_client.errors import RequestError
from shardserve_client.specs import Image, Raw
from shardserve_client.specs.decoded import BadValueError

from ..options import Images, parse_size
from ..reading import Reading, Unreadable, chunked
from .labels import each_file


def read(paths: Sequence[Path], options: Images, reading: Reading) -> Iterator[list[bytes]]:
    size = Image(parse_size(options.size), options.channels).size
    is_raw = options.store == "raw"
    if options.dtype != "uint8" and not is_raw:
        raise RequestError(f"--dtype {options.dtype} needs --store raw.")
    name, sizes = "image" if is_raw else "image/encoded", set()

    def records() -> Iterator[bytes]:
        for features, (data, (height, width)) in each_file(
            paths, options, reading, lambda path: load(path, size, options)
        ):
            sizes.add((height, width))
            yield reading.encoder.record({name: data, **features, "height": height, "width": width})

    yield from chunked(records(), len)
    common = sizes.pop() if len(sizes) == 1 else None
    reading.encoder.given_specs[name] = (
        Raw(options.dtype, (*(common or ("height", "width")), options.channels))
        if is_raw
        else Image(common, options.channels)
    )


def load(
    path: Path, size: tuple[int, int] | None, options: Images
) -> tuple[bytes, tuple[int, ...]]:
    """The bytes to store, and their size. Only resizing changes a file, and only JPEG is lossy."""
    try:
        data = path.read_bytes()
        pixels = decode_image(memoryview(data), options.channels, "uint8", exif=False)
    except OSError as error:
        raise Unreadable(f"it cannot be read ({error.strerror})") from None
    except BadValueError as error:
        raise Unreadable(f"it {error}") from None
    made = resize(pixels.astype(options.dtype, copy=False), size, options.antialias)
    if options.store == "raw":
        data = made.astype(made.dtype.newbyteorder("<"), copy=False).tobytes()
    elif made.shape != pixels.shape:
        is_jpeg = data.startswith(b"\xff\xd8") and options.channels != 4
        data = encode(made, options.quality if is_jpeg else None)
    return data, made.shape[:2]


def resize(pixels: Array, size: tuple[int, int] | None, antialias: bool) -> Array:
    """As the spec `Image(size)` and `tf.image.resize` do."""
    if size is None or size == pixels.shape[:2]:
        return pixels
    down, across = (Axis(0, old, new, 0, new) for old, new in zip(pixels.shape, size, strict=False))
    resized = np.empty((*size, pixels.shape[2]), pixels.dtype)
    render(pixels, Geometry(down, across, False), "bilinear", antialias, resized)
    return resized


def encode(pixels: Array, jpeg_quality: int | None) -> bytes:
    """As PNG, if there is no quality."""
    image = PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    encoded = io.BytesIO()
    if jpeg_quality is None:
        image.save(encoded, "PNG")
    else:
        image.save(encoded, "JPEG", quality=jpeg_quality)
    return encoded.getvalue()
