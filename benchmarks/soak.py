"""The server's memory, threads and descriptors over a long run of streams, many of them abandoned.

It lasts 240 times `--seconds`: 20 minutes by default.
"""

import contextlib
import random
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from statistics import median

import numpy as np

import shardserve_client as ss
from harness import Options, Server, print_table, serving
from read_many import post_plan

WORKLOADS = ("clicks", "cifar", "tokens")
SPANS, PERIODS, READERS = 240, 10, 4
REST_SECONDS = 0.1
STALL_SECONDS = 5
UNREAD_CONNECTIONS = 32
"""That each reader keeps open, which is for longer than the server does."""


class Reader:
    """Opens one stream after another, each with a plan and a fate of its own."""

    def __init__(self, url: str, seed: int) -> None:
        self.streams = 0
        self._url, self._dice = url, random.Random(seed)
        self._unread: deque[socket.socket] = deque()

    def run(self, stop: threading.Event) -> None:
        fates = (self._finish, self._close, self._reset, self._leave_unread, self._fail)
        while not stop.wait(REST_SECONDS):
            with ss.Client(self._url) as client:
                self._dice.choice(fates)(client.dataset(self._dice.choice(WORKLOADS)))
            self.streams += 1
        for connection in self._unread:
            connection.close()

    def _endless(self, dataset: ss.Dataset) -> ss.Stream:
        """The server caches views, buckets and packs. They recur, lest that pass for a leak."""
        dice = self._dice
        view = dice.choice([
            lambda: dataset,
            lambda: dataset.where(f"id >= {dice.randrange(3) * 1000}"),
            lambda: dataset.sample(0.5, seed=dice.randrange(3)),
            lambda: dataset.skip(dice.randrange(3)),
        ])()  # fmt: skip
        orders: list[dict] = [{}, {"shuffle": False}, {"shuffle": "blocks"}]
        if "input_ids" in dataset.schema:
            orders += [{"bucket_by": "input_ids"}, {"features": ["input_ids"], "pack": 1024}]
        size, order = dice.choice([8, 64, 256, 1000]), dice.choice(orders)
        seed = 0 if {"bucket_by", "pack"} & {*order} else dice.getrandbits(32)
        return view.batches(size, seed=seed, epochs=None, prefetch_bytes=1 << 22, **order)

    def _finish(self, dataset: ss.Dataset) -> None:
        count = self._dice.randrange(1000, 20_000)
        stream = dataset.take(count).batches(256, seed=self._dice.getrandbits(32))
        ids = np.sort(np.concatenate([batch["id"] for batch in stream]))
        assert np.array_equal(ids, np.arange(count)), "an epoch was wrong"

    def _close(self, dataset: ss.Dataset) -> None:
        with self._endless(dataset) as stream:
            list(islice(stream, self._dice.randint(1, 5)))

    def _reset(self, dataset: ss.Dataset) -> None:
        with post_plan(self._url, self._endless(dataset)) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.recv(self._dice.choice([0, 1, 1 << 20]), socket.MSG_WAITALL)

    def _leave_unread(self, dataset: ss.Dataset) -> None:
        self._unread.append(post_plan(self._url, self._endless(dataset)))
        if len(self._unread) > UNREAD_CONNECTIONS:
            self._unread.popleft().close()

    def _fail(self, dataset: ss.Dataset) -> None:
        with contextlib.suppress(ss.DataError):
            next(dataset.batches(64, {"id": ss.Fixed(2)}))
            raise AssertionError("a record that does not fit was served")


def sample(server: Server) -> tuple[float, int, int]:
    return server.own_memory() / 1e6, server.process.num_threads(), server.process.num_fds()


def watch(server: Server, seconds: float, loads: list[Future[None]]) -> list[str]:
    samples, end = [sample(server)], time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.25)
        samples.append(sample(server))
        for load in filter(Future.done, loads):
            load.result()
    return [f"{median(values):.0f} / {max(values):.0f}" for values in zip(*samples, strict=True)]


def periods(server: Server, seconds: float) -> Iterator[list[str]]:
    yield ["Before", "0", *watch(server, 0, [])]
    readers, stop = [Reader(server.url, seed) for seed in range(READERS)], threading.Event()
    with ThreadPoolExecutor(READERS) as pool:
        loads = [pool.submit(reader.run, stop) for reader in readers]
        try:
            for period in range(1, PERIODS + 1):
                cells = watch(server, seconds / PERIODS, loads)
                streams = f"{sum(reader.streams for reader in readers):,}"
                yield [f"To minute {period * seconds / PERIODS / 60:.3g}", streams, *cells]
        finally:
            stop.set()
    time.sleep(2 * STALL_SECONDS)
    yield ["After", streams, *watch(server, 0, loads)]


def run(options: Options) -> None:
    options.require(WORKLOADS)
    paths = [options.data / name for name in WORKLOADS]
    with serving(*paths, "--stall-seconds", STALL_SECONDS) as server:
        server.wait_until_ready()
        print_table(
            "The server under abandoned streams: the median / the most",
            ("Period", "Streams so far", "Own memory, MB", "Threads", "Descriptors"),
            periods(server, SPANS * options.seconds),
        )
