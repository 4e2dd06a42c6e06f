"""What a training job pays for resuming, for the torch adapters, for filters and for text."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat
from statistics import median

import numpy as np

import shardserve_client as ss
from harness import Options, dataset_of, print_table, serving
from read_shardserve import WORKLOADS, read_for, warm_up

RATED = ("clicks", "tokens", "wide", "cifar")
BESIDE_BUSY_THREAD = ("jpeg_train", "tokens", "wide")
PADDED = {"input_ids": ss.Padded()}


def first_batch_ms(dataset: ss.Dataset, name: str, done: float) -> float:
    """From a state that far into an epoch, to the first batch."""
    with dataset.batches(*WORKLOADS[name]) as stream:
        stream.load_state_dict({**stream.state_dict(), "position": int(len(dataset) * done)})
        began = time.perf_counter()
        next(stream)
        return (time.perf_counter() - began) * 1e3


def records_per_second(batches: Iterator[ss.Batch], seconds: float) -> float:
    warm_up(batches)
    began = time.perf_counter()
    return read_for(batches, seconds) / (time.perf_counter() - began)


def plain_rate(dataset: ss.Dataset, name: str, seconds: float) -> float:
    with dataset.batches(*WORKLOADS[name], epochs=None) as stream:
        return records_per_second(stream, seconds)


def rates(dataset: ss.Dataset, name: str, seconds: float) -> dict[str, float]:
    """Records a second: the plain client's, Loader's and TorchDataset's."""
    from torch.utils.data import DataLoader

    from shardserve_client.torch import Loader, TorchDataset

    found = {"plain": plain_rate(dataset, name, seconds)}
    passes = chain.from_iterable(repeat(Loader(dataset, *WORKLOADS[name])))
    found["Loader"] = records_per_second(passes, seconds)
    del passes  # It would go on reading ahead.
    loader = DataLoader(TorchDataset(dataset, *WORKLOADS[name], epochs=None), batch_size=None)
    return {**found, "TorchDataset": records_per_second(iter(loader), seconds)}


def share(rounds: list[dict[str, float]], part: str, whole: str) -> str:
    return f"**{median(r[part] / r[whole] for r in rounds):.0%}**"


def compare(name: str, options: Options) -> list[str]:
    with serving(options.folder(name)) as server, ss.Client(server.url) as client:
        server.wait_until_idle()
        dataset = client.dataset(name)
        rounds = options.repeat(name, lambda: rates(dataset, name, options.seconds))
        pairs = [[first_batch_ms(dataset, name, done) for done in (0, 0.9)] for _ in range(21)]
        began = time.perf_counter()
        dataset.where("label == 1")
        filtering = (time.perf_counter() - began) * 1e3
    times = [f"{ms:.1f} ms" for ms in (*np.median(pairs, axis=0), filtering)]
    return [name, *times, *(share(rounds, way, "plain") for way in ("Loader", "TorchDataset"))]


def loops_per_second(seconds: float) -> float:
    """Python that never releases the GIL of its own accord."""
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        sum(range(100))
        count += 1
    return count / elapsed


def busy_round(dataset: ss.Dataset, name: str, seconds: float) -> dict[str, float]:
    found = {"client_alone": plain_rate(dataset, name, seconds)}
    with dataset.batches(*WORKLOADS[name], epochs=None) as stream, ThreadPoolExecutor(1) as pool:
        warm_up(stream)
        loops, began = pool.submit(loops_per_second, seconds), time.perf_counter()
        found["client"] = read_for(stream, seconds) / (time.perf_counter() - began)
        found["thread"] = loops.result()
    time.sleep(0.3)  # The server may still be building ahead.
    return {**found, "thread_alone": loops_per_second(min(seconds, 1))}


def beside_busy_thread(name: str, options: Options) -> list[str]:
    with serving(options.folder(name)) as server, ss.Client(server.url) as client:
        dataset = client.dataset(dataset_of(name))
        for _ in dataset.batches(*WORKLOADS[name], epochs=2):  # Fills the decode cache.
            pass
        rounds = options.repeat(f"{name}, busy", lambda: busy_round(dataset, name, options.seconds))
    shares = (share(rounds, who, f"{who}_alone") for who in ("client", "thread"))
    return [name, f"{median(r['client'] for r in rounds):,.0f}", *shares]


def text(options: Options) -> Iterator[list[str]]:
    ways = {
        "Padded": (256, {}),
        'bucket_by="input_ids"': (256, {"bucket_by": "input_ids"}),
        "pack=2048": (32, {"pack": 2048}),
    }
    with serving(options.data / "tokens") as server, ss.Client(server.url) as client:
        dataset = client.dataset("tokens")
        for way, (batch_size, choices) in ways.items():
            real, cells, began = 0, 0, time.perf_counter()
            for batch in dataset.batches(batch_size, PADDED, **choices):
                real += batch.lengths["input_ids"].sum()
                cells += batch["input_ids"].size
            rate = len(dataset) / (time.perf_counter() - began)
            yield [way, f"{real / cells:.1%}", f"{rate:,.0f}"]


def mixing() -> Iterator[list[str]]:
    """Distinct classes in a batch of 256, from a million records that are sorted by class."""
    from shardserve.pipeline.shuffle import Shuffle

    count = 1_000_000
    ways = {"shuffle=True": Shuffle(True), "shuffle=False": Shuffle(False)}
    ways |= {f"block_size={size}": Shuffle("blocks", 0, size) for size in (16, 128, 1024)}
    for way, shuffle in ways.items():
        order = shuffle.apply(np.arange(count), count, 0)[: count // 256 * 256].reshape(-1, 256)
        labels = (np.sort(order * classes // count) for classes in (10, 100, 1000))
        yield [way, *(f"{1 + (np.diff(found) > 0).sum(1).mean():.1f}" for found in labels)]


def run(options: Options) -> None:
    print_table(
        "Time to the first batch and to a first filter; each adapter's share of the client's rate",
        ("Workload", "Start", "Resume at 90%", "Filter", "Loader", "TorchDataset"),
        (compare(name, options) for name in options.choose(RATED)),
    )
    print_table(
        "The client and a busy Python thread in one process, each against running alone",
        ("Workload", "Records a second", "Client", "Thread"),
        (beside_busy_thread(name, options) for name in options.choose(BESIDE_BUSY_THREAD)),
    )
    if options.choose(["tokens"]):
        print_table("An epoch of tokens", ("Batching", "Real", "Records a second"), text(options))
    print_table(
        "Classes in a batch of 256, from a million records sorted by class",
        ("Order", "Of 10", "Of 100", "Of 1,000"),
        mixing(),
    )
