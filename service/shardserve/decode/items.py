"""A column's values on the way in, and decoded items on the way out."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from shardserve.catalog.reader import MAX_BATCH_BYTES
from shardserve.execution.parallel import for_each
from shardserve_client.core.columns import Array, Column, Layout, offsets_of, packed_bytes
from shardserve_client.errors import RequestError
from shardserve_client.specs.raw import Misfit

PARALLEL_BYTES = 4096
"""Items smaller than this are not worth a second thread."""


@dataclass(frozen=True)
class Task:
    """One output of one batch. `places` has each row's epoch and position."""

    layout: Layout
    columns: Sequence[Column]
    places: Array
    seed: int
    cache_hits: list[bool] = field(default_factory=list)
    """For each image looked up. A list, since many threads may add to it."""


def split_values(column: Column) -> list[memoryview]:
    data, sizes = packed_bytes(column)
    memory = data.data
    return [memory[start:stop] for start, stop in pairwise(offsets_of(sizes).tolist())]


def attempt_each(work: Callable[[int], Any], count: int, size: int) -> dict[int, str]:
    """Do `count` jobs, on `size` bytes in all, and give the faults of those that failed."""
    faults = {}

    def attempt(number: int) -> None:
        try:
            work(number)
        except Misfit as misfit:
            faults[number] = str(misfit)

    for_each(attempt, count, in_parallel=size >= count * PARALLEL_BYTES)
    return faults


def allocate(shape: Sequence[int], dtype: Any) -> Array:
    refuse_beyond_limit(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.empty(shape, dtype)


def refuse_beyond_limit(size: int) -> None:
    if size > MAX_BATCH_BYTES:
        raise RequestError(
            f"A decoded batch would take {size:,} bytes or more; the limit is {MAX_BATCH_BYTES:,}.",
            "batch_too_large",
        )


class Allowance:
    """Stops a batch of items of unknown sizes once it has outgrown the limit."""

    def __init__(self) -> None:
        self._sizes: list[int] = []

    def admit(self, item: Array) -> Array:
        self._sizes.append(item.nbytes)
        if item.nbytes * len(self._sizes) > MAX_BATCH_BYTES or len(self._sizes) % 64 == 0:
            refuse_beyond_limit(sum(self._sizes))
        return item


def decoded_columns(
    rows: Column, items: Array | Sequence[Array], faults: dict[int, str], **notes: Any
) -> list[Column]:
    """As `read_decoded`, in the client, expects them."""
    if not isinstance(items, np.ndarray):
        notes["forms"] = [(_kind(item), item.shape) for item in items]
        parts = (b"".join(i.flat) if i.dtype == object else i.tobytes() for i in items)
        items = np.frombuffer(bytearray().join(parts), np.uint8)
    document = json.dumps({"faults": sorted(faults.items()), **notes}).encode()
    return [rows._replace(values=items, sizes=None), Column(np.frombuffer(document, np.uint8))]


def _kind(item: Array) -> str | list[int]:
    return [len(value) for value in item.flat] if item.dtype == object else item.dtype.str
