"""Conditions on partition keys. They are tested once for each shard, and read no record."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from shardserve.execution.executor import executor
from shardserve_client.core.columns import Column, Layout, offsets_of
from shardserve_client.core.rows import rows_of

from .predicate import Mask
from .selection import Everything, Filtered, Numbers, Selection, Spans
from .tables import Table

_CHUNK = 1 << 16


def are_keys(table: Table, layouts: Sequence[Layout]) -> bool:
    return bool(layouts) and all(table.schema[str(layout.key)].partition for layout in layouts)


class KeyTest:
    """A test of a table's rows by the columns of `layouts`, which are all keys."""

    def __init__(
        self, table: Table, layouts: Sequence[Layout], test: Callable[[list[Column]], Mask]
    ) -> None:
        self._table, self._read, self._test = table, table.reader(layouts), test
        sizes = [np.diff(snapshot.partition_keys.starts) for snapshot in table.snapshots]
        self._starts = offsets_of(np.concatenate(sizes))

    def __call__(self, rows: Numbers) -> Mask:
        shards = np.searchsorted(self._starts, self._table.origins(rows).records, "right")
        firsts = np.flatnonzero(np.diff(shards, prepend=-1))
        return self._test(self._read(rows[firsts])).repeat(np.diff(firsts, append=len(rows)))

    def masks(self, among: Selection) -> Iterator[Mask]:
        for at in range(0, among.count, _CHUNK):
            executor.checkpoint()
            yield self(among.records(np.arange(at, min(at + _CHUNK, among.count))))

    def select(self, among: Selection) -> Selection:
        """Those that pass. Of a whole dataset, that costs nothing for each record."""
        if not isinstance(among, Everything) or rows_of(self._table.schema) or not among.count:
            return Filtered(among, self.masks(among))
        firsts = self._starts[:-1]
        passes = self(firsts)
        return Spans(firsts[passes], np.diff(self._starts)[passes])
