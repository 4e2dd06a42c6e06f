"""The table of `chunks`: records joined end to end and cut. Its numbering may never change.

What is read is a segment, the part of one record in one row. A segment's number is its row's
times the row length, plus the place in the row at which it begins.
"""

import numpy as np

from shardserve.execution.memory import claim
from shardserve_client.core.columns import Array, offsets_of
from shardserve_client.core.ragged import Ragged
from shardserve_client.errors import RequestError, RowError

from .ops import Chunks
from .rows import RowTable, Spots
from .selection import Everything, Numbers, Selection, Sliced
from .subset import Subset

_MAX_VALUES = 1 << 46
"""So that a mix of any size can number its segments."""
_SEGMENT_BYTES = 128


class ChunkTable(RowTable):
    """The segments of chunks. One that ends its record has the separator too."""

    def __init__(self, subset: Subset, op: Chunks) -> None:
        self._length, self._stride = op.length, op.length - op.overlap
        self._separators = dict(zip(op.features, op.separators or (), strict=False))
        super().__init__(subset, op)
        for name, separator in self._separators.items():
            if self.schema[name].type != "float32" and (separator % 1 or abs(separator) >= 2**63):
                raise RequestError(f"{name!r} holds integers, so {separator} cannot separate it.")
        total = int(self._extents.starts[-1])
        self.records = (total and max(1, -((op.overlap - total) // self._stride))) * op.length
        if self.records > _MAX_VALUES:
            raise RequestError(f"Chunks may have {_MAX_VALUES:,} values in all; lower the overlap.")

    def selection(self) -> Selection:
        rows = Sliced(Everything(self.records), slice(0, None, self._length))
        rows.may_repeat = self._selection.may_repeat
        return rows

    def segments(self, rows: Numbers) -> tuple[Numbers, Numbers]:
        starts, begins = self._extents.starts, rows // self._length * self._stride
        firsts = np.searchsorted(starts, begins, "right") - 1
        counts = np.searchsorted(starts, np.minimum(begins + self._length, starts[-1])) - firsts
        claim(_SEGMENT_BYTES * int(counts.sum()))
        owners = np.repeat(np.arange(len(rows)), counts)
        positions = np.arange(len(owners)) + (firsts - offsets_of(counts)[:-1])[owners]
        segments = rows[owners] + np.maximum(starts[positions] - begins[owners], 0)
        is_filled = starts[positions + 1] > starts[positions]
        return segments[is_filled], owners[is_filled]

    def _count(
        self, records: Numbers, lengths: Numbers, sizes: dict[str, int]
    ) -> tuple[Numbers, Numbers]:
        for name, own in zip(self._names, lengths, strict=True):
            for at in np.flatnonzero(own != lengths[0])[:1]:
                first = self._amount(self._names[0], lengths[0, at])
                raise self._misfit(records[at], f"{self._amount(name, own[at])}, but {first}")
        return lengths[0], lengths[0] + bool(self._separators)

    def _spots(self, numbers: Numbers) -> Spots:
        starts, (rows, places) = self._extents.starts, np.divmod(numbers, self._length)
        begins = rows * self._stride + places
        positions = np.searchsorted(starts, begins, "right") - 1
        lengths = self._extents.lengths[positions].astype(np.int64)
        return Spots(numbers, positions, begins - starts[positions], lengths)

    def _range(self, name: str, spots: Spots) -> tuple[Numbers, Numbers]:
        return spots.steps, np.minimum(self._row_ends(spots), spots.lengths)

    def _row_ends(self, spots: Spots) -> Numbers:
        """Where each segment's row ends, counted from the start of its record."""
        return spots.steps + self._length - spots.numbers % self._length

    def _arrange(self, name: str, stored: Ragged, spots: Spots) -> Ragged:
        if name not in self._separators:
            return stored
        has_separator = self._row_ends(spots) > spots.lengths
        offsets = offsets_of(stored.lengths + has_separator)
        places, separator = offsets[1:][has_separator] - 1, self._separators[name]
        if not isinstance(steps := stored.values, Ragged):
            return Ragged(_separated(steps, places, separator), offsets)
        width = self.schema[name].max_length
        for at in np.flatnonzero(steps.lengths != width)[:1]:
            row = int(np.searchsorted(stored.offsets, at, "right")) - 1
            raise RowError(row, f"should have {width} values a step, but has {steps.lengths[at]}")
        assert isinstance(steps.values, np.ndarray)
        values = _separated(steps.values.reshape(-1, width), places, separator)
        return Ragged(Ragged(values.ravel(), np.arange(len(values) + 1) * width), offsets)


def _separated(values: Array, places: Numbers, separator: float) -> Array:
    """The values with separators among them, at those places of the result."""
    dtype = values.dtype
    if dtype.kind != "f" and not np.iinfo(dtype).min <= separator <= np.iinfo(dtype).max:
        dtype = np.dtype(np.int32 if dtype.itemsize < 4 and abs(separator) < 2**31 else np.int64)
    claim(9 * (values.size + len(places)))
    is_value = np.ones(len(values) + len(places), bool)
    is_value[places] = False
    result = np.empty((len(is_value), *values.shape[1:]), dtype)
    result[is_value], result[places] = values, separator
    return result
