"""Images to test with."""

import io
import struct
import zlib
from typing import get_args
from unittest.mock import patch

import numpy as np
from PIL import Image

from shardserve import native
from shardserve.decode.augment import Axis, Geometry
from shardserve.decode.image import ImageDecoder
from shardserve_client.core.columns import Column, Layout
from shardserve_client.specs.images import Fit, Interpolation

_CORE = np.core if np.__version__.startswith("1.") else np._core
HAS_AVX2 = _CORE._multiarray_umath.__cpu_features__.get("AVX2")


def picture(height=37, width=53, channels=3, seed=0):
    """Gradients, hard edges and noise."""
    random = np.random.default_rng(seed)
    rows, columns = np.mgrid[:height, :width]
    planes = [
        127 + 100 * np.sin(rows / random.uniform(2, 9) + columns / random.uniform(2, 9))
        for _ in range(channels)
    ]
    pixels = np.stack(planes, -1) + random.normal(0, 12, (height, width, channels))
    pixels[height // 4 : height // 2, width // 3 : width // 2] = 255
    pixels[height // 2 :, : width // 5] = 0
    return pixels.clip(0, 255).astype(np.uint8)


def encode(pixels, format="PNG", mode=None, **options):
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    out = io.BytesIO()
    (image.convert(mode) if mode else image).save(out, format, **options)
    return out.getvalue()


def png(height, width, depth, colour_type, rows, interlaced=False):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(
        b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, interlaced)
    )
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def png16(channels):
    pixels = np.random.default_rng(channels).integers(0, 65536, (9, 11, channels)).astype(">u2")
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    return png(9, 11, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], rows)


def read(dataset, spec, **options):
    """The whole dataset as one batch, with `spec` for the feature `x`."""
    specs = spec if isinstance(spec, dict) else {"x": spec}
    (batch,) = dataset.batches(len(dataset), specs, **{"shuffle": False, **options})
    return batch


def distance(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    return np.abs(ours.astype(float) - np.asarray(theirs).astype(float)).max()


def any_jpeg(random):
    height, width = random.integers(1, 70), random.integers(5, 110)
    pixels = picture(height, width, random.choice([1, 3, 3, 3]), random.integers(1000))
    if random.random() < 0.3:  # Long codes, and blocks that are full to their last coefficient.
        pixels = random.integers(0, 2, pixels.shape, np.uint8) * np.uint8(255)
    return encode(
        pixels,
        "JPEG",
        quality=int(random.integers(1, 101)),
        subsampling=int(random.integers(3)),
        optimize=bool(random.integers(2)),
        restart_marker_blocks=int(random.choice([0, 0, 1, 5])),
    )


def any_geometry(pick, height, width):
    """A region, resized, then cropped or padded. `pick` is a random.Random."""

    def axis(stored):
        start, end = pick.choice([(0, stored), sorted(pick.sample(range(stored + 1), 2))])
        resized = pick.randint(1, 2 * stored + 9)
        offset, size = pick.choice([(0, resized), (pick.randint(-9, 9), pick.randint(1, 50))])
        return Axis(start, end - start, resized, offset, size)

    return Geometry(axis(height), axis(width), pick.random() < 0.5)


def any_options(pick):
    """The options of an image spec that has a size."""
    fit = pick.choice(get_args(Fit))
    options = {
        "size": (pick.randint(1, 40), pick.randint(1, 70)),
        "channels": pick.choice([1, 3, 3, 3, 4]),
        "interpolation": pick.choice(["bilinear", "bilinear", *get_args(Interpolation)]),
        "antialias": pick.random() < 0.25,
        "fit": fit,
        "layout": pick.choice(["HWC", "HWC", "CHW"]),
        "flip": pick.random() < 0.5,
        "seed": pick.choice([0, pick.getrandbits(63)]),
    }
    if fit in ("crop", "random_crop") and pick.random() < 0.5:
        options["short_side"] = pick.randint(1, 90)
    if fit == "random_crop":
        options["padding"] = pick.choice([0, 4, 60])
    if fit == "random_resized_crop" and pick.random() < 0.5:
        options["area"] = tuple(sorted(pick.uniform(0.001, 1) for _ in "12"))
        options["aspect"] = tuple(sorted(10 ** pick.uniform(-2, 2) for _ in "12"))
    return options


def any_batch(pick, count=6):
    """A spec's options, and stored values for it: raw pixels, or else mostly JPEG."""
    options, random = any_options(pick), np.random.default_rng(pick.getrandbits(32))
    if pick.random() < 0.5:
        return options, [any_jpeg(random) for _ in range(count - 1)] + [encode(picture(9, 14))]
    size, channels = (
        (pick.randint(1, 40), pick.randint(1, pick.choice([9, 300]))),
        options["channels"],
    )
    is_planar = pick.random() < 0.3
    options["stored_shape"] = (channels, *size) if is_planar else (*size, channels)
    options["stored_layout"] = "CHW" if is_planar else "HWC"
    return options, [random.bytes(size[0] * size[1] * channels) for _ in range(count)]


def decode(spec, values, cursors, seed=0, view="a view"):
    """The pixels, transforms and faults of one batch, with no dataset behind it."""
    data = np.frombuffer(b"".join(values), np.uint8).copy()
    column = Column(data, sizes=np.array(list(map(len, values))))
    decoded = ImageDecoder(spec, Layout("x", "bytes", 1), seed, view).decode([column], cursors)
    return decoded.items.tobytes(), decoded.transforms.tobytes(), decoded.faults


def decode_by_twin(*arguments):
    """With no C of ours: by NumPy, libjpeg-turbo and hashlib."""
    with patch.object(native, "enabled", False):
        return decode(*arguments)


def any_cursors(pick, count):
    return np.array([[pick.getrandbits(pick.randint(1, 63)) for _ in "12"] for _ in range(count)])
