"""Shardserve's side of the standard workloads, timed as tfdata_peer.py times tf.data."""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import shardserve_client as ss
from harness import Options, ProcessTree, dataset_of, measure, serving, warm

LABELLED = {"id": ss.Fixed(), "label": ss.Fixed()}
CLICKS = {**LABELLED, "dense": ss.Fixed(215), "cat": ss.Fixed(50)}
WIDE = {
    **LABELLED,
    **{f"int_{i}": ss.Fixed(default=0) for i in range(13)},
    **{f"cat_{i}": ss.Fixed(default=b"") for i in range(26)},
}
CIFAR_RECIPE = ss.Image(fit="random_crop", padding=4, flip=True, stored_shape=(32, 32, 3))
IMAGENET = {"scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
IMAGENET_RECIPE = ss.Image(224, fit="random_resized_crop", flip=True, **IMAGENET)

# The peer's batch sizes, and its features in the same shapes and types.
WORKLOADS: dict[str, tuple[int, dict[str, ss.Spec]]] = {
    "clicks": (1000, CLICKS),
    "clicks_gzip": (1000, CLICKS),
    "wide": (1000, WIDE),
    "cifar": (256, {**LABELLED, "image": ss.Raw("uint8", (32, 32, 3))}),
    "tokens": (256, {**LABELLED, "input_ids": ss.Padded()}),
    "cifar_train": (256, {**LABELLED, "image": CIFAR_RECIPE}),
    "jpeg": (64, {**LABELLED, "image/encoded": ss.Image(224)}),
    "jpeg_train": (64, {**LABELLED, "image/encoded": IMAGENET_RECIPE}),
    "video": (8, {**LABELLED, "video_frames": ss.Video(112)}),
}
DECODED = ("jpeg", "jpeg_train", "video")
"""Their first epoch decodes, and their second fills the decode cache, so each is timed apart."""
WARM_UP_SECONDS = 1.5

Reading = dict[str, float]


def read_for(batches: Iterator[ss.Batch], seconds: float) -> int:
    """The number of records that arrive in that time."""
    count, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        count += len(next(batches)["id"])
    return count


def warm_up(batches: Iterator[ss.Batch]) -> None:
    next(batches)
    read_for(batches, WARM_UP_SECONDS)


def timed(server: ProcessTree, read: Callable[[], int]) -> Reading:
    """The rate of what `read` counts, and each side's CPU seconds for a million."""
    server_cpu, client_cpu, began = server.cpu_seconds(), time.process_time(), time.perf_counter()
    count = read()
    return {
        "rate": count / (time.perf_counter() - began),
        "client_cpu": (time.process_time() - client_cpu) / count * 1e6,
        "server_cpu": (server.cpu_seconds() - server_cpu) / count * 1e6,
    }


def read_workload(url: str, server: ProcessTree, name: str, seconds: float) -> dict[str, Reading]:
    """A first or second epoch is timed whole, from its request to its last batch."""
    readings = {}
    with ss.Client(url) as client:
        dataset = client.dataset(dataset_of(name))

        def read_epoch(epoch: int) -> int:
            return sum(len(batch["id"]) for batch in dataset.batches(*WORKLOADS[name], epoch=epoch))

        if name in DECODED:
            readings["first"] = timed(server, partial(read_epoch, 0))
            readings["second"] = timed(server, partial(read_epoch, 1))
        with dataset.batches(*WORKLOADS[name], epoch=2, epochs=None) as stream:
            warm_up(stream)
            readings["later"] = timed(server, lambda: read_for(stream, seconds))
    return readings


def time_shardserve(name: str, options: Options, checkout: Path | None = None) -> dict[str, Any]:
    """One round, with a new server and a new client."""
    warm(options.folder(name))
    with serving(options.folder(name), checkout=checkout) as server:
        server.wait_until_idle()
        arguments = (server.url, server.process.pid, name, "--seconds", options.seconds)
        found = measure("read_shardserve.py", *arguments, checkout=checkout)
    if checkout and not Path(found["client"]).is_relative_to(checkout):
        raise SystemExit(f"The client came from {found['client']}, not from {checkout}.")
    return {**found["readings"], "memory": server.peak_memory}


def epochs_of(name: str) -> dict[str, str]:
    """A workload's rows in a table: the label of each, by its key in `time_shardserve`."""
    if name in DECODED:
        return {epoch: f"{name}, {epoch}" for epoch in ("first", "second", "later")}
    return {"later": name}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("server_pid", type=int)
    parser.add_argument("name", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()
    readings = read_workload(args.url, ProcessTree(args.server_pid), args.name, args.seconds)
    print(json.dumps({"readings": readings, "client": ss.__file__}))
