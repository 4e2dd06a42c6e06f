"""Datasets with something of everything to look at, and a browser to look with."""

import base64
import contextlib
import io
import math
import shutil
import struct
import wave

import numpy as np
from PIL import Image, ImageDraw

from support import entry, example, feature, field, framed, varint, write_file, write_shard

SHAPES = ("circle", "square", "triangle")
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
ESCAPES = "\x1b[31mred\x1b]0;title\x07"
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(1)"/>'
EMPTY_INTS = field(3, b"")

_SKIES = [(24, 36, 84), (88, 42, 104), (14, 84, 98), (38, 92, 160), (120, 52, 64)]
_GLOWS = [(250, 176, 122), (132, 204, 222), (240, 150, 170), (176, 224, 186)]
_PAINTS = [(255, 246, 224), (255, 112, 92), (38, 44, 70), (255, 200, 70), (64, 190, 170)]


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        file, format, **options
    )
    return file.getvalue()


def pixels_of(data_url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2]))))


def scene(rng, index):
    """Shapes on a gradient, in the Object Detection API's layout."""
    width, height = 400, 300
    blend = np.linspace(0, 1, 2 * height)[:, None, None] * np.ones((1, 2 * width, 1))
    pixels = rng.choice(_SKIES) * (1 - blend) + rng.choice(_GLOWS) * blend
    image = Image.fromarray(pixels.astype(np.uint8))
    draw, boxes, labels = ImageDraw.Draw(image), [], []
    for column in rng.permutation(3)[: rng.integers(1, 4)]:
        side = int(rng.integers(130, 230))
        left, top = (
            int(20 + column * 260 + rng.integers(240 - side)),
            int(rng.integers(90, 570 - side)),
        )
        right, bottom, paint = left + side, top + side, tuple(rng.choice(_PAINTS).tolist())
        labels.append(int(rng.integers(3)))
        if SHAPES[labels[-1]] == "triangle":
            draw.polygon([(left, bottom), (right, bottom), (left + side / 2, top)], paint)
        else:
            (draw.rectangle if labels[-1] else draw.ellipse)((left, top, right, bottom), paint)
        boxes.append(
            np.array([top - 8, left - 8, bottom + 8, right + 8]) / ([2 * height, 2 * width] * 2)
        )
    sides = zip(("ymin", "xmin", "ymax", "xmax"), np.array(boxes).T, strict=True)
    return {
        "id": index,
        "image/encoded": encoded(image.reduce(2), "JPEG", quality=90),
        "image/height": height,
        "image/width": width,
        "image/object/class/label": labels,
        "image/object/class/text": [SHAPES[label].encode() for label in labels],
        **{f"image/object/bbox/{name}": values for name, values in sides},
    }


def tone(hertz):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes((8000 * np.sin(np.arange(8000) * hertz * math.tau / 8000)).astype("<i2"))
    return file.getvalue()


def clip(index):
    frames = np.zeros((6, 48, 64, 3), np.uint8)
    for step, frame in enumerate(frames):
        frame[16:32, 8 * step : 8 * step + 16] = _PAINTS[index % 5]
    steps = {"frames": [encoded(frame) for frame in frames], "pose": [[t, 0.5] for t in (0.0, 1.0)]}
    return example({"label": index % 2, "sound": tone(220 + 20 * index)}, steps)


def review(rng, index):
    record = {
        "id": index,
        "label": index % 3,
        "score": float(np.float32(rng.normal())),
        "text": f"Review {index} of the {'CAFÉ' if index % 10 == 0 else 'museum'}".encode(),
        "tokens": rng.integers(0, 5000, rng.integers(1, 20)),
    }
    tags = [b"", entry("tags", EMPTY_INTS), entry("tags", feature([7, 8]))][index % 3]
    return example(record) + field(1, tags)


def raw_pixels(index):
    return np.full((3, 8, 8), np.array([index * 20, 100, 200])[:, None, None], np.uint8)


AWKWARD = {
    MARKUP: MARKUP.encode(),
    "__proto__": 1,
    "constructor": 2,
    ESCAPES: ESCAPES.encode(),
    "a,b": 3,
    "big": [2**53 + 1, -(2**63)],
    "floats": [math.nan, math.inf, -0.0, 0.1],
    "svg": SVG,
    "long_text": "é".encode() * 20_000,
    "long_list": list(range(5000)),
    "binary": bytes(range(255, -1, -1)) * 100,
    "not_png": b"\x89PNG\r\n\x1a\n" + MARKUP.encode(),
}
PROTO = b"\x08" + varint(-5) + field(2, field(1, b"inner text") + b"\x15" + struct.pack("<f", 1.5))


def write_everything(folder):
    """Arguments for `serve`."""
    rng = np.random.default_rng(0)
    reviews = [review(rng, index) for index in range(100)]
    write_shard(folder / "reviews/0.tfrecord", reviews[:60])
    write_shard(folder / "reviews/1.tfrecord", reviews[60:])
    write_shard(folder / "shapes/0.tfrecord", [scene(rng, index) for index in range(8)])
    write_shard(folder / "clips/0.tfrecord", [clip(index) for index in range(4)])
    write_shard(folder / "raw/0.tfrecord", [{"pixels": raw_pixels(i).tobytes()} for i in range(6)])
    write_shard(folder / "awkward/<b>\x1b[2J.tfrecord", [AWKWARD, {"big": 1}])
    write_shard(folder / "proto/0.tfrecord", [PROTO] * 3)
    write_shard(folder / "misfit/0.tfrecord", [{"id": i} for i in (0, 1, 2, 3, 4.5, 5)])
    write_file(folder / "damaged/0.tfrecord", framed(reviews[:5])[:-7])
    write_file(folder / "empty/0.tfrecord", b"")
    write_file(folder / "reviews/notes.json", b"{}")
    return [f"{path.name}={path}" for path in sorted(folder.iterdir())]


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "the browser tests need Chromium on PATH"
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        arguments = [*quiet, "--disable-gpu", "--disable-quic", "--no-first-run"]
        with playwright.chromium.launch(executable_path=path, args=arguments) as browser:
            yield browser
