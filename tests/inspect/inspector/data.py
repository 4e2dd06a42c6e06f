"""Datasets that are too large, too wide or too varied for the inspector to show at a glance."""

import itertools

import numpy as np
from inspect_data import encoded, write_everything

import shardserve
from support import example, write_shard

TOKEN = "a-token-for-the-inspector"
SIZES = [(8, 12), (12, 8), (10, 10)]

_TRANSFORMS = '''
import shardserve

@shardserve.transform()
def jitter(row, rng, amount=0.1):
    """Add noise to the score."""
    return {**row, "score": row["score"] + rng.normal(0, amount)}
'''


def crowd(count):
    corners = np.random.default_rng(count).uniform(0, 0.9, (count, 2))
    return {
        "image": encoded(np.full((160, 160, 3), 90, np.uint8)),
        "objects/bbox": np.hstack([corners, corners + 0.05]).ravel(),
        "objects/label": np.arange(count) % 7,
    }


def sized(height, width):
    pixels = np.arange(height * width * 3).astype(np.uint8)
    return {"height": height, "width": width, "data": pixels.tobytes()}


def film(frames):
    return example({}, {"frames": [encoded(np.full((8, 8), n % 256, np.uint8)) for n in frames]})


def event(index):
    return {
        "time": 17_030_000_000 + index,
        "id": 2**62 + index,
        "point": np.random.default_rng(index).normal(size=9),
        "words": [b"it's", b"\xff\x00%d" % index],
    }


def write_datasets(folder):
    """Arguments for `serve`."""
    shards = folder / "shards"
    write_shard(shards / "crowds/0.tfrecord", [crowd(100), crowd(600), crowd(2100)])
    write_shard(shards / "sizes/0.tfrecord", [sized(*size) for size in SIZES])
    write_shard(shards / "film/0.tfrecord", [film(range(300))])
    write_shard(shards / "wide/0.tfrecord", [{f"f{n:03}": n for n in range(320)}] * 4)
    write_shard(shards / "events/0.tfrecord", [event(index) for index in range(70)])
    broken = encoded(np.random.default_rng(0).integers(256, size=(40, 40), dtype=np.uint8))
    write_shard(shards / "broken/0.tfrecord", [{"image": broken[:200]}])
    with shardserve.Writer(shards / "episodes") as writer:
        for steps in (3, 4, 5):
            action = np.arange(2 * steps, dtype=np.float32).reshape(steps, 2) + 10 * steps
            writer.write({"action": action, "task": steps})
    for split, day in itertools.product(("train", "eval"), (1, 2)):
        urls = [{"url": b"https://example.com/a/long/path/%d" % (n % 3)} for n in range(12)]
        write_shard(folder / f"days/{split}/day=2026-01-0{day}/0.tfrecord", urls)
    (folder / "mine.py").write_text(_TRANSFORMS)
    return [*write_everything(shards), folder / "days", "--transforms", folder / "mine.py"]
