"""Read many streams of one standard dataset at once, and give the rate of each."""

import argparse
import json
import selectors
import socket
import threading
import time
from collections.abc import Callable
from urllib.parse import urlsplit

import shardserve_client as ss
from read_shardserve import WORKLOADS
from shardserve_client.stream import plan_of, replan

WARM_UP_SECONDS = 3
PREFETCH_BYTES = 4 << 20


def post_plan(url: str, stream: ss.Stream) -> socket.socket:
    """A bare connection, on which the answer is about to come."""
    address, body = urlsplit(url), plan_of(stream).encode().decode()
    head = (
        f"Host: {address.netloc}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    )
    connection = socket.create_connection((address.hostname, address.port))
    connection.sendall(f"POST /v1/batches HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    return connection


def by_sockets(url: str, streams: list[ss.Stream], counts: list[float]) -> Callable[[float], None]:
    """Posts the client's own plans, and throws the answers away: the cheapest reader there is."""
    whole = plan_of(streams[0])
    replan(streams[0], steps=20)
    per_byte = sum(len(batch.indices) for batch in streams[0]) / streams[0].stats.bytes
    replan(streams[0], whole.start, steps=whole.steps)
    ready, scratch = selectors.DefaultSelector(), bytearray(1 << 20)
    for number, stream in enumerate(streams):
        ready.register(post_plan(url, stream), selectors.EVENT_READ, number)

    def read_for(seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for key, _ in ready.select(0.1):
                if not (size := key.fileobj.recv_into(scratch)):
                    raise SystemExit(f"The server dropped stream {key.data}.")
                counts[key.data] += size * per_byte

    return read_for


def by_clients(url: str, streams: list[ss.Stream], counts: list[float]) -> Callable[[float], None]:
    def consume(number: int) -> None:
        for batch in streams[number]:
            counts[number] += len(batch.indices)

    for number in range(len(streams)):
        threading.Thread(target=consume, args=(number,), daemon=True).start()
    return time.sleep


READERS = {"sockets": by_sockets, "clients": by_clients}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("name", choices=WORKLOADS)
    parser.add_argument("readers", choices=READERS)
    parser.add_argument("streams", type=int)
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()
    dataset, counts = ss.Client(args.url).dataset(args.name), [0.0] * args.streams
    streams = [
        dataset.batches(
            *WORKLOADS[args.name], seed=seed, epochs=None, prefetch_bytes=PREFETCH_BYTES
        )
        for seed in range(args.streams)
    ]
    read_for = READERS[args.readers](args.url, streams, counts)
    read_for(WARM_UP_SECONDS)
    before, began = list(counts), time.time()
    read_for(args.seconds)
    after, ended = list(counts), time.time()
    rates = [(late - early) / (ended - began) for early, late in zip(before, after, strict=True)]
    print(json.dumps({"records_per_s": rates, "began": began, "ended": ended}))
    for stream in streams:
        stream.close()
