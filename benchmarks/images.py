"""Decoded images a second over HTTP, in the first epoch and in later ones, beside the peers."""

import json
import os
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import shardserve_client as ss
from harness import Options, measure, print_table, serving
from read_shardserve import LABELLED, records_per_second
from throughput import PEERS, peer_rates

AUGMENTED = {"fit": "random_resized_crop", "flip": True}

# name: (dataset, batch size, feature, spec)
CASES = {
    "jpeg": ("jpeg", 64, "image/encoded", ss.Image(224)),
    "video": ("video", 8, "video_frames", ss.Video(112)),
    "jpeg, random crops": ("jpeg", 64, "image/encoded", ss.Image(224, **AUGMENTED)),
}


def time_shardserve(url: str, case: str, seconds: float) -> dict[str, float]:
    """The first epoch is timed whole, from its request to its last batch, on a new server."""
    name, batch_size, feature, spec = CASES[case]
    dataset, features = ss.Client(url).dataset(name), {**LABELLED, feature: spec}
    began = time.perf_counter()
    count = sum(len(batch["id"]) for batch in dataset.batches(batch_size, features))
    first = count / (time.perf_counter() - began)
    later = dataset.batches(batch_size, features, epoch=1, epochs=None)
    return {"first": first, "later": records_per_second(later, seconds)}


def time_tensorflow(data: str, case: str, seconds: float) -> dict[str, float]:
    """The pipelines that tfdata_peer.py lacks: with `.cache()`, and with random crops."""
    import tfdata_peer as peer
    from tfdata_peer import AUTO, tf

    name, batch_size, feature, _ = CASES[case]
    records = tf.data.TFRecordDataset(sorted(map(str, Path(data, name).iterdir())))

    def parse(record):
        return tf.io.parse_single_example(
            record, {**peer.LABELLED, feature: peer.Fixed([], tf.string)}
        )

    def window(shape):
        box = tf.zeros([1, 0, 4])
        begin, size, _ = tf.image.sample_distorted_bounding_box(
            shape,
            box,
            min_object_covered=0,
            area_range=(0.08, 1),
            use_image_if_no_bounding_boxes=True,
        )
        return tf.concat([begin[:2], size[:2]], 0)

    def finish(row, pixels):
        pixels = tf.image.random_flip_left_right(tf.image.resize(pixels, [224, 224]))
        return {**row, feature: tf.cast(pixels, tf.uint8)}

    def decode_crop(row):
        crop = window(tf.io.extract_jpeg_shape(row[feature]))
        return finish(row, tf.io.decode_and_crop_jpeg(row[feature], crop, 3))

    def crop_decoded(row):
        crop = tf.unstack(window(tf.shape(row[feature])))
        return finish(row, tf.image.crop_to_bounding_box(row[feature], *crop))

    def rate(rows):
        return peer.records_per_second(rows.batch(batch_size), seconds)

    def cached(rows):
        rows = rows.cache()
        rows.reduce(0, lambda count, _: count + 1)
        return rows.repeat().shuffle(256)

    if case == name:
        return {"tf.data, cached": rate(cached(records.map(peer.PER_RECORD[name], AUTO)))}
    rows = records.map(parse, AUTO)
    decoded = rows.map(lambda row: {**row, feature: tf.io.decode_jpeg(row[feature], 3)}, AUTO)
    return {
        "tf.data": rate(rows.repeat().shuffle(256).map(decode_crop, AUTO, False)),
        "tf.data, cached": rate(cached(decoded).map(crop_decoded, AUTO, False)),
    }


def compare(case: str, options: Options) -> list[list[str]]:
    name, found = CASES[case][0], defaultdict(list)
    for _ in range(options.rounds):
        with serving(options.data / name) as server:
            rates = measure("images.py", "shardserve", server.url, case, options.seconds)
        with serving(options.data / name, "--decode-cache", 0) as server:
            uncached = measure("images.py", "shardserve", server.url, case, options.seconds)
        rates["no cache"] = uncached["later"]
        rates |= measure("images.py", "tensorflow", options.data, case, options.seconds)
        if case == name:
            rates |= peer_rates(name, options, with_dali=name == "jpeg")
        for who, rate in rates.items():
            found[who].append(rate)
    rates = {who: median(values) for who, values in found.items()}

    def row(epoch: str, peers: tuple[str, ...]) -> list[str]:
        cells = [
            f"{rates[peer]:,.0f} (**{rates[epoch] / rates[peer]:.2f}x**)"
            if peer in rates.keys() & peers
            else ""
            for peer in (*PEERS, "tf.data, cached")
        ]
        return [f"{case}, {epoch}", f"{rates[epoch]:,.0f}", *cells]

    return [row("first", PEERS), row("later", (*PEERS, "tf.data, cached")), row("no cache", PEERS)]


def run(options: Options) -> None:
    chosen = options.choose(("jpeg", "video"))
    print_table(
        "Decoded records a second, and Shardserve's ratio to each peer",
        ("Workload, epoch", "Shardserve", *PEERS, "tf.data, cached"),
        (row for case in CASES if CASES[case][0] in chosen for row in compare(case, options)),
    )


if __name__ == "__main__":
    timer = time_shardserve if sys.argv[1] == "shardserve" else time_tensorflow
    print(json.dumps(timer(sys.argv[2], sys.argv[3], float(sys.argv[4]))), flush=True)
    os._exit(0)  # TensorFlow's threads can keep a process from ending.
