"""Summaries of weighted vectors, place by place, in bounded memory.

Items are summed in blocks whose size depends only on their width. So no result depends on how a
scan was cut into chunks, which follows each server's settings.
"""

import math

import numpy as np
from pydantic import BaseModel, Field

from shardserve.execution.executor import executor
from shardserve_client.core.columns import Array

MAX_PLACES = 1 << 14

_BLOCK_VALUES, _MAX_BLOCK_ITEMS = 1 << 22, 1 << 20
_SKETCH_SHARE = 8
"""A sketch has one point for so many items of a block."""
_REPORTED_VALUES = 1 << 20


class VectorStatistics(BaseModel):
    """Statistics of the finite numbers at each place of `shape`, in row-major order."""

    shape: list[int]
    count: list[int]
    mean: list[float | None]
    std: list[float | None]
    min: list[float | None]
    max: list[float | None]
    quantiles: list[list[float]] = Field(description="For each place, at even steps from 0 to 1.")


class Summary:
    """A summary of items of one shape. Its memory is reserved for the current task."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._places = [_Place() for _ in range(math.prod(shape))]
        self._block = min(_BLOCK_VALUES // len(self._places), _MAX_BLOCK_ITEMS)
        self._pending: list[tuple[Array, float]] = []
        self._items = self._reserved = 0
        self._weights: set[float] = set()

    def add(self, items: Array, weight: float) -> None:
        """`items` has a row for each item, and a column for each place."""
        while len(items):
            room = self._block - self._items % self._block
            if self._pending and room == self._block:
                self._flush(is_last=False)
            piece, items = items[:room], items[room:]
            self._items += len(piece)
            self._reserve()
            self._pending.append((piece.T.astype(np.float64, order="C"), weight))
            self._weights.add(weight)

    def report(self) -> VectorStatistics:
        self._flush(is_last=True)
        places, unit = self._places, min(self._weights, default=1)
        steps = 10 ** int(np.clip(math.log10(_REPORTED_VALUES / len(places)), 2, 4))
        is_small = len(self._weights) < 2 and self._items * len(places) <= _REPORTED_VALUES
        executor.reserve(64 * len(places) * (self._items if is_small else steps))
        quantiles = []
        for place in places:
            executor.checkpoint()
            quantiles.append(place.quantiles(None if is_small else steps, unit).tolist())
        return VectorStatistics(
            shape=list(self._shape),
            count=[p.count for p in places],
            mean=[p.origin + p.mean if p.count else None for p in places],
            std=[math.sqrt(p.squares / p.weight) if p.count else None for p in places],
            min=[p.min if p.count else None for p in places],
            max=[p.max if p.count else None for p in places],
            quantiles=quantiles,
        )

    def _reserve(self) -> None:
        """For a block, its sorted copy with weights, the sketches, and the work on one place."""
        items, levels = min(self._items, self._block), (self._items // self._block).bit_length()
        size = items * (len(self._places) * (24 + 16 * levels // _SKETCH_SHARE) + 64)
        executor.reserve(size - self._reserved)
        self._reserved = size

    def _flush(self, is_last: bool) -> None:
        pending, self._pending = self._pending, []
        weights = np.repeat([w for _, w in pending], [piece.shape[1] for piece, _ in pending] or 0)
        for number, place in enumerate(self._places if pending else ()):
            executor.checkpoint()
            values = np.concatenate([piece[number] for piece, _ in pending])
            is_finite = np.isfinite(values)
            if is_finite.any():
                points = None if is_last else self._block // _SKETCH_SHARE
                place.add(values[is_finite], weights[is_finite], points)


class _Place:
    """The moments of one place, and sorted runs of its values with their weights."""

    def __init__(self) -> None:
        self.count = 0
        self.min, self.max = math.inf, -math.inf
        self.origin = 0.0
        """A typical value. `mean` is relative to it, so that a large offset costs no digits."""
        self.weight = self.mean = self.squares = 0.0
        self._runs: dict[int, tuple[Array, Array]] = {}
        """By level. That of level n is a sketch of 2**n blocks."""

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, values: Array, weights: Array, points: int | None) -> None:
        """Keep a sketch of so many points, or else every value."""
        run = values, weights = _sorted([(values, weights)])
        if not self.count:
            self.origin = float(values[len(values) // 2])
        self.count += len(values)
        self.min, self.max = min(self.min, float(values[0])), max(self.max, float(values[-1]))
        offsets, weight = values - self.origin, float(weights.sum())
        mean = float((offsets * weights).sum()) / weight
        shift, share = mean - self.mean, weight / (self.weight + weight)
        self.squares += float(((offsets - mean) ** 2 * weights).sum())
        self.squares += shift * shift * self.weight * share
        self.mean += shift * share
        self.weight += weight

        level = -1
        if points:
            level, run = 0, _thinned(*run, points)
            while level in self._runs:
                level, run = level + 1, _thinned(*_sorted([self._runs.pop(level), run]), points)
        self._runs[level] = run

    def quantiles(self, steps: int | None, unit: float) -> Array:
        """Those of a list in which each value comes `weight / unit` times; or else all values."""
        if not self.count:
            return np.empty(0)
        values, weights = _sorted(list(self._runs.values()))
        if steps is None:
            return values
        ends = np.cumsum(weights / unit)
        ranks = np.linspace(0, ends[-1] - 1, steps + 1)
        below = np.searchsorted(ends[:-1], ranks, "right")
        lower, upper = values[below], values[np.minimum(below + 1, len(values) - 1)]
        found: Array = lower + (upper - lower) * np.clip(ranks + 1 - ends[below], 0, 1)
        found[[0, -1]] = self.min, self.max
        return found


def _sorted(runs: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    values, weights = map(np.concatenate, zip(*runs, strict=True))
    if weights.min() == weights.max():
        return np.sort(values), weights
    order = np.argsort(values, kind="stable")  # The order of ties must not depend on the CPU.
    return values[order], weights[order]


def _thinned(values: Array, weights: Array, points: int) -> tuple[Array, Array]:
    """Values of equal weight. No rank moves by more than half of that weight."""
    if len(values) <= points:
        return values, weights
    ends = np.cumsum(weights)
    each = ends[-1] / points
    return values[np.searchsorted(ends, (np.arange(points) + 0.5) * each)], np.full(points, each)
