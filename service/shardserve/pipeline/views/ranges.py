"""Reading ranges of features from large records, through the item index."""

import os
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c

from shardserve.catalog.reader import Reader
from shardserve.execution.memory import claim
from shardserve.storage.download import Extent, RangeRequest, downloaded
from shardserve_client.core.columns import (
    Array,
    Column,
    Layout,
    object_array,
    offsets_of,
    packed_bytes,
    stored_values,
)
from shardserve_client.core.ragged import Ragged
from shardserve_client.errors import RowError

from .item_index import TYPES, Found, ItemIndex, Wanted
from .pieces import decode
from .selection import Numbers, groups
from .tables import Table

_DECODING_BYTES = {"bytes": 1, "float32": 3, "int64": 48}
"""The most memory that a stored byte takes while it is decoded."""
_RAW_BYTES = 3
"""The same for a raw array, which is joined, masked and cut."""
_PIECE_BYTES = 512
"""What Python's objects take for each piece."""


class Ranges:
    """The item indexes of a table of stored records.

    Ranges come as Ragged rows of values, or for a feature list, of steps of values. Those of the
    features in `raw`, which have one bytes value each, are ranges of its bytes.
    """

    def __init__(self, table: Table, raw: Container[str | None]) -> None:
        self._table, self._raw = table, raw
        self._starts = offsets_of(np.array([snapshot.records for snapshot in table.snapshots]))
        self._indexes = [ItemIndex(snapshot) for snapshot in table.snapshots]

    def lengths(self, records: Numbers, name: str) -> Numbers:
        lengths, names = np.empty(len(records), np.int64), self._table.stored_names(name)
        for which, rows in groups(self._starts, records):
            own = records[rows] - self._starts[which]
            lengths[rows] = self._indexes[which].lengths(own, names[which], name in self._raw)
        return lengths

    def have_pieces(self, records: Numbers) -> Array:
        found = np.empty(len(records), bool)
        for which, rows in groups(self._starts, records):
            found[rows] = self._indexes[which].have_pieces(records[rows] - self._starts[which])
        return found

    def place(self, record: int) -> str:
        which = int(np.searchsorted(self._starts, record, "right")) - 1
        return str(self._indexes[which].snapshot.reader.place(record - int(self._starts[which])))

    def requests(
        self, records: Numbers, layouts: Sequence[Layout], ranges: Sequence[tuple[Numbers, Numbers]]
    ) -> list[RangeRequest]:
        """What stores must be asked for, for `read` to find the same ranges."""
        return [
            request
            for reader, found in self._find(_wanted(records, ranges), layouts)
            for request in reader.fetcher.requests(chain.from_iterable(map(_named_extents, found)))
        ]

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
        shape = len(layouts), len(records)
        starts, stops = np.stack(ranges, axis=1)
        found, values, is_valid = self._read_pieces(_wanted(records, ranges), layouts)

        owners = np.concatenate([one.numbers.repeat(one.counts) for one in found])
        _, _, _, firsts, counts = np.concatenate([one.pieces for one in found], axis=1)
        order = np.argsort(np.concatenate([one.numbers for one in found]))
        types = np.concatenate([one.types for one in found])[order].reshape(shape)
        lengths = np.concatenate([one.lengths for one in found])[order].reshape(shape)
        fits = (types == 0) | (types == [[TYPES.index(layout.type)] for layout in layouts])
        fits.flat[owners[~is_valid]] = False
        was_read: Array = np.logical_and.reduce(fits)

        kept = np.argsort(owners, kind="stable")
        kept = kept[was_read[owners[kept] % len(records)]]
        totals = np.bincount(owners, minlength=starts.size).reshape(shape)[:, was_read]
        starts, stops = starts[:, was_read], np.minimum(stops, lengths)[:, was_read]
        columns = []
        for number, own in enumerate(np.split(kept, totals.sum(axis=1).cumsum()[:-1])):
            layout = layouts[number]
            items = decode(values[own], layout.type)
            if layout.key in self._raw:
                items = np.frombuffer(bytearray().join(items), np.uint8)
            items = _narrowed(items) if compact and layout.type == "int64" else items
            assemble = _steps if self._table.schema[str(layout.key)].feature_list else _values
            pieces = _Pieces(offsets_of(totals[number]), firsts[own], counts[own])
            columns.append(assemble(items, pieces, starts[number], stops[number]))
        return was_read, columns

    def _read_pieces(
        self, wanted: Wanted, layouts: Sequence[Layout]
    ) -> tuple[list[Found], Array, Array]:
        """What the indexes say, each piece's bytes, and whether those match its checksum."""
        are_raw = [layout.key in self._raw for layout in layouts]
        growth = np.where(are_raw, _RAW_BYTES, [_DECODING_BYTES[one.type] for one in layouts])
        growth = growth[wanted.features]
        found, results = [], []
        for reader, own in self._find(wanted, layouts):
            claim(sum(int(growth[one.numbers].repeat(one.counts) @ one.pieces[1]) for one in own))
            found += own
            results += _read_fetching(own, reader)
        values = object_array(chain.from_iterable(pieces for pieces, _ in results), -1)
        return found, values, np.concatenate([is_valid for _, is_valid in results])

    def _find(
        self, wanted: Wanted, layouts: Sequence[Layout]
    ) -> Iterator[tuple[Reader, list[Found]]]:
        """For each snapshot, its reader, and the pieces in each of its shards."""
        names = list(zip(*(self._table.stored_names(str(one.key)) for one in layouts), strict=True))
        are_raw = [layout.key in self._raw for layout in layouts]
        for which, rows in groups(self._starts, wanted.records):
            index, own = self._indexes[which], wanted.take(rows, self._starts[which])
            yield index.snapshot.reader, list(index.find(own, names[which], are_raw))


