"""A stream's batches, built ahead on the executor and handed over in order.

Each trip to a thread and to a socket has a fixed cost, so small batches are built in runs.
"""

import contextlib
import math
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

from shardserve.execution.executor import Task, executor
from shardserve_client.core.schedule import Cursor, Step

from .job import Job

T = TypeVar("T")

_RUN_BYTES = 16 << 20
_AHEAD_BYTES = 80 << 20
"""In all the runs of one stream, which has more of them when there are more threads."""
_RUN_SECONDS = 0.04
_MAX_RUN_STEPS = 1024

Encode = Callable[[Sequence[Step], Cursor], tuple[list[T], int, int]]
"""Builds the first steps, given where the one before them ended: their pieces, count and bytes."""


@dataclass
class Run(Generic[T]):
    """Consecutive batches, encoded; up to the first that failed, if one did."""

    end: Cursor
    queued_seconds: float
    pieces: list[T] = field(default_factory=list)
    steps: int = 0
    size: int = 0
    downloaded: int = 0
    seconds: float = 0
    error: Exception | None = None


@dataclass
class _Slot(Generic[T]):
    """The steps of a run, and its task while it has one."""

    steps: list[Step]
    previous: Cursor
    size: int
    """A guess at its bytes. Building stops early if they turn out to be far more."""
    task: Task[Run[T]] | None = None
    is_begun: bool = False


class Runs(Generic[T]):
    """A job's runs. Wait on each future that `pending` gives, then use `first`, then `advance`.

    No run is begun that would start past `max_bytes`, so a stream that ends there wastes no work.
    """

    def __init__(
        self,
        job: Job,
        encode: Encode[T],
        on_built: Callable[[Run[T]], None] = lambda run: None,
        max_bytes: float = math.inf,
    ) -> None:
        self._bytes_left = max_bytes
        self._job, self._encode, self._on_built = job, encode, on_built
        self._slots: deque[_Slot[T]] = deque()
        self._length, self._size = 1, 0  # Of the next run: its steps, and a guess at its bytes.
        self._aim = _RUN_BYTES
        self._last: Step | None = None
        self._left = job.plan.steps
        self._read_ahead = job.read_ahead()
        self._planning: Task[list[Step]] | None = None

    @property
    def is_cut_short(self) -> bool:
        """Whether there are more steps, but `max_bytes` has been reached."""
        return self._bytes_left <= 0 and bool(self._slots) and not self._slots[0].is_begun

    def pending(self) -> Future[Any] | None:
        """Start what there is room for. None once the first run is built, or there is no more."""
        self._plan_ahead()
        if not self._slots:
            return self._planning.future if self._planning else None
        if self.is_cut_short:
            return None
        first, *later = self._slots
        if first.task:
            executor.need(first.task)
        else:
            first.task = executor.submit(self._work(first), first.size)
        first.is_begun, bytes_left = True, self._bytes_left - first.size
        for slot in later:
            if not slot.task and bytes_left > 0:
                slot.task = executor.submit_ahead(self._work(slot), slot.size)
            if not slot.task:
                break
            slot.is_begun, bytes_left = True, bytes_left - slot.size
        return None if first.task.future.done() else first.task.future

    def first(self) -> Run[T] | None:
        """The next run, which holds its memory until `advance` or `give_back`."""
        if not self._slots or self.is_cut_short:
            return None
        slot = self._slots[0]
        assert slot.task
        run = slot.task.future.result()
        slot.size = run.size
        if (rest := slot.steps[run.steps :]) and run.steps:
            self._slots.insert(1, _Slot(rest, run.end, min(run.size, self._aim)))
            del slot.steps[run.steps :]
        return run

    def advance(self, run_bytes: int = _RUN_BYTES) -> None:
        """Be done with the first run, and aim the coming ones at `run_bytes` or less."""
        self._bytes_left -= self._slots[0].size
        if not (task := self._slots.popleft().task):  # It was given back with its last bytes.
            return
        run = task.future.result()
        self._aim = min(run_bytes, _RUN_BYTES, _AHEAD_BYTES // _depth())
        fullness = max(max(run.size, run.downloaded) / self._aim, run.seconds / _RUN_SECONDS, 0.25)
        self._length = max(1, min(round(run.steps / fullness), _MAX_RUN_STEPS))
        self._size = max(1, run.size * self._length // run.steps)
        _release(task)

    def give_back(self) -> None:
        """Free all that is built. Asked for again, the same runs are built anew."""
        for slot in reversed(self._slots):
            if slot.task:
                _release(slot.task)
                slot.task = None
        if self._read_ahead:
            self._read_ahead.clear()

    def close(self) -> None:
        self.give_back()
        self._slots.clear()
        self._left = 0
        if self._planning:
            executor.release(self._planning)

    def _plan_ahead(self) -> None:
        depth = _depth() if self._size else 1
        while len(self._slots) < depth and self._left != 0:
            count = min(self._length, self._left or self._length)
            plan = partial(_steps, self._job, self._last, count)
            if self._job.plan.pack:  # Packing reads records.
                self._planning = task = self._planning or executor.submit(plan)
                if not task.future.done() or (task.future.exception() and self._slots):
                    return
                steps, self._planning = task.future.result(), None
            else:
                steps = plan()
            if not steps:
                self._left = 0
                return
            previous = self._last.after if self._last else self._job.start
            self._slots.append(_Slot(steps, previous, self._size))
            self._last, self._left = steps[-1], self._left and self._left - len(steps)

    def _work(self, slot: _Slot[T]) -> Callable[[], Run[T]]:
        return partial(self._build, slot, time.perf_counter())

    def _build(self, slot: _Slot[T], submitted: float) -> Run[T]:
        began = time.perf_counter()
        run = Run[T](slot.previous, began - submitted)
        ahead = self._read_ahead
        try:
            with ahead.awaiting(slot.steps) if ahead else contextlib.nullcontext():
                self._fill(run, slot)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            run.error = error
        run.downloaded = ahead.release(slot.steps[: run.steps]) if ahead else 0
        run.seconds = time.perf_counter() - began
        self._on_built(run)
        return run

    def _fill(self, run: Run[T], slot: _Slot[T]) -> None:
        while run.steps < len(slot.steps):
            pieces, count, size = self._encode(slot.steps[run.steps :], run.end)
            run.pieces += pieces
            run.steps, run.size = run.steps + count, run.size + size
            run.end = slot.steps[run.steps - 1].after
            executor.hold(run.size)
            if run.size > 2 * slot.size:
                break
            executor.checkpoint()


def _depth() -> int:
    """Enough runs to keep every thread busy through the pauses of a socket."""
    return executor.settings.threads + 3


def _steps(job: Job, after: Step | None, count: int) -> list[Step]:
    return list(islice(job.steps(after), count))


def _release(task: Task[Run[Any]]) -> None:
    executor.release(task)
    if task.future.done() and not task.future.exception():
        task.future.result().pieces.clear()  # The run may live on in a traceback.
