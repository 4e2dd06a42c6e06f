#!/usr/bin/env python3
"""Time a well-tuned tf.data pipeline on one standard dataset; print one JSON line.

    tfdata_peer.py DATA_DIR NAME [--service [--compress]] [--reads WAY] [--seconds 5]

The pipeline follows TensorFlow's performance guide: parallel interleave, a shuffle
buffer, batch before parse, AUTOTUNE, prefetch, and order not enforced. With --service
it runs in a tf.data service worker in a second process, read over loopback
in a network namespace that has nothing else.

`cifar_train` and `jpeg_train` are the usual training recipes, on `cifar` and `jpeg`.
`episodes` counts windows, not records: 2 images and 8 actions round each step.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import network

if __name__ == "__main__" and {"--service", "--worker"} & set(sys.argv):
    network.isolate()
    if "--service" in sys.argv:  # Here, so that both processes import TensorFlow at once.
        server = subprocess.Popen([sys.executable, __file__, "--worker"], text=True,
                                  stdin=subprocess.PIPE, stdout=subprocess.PIPE)

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
import tensorflow as tf

AUTO = tf.data.AUTOTUNE
Fixed = tf.io.FixedLenFeature
ID = {"id": Fixed([], tf.int64)}
LABELLED = {**ID, "label": Fixed([], tf.int64)}
BATCH = {"clicks": 1000, "clicks_gzip": 1000, "wide": 1000, "cifar": 256, "tokens": 256,
         "jpeg": 64, "video": 8, "cifar_train": 256, "jpeg_train": 64, "episodes": 64}
READS = {"serial": None, "parallel": AUTO}  # Either can win on few cores: the peer gets its best.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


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


def cifar_train(batch):
    """Pad by 4, crop at random and flip, as two gathers over the whole batch."""
    out = cifar(batch)
    count = tf.shape(out["id"])[0]
    rows, columns = tf.unstack(tf.random.uniform([2, count, 1], 0, 9, tf.int32) + tf.range(32))
    columns = tf.where(tf.random.uniform([count, 1]) < 0.5, columns[:, ::-1], columns)
    image = tf.pad(out["image"], [[0, 0], [4, 4], [4, 4], [0, 0]])
    image = tf.gather(tf.gather(image, rows, axis=1, batch_dims=1), columns, axis=2, batch_dims=1)
    return {**out, "image": image}


def jpeg_train(record):
    """A random resized crop, of which only the crop is decoded; a flip; normalised floats."""
    out = tf.io.parse_single_example(record, {**LABELLED, "image/encoded": Fixed([], tf.string)})
    start, size, _ = tf.image.sample_distorted_bounding_box(
        tf.io.extract_jpeg_shape(out["image/encoded"]), tf.zeros([0, 0, 4]), min_object_covered=0,
        area_range=(0.08, 1), max_attempts=10, use_image_if_no_bounding_boxes=True)
    window = tf.concat([start[:2], size[:2]], 0)
    image = tf.io.decode_and_crop_jpeg(out["image/encoded"], window, 3)
    image = tf.image.random_flip_left_right(tf.image.resize(image, [224, 224]))
    return {**out, "image/encoded": (image - 255 * tf.constant(MEAN)) / (255 * tf.constant(STD))}


def windows(record):
    """A window for each step of an episode, repeating its first and last steps at the edges."""
    steps = tf.io.FixedLenSequenceFeature
    out = tf.io.parse_single_example(record, {**ID, "steps/image": steps([], tf.string, True),
                                              "steps/action": steps([7], tf.float32, True)})
    count = tf.shape(out["steps/image"])[0]

    def around(name, start, stop):
        places = tf.range(count)[:, None] + tf.range(start, stop)
        return tf.gather(out[name], tf.clip_by_value(places, 0, count - 1))

    return {"id": tf.fill([count], out["id"]), "steps/image": around("steps/image", -1, 1),
            "steps/action": around("steps/action", 0, 8)}


def decoded_window(window):
    frames = [tf.io.decode_jpeg(window["steps/image"][step], 3) for step in range(2)]
    return {**window, "steps/image": tf.stack(frames)}


PER_BATCH = {"clicks": clicks, "clicks_gzip": clicks, "wide": wide, "cifar": cifar,
             "tokens": tokens, "cifar_train": cifar_train}
PER_RECORD = {"jpeg": jpeg, "video": video, "jpeg_train": jpeg_train}


def pipeline(folder: Path, name: str) -> tf.data.Dataset:
    files = sorted(str(path) for path in folder.glob("*.tfrecord*"))
    compression = "GZIP" if files[0].endswith(".gz") else ""
    records = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files)).repeat().interleave(
        lambda path: tf.data.TFRecordDataset(path, compression, buffer_size=1 << 20),
        cycle_length=4, block_length=16, num_parallel_calls=PARALLEL_READS,
        deterministic=None if PARALLEL_READS is None else False)
    if name == "episodes":
        steps = records.map(windows, AUTO, False).unbatch().shuffle(10_000)
        return steps.map(decoded_window, AUTO, False).batch(BATCH[name])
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


def read(dataset: tf.data.Dataset, seconds: float) -> tuple[float, float]:
    """Records a second, and seconds to the first batch."""
    start = time.perf_counter()
    batches = dataset.prefetch(AUTO).as_numpy_iterator()
    next(batches)
    first_batch = time.perf_counter() - start
    for span in (1.5, seconds):  # The first span warms up.
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < span:
            count += len(next(batches)["id"])
    return count / elapsed, first_batch


if __name__ == "__main__":
    if sys.argv[1:] == ["--worker"]:
        run_service()
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("name", choices=BATCH)
    parser.add_argument("--service", action="store_true")
    parser.add_argument("--compress", action="store_true", help="the service's choice on a slow link")
    parser.add_argument("--reads", choices=READS, help="only this way, not the better of the two")
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()
    target = server.stdout.readline().strip() if args.service else None
    if target == "":
        sys.exit("tf.data service did not start.")
    readings = []
    for way in [args.reads] if args.reads else READS:
        PARALLEL_READS = READS[way]
        dataset = pipeline(args.data.resolve() / args.name.removesuffix("_train"), args.name)
        if target:
            dataset = dataset.apply(tf.data.experimental.service.distribute(
                "parallel_epochs", target, compression="SNAPPY" if args.compress else None,
                target_workers="ANY"))
        readings.append(read(dataset, args.seconds))
    rate, first_batch = max(readings)
    print(json.dumps({"peer": "tf.data service" if target else "tf.data", "workload": args.name,
                      "records_per_s": round(rate), "first_batch_s": first_batch,
                      "tensorflow": tf.__version__}), flush=True)
    os._exit(0)
