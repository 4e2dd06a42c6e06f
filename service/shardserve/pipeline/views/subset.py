"""Applying ops. Samples and splits are promises to users, so their choices may never change."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardserve.execution.executor import executor
from shardserve.execution.memo import Memo
from shardserve.settings import memory_limit
from shardserve_client.core.columns import Column, Layout
from shardserve_client.core.schema import find_feature
from shardserve_client.core.views import Cuts, cuts_after
from shardserve_client.errors import RecordIndexError, RequestError

from ..permutation import permute
from ..scan import Scan
from ..shuffle import Shuffle
from .feature_column import FeatureColumn, is_single, layout_of
from .ops import Indices, Op, Rename, Sample, Slice, Split, Where, key_of
from .overlap import MAX_SCAN
from .predicate import Mask, Predicate
from .pruning import KeyTest, are_keys
from .selection import Everything, Numbers, Scrambled, Selection, Sliced, count_bits
from .stored_filter import filtered
from .tables import RenamedTable, Table

T = TypeVar("T")
_Predicates = dict[str, Predicate]

_selections: Memo[Selection] = Memo(min(1 << 30, memory_limit() // 8))
_lists: Memo[Selection] = Memo(min(256 << 20, memory_limit() // 16))
"""Apart, so that a list of indices never queues behind long filters."""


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

    def shards(self) -> NDArray[np.bool_]:
        return self.table.shards_behind(self.selection)

    def listed(self) -> "Subset":
        """The same records, looked up once and for all."""

        def look_up() -> Selection:
            return self.selection.listed(np.arange(self.count))

        return replace(self, selection=_selections.get((self.key, "listed"), look_up))

    def apply(self, ops: Sequence[Op], last: _Predicates | None = None) -> "Subset":
        """`last` carries a parsed expression of one op from a source of a mix to the next."""
        subset = self
        for op in ops:
            executor.checkpoint()
            table, selection = subset.table, subset.selection
            key = key_of(subset.key, op.key)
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
                selection = (_lists if isinstance(op, Indices) else _selections).get(
                    key, partial(subset._compute, op, {} if last is None else last)
                )
            subset = Subset(table, selection, key, cuts, subset.is_mixed)
        return subset

    def _compute(self, op: Where | Sample | Split | Indices, last: _Predicates) -> Selection:
        if isinstance(op, Indices):
            return self._list(op)
        if self.count > max(self.table.records, MAX_SCAN):
            raise RequestError(
                f"This part of a mix has {self.count:,} records, too many to choose among. "
                "Filter, sample or split the mix before slicing it."
            )
        subset = self
        if isinstance(op, Split) and are_keys(self.table, (test := self._group_test(op))[0]):
            return KeyTest(self.table, *test).select(self.selection)
        if isinstance(op, Where) and any(f.partition for f in self.table.schema.values()):
            predicate = self._predicate(op.expression, last)
            if are_keys(self.table, predicate.layouts):
                return KeyTest(self.table, predicate.layouts, predicate).select(self.selection)
            if part := predicate.on_keys:
                passing = KeyTest(self.table, part.layouts, part).select(self.selection)
                subset = replace(self, selection=passing)
        masks = partial(subset._masks, op, last)
        return filtered(self.table, subset.selection, key_of(self.key, op.key), masks)

    def _masks(self, op: Where | Sample | Split, last: _Predicates) -> Iterator[Mask]:
        if isinstance(op, Sample):
            return self._sample(op, last)
        if isinstance(op, Split):
            return self._scan(*self._group_test(op))
        return self._matches(op.expression, last)

    def _slice(self, op: Slice) -> Selection:
        if op.step == 0:
            raise RequestError("A slice's step cannot be zero.")
        limit = self.selection.count + 1  # Any longer step gives the same, and could overflow.
        step = op.step and max(-limit, min(op.step, limit))
        return Sliced(self.selection, slice(op.start, op.stop, step))

    def _list(self, op: Indices) -> Selection:
        positions, count = op.indices, self.selection.count
        for wrong in positions[(positions < -count) | (positions >= count)][:1]:
            raise RecordIndexError(f"There is no record {wrong}: the dataset has {count:,}.")
        return self.selection.listed(positions.copy())

    def _matches(self, expression: str, last: _Predicates) -> Iterator[Mask]:
        predicate = self._predicate(expression, last)
        executor.reserve(size := _parsed_bytes(expression))
        if are_keys(self.table, predicate.layouts):
            yield from KeyTest(self.table, predicate.layouts, predicate).masks(self.selection)
        elif part := predicate.on_keys:
            layouts, may_pass = predicate.layouts, KeyTest(self.table, part.layouts, part)
            read, scan = self.table.reader(layouts), Scan(self.table, len(layouts))

            def test(records: Numbers) -> Mask:
                if (mask := may_pass(records)).any():
                    mask[mask] = predicate(read(records[mask]))
                return mask

            yield from scan.map(test, self.count, self.selection.records)
        else:
            yield from self._scan(predicate.layouts, predicate)
        executor.reserve(-size)

    def _predicate(self, expression: str, last: _Predicates) -> Predicate:
        schema, classes = self.table.schema, self.table.classes
        traits = [
            (layout_of(f), f.type, is_single(f), f.class_names, f.stored_dtype, not f.partition)
            for f in schema.values()
        ]
        executor.reserve(size := _parsed_bytes(expression))
        if (key := key_of(traits, classes, schema._conflicts)) not in last:
            last.clear()
            last[key] = Predicate(expression, schema, classes)
        executor.reserve(-size)
        return last[key]

    def _group_test(self, op: Split) -> tuple[list[Layout], Callable[[Sequence[Column]], Mask]]:
        feature = find_feature(self.table.schema, str(op.by))
        start, stop = _bounds(op, 1 << 53)

        def is_in_part(columns: Sequence[Column]) -> Mask:
            points = FeatureColumn(feature, columns[0]).hashes(op.seed) >> np.uint64(11)
            return (points >= start) & (points < stop)

        return [layout_of(feature)], is_in_part

    def _sample(self, op: Sample, last: _Predicates) -> Iterator[Mask]:
        """Exactly the fraction: those candidates that a permutation of them puts first."""
        count, size = self.selection.count, 1 << 16
        if op.among is None:
            total = count
            masks = (np.ones(min(size, count - at), bool) for at in range(0, count, size))
        else:
            packed = [(np.packbits(mask), len(mask)) for mask in self._matches(op.among, last)]
            total = sum(int(count_bits(bits).sum()) for bits, _ in packed)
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
        """`work` on the columns of every record, a chunk at a time, in order."""
        read, scan = self.table.reader(layouts), Scan(self.table, len(layouts))
        return scan.map(lambda records: work(read(records)), self.count, self.selection.records)


def _parsed_bytes(expression: str) -> int:
    return min(32 * len(expression), 512 << 20)


def _bounds(op: Split, size: int) -> tuple[int, int]:
    """Where the part begins and ends, of `size` in all."""
    return round(size * op.bounds[0]), round(size * op.bounds[1])
