"""Windows of episodes, chunks of tokens and a Python transform, on the server."""

import json
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import shardserve_client as ss
from harness import HERE, Options, ProcessTree, measure, print_table, ratio, serving, warm
from read_shardserve import WORKLOADS, Reading, read_for, timed, warm_up
from throughput import PEERS, time_peer

WINDOW = {"steps/image": (-1, 1), "steps/action": (0, 8)}
WINDOW_FEATURES = {"id": ss.Fixed(), "steps/image": ss.Video(224), "steps/action": ss.Padded()}
WINDOW_SHAPES = {"steps/image": (64, 2, 224, 224, 3), "steps/action": (64, 8, 7)}


def read_windows(url: str, server: ProcessTree, name: str) -> Reading:
    """A first epoch. It and its first batch are timed from `windows`, which indexes the steps."""
    dataset, first_batch = ss.Client(url).dataset(name), []

    def epoch() -> int:
        began = time.perf_counter()
        stream = dataset.windows(WINDOW).batches(64, WINDOW_FEATURES)
        batch = next(stream)
        first_batch.append(time.perf_counter() - began)
        if (shapes := {key: batch[key].shape for key in WINDOW}) != WINDOW_SHAPES:
            raise SystemExit(f"Windows have the shapes {shapes}, not the peer's.")
        return len(batch["id"]) + sum(len(later["id"]) for later in stream)

    return {**timed(server, epoch), "first_batch_s": first_batch[0]}


def time_windows(name: str, options: Options) -> Reading:
    warm(options.folder(name))
    with serving(options.folder(name)) as server:
        server.wait_until_idle()
        found = measure("pipelines.py", server.url, server.process.pid, name)
    return {**found, "total_memory": found["total_memory"] + server.peak_total_memory}


def time_peer_windows(peer: str, options: Options) -> dict[str, Any]:
    """The better way of reading. Each has a process, so that their memory does not add up."""
    ways = (time_peer(peer, "episodes", options, "--reads", way) for way in ("serial", "parallel"))
    best = max(ways, key=lambda found: found["records_per_s"])
    return {**best, "rate": best["records_per_s"]}


def windows(options: Options) -> Iterator[list[str]]:
    options.require(["long_episodes"])
    peers = [peer for peer in options.peers if peer in ("service", "tfdata")]
    readers = {"long": "Shardserve, ten times as long", "shardserve": "Shardserve"}
    rounds = options.repeat(
        "episodes",
        lambda: {
            "long": time_windows("long_episodes", options),
            "shardserve": time_windows("episodes", options),
            **{peer: time_peer_windows(peer, options) for peer in peers},
        },
    )

    def column(reader: str, *keys: str) -> list[float]:
        return [sum(r[reader][key] for key in keys) for r in rounds]

    def cpu(reader: str) -> list[float]:
        return column(reader, "server_cpu", "client_cpu")

    for reader in ("shardserve", "long", *peers):
        rates, is_peer = column(reader, "rate"), reader in peers
        growth = f": {ratio(cpu('long'), cpu('shardserve'))}" if reader == "long" else ""
        yield [
            PEERS[reader][0] if is_peer else readers[reader],
            f"{median(rates):,.0f}",
            ratio(column("shardserve", "rate"), rates) if is_peer else "",
            f"{median(column(reader, 'first_batch_s')):.2f} s",
            f"{max(column(reader, 'total_memory')) / 1e6:,.0f} MB",
            "" if is_peer else f"{median(cpu(reader)):,.0f} µs{growth}",
        ]


def tokens_per_second(stream: ss.Stream, seconds: float) -> float:
    """Padding aside."""
    with stream:
        next(stream)
        for span in (1.5, seconds):  # The first span warms up.
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < span:
                count += int(next(stream).lengths["input_ids"].sum())
    return count / elapsed


def chunks(options: Options) -> Iterator[list[str]]:
    choices = {"batch_size": 32, "features": {"input_ids": ss.Padded()}, "epochs": None}
    rate = partial(tokens_per_second, seconds=options.seconds)
    with serving(options.folder("tokens")) as server, ss.Client(server.url) as client:
        server.wait_until_idle()
        dataset = client.dataset("tokens")
        rounds = options.repeat(
            "chunks",
            lambda: {
                "chunks": rate(dataset.chunks("input_ids", 2048).batches(**choices)),
                "pack": rate(dataset.batches(**choices, pack=2048)),
            },
        )
    rates = [[r[way] for r in rounds] for way in ("chunks", "pack")]
    yield ["tokens", *(f"{median(way):,.0f}" for way in rates), ratio(*rates)]


def transform(options: Options) -> Iterator[list[str]]:
    flags, features = ("--transforms", HERE / "busy_transform.py"), WORKLOADS["cifar"][1]
    with serving(options.folder("cifar"), *flags) as server, ss.Client(server.url) as client:
        server.wait_until_idle()
        dataset = client.dataset("cifar")
        with dataset.batches(64, features, apply=ss.Apply("busy"), epochs=None) as stream:
            warm_up(stream)
            read = partial(read_for, stream, options.seconds)
            rounds = options.repeat("transform", lambda: timed(server, read))
    cores, rate = len(os.sched_getaffinity(0)), median(r["rate"] for r in rounds)
    used = median(r["rate"] * (r["server_cpu"] + r["client_cpu"]) / 1e6 for r in rounds)
    yield ["cifar", f"{rate:,.0f}", f"**{used / cores:.0%}**", f"{rate * 0.001 / cores:.0%}"]


def run(options: Options) -> None:
    if options.choose(["episodes"]):
        print_table(
            "Windows of 2 images and 8 actions, in Shardserve's first epoch",
            (
                *("Reader", "Windows a second", "Shardserve's ratio", "First batch"),
                *("Memory, all processes", "CPU for a window"),
            ),
            windows(options),
        )
    if options.choose(["tokens"]):
        headings = ("Workload", "chunks", "pack", "Ratio")
        print_table("Tokens a second, in rows of 2,048", headings, chunks(options))
    if options.choose(["cifar"]):
        headings = ("Workload", "Rows a second", "Cores busy", "Busy in the function")
        print_table("A Python transform that takes 1 ms a row", headings, transform(options))


if __name__ == "__main__":
    print(json.dumps(read_windows(sys.argv[1], ProcessTree(int(sys.argv[2])), sys.argv[3])))
