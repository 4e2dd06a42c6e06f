"""The results of filters, samples and group splits, computed once for all who share a cache."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from shardserve.execution.executor import executor
from shardserve.storage.results import MAPPED_BYTES, StoredResult, Words
from shardserve.storage.threads import in_background

from .predicate import Mask
from .selection import Filtered, Selection
from .tables import Table

_VERSION = 1
"""Raised whenever an op comes to choose other records, so that no older result is used."""
_MIN_STORED_BYTES = 16 << 10
"""A scan of less is quicker than a file."""
_POLL_SECONDS = 0.02


class _Loaded(Filtered):
    """A `Filtered` whose two arrays lie end to end in a stored result."""

    def __init__(self, parent: Selection, stored: Words) -> None:
        self._parent, self.may_repeat = parent, parent.may_repeat
        self._words, before = np.split(stored, [len(stored) // 2])
        self._before = before.view("<i8")
        self.count = int(self._before[-1])

    @property
    def nbytes(self) -> int:
        size = super().nbytes
        return size // executor.settings.workers if size >= MAPPED_BYTES else size


def filtered(
    table: Table, parent: Selection, key: str, masks: Callable[[], Iterable[Mask]]
) -> Filtered:
    """`Filtered(parent, masks())`, from the cache folder if the result of `key` is there."""
    size = sum(snapshot.reader.size for snapshot in table.snapshots)
    if parent.count * size <= _MIN_STORED_BYTES * table.records:
        return Filtered(parent, masks())
    result = StoredResult(table.snapshots[0].reader.fetcher.cache, f"{_VERSION} {key}")

    def with_progress() -> Iterator[Mask]:
        for mask in masks():
            result.report_progress()
            yield mask

    if (stored := result.load()) is None:
        with result.computing(_wait):
            if (stored := result.load()) is None:
                made = Filtered(parent, with_progress())
                result.save(np.concatenate([made._words, made._before.view(np.uint64)]))
                if made.nbytes < MAPPED_BYTES or (stored := result.load()) is None:
                    return made
    return _Loaded(parent, stored)


def _wait() -> None:
    executor.wait_for(in_background("wait", partial(time.sleep, _POLL_SECONDS)))
    executor.checkpoint()
