"""Indexing warm shards, beside a pass of tf.data that only counts their records."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import median

from harness import Options, measure, print_table

WORKLOADS = ("clicks", "tokens", "wide", "cifar", "jpeg", "video")

_TRIAL_RECORDS = 4000
_HOPELESS = 10
"""A way to count that is so many times slower than another in a trial is not run in full."""


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def time_shardserve(folder: Path, kept_cache: Path | None = None) -> dict[str, float]:
    import shardserve

    with tempfile.TemporaryDirectory() as empty:
        cache = kept_cache or empty
        first, again = (timed(lambda: shardserve.open(folder, cache_dir=cache)) for _ in range(2))
    return {"first": first, "again": again}


def time_tensorflow(folder: Path) -> dict[str, float]:
    """The best of four ways to count, each on its second pass."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    files = sorted(map(str, folder.iterdir()))

    def seconds(readers: int | None, in_batches: bool, limit: int | None = None) -> float:
        records = tf.data.TFRecordDataset(files, buffer_size=1 << 20, num_parallel_reads=readers)
        records = records.take(limit) if limit else records
        counts = records.batch(1000).map(tf.size) if in_batches else records.map(lambda _: 1)
        count = tf.function(lambda: counts.reduce(0, tf.add))
        count()
        return timed(count)

    ways = product((None, tf.data.AUTOTUNE), (False, True))
    trials = {way: seconds(*way, _TRIAL_RECORDS) for way in ways}
    hopeful = [way for way, trial in trials.items() if trial < _HOPELESS * min(trials.values())]
    return {"count": min(seconds(*way) for way in hopeful)}


def compare(name: str, options: Options) -> list[str]:
    folder = options.data / name
    rounds = [
        measure("indexing.py", "tensorflow", folder) | measure("indexing.py", "shardserve", folder)
        for _ in range(options.rounds)
    ]
    first, again, count = (median(r[key] for r in rounds) for key in ("first", "again", "count"))
    return [name, f"{first:.3f}", f"{count:.3f} (**{count / first:.1f}x**)", f"{again:.3f}"]


def run(options: Options) -> None:
    print_table(
        "Seconds to index, start-up aside",
        ("Workload", "Shardserve", "tf.data, counting", "Shardserve, cached"),
        (compare(name, options) for name in options.choose(WORKLOADS)),
    )


if __name__ == "__main__":
    timer = time_shardserve if sys.argv[1] == "shardserve" else time_tensorflow
    print(json.dumps(timer(*map(Path, sys.argv[2:]))))
