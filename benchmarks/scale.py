"""How indexing, the first batch and the server's own memory grow with the data.

`--only cached_start` times nothing but the cached start on 20,000 shards.
"""

import time
from collections.abc import Iterator
from statistics import median

import shardserve_client as ss
from harness import Options, measure, print_table, serving, warm
from scale_data import SHAPES, Shape

_STARTS = 5
_CHECKED_SECONDS = 1.5


def first_batch_ms(dataset: ss.Dataset, shape: Shape, seed: int) -> float:
    time.sleep(0.2)  # The stream before may have left the server building ahead.
    began = time.perf_counter()
    with dataset.batches(shape.batch_size, shape.features, seed=seed) as stream:
        next(stream)
        return (time.perf_counter() - began) * 1e3


def batches_to_check(dataset: ss.Dataset, shape: Shape) -> Iterator[ss.Batch]:
    """A shuffled span, and the last records, which in the large shard lie beyond 4 GiB."""
    end = time.perf_counter() + _CHECKED_SECONDS
    with dataset.batches(shape.batch_size, shape.features, epochs=None) as stream:
        while time.perf_counter() < end:
            yield next(stream)
    last = dataset.skip(len(dataset) - 2 * shape.batch_size)
    yield from last.batches(shape.batch_size, shape.features, shuffle=False)


def count_right(dataset: ss.Dataset, shape: Shape) -> int:
    count = 0
    for batch in batches_to_check(dataset, shape):
        if not shape.is_right(batch):
            raise SystemExit(f"{dataset.name} gave a wrong batch for records {batch.indices}.")
        count += len(batch.indices)
    return count


def try_size(shape: Shape, records: int, options: Options) -> list[str]:
    folder = shape.folder(options, records)
    shards = sorted(folder.glob("*.tfrecord*"))
    warm(folder)
    rounds = [measure("indexing.py", "shardserve", folder) for _ in range(options.rounds)]
    first, again = (median(r[key] for r in rounds) for key in ("first", "again"))
    with serving(folder) as server, ss.Client(server.url) as client:
        server.wait_until_ready()
        indexing_memory, server.peak_memory = server.peak_memory, 0
        dataset = client.dataset(folder.name)
        if len(dataset) != records:
            raise SystemExit(f"{folder} has {len(dataset):,} records, not {records:,}.")
        starts = [first_batch_ms(dataset, shape, seed) for seed in range(1 + _STARTS)]
        checked = count_right(dataset, shape)
    return [
        shape.name,
        f"{records:,}",
        f"{len(shards):,}",
        f"{sum(shard.stat().st_size for shard in shards) / 1e6:,.0f} MB",
        f"{first:.2f} s",
        f"{first / records * 1e6:,.2f} µs",
        f"{again:.2f} s",
        f"{starts[0]:.0f} ms",
        f"{median(starts[1:]):.1f} ms",
        f"{indexing_memory / 1e6:.0f} MB",
        f"{server.peak_memory / 1e6:.0f} MB",
        f"{checked:,}",
    ]


def cached_start(options: Options) -> Iterator[list[str]]:
    """The Cached column for 20,000 shards, with a cache that is kept from one run to the next."""
    shape = next(shape for shape in SHAPES if shape.name == "many_shards")
    folder = shape.folder(options, shape.records)
    arguments = ("indexing.py", "shardserve", folder, folder.with_suffix(".cache"))
    rounds = options.repeat("cached_start", lambda: measure(*arguments))
    yield [
        f"{shape.records // shape.shard_records:,}",
        f"{median(r['again'] for r in rounds):.2f} s",
    ]


def run(options: Options) -> None:
    if "cached_start" in options.only:
        print_table("A start from a full cache", ("Shards", "Cached"), cached_start(options))
        return
    print_table(
        "Each shape at a tenth of its size, and in full",
        (
            *("Shape", "Records", "Shards", "Size", "Indexing", "A record", "Cached"),
            *("First batch", "Of later streams", "Memory, indexing", "Serving", "Records checked"),
        ),
        (
            try_size(shape, records, options)
            for shape in SHAPES
            if options.wants(shape.name)
            for records in (shape.records // 10, shape.records)
        ),
    )
