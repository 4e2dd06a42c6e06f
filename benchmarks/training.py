"""What a training job pays for resuming, for the torch adapters, for filters and for text."""

import time
from collections.abc import Iterator
from itertools import chain, repeat
from statistics import median

import numpy as np

import shardserve_client as ss
from harness import Options, print_table, serving
from read_shardserve import WORKLOADS, read_for, warm_up

RATED = ("clicks", "tokens", "wide", "cifar")
PADDED = {"input_ids": ss.Padded()}


def first_batch_ms(dataset: ss.Dataset, name: str, share: float) -> float:
    """From a state that far into an epoch, to the first batch."""
    with dataset.batches(*WORKLOADS[name]) as stream:
        stream.load_state_dict({**stream.state_dict(), "position": int(len(dataset) * share)})
        began = time.perf_counter()
        next(stream)
        return (time.perf_counter() - began) * 1e3


def records_per_second(batches: Iterator[ss.Batch], seconds: float) -> float:
    warm_up(batches)
    began = time.perf_counter()
    return read_for(batches, seconds) / (time.perf_counter() - began)


def rates(dataset: ss.Dataset, name: str, options: Options) -> list[float]:
    """Records a second: the plain client's, Loader's and TorchDataset's."""
    from torch.utils.data import DataLoader

    from shardserve_client.torch import Loader, TorchDataset

    plain, loaded, adapted = [], [], []
    for _ in range(options.rounds):
        with dataset.batches(*WORKLOADS[name], epochs=None) as stream:
            plain.append(records_per_second(stream, options.seconds))
        passes = chain.from_iterable(repeat(Loader(dataset, *WORKLOADS[name])))
        loaded.append(records_per_second(passes, options.seconds))
        del passes  # It would go on reading ahead.
        loader = DataLoader(TorchDataset(dataset, *WORKLOADS[name], epochs=None), batch_size=None)
        adapted.append(records_per_second(iter(loader), options.seconds))
    return [median(plain), median(loaded), median(adapted)]


def compare(name: str, options: Options) -> list[str]:
    with serving(options.data / name) as server, ss.Client(server.url) as client:
        dataset = client.dataset(name)
        plain, *adapters = rates(dataset, name, options)
        pairs = [[first_batch_ms(dataset, name, share) for share in (0, 0.9)] for _ in range(21)]
        began = time.perf_counter()
        dataset.where("label == 1")
        filtering = (time.perf_counter() - began) * 1e3
    times = [f"{ms:.1f} ms" for ms in (*np.median(pairs, axis=0), filtering)]
    shares = [f"{rate:,.0f} (**{rate / plain:.0%}**)" for rate in adapters]
    return [name, *times, f"{plain:,.0f}", *shares]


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
        "Time to the first batch and to a first filter; records a second",
        ("Workload", "Start", "Resume at 90%", "Filter", "Client", "Loader", "TorchDataset"),
        (compare(name, options) for name in options.choose(RATED)),
    )
    if options.choose(["tokens"]):
        print_table("An epoch of tokens", ("Batching", "Real", "Records a second"), text(options))
    print_table(
        "Classes in a batch of 256, from a million records sorted by class",
        ("Order", "Of 10", "Of 100", "Of 1,000"),
        mixing(),
    )
