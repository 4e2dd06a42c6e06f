"""Packing, which fills rows of a fixed length with several records each.

Each window of the shuffled order is packed on its own, longest record first into the row that it
fits best, and its rows are then shuffled. Steps and ranks take rows, so the rows do not depend
on the batch size or the world size. A position is a window's start plus the rows done in it;
since a window has no more rows than records, that never reaches the next window.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from shardserve.execution.executor import executor
from shardserve.execution.memo import Memo
from shardserve_client.core.columns import Layout, offsets_of
from shardserve_client.core.packing import packed_lengths
from shardserve_client.core.ragged import Ragged
from shardserve_client.core.schedule import Cursor, Schedule, Step
from shardserve_client.core.windowing import packing_span, window_around
from shardserve_client.errors import RequestError
from shardserve_client.specs import Spec

from .batch import Rows
from .lengths import Lengths
from .permutation import permute
from .shuffle import Shuffle
from .views.mix import Epochs
from .views.selection import Numbers

_windows: Memo[Ragged] = Memo(256 << 20)


class Packer:
    """The packed rows and steps of one stream."""

    def __init__(
        self,
        view: Epochs,
        shuffle: Shuffle,
        schedule: Schedule,
        pack: Mapping[str, int],
        specs: Mapping[str, Spec],
        layouts: Mapping[str, Sequence[Layout]],
    ) -> None:
        pack = dict(sorted(packed_lengths(pack, specs).items()))
        columns = [layouts[name][0] for name in pack]
        of_values = [not column.keep_steps for column in columns]
        self._lengths = Lengths(view, shuffle, [str(column.key) for column in columns], of_values)
        self._schedule = schedule
        self._capacity = max(pack.values())
        self._span = packing_span(self._capacity)
        self._measures = tuple(
            (
                math.prod(getattr(specs[name], "shape", ())) if is_counted else 1,
                min(getattr(specs[name], "length", None) or length, length),
                length,
            )
            for (name, length), is_counted in zip(pack.items(), of_values, strict=True)
        )
        """For each feature: values in an item, items that a record may keep, items in a row."""

    def check(self, cursor: Cursor) -> None:
        start, _, rows = self._window(cursor)
        if cursor.position - start >= len(rows):
            raise RequestError(f"Position {cursor.position} is not one that this packing gives.")
        stride = self._schedule.stride
        if self._schedule.last == "drop" and not cursor.position:
            found = self._advance(cursor, stride, wraps=False)[0]
            if found < stride:
                raise RequestError(
                    f'With last="drop" there are no steps: one takes {stride:,} packed rows, and '
                    f"the dataset fills {found:,}.",
                    "no_steps",
                )

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        schedule = self._schedule
        while schedule.end_epoch is None or cursor.epoch < schedule.end_epoch:
            size, after = self._advance(cursor, schedule.stride, schedule.last == "wrap")
            if size == schedule.stride or schedule.last != "drop":
                yield Step(cursor, size, after)
            cursor = after

    def rows(self, step: Step, rank: int) -> Rows:
        share = self._schedule.share(step, rank)
        cursor = self._advance(step.start, share.offset if share.size else 0)[1]
        cursors, sizes, wanted = [], [], max(share.size, 1)
        while wanted:
            start, _, rows = self._window(cursor)
            taken = rows[cursor.position - start : cursor.position - start + wanted]
            cursors.append(np.stack([np.full(len(taken.values), cursor.epoch), taken.values], 1))
            sizes.append(taken.lengths)
            wanted -= len(taken)
            cursor = self._advance(cursor, len(taken))[1]
        real = Ragged(np.concatenate(cursors), offsets_of(np.concatenate(sizes)))
        filled = real[np.arange(share.size + share.padding) % len(real)]
        return Rows(step, filled.values, int(filled.offsets[share.size]), filled.lengths)

    def _advance(self, cursor: Cursor, count: int, wraps: bool = True) -> tuple[int, Cursor]:
        """Move on by `count` rows, or to the epoch's end. Says how many rows were passed."""
        passed = 0
        while passed < count:
            start, stop, rows = self._window(cursor)
            left = start + len(rows) - cursor.position
            if count - passed < left:
                return count, Cursor(cursor.epoch, cursor.position + count - passed)
            passed += left
            is_last = stop == self._lengths.count
            cursor = Cursor(cursor.epoch + 1, 0) if is_last else Cursor(cursor.epoch, stop)
            if is_last and not wraps:
                break
        return passed, cursor

    def _window(self, cursor: Cursor) -> tuple[int, int, Ragged]:
        start, stop = window_around(cursor.position, 0, self._lengths.count, self._span)
        key = (self._lengths.key, self._measures, cursor.epoch, start)
        return start, stop, _windows.get(key, partial(self._pack, cursor.epoch, start, stop))

    def _pack(self, epoch: int, start: int, stop: int) -> Ragged:
        """The positions in each row. A record takes the share that its fullest feature needs."""
        item, limit, length = np.array(self._measures).T[:, :, None]
        items = np.minimum(self._lengths.read(epoch, start, stop) // item, limit)
        owners = best_fit((-(-items * self._capacity // length)).max(axis=0), self._capacity)
        count = int(owners.max()) + 1
        owners = permute(owners, count, self._lengths.shuffle.seed, f"{epoch} rows {start}")
        return Ragged(start + np.argsort(owners, kind="stable"), offsets_of(np.bincount(owners)))


def best_fit(sizes: Numbers, capacity: int) -> Numbers:
    """The row that each item goes into."""
    order = np.argsort(-sizes, kind="stable")
    rooms: list[int] = []  # Sorted: each amount of room that some row has left.
    rows_by_room: dict[int, list[int]] = {}
    chosen, count = [], 0
    for size in _taking_turns(sizes[order]):
        at = bisect_left(rooms, size)
        if at == len(rooms):
            row, room, count = count, capacity, count + 1
        else:
            room = rooms[at]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[at], rows_by_room[room]
        chosen.append(row)
        if room - size not in rows_by_room:
            insort(rooms, room - size)
        rows_by_room.setdefault(room - size, []).append(row)
    owners = np.empty(len(sizes), np.int64)
    owners[order] = chosen
    return owners


def _taking_turns(numbers: Numbers) -> Iterator[int]:
    for start in range(0, len(numbers), 4096):
        executor.checkpoint()
        yield from numbers[start : start + 4096].tolist()
