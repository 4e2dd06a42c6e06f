"""What the tables of windows and chunks share: rows that are ranges of a view's records."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardserve.execution.executor import executor
from shardserve.execution.memo import Memo
from shardserve.settings import memory_limit
from shardserve.storage.download import RangeRequest
from shardserve_client.core.columns import Array, Column, Layout
from shardserve_client.core.ragged import Ragged
from shardserve_client.core.rows import cut_features, kind_of, with_raw_items
from shardserve_client.core.schema import find_feature
from shardserve_client.errors import DataError, RequestError, RowError

from .joined import interleave
from .ops import Chunks, Windows, key_of
from .overlap import MAX_SCAN
from .ranges import Ranges, cut, loosened, raw_items, to_bytes, to_column, to_rows
from .selection import Numbers, Selection
from .subset import Subset
from .tables import Origins, Read, Table

_MEASURED_AT_ONCE = 1 << 20
_WHOLE = 1 << 32
"""Beyond the end of any feature."""


class Extents(NamedTuple):
    """What a pass over the lengths of a view's records found, by their positions."""

    starts: Numbers
    """The running total of rows or of values, from 0."""
    lengths: Array
    """Each record's steps."""
    have_pieces: Array
    step_sizes: dict[str, int]

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.lengths.nbytes + self.have_pieces.nbytes


class Spots(NamedTuple):
    """Where some windows, or some segments of chunks, lie."""

    numbers: Numbers
    """Their own, in the table."""
    positions: Numbers
    """Their records', in the view."""
    steps: Numbers
    lengths: Numbers
    """Their records' steps."""

    def take(self, rows: Numbers) -> "Spots":
        return Spots._make(part[rows] for part in self)


