"""The lengths of records, a window of an epoch at a time, for bucketing and packing."""

from collections.abc import Sequence

import numpy as np

from shardserve_client.core.schema import find_feature

from .fetching import fetch_step
from .scan import Scan
from .shuffle import Shuffle
from .views.feature_column import FeatureColumn, layout_of
from .views.mix import Epochs
from .views.ops import Unit
from .views.selection import Numbers
from .views.tables import measured_in


class Lengths:
    """A reader of lengths. With `of_values`, it counts values rather than steps or bytes."""

    def __init__(
        self,
        view: Epochs,
        shuffle: Shuffle,
        names: Sequence[str],
        of_values: Sequence[bool] = (),
        unit: Unit | None = None,
    ) -> None:
        self.count, self.shuffle = view.count, shuffle
        self.key = (view.key, shuffle, tuple(names), tuple(of_values), unit)
        self._view, self._prefetcher = view, fetch_step(view, shuffle, reads_twice=True)
        self._features = [
            measured_in(find_feature(view.table.schema, name), unit) for name in names
        ]
        self._scan = Scan(view.table, len(names))
        self._of_values = of_values or [False] * len(names)
        self._read = view.table.reader([layout_of(feature) for feature in self._features])

    def read(self, epoch: int, start: int, stop: int) -> Numbers:
        """A row for each feature, of the lengths at those positions."""
        self._prefetcher.fetch(np.array([[epoch, start], [epoch, stop - 1]]))
        records = self._view.records(np.arange(start, stop), epoch, self.shuffle)
        lengths = np.empty((len(self._features), len(records)), np.int64)
        end = 0
        for chunk in self._scan.chunks(len(records), records.take):
            at, end = end, end + len(chunk)
            for row, column in enumerate(self._read(chunk)):
                values = FeatureColumn(self._features[row], column)
                lengths[row, at:end] = values.counts if self._of_values[row] else values.lengths()
        return lengths
