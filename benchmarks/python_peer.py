"""Time Grain on ArrayRecord, or the tfrecord package under a DataLoader; print one JSON line.

Each runs in process with a worker for each core, and batches in its workers. Grain reads
uncompressed groups of one record with no threads, as it advises for data in memory, and shuffles
globally. tfrecord gets index files, so that workers divide each shard, and tf.data's shuffle
buffer. Pillow decodes each JPEG at the smallest scale that is large enough.
"""

import argparse
import io
import json
import os
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from tfrecord import example_pb2

BATCH = {"clicks": 1000, "jpeg": 64}
SHUFFLE_BUFFER = {"clicks": 10_000, "jpeg": 256}
WORKERS = len(os.sched_getaffinity(0))


def with_pixels(row: dict) -> dict:
    image = Image.open(io.BytesIO(row["image/encoded"]))
    image.draft("RGB", (224, 224))
    return {**row, "image/encoded": np.array(image.resize((224, 224), Image.Resampling.BILINEAR))}


def parse(record: bytes) -> dict:
    row = {}
    for name, feature in example_pb2.Example.FromString(record).features.feature.items():
        kind = feature.WhichOneof("kind")
        values = getattr(feature, kind).value
        dtype = np.float32 if kind == "float_list" else np.int64
        row[name] = values[0] if kind == "bytes_list" else np.array(values, dtype)
    return row


def write_array_record(shard: Path, target: Path) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(target), "group_size:1,uncompressed")
    with shard.open("rb") as source:
        while header := source.read(12):
            writer.write(source.read(struct.unpack_from("<Q", header)[0] + 4)[:-4])
    writer.close()


def converted(folder: Path, suffix: str, convert: Callable[[Path, Path], None]) -> list[Path]:
    """A file made from each shard, in a folder beside the dataset's that later runs reuse."""
    target = folder.with_suffix(suffix)
    if not target.is_dir():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (partial := Path(scratch, target.name)).mkdir()
            for shard in folder.glob("*.tfrecord"):
                convert(shard, partial / (shard.stem + suffix))
            partial.rename(target)
        os.sync()
    for path in target.iterdir():
        path.read_bytes()  # Into the page cache.
    return sorted(target.iterdir())


def grain_batches(folder: Path) -> Iterator[dict]:
    os.environ["ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY"] = "false"
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    files = converted(folder, ".array_record", write_array_record)
    source = grain.sources.ArrayRecordDataSource(list(map(str, files)))
    rows = grain.MapDataset.source(source).shuffle(seed=0).repeat().map(parse)
    if folder.name == "jpeg":
        rows = rows.map(with_pixels)
    batches = rows.batch(BATCH[folder.name]).to_iter_dataset(grain.ReadOptions(0, 0))
    return iter(batches.mp_prefetch(grain.MultiprocessingOptions(WORKERS, 2)))


def tfrecord_batches(folder: Path) -> Iterator[dict]:
    from tfrecord.tools.tfrecord2idx import create_index
    from tfrecord.torch.dataset import MultiTFRecordDataset
    from torch.utils.data import DataLoader

    indexes = converted(folder, ".index", create_index)
    rows = MultiTFRecordDataset(
        f"{folder}/{{}}.tfrecord",
        f"{indexes[0].parent}/{{}}.index",
        {index.stem: 1 / len(indexes) for index in indexes},
        shuffle_queue_size=SHUFFLE_BUFFER[folder.name],
        transform=with_pixels if folder.name == "jpeg" else None,
    )
    return iter(DataLoader(rows, BATCH[folder.name], num_workers=WORKERS))


if __name__ == "__main__":
    loaders = {"grain": grain_batches, "tfrecord": tfrecord_batches}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("name", choices=BATCH)
    parser.add_argument("--loader", choices=loaders, required=True)
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()
    batches = loaders[args.loader](args.data.resolve() / args.name)
    for _ in range(WORKERS):  # Every worker has started.
        next(batches)
    for span in (1.5, args.seconds):  # The first span warms up.
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < span:
            count += len(next(batches)["id"])
    del batches
    print(json.dumps({"peer": args.loader, "workload": args.name, "records_per_s": count / elapsed}))
