"""Drawing from several views by weight, with no state.

Slots are numbered on through the epochs, and exact arithmetic says how many of the first `n`
belong to each source. So a source goes on from where the last epoch left it, and its share never
drifts. Within each window the slots are scrambled: a regular pattern would fall into step with
the ranks, and give some of them only one source. None of this may ever change.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Protocol

import numpy as np

from shardserve.execution.executor import executor
from shardserve_client.errors import RequestError

from ..permutation import permute
from ..shuffle import Shuffle
from .joined import JoinedTable
from .ops import key_of
from .selection import Numbers, Selection
from .tables import Table

WINDOW = 1024


class Epochs(Protocol):
    """A view, ready to read: `count` records of `table` in every epoch."""

    @property
    def table(self) -> Table: ...

    @property
    def key(self) -> str: ...

    @property
    def count(self) -> int: ...

    def records(self, positions: Numbers, epoch: int, shuffle: Shuffle) -> Numbers: ...


class Mixture:
    """A mix, ready to read."""

    def __init__(
        self, sources: Sequence[Epochs], weights: Sequence[float], length: int | None, seed: int
    ) -> None:
        for number, (source, weight) in enumerate(zip(sources, weights, strict=True)):
            if weight and not source.count:
                raise RequestError(f"Source {number} of the mix has no records.", "no_steps")
        self.table = JoinedTable([source.table for source in sources])
        drawn = (source.count for source, weight in zip(sources, weights, strict=True) if weight)
        self.count = sum(drawn) if length is None else length
        self.key = key_of([source.key for source in sources], weights, self.count, seed)
        self._sources, self._seed = sources, seed
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._weights = [int(weight * scale) for weight in exact]
        self._window = lru_cache(16)(self._plan_window)

    def records(self, positions: Numbers, epoch: int, shuffle: Shuffle) -> Numbers:
        windows, slots = np.divmod(positions, WINDOW)
        order = np.argsort(windows, kind="stable")
        records = np.empty(len(positions), np.int64)
        for rows in np.split(order, np.flatnonzero(np.diff(windows[order])) + 1):
            if len(rows):
                records[rows] = self._window(int(windows[rows[0]]), epoch, shuffle)[slots[rows]]
        return records

    def _drawn(self, slots: int) -> list[int]:
        """How many of the first slots are each source's. No count falls as `slots` grows."""
        counts, total = [], sum(self._weights)
        for weight in self._weights:
            counts.append(weight and (2 * slots * weight + total) // (2 * total))
            slots, total = slots - counts[-1], total - weight
        return counts

    def _plan_window(self, window: int, epoch: int, shuffle: Shuffle) -> Numbers:
        executor.checkpoint()
        first, size = (
            epoch * self.count + window * WINDOW,
            min(WINDOW, self.count - window * WINDOW),
        )
        before, after = self._drawn(first), self._drawn(first + size)
        slots = permute(np.arange(size), size, self._seed, f"mix {first}")
        records = np.empty(size, np.int64)
        for number, (start, stop) in enumerate(zip(before, after, strict=True)):
            if stop > start:
                own, slots = np.sort(slots[: stop - start]), slots[stop - start :]
                forked = shuffle.fork(f"mix {self._seed} source {number}")
                drawn = _read_on(self._sources[number], start, stop, forked)
                records[own] = self.table.starts[number] + drawn
        return records


class FirstEpoch(Selection):
    """The first epoch of a mix, unshuffled, so that a position names one record."""

    may_repeat = True

    def __init__(self, mixture: Mixture) -> None:
        self._mixture = mixture
        self.count = mixture.count

    def records(self, positions: Numbers) -> Numbers:
        return self._mixture.records(positions, 0, Shuffle(False))


def _read_on(source: Epochs, start: int, stop: int, shuffle: Shuffle) -> Numbers:
    """Draws `start` to `stop`, counting through the source's own epochs."""
    parts = []
    while start < stop:
        epoch, position = divmod(start, source.count)
        size = min(stop - start, source.count - position)
        parts.append(source.records(np.arange(position, position + size), epoch, shuffle))
        start += size
    return np.concatenate(parts)
