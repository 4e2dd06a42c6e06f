"""Datasets to harm, and streams that check every row that they are given."""

import gzip
from itertools import islice

import shardserve
from support import framed, write_file

SHARDS, EACH = 2, 48
RECORDS = SHARDS * EACH
BEYOND_BUFFERS = 120
"""Batches: more bytes than the server, the socket and the client can have built ahead."""

ORDERS = {
    "shuffled": lambda data, **how: data.batches(16, **how),
    "filtered": lambda data, **how: data.where("id >= 7 and len(words) < 5").batches(16, **how),
    "bucketed": lambda data, **how: data.batches(16, bucket_by="words", **how),
}


def shard_bytes(name, number, packing="plain", reverse=False):
    """The name is in each record, so that no two datasets share remembered filters."""
    filler = name.encode().ljust(16_000)
    numbers = range(number * EACH, (number + 1) * EACH)
    records = [{"id": i, "words": [i] * (i % 5 + 1), "filler": filler} for i in numbers]
    data = framed(records[::-1] if reverse else records)
    return gzip.compress(data, 1) if packing == "gzip" else data


def write_dataset(folder, packing="plain"):
    for number in range(SHARDS):
        write_file(folder / f"{number}.tfrecord", shard_bytes(folder.name, number, packing))
    return folder


def checked(stream, count=None):
    """The record numbers of each batch, once its rows are known to be those records."""
    seen = []
    for batch in islice(stream, count):
        numbers = batch.indices.tolist()
        assert batch["id"].tolist() == numbers
        assert batch["words"].tolist() == [[i] * (i % 5 + 1) for i in numbers]
        seen.append(numbers)
    return seen


def valid_orders(folder):
    """What each order gives when nothing goes wrong. It depends on no record's filler."""
    data = shardserve.open(write_dataset(folder / "valid"), cache_dir=folder / "valid-cache")
    how = {"epochs": None, "features": ["id", "words"]}
    orders = {}
    for name, order in ORDERS.items():
        with order(data, **how) as stream:
            orders[name] = checked(stream, 3 * BEYOND_BUFFERS)
    return orders


def overwrite(path, data, at=0):
    """In place, so that a map of the file sees it."""
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)