def _wanted(records: Numbers, ranges: Sequence[tuple[Numbers, Numbers]]) -> Wanted:
    """The ranges of the first feature in each record, then those of the next."""
    starts, stops = np.stack(ranges, axis=1)
    features, rows = np.divmod(numbers := np.arange(starts.size), len(records))
    return Wanted(numbers, records[rows], features, starts.ravel(), stops.ravel())


def _narrowed(values: Array) -> Array:
    least, greatest = values.min(initial=0), values.max(initial=0)
    for limits in (np.iinfo(np.uint8), np.iinfo(np.uint16), np.iinfo(np.int32)):
        if limits.min <= least and greatest <= limits.max:
            return values.astype(limits.dtype)
    return values


def _extents(found: Found) -> tuple[Numbers, Numbers, Numbers]:
    """For each range that has pieces: how many, and where they start and stop in the shard."""
    counts, (offsets, sizes) = found.counts[found.counts > 0], found.pieces[:2]
    ends = counts.cumsum()
    return counts, offsets[ends - counts], (offsets + sizes)[ends - 1]


def _named_extents(found: Found) -> list[Extent]:
    name, (_, starts, stops) = found.shard.data.name, _extents(found)
    return [(name, *span) for span in zip(starts.tolist(), stops.tolist(), strict=True)]


def _read_fetching(found: list[Found], reader: Reader) -> list[tuple[list[memoryview], Array]]:
    """As for whole records, only what has been found missing is fetched."""
    reader.last_read = time.monotonic()
    results, spans = [_read_cached(one, downloaded()) for one in found], []
    missing = [at for at, (_, is_valid) in enumerate(results) if not is_valid.all()]
    for at in missing:
        _, starts, stops = _extents(found[at])
        spans.append((found[at].shard.data, np.sort(starts), np.sort(stops)))
    if missing:
        reader.fetcher.fetch(spans)
    for at in missing:
        results[at] = _read_cached(found[at], {})
    return results


def _read_cached(
    found: Found, in_memory: Mapping[Extent, memoryview]
) -> tuple[list[memoryview], Array]:
    """Each piece, and whether it is valid. Each range that is not in memory takes one read."""
    (counts, starts, stops), (offsets, sizes, checksums) = _extents(found), found.pieces[:3]
    edges = offsets_of(stops - starts)
    claim(int(edges[-1]) + _PIECE_BYTES * len(offsets))
    memory = np.empty(edges[-1], np.uint8).data
    data, size = found.shard.data, 0
    try:
        with data.path.open("rb", buffering=0) as file:
            for (a, b), at in zip(pairwise(edges.tolist()), starts.tolist(), strict=True):
                if in_memory and (part := in_memory.get((data.name, at, at + b - a))):
                    memory[a:b], size = part, size + b - a
                else:
                    size += os.preadv(file.fileno(), [memory[a:b]], at)
    except OSError:
        size = -1
    firsts = offsets + (edges[:-1] - starts).repeat(counts)
    pieces = list(map(memory.__getitem__, map(slice, firsts.tolist(), (firsts + sizes).tolist())))
    is_valid = np.fromiter(map(crc32c, pieces), np.int64, len(pieces)) == checksums
    return pieces, is_valid & (size == len(memory))


class _Pieces(NamedTuple):
    """The pieces of one column."""

    edges: Numbers
    """Where each row's begin."""
    firsts: Numbers
    counts: Numbers


def _steps(values: Array, pieces: _Pieces, starts: Numbers, stops: Numbers) -> Ragged:
    """The rows of a feature list, from its pieces' values."""
    offsets = offsets_of(stops - starts)
    steps = pieces.firsts + np.repeat(offsets[:-1] - starts, np.diff(pieces.edges))
    counts = np.bincount(steps, pieces.counts, offsets[-1])
    return Ragged(Ragged(values, offsets_of(counts)), offsets)


def _values(values: Array, pieces: _Pieces, starts: Numbers, stops: Numbers) -> Ragged:
    """The same for a plain feature, whose first and last pieces may have values to spare."""
    bases = np.where(stops > starts, np.append(pieces.firsts, 0)[pieces.edges[:-1]], starts)
    rows = Ragged(values, offsets_of(pieces.counts)[pieces.edges])
    return cut(rows, starts - bases, stops - bases)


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


def to_bytes(column: Column) -> Ragged:
    """The bytes of each row's values, end to end."""
    assert column.counts is not None
    data, sizes = packed_bytes(column)
    return Ragged(data, offsets_of(sizes)[offsets_of(column.counts)])


def raw_items(rows: Ragged, item: np.dtype[Any], layout: Layout, compact: bool) -> Ragged:
    """Rows of bytes as rows of items, of the layout's type."""
    assert isinstance(rows.values, np.ndarray)
    data = np.ascontiguousarray(rows.values)
    claim(data.nbytes + _DECODING_BYTES["int64"] * (len(data) // item.itemsize))
    if layout.type == "bytes":
        items = data.view(f"V{item.itemsize}").astype(object)
    else:
        items = (data != 0 if item.kind == "b" else data.view(item)).astype(layout.type)
        items = _narrowed(items) if compact and layout.type == "int64" else items
    return Ragged(items, rows.offsets // item.itemsize)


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
