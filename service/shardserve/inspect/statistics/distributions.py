"""What is known of a feature's values: all of their counts while they fit, then sketches."""

import hashlib
import math
import zlib
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from crc32c import crc32c

from shardserve_client.core.columns import Array
from shardserve_client.core.lossless import to_json

from ..records import show_start
from .report import Distribution, TopValue
from .sketches import Bins, Counts, DistinctSketch

TOP_VALUES = 20

KEPT_BYTES = 120
_DIGEST_BYTES = 16
_MAX_SKETCH_POINTS = 4096
_FEWEST_POINTS = 64

Points = tuple[list[float], list[int]]
"""Numbers in rising order, and how many values each stands for."""


class NumberSummary:
    """Finite numbers. Exact until there are more than `room` distinct ones."""

    def __init__(self, room: int) -> None:
        self.count = 0
        self.is_exact = True
        self._room = room
        self._points = min(room // 4, _MAX_SKETCH_POINTS)
        self._mean = self._squares = 0.0
        self._bins = Bins()
        self._ranks: list[Counts] = []
        self._held = 0
        self._common: list[Counts] = []
        self._distinct = DistinctSketch()

    def add(self, counts: Counts) -> None:
        if not len(counts.values):
            return
        self._add_moments(counts)
        self._bins.add(counts)
        if not self.is_exact:
            self._sketch(counts)
            return
        self._ranks.append(counts)
        self._held += len(counts.values)
        if self._held > 2 * self._room or len(self._ranks) > 64:
            self._ranks = [table := Counts.merged(self._ranks)]
            self._held = len(table.values)
            if self._held > self._room:
                self.is_exact, self._ranks = False, []
                self._sketch(table)

    def _add_moments(self, counts: Counts) -> None:
        """Chan's way of joining variances, which large means do not spoil."""
        values, count = counts.values.astype(np.float64), int(counts.times.sum())
        mean = float((values * counts.times).sum()) / count
        squares = float((np.square(values - mean) * counts.times).sum())
        gap, total = mean - self._mean, self.count + count
        self._squares += squares + gap * gap * self.count * count / total
        self._mean += gap * (count / total)
        self.count = total

    def _sketch(self, counts: Counts) -> None:
        values = counts.values
        self._distinct.add((values + 0).view(f"u{values.itemsize}"))  # -0.0 + 0 is 0.0.
        self._ranks.append(counts.thinned(self._points))
        self._common.append(counts.commonest(self._points))
        if len(self._ranks) > 8:
            self._ranks = [Counts.merged(self._ranks).thinned(4 * self._points)]
            self._common = [Counts.merged(self._common).commonest(self._points)]

    def _table(self) -> Counts:
        self._ranks = [Counts.merged(self._ranks)]
        return self._ranks[0]

    def frequencies(self) -> Array:
        return self._table().times if self.count else np.empty(0, np.int64)

    def distinct(self) -> int:
        if self.is_exact:
            return len(self.frequencies())
        return min(self._distinct.estimate(), self.count)

    def top(self) -> list[TopValue]:
        if not self.count:
            return []
        table = self._table() if self.is_exact else Counts.merged(self._common)
        values, times = table.commonest(TOP_VALUES)
        order = np.argsort(-times, kind="stable")
        return [TopValue(value=to_json(values[at]), count=int(times[at])) for at in order]

    def points(self, count: int) -> Points:
        return _points(self._table(), count)

    def magnitudes(self, count: int) -> Points | None:
        """The absolute values of all but zeros, unless a sketch has too few of those."""
        values, times = self._table()
        others = np.flatnonzero(values)
        if len(others) < (1 if self.is_exact else _FEWEST_POINTS):
            return None
        sizes = np.abs(values[others].astype(np.float64))
        nothing = Counts(sizes[:0], times[:0])
        return _points(Counts.merged([Counts(sizes, times[others]), nothing]), count)

    def distribution(self) -> Distribution | None:
        if not self.count:
            return None
        return Distribution(
            min=to_json(self._bins.min),
            max=to_json(self._bins.max),
            mean=self._mean,
            std=math.sqrt(self._squares / self.count),
            quantiles=self._table().quantiles(),
            histogram=self._bins.report(),
        )


def _points(table: Counts, count: int) -> Points:
    values, times = table.thinned(count)
    return values.astype(np.float64).tolist(), times.tolist()


def shortened(values: Iterable[bytes]) -> list[bytes]:
    """A long value is known by its start, its hash and its size."""
    return [
        value
        if len(value) <= KEPT_BYTES
        else value[:KEPT_BYTES]
        + hashlib.sha256(value).digest()[:_DIGEST_BYTES]
        + len(value).to_bytes(4)
        for value in values
    ]


class StringSummary:
    """Bytes values, once shortened. Exact until there are more than `room` distinct ones."""

    def __init__(self, room: int) -> None:
        self.is_exact = True
        self._room = room
        self._counts: Counter[bytes] = Counter()
        self._distinct = DistinctSketch()

    def add(self, values: list[bytes]) -> None:
        self._counts.update(values)
        if len(self._counts) > self._room:
            self.is_exact = False
            self._distinct.add(_hashes(self._counts))
            self._counts = Counter(dict(self._counts.most_common(self._room // 16)))

    def frequencies(self) -> Array:
        return np.fromiter(self._counts.values(), np.int64)

    def distinct(self) -> int:
        if self.is_exact:
            return len(self._counts)
        self._distinct.add(_hashes(self._counts))
        return self._distinct.estimate()

    def top(self) -> list[TopValue]:
        commonest = self._counts.most_common(TOP_VALUES)
        return [TopValue(value=shown(value), count=count) for value, count in commonest]

    def commonest(self, count: int) -> dict[str, int]:
        """By value, in hex."""
        return {value.hex(): times for value, times in self._counts.most_common(count)}


def _hashes(values: Collection[bytes]) -> Array:
    """Two checksums side by side: quick, and the same in every process."""
    high, low = (np.fromiter(map(crc, values), np.uint64) for crc in (crc32c, zlib.crc32))
    return high << np.uint64(32) | low


def shown(value: bytes) -> Any:
    if len(value) <= KEPT_BYTES:
        return to_json(value)
    return show_start(value[:KEPT_BYTES], int.from_bytes(value[-4:]))
