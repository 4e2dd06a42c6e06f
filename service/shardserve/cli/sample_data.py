"""The demo's dataset: small drawings of three shapes."""

from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from shardserve import Writer
from shardserve_client import Ragged
from shardserve_client.core.columns import offsets_of

NAME = "shapes"
IMAGE_SHAPE = (16, 16, 3)

_CLASSES = ("disc", "square", "diamond")
_SHARDS = 4
_RECORDS_A_SHARD = 12_500


def ensure(cache: Path) -> Path:
    """The dataset's folder, written on first use."""
    folder = cache / "demo-v1" / NAME
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            class_names = {"label": _CLASSES}
            with Writer(folder, shard_records=_RECORDS_A_SHARD, class_names=class_names) as writer:
                for shard in range(_SHARDS):
                    writer.write_batch(_columns(shard))
    return folder


def _columns(shard: int) -> dict[str, Any]:
    random, count = np.random.default_rng(shard), _RECORDS_A_SHARD
    ids = np.arange(shard * count, (shard + 1) * count)
    labels = random.integers(len(_CLASSES), size=count)
    centres, radii = random.uniform(6, 9, (count, 2)), random.uniform(3, 6, count)
    colours = random.integers(64, 256, (count, 1, 1, 3), np.uint8)
    rows, columns = np.ogrid[: IMAGE_SHAPE[0], : IMAGE_SHAPE[1]]
    down, across = abs(rows - centres[:, :1, None]), abs(columns - centres[:, 1:, None])
    measures = [measure(down, across) for measure in (np.hypot, np.maximum, np.add)]
    is_inside = np.choose(labels[:, None, None], measures) < radii[:, None, None]
    tags = np.broadcast_to(np.arange(4), (count, 4))
    return {
        "id": ids,
        "label": labels,
        "name": np.array(_CLASSES)[labels].tolist(),
        "centre": centres.astype(np.float32),
        "image": is_inside[..., None] * colours,
        "tags": Ragged(tags[tags < ids[:, None] % 5], offsets_of(ids % 5)),
    }