_extents: Memo[Extents] = Memo(memory_limit() // 8)


class RowTable(Table):
    """A table of parts of records. Each has a range of the named features, and all of the rest."""

    def __init__(self, subset: Subset, op: Windows | Chunks, step_size: int = 1) -> None:
        self._table = table = subset.table
        rows = kind_of(with_raw_items(vars(op), table.schema, table.preset))
        key = key_of(subset.key, op.key, step_size, rows.raw)
        self._raw = {name: np.dtype(item) for name, item in rows.raw.items()}
        self.key, self.snapshots, self.classes = key, table.snapshots, table.classes
        schema, self.preset = cut_features(table.schema, table.preset, rows)
        for name in filter(table.is_key, rows.spans):
            raise RequestError(f"{name!r} is a partition key, so {rows.name} cannot cut it.")
        if subset.count > max(table.records, MAX_SCAN):
            raise RequestError(
                f"This mix has {subset.count:,} records, too many to make {rows.name} of. Make "
                f"{rows.name} of its sources, and mix those."
            )
        self._selection = (subset.listed() if subset.is_mixed else subset).selection
        self.schema = schema
        self._names, self._ranges = list(rows.spans), Ranges(table, self._raw)
        self._extents = _extents.get(key, self._measure)
        sizes = self._extents.step_sizes
        spans = {
            name: span._replace(step_size=sizes.get(name)) for name, span in rows.spans.items()
        }
        schema.rows = replace(rows, spans=spans)

    def selection(self) -> Selection:
        """All the rows."""
        raise NotImplementedError

    def _count(
        self, records: Numbers, lengths: Numbers, sizes: dict[str, int]
    ) -> tuple[Numbers, Numbers]:
        """Each record's steps, and what it adds to `starts`. `lengths` has a row for each name."""
        raise NotImplementedError

    def _spots(self, numbers: Numbers) -> Spots:
        raise NotImplementedError

    def _range(self, name: str, spots: Spots) -> tuple[Numbers, Numbers]:
        """The stored values, or steps of a feature list, that each needs."""
        raise NotImplementedError

    def _arrange(self, name: str, stored: Ragged, spots: Spots) -> Ragged:
        """The rows that are made of those."""
        raise NotImplementedError

    def origins(self, rows: Numbers) -> Origins:
        spots = self._spots(rows)
        origins = self._table.origins(self._selection.records(spots.positions))
        return origins._replace(steps=spots.steps, record_steps=spots.lengths)

    def reader(self, layouts: Sequence[Layout], compact: bool = False) -> Read:
        are_keys = [self._table.is_key(layout.key) for layout in layouts]
        if not any(are_keys):
            return self._stored_reader(layouts, compact)
        others = [layout for layout, is_key in zip(layouts, are_keys, strict=True) if not is_key]
        read_keys = self._table.reader(list(compress(layouts, are_keys)), compact)
        read_others = self._stored_reader(others, compact)

        def read(numbers: Numbers) -> list[Column]:
            keys = iter(read_keys(self._selection.records(self._spots(numbers).positions)))
            stored = iter(read_others(numbers) if others else ())
            return [next(keys if is_key else stored) for is_key in are_keys]

        return read

    def _stored_reader(self, layouts: Sequence[Layout], compact: bool) -> Read:
        loose = list(map(self._as_stored, layouts))
        read_whole = self._table.reader(loose, compact)
        takes_pieces = _takes_pieces(layouts)

        def parts(spots: Spots, records: Numbers) -> Iterator[tuple[Numbers, list[Column]]]:
            is_done = self._extents.have_pieces[spots.positions] & takes_pieces
            if len(rows := np.flatnonzero(is_done)):
                ranges = [self._needed(layout, spots.take(rows)) for layout in layouts]
                is_done[rows], stored = self._ranges.read(records[rows], loose, ranges, compact)
                if len(rows := np.flatnonzero(is_done)):
                    own = spots.take(rows)
                    yield (
                        rows,
                        [
                            self._column(*two, own, compact)
                            for two in zip(layouts, stored, strict=True)
                        ],
                    )
            if len(rows := np.flatnonzero(~is_done)):
                own, columns = spots.take(rows), read_whole(records[rows])
                for number, layout in enumerate(layouts):
                    if layout.key in self._names:
                        column, is_raw = columns[number], layout.key in self._raw
                        whole = to_bytes(column) if is_raw else to_rows(column, layout)
                        columns[number] = self._column(
                            layout, cut(whole, *self._needed(layout, own)), own, compact
                        )
                yield rows, columns

        def read(numbers: Numbers) -> list[Column]:
            spots = self._spots(numbers)
            return interleave(list(parts(spots, self._selection.records(spots.positions))), layouts)

        return read

    def requests(self, rows: Numbers, layouts: Sequence[Layout]) -> list[RangeRequest]:
        stored = [layout for layout in layouts if not self._table.is_key(layout.key)]
        if layouts and not stored:
            return []
        layouts, spots, loose = stored, self._spots(rows), list(map(self._as_stored, stored))
        records = self._selection.records(spots.positions)
        in_pieces = self._extents.have_pieces[spots.positions] & _takes_pieces(layouts)
        requests = [] if in_pieces.all() else self._table.requests(records[~in_pieces], loose)
        if len(own := np.flatnonzero(in_pieces)):
            ranges = [self._needed(layout, spots.take(own)) for layout in layouts]
            requests += self._ranges.requests(records[own], loose, ranges)
        return requests

    def records_behind(self, count: int) -> int:
        return self._selection.count

    def shards_behind(self, rows: Selection) -> NDArray[np.bool_]:
        return self._table.shards_behind(self._selection)

    def _as_stored(self, layout: Layout) -> Layout:
        if layout.key not in self._raw:
            return loosened(layout) if layout.key in self._names else layout
        if layout.type != (own := self.schema[layout.key].type):
            raise RequestError(f"These rows have {layout.key!r} as {own}, not as {layout.type}.")
        return loosened(replace(layout, type="bytes"))

    def _needed(self, layout: Layout, spots: Spots) -> tuple[Numbers, Numbers]:
        if layout.key in self._raw:
            (starts, stops), size = self._range(layout.key, spots), self._raw[layout.key].itemsize
            return starts * size, stops * size
        if layout.key in self._names:
            return self._range(layout.key, spots)
        return np.zeros_like(spots.steps), np.full_like(spots.steps, _WHOLE)

    def _column(self, layout: Layout, stored: Ragged, spots: Spots, compact: bool) -> Column:
        if layout.key in self._raw:
            stored = raw_items(stored, self._raw[layout.key], layout, compact)
        try:
            is_named = layout.key in self._names
            return to_column(
                self._arrange(str(layout.key), stored, spots) if is_named else stored, layout
            )
        except RowError as error:
            record = self._selection.records(spots.positions)[error.row]
            raise self._misfit(record, f"{layout.key!r} {error.problem}") from None

    def _misfit(self, record: np.int64, problem: str) -> DataError:
        return DataError(f"{self._ranges.place(int(record))}: {problem}.", "bad_feature")

    def _measure(self) -> Extents:
        count = self._selection.count
        executor.reserve(size := 13 * count + 64 * len(self._names) * min(count, _MEASURED_AT_ONCE))
        found = Extents(
            np.zeros(count + 1, np.int64), np.empty(count, np.int32), np.empty(count, bool), {}
        )
        for start in range(0, count, _MEASURED_AT_ONCE):
            part = slice(start, min(start + _MEASURED_AT_ONCE, count))
            records = self._selection.records(np.arange(part.start, part.stop))
            lengths = np.stack([self._lengths(records, name) for name in self._names])
            found.lengths[part], found.starts[1:][part] = self._count(
                records, lengths, found.step_sizes
            )
            found.have_pieces[part] = self._ranges.have_pieces(records)
        np.cumsum(found.starts, out=found.starts)
        executor.reserve(-size)
        return found

    def _lengths(self, records: Numbers, name: str) -> Numbers:
        lengths = self._ranges.lengths(records, name)
        if name not in self._raw:
            return lengths
        size = self._raw[name].itemsize
        for at in np.flatnonzero(lengths % size)[:1]:
            problem = f"has {lengths[at]:,} bytes, which are not whole items of {size:,} bytes"
            raise self._misfit(records[at], f"{name!r} {problem}")
        return lengths // size

    def _amount(self, name: str, length: int) -> str:
        unit = "step" if find_feature(self.schema, name).feature_list else "value"
        unit = "item" if name in self._raw else unit
        return f"{name!r} has {length:,} {unit}{'s' * int(length != 1)}"


def _takes_pieces(layouts: Sequence[Layout]) -> bool:
    """Whether they can be read from parts of a record."""
    return bool(layouts) and all(layout.key is not None for layout in layouts)
