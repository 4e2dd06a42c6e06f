"""Writing `clicks` from NumPy columns, and exporting a down-sampled copy, beside TensorFlow.

Run as a script, it times one job in a process of its own. Imports are not timed.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np

from harness import Options, measure, print_table

KEPT_NEGATIVES = 0.1

Job = Callable[[], object]


def columns_of(data: Path) -> dict[str, np.ndarray]:
    import shardserve

    dataset = shardserve.open(data)
    return dict(next(dataset.batches(len(dataset), shuffle=False)))


def write_with_shardserve(data: Path, out: Path) -> Job:
    import shardserve

    columns = columns_of(data)

    def job() -> None:
        with shardserve.Writer(out) as writer:
            writer.write_batch(columns)

    return job


def write_with_tensorflow(data: Path, out: Path) -> Job:
    """The usual loop, given lists, which protobuf takes faster than arrays."""
    import tensorflow as tf

    columns, train = columns_of(data), tf.train

    def floats(values: list[float]) -> object:
        return train.Feature(float_list=train.FloatList(value=values))

    def ints(values: list[int]) -> object:
        return train.Feature(int64_list=train.Int64List(value=values))

    def job() -> None:
        ids, labels = columns["id"].tolist(), columns["label"].tolist()
        with tf.io.TFRecordWriter(str(out)) as writer:
            for id, label, dense, cat in zip(
                ids, labels, columns["dense"], columns["cat"], strict=True
            ):
                features = {
                    "id": ints([id]),
                    "label": floats([label]),
                    "dense": floats(dense.tolist()),
                    "cat": ints(cat.tolist()),
                }
                example = train.Example(features=train.Features(feature=features))
                writer.write(example.SerializeToString())

    return job


def export_with_shardserve(data: Path, out: Path) -> Job:
    from shardserve.cli.convert import Destination, export
    from shardserve.cli.options import Indexing
    from shardserve.convert.export import exporting  # noqa: F401

    return lambda: export(
        str(data), Destination(out), Indexing(), sample=KEPT_NEGATIVES, among="label == 0"
    )


def export_when_indexed(data: Path, out: Path) -> Job:
    import shardserve

    shardserve.open(data)
    return export_with_shardserve(data, out)


def export_with_tensorflow(data: Path, out: Path) -> Job:
    """Parallel reads, only the label parsed, a batch at a time, and no Python in the loop."""
    import tensorflow as tf

    def keep(records: tf.Tensor) -> tf.Tensor:
        label = tf.io.parse_example(records, {"label": tf.io.FixedLenFeature([], tf.float32)})
        is_lucky = tf.random.uniform(tf.shape(records)) < KEPT_NEGATIVES
        return tf.boolean_mask(records, (label["label"] != 0) | is_lucky)

    auto, files = tf.data.AUTOTUNE, sorted(map(str, data.iterdir()))
    kept = (
        tf.data.Dataset.from_tensor_slices(files)
        .interleave(
            lambda file: tf.data.TFRecordDataset(file).batch(1000).map(keep),
            num_parallel_calls=auto,
            deterministic=False,
        )
        .prefetch(auto)
        .unbatch()
    )
    return lambda: tf.data.experimental.TFRecordWriter(str(out)).write(kept)


TASKS = {
    "Write from NumPy columns": (write_with_shardserve, write_with_tensorflow),
    "Export a tenth of the negatives, indexing first": (
        export_with_shardserve,
        export_with_tensorflow,
    ),
    "The same, already indexed": (export_when_indexed, export_with_tensorflow),
}


def compare(task: str, data: Path, options: Options) -> list[str]:
    ours, theirs = (
        median(measure("writing.py", job.__name__, data)["seconds"] for _ in range(options.rounds))
        for job in TASKS[task]
    )
    return [task, f"{ours:.2f}", f"{theirs:.2f}", f"**{theirs / ours:.1f}x**"]


def run(options: Options) -> None:
    for name in options.choose(["clicks"]):
        print_table(
            f"Seconds to write {name}. Only Shardserve waits for the disk to have it.",
            ("Task", "Shardserve", "TensorFlow", "Ratio"),
            (compare(task, options.data / name, options) for task in TASKS),
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(SHARDSERVE_CACHE_DIR=f"{scratch}/cache", TF_CPP_MIN_LOG_LEVEL="3")
        prepared = globals()[sys.argv[1]](Path(sys.argv[2]), Path(scratch, "out"))
        began = time.perf_counter()
        prepared()
        print(json.dumps({"seconds": time.perf_counter() - began}))
