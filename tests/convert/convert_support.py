"""Making media, reading output back with TensorFlow, and running commands in this process."""

from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from support import run_here

_COMPRESSION = {".gz": "GZIP", ".zlib": "ZLIB"}


def shards_of(folder, split=""):
    return sorted(Path(folder).glob(f"{split}*.tfrecord*"))


def tf_records(tf, folder, split=""):
    return [
        record
        for path in shards_of(folder, split)
        for record in tf.data.TFRecordDataset(
            str(path), _COMPRESSION.get(path.suffix, "")
        ).as_numpy_iterator()
    ]


def values_of(feature):
    kind = feature.WhichOneof("kind")
    return list(getattr(feature, kind).value) if kind else []


def tf_examples(tf, folder, split=""):
    """Each record as a dict of lists."""
    examples = map(tf.train.Example.FromString, tf_records(tf, folder, split))
    return [{k: values_of(v) for k, v in e.features.feature.items()} for e in examples]


class Result(NamedTuple):
    code: int
    said: str


def cli(*arguments):
    done = run_here(*arguments)
    return Result(done.returncode, done.stdout + done.stderr)


def succeed(*arguments):
    result = cli(*arguments)
    assert result.code == 0, result.said
    return result.said


def fail(*arguments):
    result = cli(*arguments)
    assert result.code != 0, result.said
    return result.said


def picture(path, seed=0, size=(12, 10)):
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def clip(path, frames=20, **options):
    """Ten frames a second, each greyer than the last by 10, and noisy in its lower half."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("mpeg4", 10, width=64, height=48, bit_rate=2_000_000)
        for number in range(frames):
            pixels = np.full((48, 64, 3), 10 * number, np.uint8)
            pixels[32:] = np.random.default_rng(number).integers(0, 256, (16, 64, 3))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path
