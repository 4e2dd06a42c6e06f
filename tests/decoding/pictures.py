"""Images to test with."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

from shardserve.decode.augment import Axis, Geometry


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
