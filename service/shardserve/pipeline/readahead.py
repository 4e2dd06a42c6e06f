"""Reading local data by the block shuffle, when it is not in memory.

A batch takes a record or two from each of many runs, which would cost the disk a request for each
page. So a window's runs are asked for whole, but only while the process has been using the disk.
"""

import resource
from collections import deque

import numpy as np

from .shuffle import Shuffle, window_span
from .views.mix import Epochs
from .views.selection import Numbers

_MAX_WINDOW_BYTES = 256 << 20
"""Beyond this, records are large enough to be read one by one, or memory might not hold them."""
_MAX_WINDOW_RECORDS = 1 << 20


def with_readahead(view: Epochs, shuffle: Shuffle) -> Epochs:
    if shuffle.kind != "blocks" or not view.count:
        return view
    span = window_span(view.count, shuffle.block_size)
    record = sum(snapshot.reader.size for snapshot in view.table.snapshots) / view.table.records
    fits = span <= _MAX_WINDOW_RECORDS and span * record <= _MAX_WINDOW_BYTES
    return _Readahead(view, span) if fits else view


class _Readahead:
    """The same view. Threads may race here, which at worst asks for a window twice."""

    def __init__(self, view: Epochs, span: int) -> None:
        self.table, self.key, self.count = view.table, view.key, view.count
        self._view, self._span = view, span
        self._activity = _disk_activity()
        self._requested: deque[tuple[int, int]] = deque(maxlen=4)

    def records(self, positions: Numbers, epoch: int, shuffle: Shuffle) -> Numbers:
        if len(positions):
            window = epoch, int(positions[-1]) // self._span
            if window not in self._requested and (activity := _disk_activity()) != self._activity:
                # Noted first, so that a window that needs the disk has the next one requested.
                self._activity = activity
                self._requested.append(window)
                self._request(*window, shuffle)
        return self._view.records(positions, epoch, shuffle)

    def _request(self, epoch: int, window: int, shuffle: Shuffle) -> None:
        start = window * self._span
        positions = np.arange(start, min(start + self._span, self.count))
        records = np.sort(self._view.records(positions, epoch, shuffle))
        for snapshot in self.table.snapshots:
            snapshot.reader.read_ahead(records[(records >= 0) & (records < snapshot.records)])
            records -= snapshot.records


def _disk_activity() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt
