"""Several tables read as one."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardserve.execution.executor import executor
from shardserve.storage.download import RangeRequest
from shardserve_client.core.columns import Array, Column, Layout, offsets_of, packed_bytes
from shardserve_client.core.ragged import Ragged
from shardserve_client.core.reshaping import merge_presets, merge_schemas
from shardserve_client.core.rows import rows_of

from .ops import key_of
from .selection import Everything, Numbers, Selection, groups
from .tables import Classes, Origins, Read, Table

_LONG_ROW = 128


class JoinedTable(Table):
    """The table of a mix: its sources' tables, end to end."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self.starts = offsets_of(np.array([table.records for table in tables]))
        self.records = int(self.starts[-1])
        self.key = key_of([table.key for table in tables])
        self.schema = merge_schemas([table.schema for table in tables])
        self.preset = merge_presets([(table.schema, table.preset) for table in tables], self.schema)
        self.classes = _agreed([table.classes for table in tables])
        self.snapshots = [snapshot for table in tables for snapshot in table.snapshots]

    def reader(self, layouts: Sequence[Layout], compact: bool = False) -> Read:
        shared: dict[object, Read] = {}
        for table in self._tables:
            executor.checkpoint()
            if (key := (table.key, *table.snapshots)) not in shared:
                shared[key] = table.reader(layouts, compact)
        readers = [shared[table.key, *table.snapshots] for table in self._tables]

        def read(records: Numbers) -> list[Column]:
            parts = groups(self.starts, records)
            found = [(rows, readers[n](records[rows] - self.starts[n])) for n, rows in parts]
            return interleave(found, layouts)

        return read

    def requests(self, rows: Numbers, layouts: Sequence[Layout]) -> list[RangeRequest]:
        return [
            request
            for source, own in groups(self.starts, rows)
            for request in self._tables[source].requests(rows[own] - self.starts[source], layouts)
        ]

    def records_behind(self, count: int) -> int:
        if not rows_of(self.schema):
            return count
        return sum(table.records_behind(count) for table in self._tables)

    def shards_behind(self, rows: Selection) -> NDArray[np.bool_]:
        if not rows_of(self.schema):
            return super().shards_behind(rows)
        return np.concatenate([t.shards_behind(Everything(t.records)) for t in self._tables])

    def origins(self, rows: Numbers) -> Origins:
        if not rows_of(self.schema):
            return super().origins(rows)
        found = np.empty((len(Origins._fields), len(rows)), np.int64)
        for source, own in groups(self.starts, rows):
            records, _, *rest = self._tables[source].origins(rows[own] - self.starts[source])
            found[0, own], found[1, own] = self._first_records[source] + records, source
            found[2:, own] = np.array(rest)
        return Origins(*found)

    def segments(self, rows: Numbers) -> tuple[Numbers, Numbers]:
        parts = []
        for source, own in groups(self.starts, rows):
            segments, owners = self._tables[source].segments(rows[own] - self.starts[source])
            parts.append((self.starts[source] + segments, own[owners]))
        segments, owners = np.concatenate(parts, axis=1)
        order = np.argsort(owners, kind="stable")
        return segments[order], owners[order]

    def stored_names(self, name: str) -> list[str]:
        return [stored for table in self._tables for stored in table.stored_names(name)]

    @cached_property
    def _first_records(self) -> Numbers:
        return offsets_of(np.array([sum(s.records for s in t.snapshots) for t in self._tables]))


def interleave(
    parts: Sequence[tuple[Numbers, list[Column]]], layouts: Sequence[Layout]
) -> list[Column]:
    """One batch's columns, from those of some of its rows each. A part's rows are in order."""
    if len(parts) == 1:
        return parts[0][1]
    order = np.argsort(np.concatenate([rows for rows, _ in parts]))
    return [
        _reorder(_concatenate(columns, layout), layout, order)
        for layout, *columns in zip(layouts, *(columns for _, columns in parts), strict=True)
    ]


def _agreed(sources: Sequence[Classes]) -> Classes:
    """The classes to which no two sources give different numbers."""
    numbers: dict[tuple[str, str], set[int]] = {}
    for name, classes in (item for source in sources for item in source.items()):
        for label, number in classes.items():
            numbers.setdefault((name, label), set()).add(number)
    agreed: dict[str, dict[str, int]] = {}
    for (name, label), (number, *others) in numbers.items():
        if not others:
            agreed.setdefault(name, {})[label] = number
    return agreed


def _concatenate(columns: Sequence[Column], layout: Layout) -> Column:
    if layout.type == "bytes":
        columns = [Column(*packed_bytes(column), *column[2:]) for column in columns]
    fields = zip(*columns, strict=True)
    return Column._make(None if parts[0] is None else np.concatenate(parts) for parts in fields)


def _reorder(column: Column, layout: Layout, order: Numbers) -> Column:
    """Row `i` of the result is row `order[i]`. `edges` follows the rows down through each level."""
    values, sizes, counts, steps, present = column
    edges = np.arange(len(order) + 1)
    if steps is not None:
        edges, steps = offsets_of(steps), steps[order]
    if counts is not None:
        edges, counts = offsets_of(counts)[edges], _gather(counts, edges, order)
    else:
        edges = edges * (layout.width or 1)
    if sizes is not None:
        edges, sizes = offsets_of(sizes)[edges], _gather(sizes, edges, order)
    present = None if present is None else present[order]
    return Column(_gather(values, edges, order), sizes, counts, steps, present)


def _gather(items: Array, edges: Numbers, order: Numbers) -> Array:
    if (np.diff(edges) == edges[1]).all():
        return items.reshape(len(order), edges[1])[order].ravel()
    if len(items) > _LONG_ROW * len(order):
        bounds = edges.tolist()
        return np.concatenate([items[bounds[row] : bounds[row + 1]] for row in order.tolist()])
    gathered: Array = Ragged(items, edges)[order].values
    return gathered
