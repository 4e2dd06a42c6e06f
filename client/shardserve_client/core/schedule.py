"""The schedule: which positions each step covers, and which of them go to each rank.

The server and the client both do this arithmetic, so each frame can be checked.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..errors import RequestError
from .arguments import one_of, whole_number

Last = Literal["short", "pad", "drop", "wrap"]

MAX_BATCH_SIZE = 1 << 22
MAX_EVERY = 1 << 10
BLOCK_SIZE = 128


class Cursor(NamedTuple):
    """A place in the order: `position` records of `epoch` lie before it."""

    epoch: int
    position: int


class Step(NamedTuple):
    """`size` positions from `start`, for all ranks together. `after` is where to resume."""

    start: Cursor
    size: int
    after: Cursor


class Share(NamedTuple):
    """A rank's part of a step: `size` positions, `offset` into it, then `padding` rows."""

    offset: int
    size: int
    padding: int


@dataclass(frozen=True)
class Schedule:
    """The division of a dataset's epochs into steps."""

    records: int
    batch_size: int
    world_size: int
    last: Last
    end_epoch: int | None
    """The first epoch that is not read; None for an endless stream."""

    def __post_init__(self) -> None:
        whole_number("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        whole_number("world_size", self.world_size, 1, MAX_BATCH_SIZE)
        one_of("last", self.last, "short", "pad", "drop", "wrap")
        if not self.records:
            raise RequestError("The dataset has no records.", "no_steps")
        if self.last == "drop" and self.records < self.stride:
            raise RequestError(
                f'With last="drop" there are no steps: one takes {self.stride:,} records, and '
                f"the dataset has {self.records:,}.",
                "no_steps",
            )

    @property
    def stride(self) -> int:
        return self.batch_size * self.world_size

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        while True:
            if self.last == "drop" and self.records - cursor.position < self.stride:
                cursor = Cursor(cursor.epoch + 1, 0)
            if self.end_epoch is not None and cursor.epoch >= self.end_epoch:
                return
            left = self.records - cursor.position
            size = self.stride if self.last == "wrap" else min(self.stride, left)
            epochs, position = divmod(cursor.position + size, self.records)
            after = Cursor(cursor.epoch + epochs, position)
            yield Step(cursor, size, after)
            cursor = after

    def count(self, epochs: int, position: int = 0) -> int:
        """The steps in so many epochs, from that position of the first."""
        if self.last == "wrap":
            return -((position - epochs * self.records) // self.stride)
        return self._left(position) + (epochs - 1) * self._left(0)

    def skip(self, cursor: Cursor, steps: int) -> Cursor:
        """Where the step that is so many further on begins."""
        if self.last == "wrap" or steps < self._left(cursor.position):
            epochs, position = divmod(cursor.position + steps * self.stride, self.records)
            return Cursor(cursor.epoch + epochs, position)
        epochs, steps = divmod(steps - self._left(cursor.position), self._left(0))
        return Cursor(cursor.epoch + 1 + epochs, steps * self.stride)

    def _left(self, position: int) -> int:
        whole, tail = divmod(self.records - position, self.stride)
        return whole + (tail > 0 and self.last != "drop")

    def share(self, step: Step, rank: int) -> Share:
        each, extra = divmod(step.size, self.world_size)
        size = each + (rank < extra)
        rows = self.batch_size if self.last == "pad" else max(size, 1)
        return Share(rank * each + min(rank, extra), size, rows - size)
