"""Several tables read as one."""

from collections.abc import Sequence

import numpy as np

from shardserve.execution.executor import executor
from shardserve_client.core.columns import Array, Column, Layout, offsets_of, packed_bytes
from shardserve_client.core.ragged import Ragged
from shardserve_client.core.reshaping import merge_presets, merge_schemas

from .ops import key_of
from .selection import Numbers
from .tables import Classes, Read, Table

_LONG_ROW = 128


class JoinedTable(Table):
    """The table of a mix: its sources' tables, end to end."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self.starts = offsets_of(np.array([table.records for table in tables]))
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
            owners = np.searchsorted(self.starts, records, "right") - 1
            by_owner = np.argsort(owners, kind="stable")
            parts: list[list[Column]] = []
            for rows in np.split(by_owner, np.flatnonzero(np.diff(owners[by_owner])) + 1):
                executor.checkpoint()
                owner = owners[rows[0]]
                parts.append(readers[owner](records[rows] - self.starts[owner]))
            if len(parts) == 1:
                return parts[0]
            order = np.argsort(by_owner)
            return [
                _reorder(_concatenate(columns, layout), layout, order)
                for layout, *columns in zip(layouts, *parts, strict=True)
            ]

        return read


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
