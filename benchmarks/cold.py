"""Reading data that is not in the page cache: the rate, and the bytes that the disk gives."""

import ctypes
import json
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np

import shardserve_client as ss
from harness import Options, ProcessTree, measure, print_table, serving
from read_shardserve import WORKLOADS

RECORDS = {"clicks": 200_000, "cifar": 102_400}
ORDERS = {"Global shuffle": True, "Block shuffle": "blocks", "No shuffle": False}
PART = 0.25
"""Over a whole epoch, what was read too early is of use later. Over a part, waste shows."""

Reading = dict[str, float]


def resident_share(path: Path) -> float:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
        start = ctypes.c_void_p(np.frombuffer(mapped, np.uint8).ctypes.data)
        if ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), pages.ctypes):
            raise SystemExit(f"mincore failed on {path}.")
    return float((pages & 1).mean())


def drop_pages(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())  # Only clean pages are dropped.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if (share := resident_share(path)) > 0.01:
            raise SystemExit(f"{share:.0%} of {path} stays in memory: is it mapped, or on tmpfs?")


def read_cold(folder: Path, reader: ProcessTree, batches: Iterable[Mapping[str, Sized]]) -> Reading:
    """The rate, and the bytes read from disk for each byte of the records that were delivered."""
    drop_pages(folder)
    before, began = reader.read_bytes(), time.perf_counter()
    records = sum(len(batch["id"]) for batch in batches)
    seconds, read = time.perf_counter() - began, reader.read_bytes() - before
    record_size = sum(path.stat().st_size for path in folder.iterdir()) / RECORDS[folder.name]
    return {"rate": records / seconds, "read": read / (records * record_size)}


def read_shardserve(folder: Path, shuffle: bool | str, share: float) -> Reading:
    """On a new server, because the pages that a process has touched in a map cannot be dropped."""
    with serving(folder) as server, ss.Client(server.url) as client:
        server.wait_until_idle()
        dataset = client.dataset(folder.name)
        with dataset.batches(*WORKLOADS[folder.name], shuffle=shuffle) as stream:
            # The epoch's end, beyond which nothing is read ahead.
            position = round(len(dataset) * (1 - share))
            stream.load_state_dict({**stream.state_dict(), "position": position})
            return read_cold(folder, server, stream)


def read_tensorflow(folder: Path) -> list[Reading]:
    """An epoch's worth and a part's, each in the better of the peer's two ways of reading."""
    import tfdata_peer as peer

    def read(share: float, parallel_reads: int | None) -> Reading:
        peer.PARALLEL_READS = parallel_reads
        dataset = peer.pipeline(folder, folder.name).prefetch(peer.AUTO)
        next(dataset.as_numpy_iterator())  # TensorFlow's own start-up is not timed.
        steps = round(RECORDS[folder.name] * share / peer.BATCH[folder.name])
        return read_cold(
            folder, ProcessTree(os.getpid()), islice(dataset.as_numpy_iterator(), steps)
        )

    return [
        max((read(share, way) for way in (None, peer.AUTO)), key=lambda reading: reading["rate"])
        for share in (1, PART)
    ]


def medians(read: Callable[[], list[Reading]], options: Options) -> list[Reading]:
    spans = zip(*(read() for _ in range(options.rounds)), strict=True)
    return [{key: median(r[key] for r in span) for key in ("rate", "read")} for span in spans]


def compare(name: str, options: Options) -> Iterator[list[str]]:
    folder = options.data / name

    def read_ours(shuffle: bool | str) -> list[Reading]:
        return [read_shardserve(folder, shuffle, share) for share in (1, PART)]

    def cells(readings: list[Reading]) -> Iterator[str]:
        for ours, peer in zip(readings, peers, strict=True):
            ratio = "" if ours is peer else f" (**{ours['rate'] / peer['rate']:.2f}x**)"
            yield from (f"{ours['rate']:,.0f}{ratio}", f"{ours['read']:.2f}")

    peers = medians(lambda: measure("cold.py", folder)["readings"], options)
    yield [name, "tf.data in process", *cells(peers)]
    for order, shuffle in ORDERS.items():
        yield [name, order, *cells(medians(partial(read_ours, shuffle), options))]


def run(options: Options) -> None:
    if not hasattr(os, "posix_fadvise"):
        print("\nThe cold suite is left out: this system cannot drop a file's pages.")
        return
    print_table(
        "From a cold page cache: records a second, and bytes read for each byte of those records",
        ("Workload", "Reader", "An epoch", "Read", "A quarter of one", "Read"),
        (row for name in options.choose(RECORDS) for row in compare(name, options)),
    )


if __name__ == "__main__":
    print(json.dumps({"readings": read_tensorflow(Path(sys.argv[1]))}))
