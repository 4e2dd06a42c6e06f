"""The transforms that test_transforms.py has its servers load."""

import os
import re
from pathlib import Path

import numpy as np

import shardserve


@shardserve.transform(version=os.environ.get("NOISE_VERSION", 1))
def noise(row, rng, scale=1.0, into="noise"):
    """Adds a random number."""
    return {**row, into: scale * rng.random()}


@shardserve.transform(version=1)
def same(row, rng):
    return row


@shardserve.transform(version=1, batched=True)
def same_batch(batch, rng):
    return batch


@shardserve.transform(version=1, batched=True)
def mixup(batch, rng):
    share = np.float32(rng.beta(1, 1))
    x = share * batch["x"] + (1 - share) * batch["x"][::-1]
    return {"x": x, "share": np.full(len(x), share), "real": batch.mask}


@shardserve.transform(version=1, varying=["letters"])
def spell(row, rng):
    text = row["user"].decode()
    letters = list(row["user"][: row["id"] % 4])
    return {"id": row["id"], "label": row["label"], "text": text, "letters": letters}


@shardserve.transform(version=1)
def measure(row, rng, key):
    return {key: np.resize(row[key], 3), "length": len(row[key])}


@shardserve.transform(version=1)
def misbehave(row, rng, how, at=20, mark=None):
    result = {"id": row["id"], "y": np.ones(2, np.float32), "pid": os.getpid()}
    if row["id"] != at:
        return result
    if how == "crash":
        os.kill(os.getpid(), 9)
    if how == "hang":
        Path(mark).write_text(str(os.getpid()))
        re.match(r"(a*)*b", "a" * 99)  # It never releases the GIL.
    return {
        "keys": {"id": 0},
        "type": {**result, "y": np.ones(2)},
        "shape": {**result, "y": np.ones(3, np.float32)},
        "object": {**result, "y": {}},
        "none": None,
    }[how]


@shardserve.transform(version=1, timeout=0.1)
def impatient(row, rng, mark):
    return misbehave(row, rng, "hang", mark=mark)
