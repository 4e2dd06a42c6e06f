"""Bucketing, which puts records of similar length into one step.

A window of the shuffled order is sorted by length and cut into steps, which are then shuffled.
So the order depends on the size of a step, and a state names the window that it has begun. A
stream that resumes with another step size finishes that window as it was cut, fills its last
step from the plain order, and cuts new windows from there: no record is repeated or missed.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from shardserve.execution.memo import Memo
from shardserve_client.core.schedule import Cursor, Step
from shardserve_client.core.windowing import window_around
from shardserve_client.errors import RequestError

from .lengths import Lengths
from .permutation import permute
from .shuffle import draw
from .views.selection import Numbers

WINDOW_STEPS = 64
MAX_WINDOW = 1 << 20

_orders: Memo[Numbers] = Memo(128 << 20)


class Window(NamedTuple):
    """Positions that are sorted together, and the size of the steps that they are cut into."""

    start: int
    stop: int
    stride: int


class Bucketer:
    """The bucketed order of one stream."""

    def __init__(self, lengths: Lengths, stride: int, start: Cursor, begun: str | None) -> None:
        self._lengths, self._stride, self._epoch = lengths, stride, start.epoch
        self._span = stride * max(1, min(WINDOW_STEPS, MAX_WINDOW // stride))
        self._begun = Window(*map(int, begun.split(":"))) if begun else None
        self._origin = start.position
        if window := self._begun:
            fits = window.start <= start.position < window.stop <= lengths.count
            if not fits or window.stop - window.start > 2 * max(MAX_WINDOW, window.stride):
                raise RequestError(
                    f"The window {begun} does not go with position {start.position}."
                )
            self._origin = window.stop + (start.position - window.stop) % stride

    def arrange(self, step: Step, cursors: Numbers) -> str | None:
        """Change the cursors to those that bucketing puts there. Names the window left open."""
        if not (window := self._window(step)):
            return None
        epoch = step.start.epoch
        order = _orders.get((self._lengths.key, epoch, window), partial(self._cut, epoch, window))
        rows = (cursors[:, 0] == epoch) & (cursors[:, 1] < window.stop)
        cursors[rows, 1] = order[cursors[rows, 1] - window.start]
        is_open = step.after.epoch == epoch and step.after.position < window.stop
        return ":".join(map(str, window)) if is_open else None

    def _window(self, step: Step) -> Window | None:
        epoch, position = step.start
        if epoch == self._epoch and self._begun and position < self._begun.stop:
            return self._begun
        # With last="wrap", a later epoch's first step begins a little way into it.
        origin = self._origin if epoch == self._epoch else position % self._stride
        return Window(
            *window_around(position, origin, self._lengths.count, self._span), self._stride
        )

    def _cut(self, epoch: int, window: Window) -> Numbers:
        start, stop, stride = window
        (lengths,) = self._lengths.read(epoch, start, stop)
        ranked = np.argsort(lengths, kind="stable")
        steps, odd = divmod(stop - start, stride)
        seed, purpose = self._lengths.shuffle.seed, f"{epoch} buckets {start}"
        # The epoch's tail comes from anywhere, or last="drop" would always drop the longest.
        at = draw(seed, purpose) % (steps + 1) * stride
        tail = np.sort(ranked[at : at + odd])
        whole = np.delete(ranked, slice(at, at + odd)).reshape(steps, stride)
        whole.sort(axis=1)  # Back in shuffled order, so that no rank always gets the longer half.
        return start + np.append(whole[permute(np.arange(steps), steps, seed, purpose)], tail)
