"""Summaries of fixed size. Each is fed distinct values, in order, with their counts."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from shardserve.pipeline.permutation import mix_bits
from shardserve_client.core.columns import Array, offsets_of
from shardserve_client.core.lossless import to_json

from .report import Histogram

QUANTILES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
MAX_BINS = 32

_KEPT_HASHES = 4096


class Counts(NamedTuple):
    """Distinct values in rising order, and how often each comes."""

    values: Array
    times: Array

    @classmethod
    def of_sorted(cls, values: Array) -> "Counts":
        starts = _run_starts(values)
        return cls(values[starts], np.diff(starts, append=len(values)))

    @classmethod
    def merged(cls, parts: list["Counts"]) -> "Counts":
        if len(parts) == 1:
            return parts[0]
        values, times = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(values, kind="stable")
        starts = _run_starts(values := values[order])
        return cls(values[starts], np.add.reduceat(times[order], starts))

    def commonest(self, count: int) -> "Counts":
        """Ties go to the smaller value."""
        if len(self.times) <= count:
            return self
        least = np.sort(self.times)[-count]
        keep = self.times > least
        keep[np.flatnonzero(self.times == least)[: count - np.count_nonzero(keep)]] = True
        return Counts(self.values[keep], self.times[keep])

    def thinned(self, count: int) -> "Counts":
        """At most `count` values, each standing for an equal share of the ranks."""
        if len(self.times) <= count:
            return self
        ends = np.cumsum(self.times)
        bounds = np.linspace(0, ends[-1], count + 1).astype(np.int64)
        values = self.values[np.searchsorted(ends, (bounds[:-1] + bounds[1:]) // 2, "right")]
        starts = _run_starts(values)
        return Counts(values[starts], np.add.reduceat(np.diff(bounds), starts))

    def quantiles(self) -> dict[str, float]:
        """Interpolated as `numpy.quantile` does."""
        ends = np.cumsum(self.times)
        ranks = np.array(QUANTILES) * (ends[-1] - 1)
        below, above = (
            self.values[np.searchsorted(ends, rank, "right")].astype(np.float64)
            for rank in (np.floor(ranks), np.ceil(ranks))
        )
        values = below + (above - below) * (ranks % 1)
        return dict(zip(map(str, QUANTILES), values.tolist(), strict=True))


def _run_starts(values: Array) -> Array:
    differs = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=differs[1:])
    return np.flatnonzero(differs)


class DistinctSketch:
    """An estimate of a distinct count, to about 2%, from the spacing of the smallest hashes."""

    def __init__(self) -> None:
        self._smallest: Array = np.empty(0, np.uint64)

    def add(self, keys: Array) -> None:
        hashes = mix_bits(keys.astype(np.uint64))
        if len(self._smallest) == _KEPT_HASHES:
            hashes = hashes[hashes < self._smallest[-1]]
        joined = np.sort(np.concatenate([self._smallest, hashes]))
        self._smallest = joined[_run_starts(joined)[:_KEPT_HASHES]]

    def estimate(self) -> int:
        if len(self._smallest) < _KEPT_HASHES:
            return len(self._smallest)
        return round((_KEPT_HASHES - 1) * 2**64 / int(self._smallest[-1]))


class Bins:
    """An exact histogram in one pass: bins are a power of two wide, and pair up as it widens."""

    def __init__(self) -> None:
        self.min: int | float = math.inf
        self.max: int | float = -math.inf
        self._exponent = -149  # That of the smallest float32.
        self._counts: Counter[int] = Counter()

    def add(self, counts: Counts) -> None:
        values = counts.values
        low, high = values[0].item(), values[-1].item()
        self.min, self.max = min(self.min, low), max(self.max, high)
        self._widen()
        first, last = self._bin(low), self._bin(high)
        edges = np.array([self._edge(bin) for bin in range(first + 1, last + 1)], values.dtype)
        below = offsets_of(counts.times)[[0, *np.searchsorted(values, edges), len(values)]]
        self._counts.update(dict(enumerate(np.diff(below).tolist(), first)))

    def report(self) -> Histogram:
        bins = range(self._bin(self.min), self._bin(self.max) + 1)
        edges = [self._edge(bin) for bin in (*bins, bins.stop)]
        return Histogram(edges=to_json(edges), counts=[self._counts[bin] for bin in bins])

    def _widen(self) -> None:
        before, largest = self._exponent, max(abs(self.min), abs(self.max))
        if isinstance(self.min, int):
            self._exponent = max(before, 0)
        elif largest:  # No finer than float32, so that every edge is one.
            self._exponent = max(before, math.frexp(largest)[1] - 24)
        while self._bin(self.max) - self._bin(self.min) >= MAX_BINS:
            self._exponent += 1
        if shift := self._exponent - before:
            narrow, self._counts = self._counts, Counter()
            for bin, count in narrow.items():
                self._counts[bin >> shift] += count

    def _bin(self, value: int | float) -> int:
        if isinstance(value, int):
            return value >> self._exponent
        return math.floor(math.ldexp(value, -self._exponent))

    def _edge(self, bin: int) -> int | float:
        if isinstance(self.min, int):
            return bin << self._exponent
        return math.ldexp(bin, self._exponent)
