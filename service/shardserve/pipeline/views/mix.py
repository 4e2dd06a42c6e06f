"""Drawing from several views by weight, with no state.

Slots are numbered on through the epochs, and exact arithmetic says how many of the first `n`
belong to each source. So a source goes on from where the last epoch left it, and its share never
drifts. Within each window the slots are scrambled: a regular pattern would fall into step with
the ranks, and give some of them only one source. A stage begins the arithmetic anew, from what each
source has given before its first slot. None of this may ever change.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardserve.execution.executor import executor
from shardserve_client.errors import RequestError

from ..permutation import permute
from ..shuffle import Shuffle
from .joined import JoinedTable
from .ops import Stage, key_of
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

    def shards(self) -> NDArray[np.bool_]:
        """For each shard of each of the table's snapshots, whether the view may read it."""


class _Phase:
    """The slots from `start` on, under one set of weights, after `before` of each source."""

    def __init__(self, start: int, weights: Sequence[float], before: Sequence[int]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self.start, self._before = start, before
        self._weights = [int(weight * scale) for weight in exact]

    def drawn(self, slot: int) -> list[int]:
        """How many of the slots before that one are each source's. No count ever falls."""
        counts, slots, total = [], slot - self.start, sum(self._weights)
        for weight, before in zip(self._weights, self._before, strict=True):
            count = weight and (2 * slots * weight + total) // (2 * total)
            counts.append(before + count)
            slots, total = slots - count, total - weight
        return counts


class Mixture:
    """A mix, ready to read."""

    def __init__(
        self,
        sources: Sequence[Epochs],
        weights: Sequence[float],
        length: int | None,
        seed: int,
        stages: Sequence[Stage] = (),
    ) -> None:
        by_source = zip(weights, *(stage.weights for stage in stages), strict=True)
        for number, (source, own) in enumerate(zip(sources, by_source, strict=True)):
            if any(own) and not source.count:
                raise RequestError(f"Source {number} of the mix has no records.", "no_steps")
        self.table = JoinedTable([source.table for source in sources])
        self.weighted = list(zip(sources, weights, strict=True))
        drawn = (source.count for source, weight in zip(sources, weights, strict=True) if weight)
        self.count = sum(drawn) if length is None else length
        self.key = key_of([source.key for source in sources], weights, self.count, seed, *stages)
        self._sources, self._seed = sources, seed
        self._phases = [_Phase(0, weights, [0] * len(sources))]
        for stage in stages if self.count else ():
            executor.checkpoint()
            shares = self._shares(self._phases[-1], stage.start, stage.start)
            before = [first + len(slots) for first, slots in shares]
            self._phases.append(_Phase(stage.start, stage.weights, before))
        self._window = lru_cache(16)(self._plan_window)

    def records(self, positions: Numbers, epoch: int, shuffle: Shuffle) -> Numbers:
        windows, slots = np.divmod(positions, WINDOW)
        order = np.argsort(windows, kind="stable")
        records = np.empty(len(positions), np.int64)
        for rows in np.split(order, np.flatnonzero(np.diff(windows[order])) + 1):
            if len(rows):
                records[rows] = self._window(int(windows[rows[0]]), epoch, shuffle)[slots[rows]]
        return records

    def shards(self) -> NDArray[np.bool_]:
        return np.concatenate([source.shards() for source in self._sources])

    def _bounds(self, slot: int) -> tuple[int, int]:
        """The slots at which that one's window begins and ends."""
        position = slot % self.count
        first = slot - position % WINDOW
        return first, min(first + WINDOW, slot - position + self.count)

    def _shares(self, phase: _Phase, slot: int, stop: int) -> Iterator[tuple[int, Numbers]]:
        """For each source: its first draw in that slot's window, and its places in the window.

        A phase plans to the window's end, so that its slots before `stop` do not depend on it.
        """
        origin, end = self._bounds(slot)
        first = max(origin, phase.start)
        slots = permute(np.arange(end - first), end - first, self._seed, f"mix {first}")
        slots = slots + (first - origin)
        for before, after in zip(phase.drawn(first), phase.drawn(end), strict=True):
            own, slots = slots[: after - before], slots[after - before :]
            yield before, np.sort(own[own < stop - origin]) if len(own) else own

    def _plan_window(self, window: int, epoch: int, shuffle: Shuffle) -> Numbers:
        first, end = self._bounds(epoch * self.count + window * WINDOW)
        records = np.empty(end - first, np.int64)
        stops = [*(phase.start for phase in self._phases[1:]), end]
        for phase, stop in zip(self._phases, stops, strict=True):
            if max(phase.start, first) >= (stop := min(stop, end)):
                continue
            executor.checkpoint()
            for number, (start, own) in enumerate(self._shares(phase, first, stop)):
                if len(own):
                    forked = shuffle.fork(f"mix {self._seed} source {number}")
                    drawn = _read_on(self._sources[number], start, start + len(own), forked)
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

    def touches(self, edges: Numbers) -> NDArray[np.bool_]:
        return self._mixture.shards()  # Whatever is made of a mix has its shards, so its edges.


def _read_on(source: Epochs, start: int, stop: int, shuffle: Shuffle) -> Numbers:
    """Draws `start` to `stop`, counting through the source's own epochs."""
    parts = []
    while start < stop:
        epoch, position = divmod(start, source.count)
        size = min(stop - start, source.count - position)
        parts.append(source.records(np.arange(position, position + size), epoch, shuffle))
        start += size
    return np.concatenate(parts)
