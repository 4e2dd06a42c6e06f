"""Reading ranges of features from large records, through the item index."""

import contextlib
import os
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from crc32c import crc32c

from shardserve.catalog.reader import Reader
from shardserve.execution.executor import executor
from shardserve.execution.memory import claim
from shardserve.storage.fetcher import ShardData
from shardserve_client.core.columns import Array, Column, Layout, offsets_of, stored_values
from shardserve_client.core.ragged import Ragged
from shardserve_client.errors import RowError

from .item_index import Found, ItemIndex
from .pieces import decode
from .selection import Numbers, groups
from .tables import Table

_DECODING_BYTES = {"bytes": 1, "float32": 3, "int64": 48}
"""The most memory that a stored byte takes while it is decoded."""
_PIECE_BYTES = 512
"""What Python's objects take for each piece."""


class Ranges:
    """The item indexes of a table of stored records.

    Ranges come as Ragged rows of values, or for a feature list, of steps of values.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._starts = offsets_of(np.array([snapshot.records for snapshot in table.snapshots]))
        self._indexes = [ItemIndex(snapshot) for snapshot in table.snapshots]

    def lengths(self, records: Numbers, name: str) -> Numbers:
        lengths, names = np.empty(len(records), np.int64), self._table.stored_names(name)
        for which, rows in groups(self._starts, records):
            own = records[rows] - self._starts[which]
            lengths[rows] = self._indexes[which].lengths(own, names[which])
        return lengths

    def have_pieces(self, records: Numbers) -> Array:
        found = np.empty(len(records), bool)
        for which, rows in groups(self._starts, records):
            found[rows] = self._indexes[which].have_pieces(records[rows] - self._starts[which])
        return found

    def place(self, record: int) -> str:
        index, number = self._index_of(record)
        return str(self._indexes[index].snapshot.reader.place(number))

    def read(
        self,
        records: Numbers,
        layouts: Sequence[Layout],
        ranges: Sequence[tuple[Numbers, Numbers]],
        compact: bool,
    ) -> tuple[Array, list[Ragged]]:
        """Which records could be read so, and their rows: for each layout, its starts to stops.

        The rest are for the reader of whole records, which repairs a fault or words its error.
        """
        owners = [self._index_of(record) for record in records.tolist()]
        found = [
            self._find(owners, layout, starts.tolist(), stops.tolist())
            for layout, (starts, stops) in zip(layouts, ranges, strict=True)
        ]
        readers = [self._indexes[index].snapshot.reader for index, _ in owners]
        pieces = _read_all([one for column in found for one in column], readers * len(layouts))
        is_valid = np.array([own is not None for own in pieces]).reshape(len(layouts), -1)
        was_read: Array = np.logical_and.reduce(is_valid)
        rows, columns = np.flatnonzero(was_read).tolist(), []
        for number, (layout, (starts, stops)) in enumerate(zip(layouts, ranges, strict=True)):
            own = [piece for row in rows for piece in pieces[number * len(records) + row] or ()]
            values = decode(own, layout.type)
            columns.append(
                _assemble(
                    _narrowed(values) if compact and layout.type == "int64" else values,
                    [one for row in rows if (one := found[number][row])],
                    starts[was_read],
                    stops[was_read],
                    self._table.schema[str(layout.key)].feature_list,
                )
            )
        return was_read, columns

    def _index_of(self, record: int) -> tuple[int, int]:
        which = bisect_right(self._starts.data, record) - 1
        return which, record - self._starts.data[which]

    def _find(
        self, owners: list[tuple[int, int]], layout: Layout, starts: list[int], stops: list[int]
    ) -> list[Found | None]:
        names, column, size = self._table.stored_names(str(layout.key)), [], 0
        for (index, record), start, stop in zip(owners, starts, stops, strict=True):
            found = self._indexes[index].find(record, names[index], start, stop)
            column.append(found if found and found.type in (None, layout.type) else None)
            if found and found.pieces:
                first, last = _extent(found)
                size += (last - first) * _DECODING_BYTES[layout.type]
                size += len(found.pieces) * _PIECE_BYTES
            if size > 1 << 20:
                claim(size)
                size = 0
        claim(size)
        return column


def _narrowed(values: Array) -> Array:
    least, greatest = values.min(initial=0), values.max(initial=0)
    for limits in (np.iinfo(np.uint8), np.iinfo(np.uint16), np.iinfo(np.int32)):
        if limits.min <= least and greatest <= limits.max:
            return values.astype(limits.dtype)
    return values


def _extent(found: Found) -> tuple[int, int]:
    """The bytes of the shard from its first piece to its last."""
    return found.origin + found.pieces[0][0], found.origin + sum(found.pieces[-1][:2])


def _read_all(wanted: list[Found | None], readers: list[Reader]) -> list[list[memoryview] | None]:
    """Each one's verified pieces. As for whole records, only what is found missing is fetched."""
    pieces = _read_cached(wanted)
    missing: dict[Reader, dict[ShardData, list[tuple[int, int]]]] = {}
    for found, own, reader in zip(wanted, pieces, readers, strict=True):
        reader.last_read = time.monotonic()
        if found and own is None:
            missing.setdefault(reader, defaultdict(list))[found.shard.data].append(_extent(found))
    for reader, shards in missing.items():
        spans = ((data, np.array(sorted(extents))) for data, extents in shards.items())
        reader.fetcher.fetch((d, e[:, 0], np.maximum.accumulate(e[:, 1])) for d, e in spans)
    return _read_cached(wanted) if missing else pieces


