"""The demo's dataset: small drawings of three shapes."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock

from shardserve.formats.example import serialize_example
from shardserve.formats.framing import frame_record

NAME = "shapes"
IMAGE_SHAPE = (16, 16, 3)

_CLASSES = (b"disc", b"square", b"diamond")
_SHARDS = 4
_RECORDS_A_SHARD = 12_500


def ensure(cache: Path) -> Path:
    """The dataset's folder, written on first use."""
    folder = cache / "demo-v1" / NAME
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            for shard in range(_SHARDS):
                with (partial / f"{NAME}-{shard:05}-of-{_SHARDS:05}.tfrecord").open("wb") as file:
                    file.writelines(map(frame_record, _records(shard)))
            partial.rename(folder)
    return folder


def _records(shard: int) -> Iterator[bytes]:
    random, count = np.random.default_rng(shard), _RECORDS_A_SHARD
    labels = random.integers(len(_CLASSES), size=count)
    centres, radii = random.uniform(6, 9, (count, 2)), random.uniform(3, 6, count)
    colours = random.integers(64, 256, (count, 3), np.uint8)
    rows, columns = np.ogrid[: IMAGE_SHAPE[0], : IMAGE_SHAPE[1]]
    for number, label in enumerate(labels.tolist()):
        down, across = abs(rows - centres[number, 0]), abs(columns - centres[number, 1])
        distance = (np.hypot, np.maximum, np.add)[label](down, across)
        image = (distance < radii[number])[..., None] * colours[number]
        yield serialize_example(
            {
                "id": ("int64", [shard * count + number]),
                "label": ("int64", [label]),
                "name": ("bytes", [_CLASSES[label]]),
                "centre": ("float32", centres[number].tolist()),
                "image": ("bytes", [image.tobytes()]),
                "tags": ("int64", range(number % 5)),
            }
        )
