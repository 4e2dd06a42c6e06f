"""The table of `windows`: a row for each step of each record. Its numbering may never change."""

import numpy as np

from shardserve.execution.memory import claim
from shardserve_client.core.ragged import Ragged
from shardserve_client.core.rows import declared_step_size
from shardserve_client.core.schema import find_feature

from .ops import Windows
from .rows import RowTable, Spots
from .selection import Everything, Numbers, Selection
from .subset import Subset

_ITEM_BYTES = 24
"""An item and the numbers that gather it."""


class WindowTable(RowTable):
    """Windows with their edges repeated. Zeros are the client's work, after it has normalised."""

    def __init__(self, subset: Subset, op: Windows) -> None:
        self._op, first = op, next(iter(op.features))
        self._step_size = op.step_size or declared_step_size(first, subset.table.preset)
        if find_feature(subset.table.schema, first).feature_list:
            self._step_size = 1
        self._first = self._margin = 0
        """A record's first step that has a row, and how many at its end have none."""
        if op.edges == "drop":
            starts, stops = zip(*op.features.values(), strict=True)
            self._first = -(min(0, *starts) // op.stride) * op.stride
            self._margin = max(1, *stops) - 1
        super().__init__(subset, op, self._step_size)
        self.records = int(self._extents.starts[-1])

    def selection(self) -> Selection:
        rows = Everything(self.records)
        rows.may_repeat = self._selection.may_repeat
        return rows

    def _count(
        self, records: Numbers, lengths: Numbers, sizes: dict[str, int]
    ) -> tuple[Numbers, Numbers]:
        first = self._names[0]
        steps, odd = np.divmod(lengths[0], self._step_size)
        for at in np.flatnonzero(odd)[:1]:
            problem = f"which are not whole steps of {self._step_size:,}"
            raise self._misfit(records[at], f"{self._amount(first, lengths[0, at])}, {problem}")
        if len(filled := np.flatnonzero(steps)):
            for name, own in zip(self._names, lengths, strict=True):
                size = sizes.setdefault(name, max(1, int(own[filled[0]] // steps[filled[0]])))
                for at in filled[own[filled] != size * steps[filled]][:1]:
                    is_uneven = own[at] % steps[at] or not own[at]
                    problem = (
                        "cannot be cut into"
                        if is_uneven
                        else f"are not the {size:,} a step of earlier records for"
                    )
                    raise self._misfit(
                        records[at],
                        f"{self._amount(name, own[at])}, which {problem} the {steps[at]:,} steps "
                        f"of {first!r}",
                    )
        return steps, np.maximum(0, -((self._first + self._margin - steps) // self._op.stride))

    def _spots(self, numbers: Numbers) -> Spots:
        starts = self._extents.starts
        positions = np.searchsorted(starts, numbers, "right") - 1
        steps = self._first + (numbers - starts[positions]) * self._op.stride
        return Spots(numbers, positions, steps, self._extents.lengths[positions].astype(np.int64))

    def _range(self, name: str, spots: Spots) -> tuple[Numbers, Numbers]:
        (start, stop), size = self._op.features[name], self._extents.step_sizes[name]
        first, last = _clipped(spots, np.array([start, stop - 1])).T
        return first * size, (last + 1) * size

    def _arrange(self, name: str, stored: Ragged, spots: Spots) -> Ragged:
        (start, stop), size = self._op.features[name], self._extents.step_sizes[name]
        offsets = np.arange(len(stored) + 1) * (stop - start) * size
        claim(_ITEM_BYTES * int(offsets[-1]))
        steps = _clipped(spots, np.arange(start, stop))
        firsts = stored.offsets[:-1, None] + (steps - steps[:, :1]) * size
        items = (firsts[:, :, None] + np.arange(size)).ravel()
        if isinstance(stored.values, Ragged):
            claim(_ITEM_BYTES * int(stored.values.lengths[items].sum()))
        return Ragged(stored.values[items], offsets)


def _clipped(spots: Spots, offsets: Numbers) -> Numbers:
    """The step at each offset from each window's own, or the nearest that its record has."""
    steps: Numbers = np.maximum(spots.steps[:, None] + offsets, 0)
    return np.minimum(steps, spots.lengths[:, None] - 1, out=steps)
