"""A global shuffle from SeaweedFS, 20 ms away and at four times the cache, beside local files.

Neither side has a decode cache. It needs `weed` on PATH, and everything runs on loopback.
"""

import contextlib
import os
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import shardserve_client as ss
from delay_proxy import Proxy, delayed
from harness import HERE, Options, ProcessTree, Server, print_table, ratio, serving, warm
from read_shardserve import WORKLOADS

sys.path += [str(HERE.parent / "tests"), str(HERE.parent / "tests" / "storage")]
from s3_support import Seaweed

NAME = "jpeg"
DELAY_SECONDS = 0.02
REPLICAS = (1, 2, 3)
PROCESSES = ("servers", "client", "store", "proxy")


@contextlib.contextmanager
def fleet(replicas: int, *arguments: object) -> Iterator[list[Server]]:
    with contextlib.ExitStack() as stack:
        flags = (*arguments, "--decode-cache", 0)
        servers = [stack.enter_context(serving(*flags)) for _ in range(replicas)]
        for server in servers:
            server.wait_until_idle()
        yield servers


def read(dataset: ss.Dataset, epoch: int, epochs: int) -> Iterator[ss.Batch]:
    return dataset.batches(*WORKLOADS[NAME], epoch=epoch, epochs=epochs)


def first_epoch(dataset: ss.Dataset) -> list[int]:
    """A checksum of each batch."""
    return [
        zlib.crc32(b"".join(batch[name].tobytes() for name in batch))
        for batch in read(dataset, 0, 1)
    ]


def timed(
    dataset: ss.Dataset, epochs: int, processes: Mapping[str, Sequence[ProcessTree]]
) -> dict[str, float]:
    """Whole epochs as one stream, from its request on: the rate, and CPU seconds an epoch."""

    def used() -> dict[str, float]:
        trees = {name: sum(t.cpu_seconds() for t in own) for name, own in processes.items()}
        return {**trees, "client": time.process_time()}

    before, began = used(), time.perf_counter()
    count = sum(len(batch["id"]) for batch in read(dataset, 1, epochs))
    rate = count / (time.perf_counter() - began)
    return {"rate": rate, **{name: (cpu - before[name]) / epochs for name, cpu in used().items()}}


def compare(
    replicas: int, options: Options, proxy: Proxy, store: Sequence[ProcessTree]
) -> list[dict[str, Any]]:
    """Each round times as many local replicas, and then those that read the store."""
    folder = options.folder(NAME)
    size = sum(path.stat().st_size for path in folder.glob("*.tfrecord"))
    others = {"store": store, "proxy": [ProcessTree(proxy.pid)]}
    with (
        fleet(replicas, folder) as near,
        fleet(replicas, f"s3://data/{NAME}", "--cache-size", size // 4) as far,
        ss.Client([server.url for server in near]) as near_client,
        ss.Client([server.url for server in far]) as far_client,
    ):
        local, remote = near_client.dataset(NAME), far_client.dataset(NAME)
        warm(folder)
        began = time.perf_counter()
        expected = first_epoch(local)
        epochs = max(2, round(2 * options.seconds / (time.perf_counter() - began)))
        if first_epoch(remote) != expected:
            raise SystemExit("The store's batches are not those of the local files.")

        def one_round() -> dict[str, Any]:
            found = {"local": timed(local, epochs, {"servers": near})}
            proxy.take_traffic()
            found["store"] = timed(remote, epochs, {"servers": far, **others})
            traffic = proxy.take_traffic()
            found["store"]["fetched"] = traffic.bytes / size / epochs
            found["store"]["requests"] = traffic.requests / epochs
            return found

        return options.repeat(f"store, {replicas}", one_round)


def cells(replicas: int, rounds: list[dict[str, Any]]) -> list[str]:
    def each(side: str, key: str) -> list[float]:
        return [one[side][key] for one in rounds]

    return [
        str(replicas),
        *(f"{median(each(side, 'rate')):,.0f}" for side in ("local", "store")),
        ratio(each("store", "rate"), each("local", "rate")),
        f"{median(each('store', 'fetched')):.2f}",
        f"{median(each('store', 'requests')):,.0f}",
        " + ".join(f"{median(each('local', name)):.2f}" for name in PROCESSES[:2]),
        " + ".join(f"{median(each('store', name)):.2f}" for name in PROCESSES),
    ]


def run(options: Options) -> None:
    options.require([NAME])
    with (
        tempfile.TemporaryDirectory() as scratch,
        Seaweed(Path(scratch)) as store,
        delayed(store.endpoint, DELAY_SECONDS) as proxy,
    ):
        for path in options.folder(NAME).glob("*.tfrecord"):
            store.bucket().put(f"{NAME}/{path.name}", path)
        members = ProcessTree(os.getpid()).members()
        weed = [ProcessTree(one.pid) for one in members if one.name() == "weed"]
        os.environ.update(store.environment(), AWS_ENDPOINT_URL=proxy.endpoint)
        print_table(
            f"`{NAME}` from a store: records a second, and what an epoch takes",
            [
                "Replicas", "Local", "Store", "Ratio", "Bytes fetched / stored", "Requests",
                f"Local CPU seconds: {' + '.join(PROCESSES[:2])}",
                f"Store CPU seconds: {' + '.join(PROCESSES)}",
            ],
            (cells(count, compare(count, options, proxy, weed)) for count in REPLICAS),
        )  # fmt: skip
