"""Which records go to each split, and in what order."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardserve.catalog.snapshot import Snapshot
from shardserve.pipeline.permutation import permute
from shardserve.pipeline.views import Op, Sample, Selection, Split, Where, select
from shardserve_client.errors import RequestError

from ..output import UNSPLIT, Arrangement

Numbers = NDArray[np.int64]

_BLOCK = 1 << 18


@dataclass(frozen=True)
class Choice:
    """The same records as the client's `where`, then `sample`, then `split`."""

    where: str | None = None
    sample: float | None = None
    among: str | None = None
    by: str | None = None

    def __post_init__(self) -> None:
        if self.among is not None and self.sample is None:
            raise RequestError("--among needs --sample.")
        if self.sample is not None and not 0 <= self.sample <= 1:
            raise RequestError(f"--sample is a fraction from 0 to 1, not {self.sample:g}.")

    def selections(self, snapshot: Snapshot, arrangement: Arrangement) -> dict[str, Selection]:
        ops: list[Op] = [] if self.where is None else [Where(expression=self.where)]
        if self.sample is not None:
            ops.append(Sample(fraction=self.sample, among=self.among, seed=arrangement.seed))
        if not arrangement.splits:
            if self.by is not None:
                raise RequestError("--by needs --split.")
            return {UNSPLIT: select(snapshot, ops)}
        weights, seed = list(arrangement.splits.values()), arrangement.seed
        return {
            name: select(snapshot, [*ops, Split(weights=weights, part=part, by=self.by, seed=seed)])
            for part, name in enumerate(arrangement.splits)
        }


def in_order(selection: Selection, stored: int, arrangement: Arrangement) -> Iterator[Numbers]:
    """Blocks of record numbers: shuffled, or as they are stored."""
    count = selection.count
    blocks = (np.arange(at, min(at + _BLOCK, count)) for at in range(0, count, _BLOCK))
    if arrangement.shuffle:
        yield from (selection.records(permute(b, count, arrangement.seed, 0)) for b in blocks)
    elif not arrangement.splits:
        yield from map(selection.records, blocks)
    else:
        is_chosen = np.zeros(stored, bool)
        for block in blocks:
            is_chosen[selection.records(block)] = True
        for at in range(0, stored, _BLOCK):
            yield np.flatnonzero(is_chosen[at : at + _BLOCK]) + at


class Runs:
    """Deals out blocks of numbers in runs of at most `step`."""

    def __init__(self, blocks: Iterator[Numbers], step: int) -> None:
        self._blocks, self._step = blocks, step
        self._held: Numbers = np.empty(0, np.int64)

    def take(self, count: int) -> Iterator[Numbers]:
        while count:
            while not len(self._held):
                self._held = next(self._blocks)
            run = self._held[: min(count, self._step)]
            self._held, count = self._held[len(run) :], count - len(run)
            yield run
