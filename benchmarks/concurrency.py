"""Many streams at once: their total rate beside one stream's, their fairness, and /healthz."""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from statistics import fmean, median
from urllib.parse import urlsplit

from harness import Options, measure, print_table, serving

WORKLOADS = ("clicks", "cifar")
READERS = ("sockets", "clients")
STREAMS = 64
PROBE_SECONDS = 0.05


def load(url: str, *arguments: object) -> tuple[list[float], list[float]]:
    """Each stream's rate, and the seconds that each probe took meanwhile."""
    probes = {}
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(measure, "read_many.py", url, *arguments)
        while not reading.done():
            began = time.time()
            with contextlib.closing(HTTPConnection(urlsplit(url).netloc)) as connection:
                connection.request("GET", "/healthz")
                assert connection.getresponse().status == 200
            probes[began] = time.time() - began
            time.sleep(PROBE_SECONDS)
    read = reading.result()
    waits = [
        took for at, took in probes.items() if read["began"] <= at + took and at <= read["ended"]
    ]
    return read["records_per_s"], waits


def compare(name: str, readers: str, options: Options) -> list[str]:
    alone, together, shares, waits, memory = [], [], [], [], 0
    for _ in range(options.rounds):
        with serving(options.data / name) as server:
            alone += load(server.url, name, readers, 1, "--seconds", options.seconds)[0]
            rates, probed = load(server.url, name, readers, STREAMS, "--seconds", options.seconds)
        together.append(sum(rates))
        shares += [rate / fmean(rates) for rate in rates]
        waits += probed
        memory = max(memory, server.peak_memory)
    return [
        f"{name}, {readers}",
        f"{median(alone):,.0f}",
        f"{median(together):,.0f} (**{median(together) / median(alone):.0%}**)",
        f"{min(shares):.0%} / {max(shares):.0%}",
        f"{median(waits) * 1e3:.1f} / {max(waits) * 1e3:.1f} ms",
        f"{memory / 1e6:.0f} MB",
    ]


def rows(options: Options) -> Iterator[list[str]]:
    for name in options.choose(WORKLOADS):
        for readers in READERS:
            yield compare(name, readers, options)


def run(options: Options) -> None:
    headings = (
        "Workload, readers",
        "One stream",
        f"{STREAMS} streams",
        "Slowest / fastest, of the mean",
        "/healthz, median / worst",
        "Server memory",
    )
    print_table(f"Records a second, alone and in {STREAMS} streams", headings, rows(options))
