"""Maps from a view's positions to records. Only an index list stores a number for each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardserve.execution.executor import executor
from shardserve_client.core.columns import offsets_of

from ..permutation import permute

Numbers = NDArray[np.int64]

_LOOKED_UP_AT_ONCE = 1 << 16
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_SET_BITS = np.argsort(1 - _BITS, axis=1, kind="stable")
"""For each byte, where its first, second, ... set bit is."""


def count_bits(numbers: NDArray[np.unsignedinteger]) -> NDArray[np.uint8]:
    """The set bits of each number."""
    if hasattr(np, "bitwise_count"):  # From NumPy 2.
        return np.asarray(np.bitwise_count(numbers))
    by_byte = _BITS.sum(1, np.uint8)[numbers.view(np.uint8)]
    return np.asarray(by_byte.reshape(-1, numbers.itemsize).sum(1, np.uint8))


class Selection:
    """`count` records, in order."""

    count: int
    may_repeat = False
    """Whether a stored record can be at several positions."""
    _parent: "Selection | None" = None

    @property
    def nbytes(self) -> int:
        return 0

    def records(self, positions: Numbers) -> Numbers:
        """The record numbers at those positions, each of which must be below `count`."""
        raise NotImplementedError

    def below(self, records: Numbers) -> Numbers | None:
        """How many of its records are below each of those, if it is in stored order."""
        return None

    def touches(self, edges: Numbers) -> NDArray[np.bool_]:
        """For each range between the edges, whether it may have a record there."""
        if (below := self.below(edges)) is not None:
            return np.diff(below) > 0
        return np.diff(edges) > 0 if self._parent is None else self._parent.touches(edges)

    def listed(self, positions: Numbers) -> "Listed":
        """The records at those positions, written over them. Negative ones count from the end."""
        for at in range(0, len(positions), _LOOKED_UP_AT_ONCE):
            executor.checkpoint()
            chunk = positions[at : at + _LOOKED_UP_AT_ONCE]
            chunk[:] = self.records(chunk % self.count)
        return Listed(positions)


@dataclass
class Everything(Selection):
    """All records, in stored order."""

    count: int

    def records(self, positions: Numbers) -> Numbers:
        return positions

    def below(self, records: Numbers) -> Numbers:
        return np.minimum(records, self.count)


class Sliced(Selection):
    """A slice of another selection."""

    _parent: Selection

    def __init__(self, parent: Selection, part: slice) -> None:
        self._parent, self.may_repeat = parent, parent.may_repeat
        self._range = range(parent.count)[part]
        self.count = len(self._range)

    def records(self, positions: Numbers) -> Numbers:
        return self._parent.records(self._range.start + positions * self._range.step)

    def below(self, records: Numbers) -> Numbers | None:
        if self._range.step < 0 or (below := self._parent.below(records)) is None:
            return None
        return np.clip(-((self._range.start - below) // self._range.step), 0, self.count)


class Scrambled(Selection):
    """A permutation of another selection."""

    _parent: Selection

    def __init__(self, parent: Selection, seed: int, purpose: str) -> None:
        self._parent, self._seed, self._purpose = parent, seed, purpose
        self.count, self.may_repeat = parent.count, parent.may_repeat

    def records(self, positions: Numbers) -> Numbers:
        return self._parent.records(permute(positions, self.count, self._seed, self._purpose))


class Listed(Selection):
    """A list of record numbers."""

    may_repeat = True

    def __init__(self, records: Numbers) -> None:
        self._records = records
        self.count = len(records)

    @property
    def nbytes(self) -> int:
        return self._records.nbytes

    def records(self, positions: Numbers) -> Numbers:
        return self._records[positions]

    def touches(self, edges: Numbers) -> NDArray[np.bool_]:
        return np.bincount(np.searchsorted(edges, self._records, "right"), None, len(edges))[1:] > 0


class Spans(Selection):
    """Ascending ranges of records, end to end."""

    def __init__(self, firsts: Numbers, lengths: Numbers) -> None:
        self._starts = offsets_of(lengths)
        self._shifts = firsts - self._starts[:-1]
        self.count = int(self._starts[-1])

    @property
    def nbytes(self) -> int:
        return self._starts.nbytes + self._shifts.nbytes

    def records(self, positions: Numbers) -> Numbers:
        return positions + self._shifts[np.searchsorted(self._starts, positions, "right") - 1]

    def below(self, records: Numbers) -> Numbers:
        if not self.count:
            return np.zeros_like(records)
        which = np.searchsorted(self._starts[:-1] + self._shifts, records, "right").clip(1) - 1
        positions: Numbers = records - self._shifts[which]
        return positions.clip(self._starts[which], self._starts[which + 1])


class Filtered(Selection):
    """The parent's positions where the masks, end to end, are true; kept as a bit for each."""

    _parent: Selection

    def __init__(self, parent: Selection, masks: Iterable[NDArray[np.bool_]]) -> None:
        packed, rest = [], np.empty(0, bool)
        for mask in masks:
            joined = np.concatenate([rest, mask])
            whole, rest = np.split(joined, [len(joined) // 8 * 8])
            packed.append(np.packbits(whole, bitorder="little"))
        bits = np.concatenate([*packed, np.packbits(rest, bitorder="little")])
        self._parent, self.may_repeat = parent, parent.may_repeat
        self._words = np.pad(bits, (0, -len(bits) % 8)).view("<u8")
        self._before = offsets_of(count_bits(self._words))
        self.count = int(self._before[-1])

    @property
    def nbytes(self) -> int:
        return self._words.nbytes + self._before.nbytes

    def records(self, positions: Numbers) -> Numbers:
        which = np.searchsorted(self._before, positions, "right") - 1
        words, rank = self._words[which], (positions - self._before[which]).astype(np.uint8)
        shift = np.zeros(len(words), np.uint8)
        for width in (32, 16, 8):  # Halve the word until one byte holds the wanted bit.
            below = count_bits(words >> shift & np.uint64((1 << width) - 1))
            is_above = rank >= below
            rank -= below * is_above
            shift += is_above * np.uint8(width)
        byte = (words >> shift).astype(np.uint8)
        return self._parent.records(which * 64 + shift + _SET_BITS[byte, rank])

    def below(self, records: Numbers) -> Numbers | None:
        if not self.count:
            return np.zeros_like(records)
        if (below := self._parent.below(records)) is None:
            return None
        which, bits = np.divmod(below, 64)
        masks = (np.uint64(1) << bits.astype(np.uint64)) - np.uint64(1)
        found: Numbers = self._before[which] + count_bits(
            self._words.take(which, mode="clip") & masks
        )
        return found


def groups(starts: Numbers, numbers: Numbers) -> Iterator[tuple[int, Numbers]]:
    """Each of the ranges with these starts that has any of the numbers, and their places."""
    owners = np.searchsorted(starts, numbers, "right") - 1
    order = np.argsort(owners, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
        executor.checkpoint()
        if len(rows):
            yield int(owners[rows[0]]), rows
