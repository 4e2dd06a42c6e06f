"""Applying ops. Samples and splits are promises to users, so their choices may never change."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Self, TypeVar

import numpy as np

from shardserve.execution.executor import executor
from shardserve.execution.memo import Memo
from shardserve.execution.parallel import ordered_map
from shardserve_client.core.columns import Column, Layout
from shardserve_client.core.schema import find_feature
from shardserve_client.core.views import Cuts, cuts_after
from shardserve_client.errors import RecordIndexError, RequestError

from ..permutation import permute
from ..shuffle import Shuffle
from .ops import Indices, Op, Rename, Sample, Slice, Split, Where
from .overlap import MAX_SCAN
from .predicate import Mask, Predicate
from .selection import Everything, Filtered, Listed, Numbers, Scrambled, Selection, Sliced
from .tables import RenamedTable, Table, key_of
from .values import Values, layout_of

T = TypeVar("T")

_selections: Memo[Selection] = Memo(1 << 30)


@dataclass(frozen=True)
class Subset:
    """Some of a table's records. Subsets with one `key` are the same."""

    table: Table
    selection: Selection
    key: str
    cuts: Cuts = frozenset()
    is_mixed: bool = False
    """Whether the records are those of a mix's first epoch."""

    @classmethod
    def whole(cls, table: Table) -> Self:
        return cls(table, Everything(table.records), table.key)

    @property
    def count(self) -> int:
        return self.selection.count

    def records(self, positions: Numbers, epoch: int, shuffle: Shuffle) -> Numbers:
        return self.selection.records(shuffle.apply(positions, self.count, epoch))

    def listed(self) -> "Subset":
        """The same records, looked up once and for all."""

        def look_up() -> Selection:
            return Listed(self.selection.records(np.arange(self.count)))

        return replace(self, selection=_selections.get((self.key, "listed"), look_up))

    def apply(self, ops: Sequence[Op]) -> "Subset":
        subset = self
        for op in ops:
            table, selection = subset.table, subset.selection
            key = key_of(subset.key, op)
            cuts = subset.cuts
            if isinstance(op, Split) and (op.by, op.seed) in cuts:
                raise RequestError(
                    f"These records were already split by {op.by!r} with seed {op.seed}, so "
                    "another such split would not give the fractions asked for. Use another seed."
                )
            if isinstance(op, Split | Rename):
                cuts = cuts_after(cuts, vars(op))
            if isinstance(op, Rename):
                table = RenamedTable(table, op.names)
            elif isinstance(op, Slice):
                selection = subset._slice(op)
            elif isinstance(op, Split) and op.by is None:
                start, stop = _bounds(op, selection.count)
                selection = Sliced(Scrambled(selection, op.seed, "split"), slice(start, stop))
            else:
                selection = _selections.get(key, partial(subset._compute, op))
            subset = Subset(table, selection, key, cuts, subset.is_mixed)
        return subset

    def _compute(self, op: Where | Sample | Split | Indices) -> Selection:
        if isinstance(op, Indices):
            return self._list(op)
        if self.count > max(self.table.records, MAX_SCAN):
            raise RequestError(
                f"This part of a mix has {self.count:,} records, too many to choose among. "
                "Filter, sample or split the mix before slicing it."
            )
        if isinstance(op, Sample):
            masks = self._sample(op)
        else:
            masks = self._matches(op.expression) if isinstance(op, Where) else self._groups(op)
        bits = [np.packbits(mask, bitorder="little") for mask in masks]
        return Filtered(self.selection, np.concatenate([np.empty(0, np.uint8), *bits]))

    def _slice(self, op: Slice) -> Selection:
        if op.step == 0:
            raise RequestError("A slice's step cannot be zero.")
        limit = self.selection.count + 1  # Any longer step gives the same, and could overflow.
        step = op.step and max(-limit, min(op.step, limit))
        return Sliced(self.selection, slice(op.start, op.stop, step))

    def _list(self, op: Indices) -> Selection:
        positions, count = np.array(op.indices, np.int64), self.selection.count
        for wrong in positions[(positions < -count) | (positions >= count)][:1]:
            raise RecordIndexError(f"There is no record {wrong}: the dataset has {count:,}.")
        return Listed(self.selection.records(positions % max(count, 1)))

    def _matches(self, expression: str) -> Iterator[Mask]:
        predicate = Predicate(expression, self.table.schema, self.table.classes)
        return self._scan(predicate.layouts, predicate)

    def _groups(self, op: Split) -> Iterator[Mask]:
        feature = find_feature(self.table.schema, str(op.by))
        start, stop = _bounds(op, 1 << 53)

        def is_in_part(columns: Sequence[Column]) -> Mask:
            points = Values(feature, columns[0]).hashes(op.seed) >> np.uint64(11)
            return (points >= start) & (points < stop)

        return self._scan([layout_of(feature)], is_in_part)

    def _sample(self, op: Sample) -> Iterator[Mask]:
        """Exactly the fraction: those candidates that a permutation of them puts first."""
        count, size = self.selection.count, 1 << 16
        if op.among is None:
            total = count
            masks = (np.ones(min(size, count - at), bool) for at in range(0, count, size))
        else:
            packed = [(np.packbits(mask), len(mask)) for mask in self._matches(op.among)]
            total = sum(int(np.bitwise_count(bits).sum()) for bits, _ in packed)
            masks = (np.unpackbits(bits, count=n).view(bool) for bits, n in packed)
        seen, kept = 0, round(op.fraction * total)
        for candidates in masks:
            executor.checkpoint()
            ranks = np.arange(seen, seen := seen + int(candidates.sum()))
            mask = ~candidates
            # Naming the total makes a sample of a sample independent of it.
            mask[candidates] = permute(ranks, total, op.seed, f"sample {total}") < kept
            yield mask

    def _scan(self, layouts: Sequence[Layout], work: Callable[[list[Column]], T]) -> Iterator[T]:
        """`work` on the columns of every record, a run at a time, in order."""
        read, size = self.table.reader(layouts), self.table.rows_at_once()
        selection = self.selection

        def run(start: int) -> T:
            positions = np.arange(start, min(start + size, selection.count))
            return work(read(selection.records(positions)))

        return ordered_map(run, range(0, selection.count, size))


def _bounds(op: Split, size: int) -> tuple[int, int]:
    """Where the part begins and ends, of `size` in all."""
    weights = [Fraction(str(weight)) for weight in op.weights]
    start, stop = (
        round(size * sum(weights[:n], Fraction()) / sum(weights)) for n in (op.part, op.part + 1)
    )
    return start, stop
