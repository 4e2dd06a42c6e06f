"""Time Shardserve's client on one standard dataset, as tfdata_peer.py times tf.data."""

import argparse
import json
import time
from collections.abc import Iterator

import shardserve_client as ss

LABELLED = {"id": ss.Fixed(), "label": ss.Fixed()}
CLICKS = {**LABELLED, "dense": ss.Fixed(215), "cat": ss.Fixed(50)}
WIDE = {
    **LABELLED,
    **{f"int_{i}": ss.Fixed(default=0) for i in range(13)},
    **{f"cat_{i}": ss.Fixed(default=b"") for i in range(26)},
}

# The peer's batch sizes, and its features in the same shapes and types.
WORKLOADS: dict[str, tuple[int, dict[str, ss.Spec]]] = {
    "clicks": (1000, CLICKS),
    "clicks_gzip": (1000, CLICKS),
    "tokens": (256, {**LABELLED, "input_ids": ss.Padded()}),
    "wide": (1000, WIDE),
    "cifar": (256, {**LABELLED, "image": ss.Raw("uint8", (32, 32, 3))}),
}


def records_per_second(batches: Iterator[ss.Batch], seconds: float) -> float:
    next(batches)
    for span in (1.5, seconds):  # The first span warms up.
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < span:
            count += len(next(batches)["id"])
    return count / elapsed


def bytes_per_record(dataset: ss.Dataset, batch_size: int, features: dict[str, ss.Spec]) -> float:
    """On the wire, over an epoch."""
    stream = dataset.batches(batch_size, features)
    records = sum(len(batch["id"]) for batch in stream)
    return stream.stats.bytes / records


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("name", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()
    with ss.Client(args.url) as client:
        dataset = client.dataset(args.name)
        stream = dataset.batches(*WORKLOADS[args.name], epochs=None)
        with stream:
            rate = records_per_second(stream, args.seconds)
        print(
            json.dumps(
                {
                    "records_per_s": rate,
                    "bytes_per_s": rate * bytes_per_record(dataset, *WORKLOADS[args.name]),
                }
            )
        )
