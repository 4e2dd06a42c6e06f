#!/usr/bin/env python3
"""Time a well-tuned tf.data pipeline on one standard dataset; print one JSON line.

    tfdata_peer.py DATA_DIR NAME [--service] [--seconds 5]

The pipeline follows TensorFlow's performance guide: parallel interleave, a shuffle
buffer, batch before parse, AUTOTUNE, prefetch, and order not enforced. With --service
it runs in a tf.data service worker in a second process, read over loopback.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
import tensorflow as tf

AUTO = tf.data.AUTOTUNE
Fixed = tf.io.FixedLenFeature
ID = {"id": Fixed([], tf.int64)}
LABELLED = {**ID, "label": Fixed([], tf.int64)}
BATCH = {"clicks": 1000, "clicks_gzip": 1000, "wide": 1000, "cifar": 256, "tokens": 256,
         "jpeg": 64, "video": 8}


def clicks(batch):
    return tf.io.parse_example(batch, {
        **ID, "label": Fixed([], tf.float32), "dense": Fixed([215], tf.float32),
        "cat": Fixed([50], tf.int64)})


def wide(batch):
    numbers = {f"int_{i}": Fixed([], tf.int64, 0) for i in range(13)}
    strings = {f"cat_{i}": Fixed([], tf.string, "") for i in range(26)}
    return tf.io.parse_example(batch, {**LABELLED, **numbers, **strings})


def cifar(batch):
    out = tf.io.parse_example(batch, {**LABELLED, "image": Fixed([], tf.string)})
    return {**out, "image": tf.reshape(tf.io.decode_raw(out["image"], tf.uint8), [-1, 32, 32, 3])}


def tokens(batch):
    padded = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)
    return tf.io.parse_example(batch, {**LABELLED, "input_ids": padded})


def picture(encoded, side):
    return tf.cast(tf.image.resize(tf.io.decode_jpeg(encoded, 3), [side, side]), tf.uint8)


def jpeg(record):
    out = tf.io.parse_single_example(record, {**LABELLED, "image/encoded": Fixed([], tf.string)})
    return {**out, "image/encoded": picture(out["image/encoded"], 224)}


def video(record):
    context, lists = tf.io.parse_single_sequence_example(
        record, LABELLED, {"video_frames": tf.io.FixedLenSequenceFeature([], tf.string)})
    frames = tf.map_fn(lambda frame: picture(frame, 112), lists["video_frames"],
                       fn_output_signature=tf.uint8)
    return {**context, "video_frames": frames}


PER_BATCH = {"clicks": clicks, "clicks_gzip": clicks, "wide": wide, "cifar": cifar,
             "tokens": tokens}
PER_RECORD = {"jpeg": jpeg, "video": video}


def pipeline(folder: Path, name: str) -> tf.data.Dataset:
    files = sorted(str(path) for path in folder.glob("*.tfrecord*"))
    compression = "GZIP" if files[0].endswith(".gz") else ""
    records = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files)).repeat().interleave(
        lambda path: tf.data.TFRecordDataset(path, compression, buffer_size=1 << 20),
        cycle_length=4, block_length=16, num_parallel_calls=PARALLEL_READS,
        deterministic=None if PARALLEL_READS is None else False)
    if name in PER_BATCH:
        return records.shuffle(10_000).batch(BATCH[name]).map(PER_BATCH[name], AUTO, False)
    return records.shuffle(256).map(PER_RECORD[name], AUTO, False).batch(BATCH[name])


def run_service() -> None:
    service = tf.data.experimental.service
    dispatcher = service.DispatchServer()
    address = dispatcher.target.split("://")[1]
    worker = service.WorkerServer(service.WorkerConfig(dispatcher_address=address))
    print(dispatcher.target, flush=True)
    sys.stdin.read()
    del worker
    os._exit(0)


def records_per_second(dataset: tf.data.Dataset, seconds: float) -> float:
    batches = dataset.prefetch(AUTO).as_numpy_iterator()
    next(batches)
    for span in (1.5, seconds):  # The first span warms up.
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < span:
            count += len(next(batches)["id"])
    return count / elapsed


if __name__ == "__main__":
    if sys.argv[1:] == ["--worker"]:
        run_service()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("name", choices=BATCH)
    parser.add_argument("--service", action="store_true")
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()
    target = None
    if args.service:
        server = subprocess.Popen([sys.executable, __file__, "--worker"], text=True,
                                  stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        target = server.stdout.readline().strip()
    rates = []
    for PARALLEL_READS in (None, AUTO):  # Either can win on few cores: the peer gets its best.
        dataset = pipeline(args.data.resolve() / args.name, args.name)
        if target:
            dataset = dataset.apply(tf.data.experimental.service.distribute(
                "parallel_epochs", target, compression=None, target_workers="ANY"))
        rates.append(records_per_second(dataset, args.seconds))
    print(json.dumps({"peer": "tf.data service" if target else "tf.data", "workload": args.name,
                      "records_per_s": round(max(rates)), "tensorflow": tf.__version__}), flush=True)
    os._exit(0)