def _read_cached(wanted: list[Found | None]) -> list[list[memoryview] | None]:
    results: list[list[memoryview] | None] = [[] if f and not f.pieces else None for f in wanted]
    by_shard: dict[ShardData, list[tuple[int, Found]]] = defaultdict(list)
    for number, found in enumerate(wanted):
        if found and found.pieces:
            by_shard[found.shard.data].append((number, found))
    for data, own in by_shard.items():
        executor.checkpoint()
        with contextlib.suppress(OSError), data.path.open("rb", buffering=0) as file:
            for number, found in own:
                (start, stop), base = _extent(found), found.pieces[0][0]
                read = memoryview(os.pread(file.fileno(), stop - start, start))
                pieces = [read[p[0] - base : p[0] - base + p[1]] for p in found.pieces]
                if list(map(crc32c, pieces)) == [piece[2] for piece in found.pieces]:
                    results[number] = pieces
    return results


def _assemble(
    values: Array, found: list[Found], starts: Numbers, stops: Numbers, is_list: bool
) -> Ragged:
    """The rows of the values of whole pieces."""
    edges = offsets_of(np.array([len(one.pieces) for one in found], np.int64))
    listed = [piece[3:] for one in found for piece in one.pieces]
    firsts, counts = np.array(listed, np.int64).reshape(-1, 2).T
    stops = np.minimum(stops, np.array([one.length for one in found], np.int64))
    if is_list:
        offsets = offsets_of(stops - starts)
        steps = firsts + np.repeat(offsets[:-1] - starts, np.diff(edges))
        return Ragged(Ragged(values, offsets_of(np.bincount(steps, counts, offsets[-1]))), offsets)
    bases = np.array([one.pieces[0][3] if one.pieces else 0 for one in found], np.int64)
    return cut(Ragged(values, offsets_of(counts)[edges]), starts - bases, stops - bases)


def cut(rows: Ragged, starts: Numbers, stops: Numbers) -> Ragged:
    """That range of each row."""
    sizes = stops - starts
    if sizes.sum() == len(rows.values):
        return rows
    runs = np.stack([starts, sizes, rows.lengths - stops], 1).ravel()
    kept = np.repeat(np.tile([False, True, False], len(rows)), runs)
    return Ragged(rows.values[kept], offsets_of(sizes))


def loosened(layout: Layout) -> Layout:
    """The layout that any record fits, and that `to_rows` takes."""
    return Layout(layout.key, layout.type, None, keep_steps=True, required=False)


def to_rows(column: Column, layout: Layout) -> Ragged:
    assert column.counts is not None
    values = stored_values(column, "bytes") if layout.type == "bytes" else column.values
    rows = Ragged(values, offsets_of(column.counts))
    return rows if column.steps is None else Ragged(rows, offsets_of(column.steps))


def to_column(rows: Ragged, layout: Layout) -> Column:
    """The rows as the reader of whole records would give them. Raises RowError as it would."""
    steps = present = None
    if isinstance(inner := rows.values, Ragged) and layout.keep_steps:
        steps, rows = rows.lengths, inner
    elif isinstance(inner, Ragged):
        rows = Ragged(inner.values, inner.offsets[rows.offsets])
    values, counts, width = rows.values, rows.lengths, layout.width
    assert isinstance(values, np.ndarray)
    if width is not None:
        present = None if layout.required or steps is not None else counts > 0
        for at in np.flatnonzero((counts != width) & (True if present is None else present))[:1]:
            row = at if steps is None else np.searchsorted(np.cumsum(steps), at, "right")
            amount = f"{width} value{'s' * (width > 1)}{'' if steps is None else ' a step'}"
            raise RowError(int(row), f"should have {amount}, but has {counts[at]}")
        if present is not None:
            claim(8 * width * len(rows))
            values = rows.to_dense(0, width).ravel()
    column = Column(values, None, counts if width is None else None, steps, present)
    if layout.type != "bytes":
        return column
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    claim(int(sizes.sum()))
    return column._replace(values=np.frombuffer(bytearray().join(values), np.uint8), sizes=sizes)
