"""Image files. Each is decoded once here, so that none fails later, in training."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from shardserve.formats.images import decode_image
from shardserve_client.errors import RequestError
from shardserve_client.specs import Image, Raw
from shardserve_client.specs.raw import Misfit

from .. import arguments
from ..options import Images
from ..reading import Reading
from . import media, pictures
from .chunks import chunked


def read(paths: Sequence[Path], options: Images, reading: Reading) -> Iterator[list[bytes]]:
    size = Image(arguments.height_and_width(options.size), options.channels).size
    is_raw = options.store == "raw"
    if options.dtype != "uint8" and not is_raw:
        raise RequestError(f"--dtype {options.dtype} needs --store raw.")
    name, sizes = "image" if is_raw else "image/encoded", set()

    def records() -> Iterator[bytes]:
        for features, (data, (height, width)) in media.each_file(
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
        raise media.Unreadable(f"it cannot be read ({error.strerror})") from None
    except Misfit as error:
        raise media.Unreadable(f"it {error}") from None
    made = pictures.resize(pixels.astype(options.dtype, copy=False), size, options.antialias)
    if options.store == "raw":
        data = made.astype(made.dtype.newbyteorder("<"), copy=False).tobytes()
    elif made.shape != pixels.shape:
        is_jpeg = data.startswith(b"\xff\xd8") and options.channels != 4
        data = pictures.encode(made, options.quality if is_jpeg else None)
    return data, made.shape[:2]
