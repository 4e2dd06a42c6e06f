"""The orders in which an epoch may be read. Saved states depend on them, so they never change.

The block shuffle cuts the records into runs, shuffles the runs, and then shuffles the records
within each window of up to `WINDOW_BLOCKS` runs. A reader so needs only a window in memory.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from .permutation import permute

WINDOW_BLOCKS = 256


@dataclass(frozen=True)
class Shuffle:
    """The order of each epoch: global, by blocks, or none."""

    kind: bool | Literal["blocks"]
    seed: int = 0
    block_size: int = 1

    def apply(self, positions: NDArray[np.int64], count: int, epoch: int) -> NDArray[np.int64]:
        if self.kind == "blocks":
            return self._by_blocks(positions, count, epoch)
        return permute(positions, count, self.seed, epoch) if self.kind else positions

    def fork(self, purpose: str) -> Self:
        """The same kind of shuffle, independent of this one."""
        return replace(self, seed=draw(self.seed, purpose))

    def _by_blocks(self, positions: NDArray[np.int64], count: int, epoch: int) -> NDArray[np.int64]:
        size, seed = self.block_size, self.seed
        span = window_span(count, size)
        places, starts = positions.copy(), positions // span * span
        for start in np.unique(starts).tolist():
            rows, purpose = starts == start, f"{epoch} window {start}"
            length = min(span, count - start)
            places[rows] = start + permute(positions[rows] - start, length, seed, purpose)
        whole = places < count // size * size
        block, offset = np.divmod(places[whole], size)
        places[whole] = permute(block, count // size, seed, f"{epoch} blocks") * size + offset
        # Turning the whole moves the blocks' edges, and the odd records, from epoch to epoch.
        return (places + draw(seed, f"{epoch} turn") % count) % count


def window_span(count: int, block_size: int) -> int:
    """The positions in each window of the block shuffle: even, as a small last one mixes badly."""
    blocks = max(1, -(-count // block_size))
    windows = -(-blocks // WINDOW_BLOCKS)
    return min(max(1, count), -(-blocks // windows) * block_size)


def draw(seed: int, purpose: str) -> int:
    """A random number below 2**64."""
    return int.from_bytes(
        hashlib.shake_128(f"shardserve draw 1 {seed} {purpose}".encode()).digest(8)
    )
