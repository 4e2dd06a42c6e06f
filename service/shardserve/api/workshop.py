"""The threads and the memory that all streams share, handed out in the order of asking.

A stream may always ask for the batches that it needs next. It may ask for more only while nobody
is kept waiting, so busy streams take equal turns, and a new one waits for one turn of each.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from shardserve.settings import Settings
from shardserve_client.columns import reuse_freed_memory
from shardserve_client.errors import ShardserveError, UnavailableError
from shardserve_client.schedule import Cursor
from shardserve_client.wire import Piece

from . import allocator, metrics

# Each trip to a thread and to the socket has a fixed cost, so small batches share one.
_RUN_BYTES = 2 << 20
_PATIENCE_WHEN_FULL = 2.0
_PATIENCE_WHEN_IN_THE_WAY = 0.5
_OVERDRAFT_SECONDS = 1.0
_TRIM_SECONDS = 5.0


@dataclass
class Run:
    """Consecutive batches, encoded; up to the first that failed, if one did."""

    end: Cursor
    pieces: list[Piece] = field(default_factory=list)
    steps: int = 0
    size: int = 0
    seconds: float = 0
    error: ShardserveError | None = None


@dataclass(eq=False)
class Task:
    work: Callable[[], Run]
    size: int
    """The bytes that it holds: a guess, until it is built."""
    result: asyncio.Future[Run] = field(default_factory=asyncio.Future)
    pieces: list[Piece] = field(default_factory=list)
    is_built: bool = False
    is_released: bool = False


class Workshop:
    """For the event loop's thread only."""

    def __init__(self, settings: Settings) -> None:
        reuse_freed_memory()
        allocator.limit_arenas(settings.threads + 1)
        self.pool = ThreadPoolExecutor(settings.threads, "shardserve-build")
        self._busy_tasks = settings.threads + 1
        """The fewest with which every thread can work while one is being sent."""
        self.depth = self._busy_tasks + 2
        """The tasks that one stream may have. The spare ones ride out the pauses of a socket."""
        self._open_streams = 0
        self.is_closing = False
        self._settings = settings
        self._budget = int(settings.stream_memory)
        self._waiting: deque[Task] = deque()
        self._building = self._holding = self._held_bytes = 0
        self._trimming: asyncio.TimerHandle | None = None
        self._overdraft: asyncio.TimerHandle | None = None

    def require_room(self) -> None:
        if self._open_streams >= self._settings.max_streams:
            raise UnavailableError(
                f"The server has its limit of {self._open_streams:,} streams open.",
                "too_many_streams",
            )

    @contextlib.contextmanager
    def admitting(self) -> Iterator[None]:
        """Around the whole of a stream."""
        self.require_room()
        self._open_streams += 1
        metrics.open_streams.inc()
        try:
            yield
        finally:
            self._open_streams -= 1
            metrics.open_streams.dec()
            if not self._trimming:
                self._trimming = asyncio.get_running_loop().call_later(_TRIM_SECONDS, self._trim)

    def run_bytes(self) -> int:
        """The size to aim for: less when the streams could not all hold that much."""
        return max(1, min(_RUN_BYTES, self._budget // (2 * max(self._open_streams, 1))))

    def can_spare(self, size: int) -> bool:
        """Whether to build ahead. Half the memory is kept for batches that are needed now."""
        return self._building < self._slots and self._held_bytes + size <= self._budget // 2

    def patience(self) -> float:
        """How long a reader may pause. Paused readers give up their memory when it runs out."""
        seconds = self._settings.stall_seconds
        if self._held_bytes < self._budget:
            return seconds
        is_in_the_way = self._waiting and not self._has_memory
        return min(seconds, _PATIENCE_WHEN_IN_THE_WAY if is_in_the_way else _PATIENCE_WHEN_FULL)

    def submit(self, work: Callable[[], Run], size: int) -> Task:
        """Every task must be released."""
        self._waiting.append(task := Task(work, size))
        self._start_waiting()
        return task

    def release(self, task: Task) -> None:
        task.is_released = True
        if task.is_built:
            self._free(task)
            self._start_waiting()
        elif task in self._waiting:
            self._waiting.remove(task)

    @property
    def _slots(self) -> int:
        """More than the threads, so that they have work while the event loop is busy."""
        return 2 * self._busy_tasks

    @property
    def _has_memory(self) -> bool:
        # A few may always build, or one slow reader of huge batches would hold up all the rest.
        return self._held_bytes < self._budget or self._holding < self._busy_tasks

    def _start_waiting(self) -> None:
        while self._waiting and self._building < self._slots:
            if not (task := self._waiting[0] if self._has_memory else self._first_modest()):
                loop = asyncio.get_running_loop()
                self._overdraft = self._overdraft or loop.call_later(
                    _OVERDRAFT_SECONDS, self._overdraw
                )
                return
            self._start(task)

    def _first_modest(self) -> Task | None:
        """A stream that keeps to its share need not wait for those that do not."""
        share = 2 * self.run_bytes()
        return next((task for task in self._waiting if 0 < task.size <= share), None)

    def _overdraw(self) -> None:
        """Readers that are slow, but never pause, could otherwise keep the rest out for good."""
        self._overdraft = None
        if self._waiting and not self._has_memory and not self.is_closing:
            self._start(self._waiting[0])
        self._start_waiting()

    def _start(self, task: Task) -> None:
        self._waiting.remove(task)
        work = asyncio.get_running_loop().run_in_executor(self.pool, self._build, task)
        work.add_done_callback(partial(self._finish, task))
        self._building += 1
        self._holding += 1
        self._held_bytes += task.size

    @staticmethod
    def _build(task: Task) -> Run | None:
        return None if task.is_released else task.work()

    def _finish(self, task: Task, work: asyncio.Future[Run | None]) -> None:
        self._building -= 1
        task.is_built = True
        if task.is_released:
            self._free(task)
        elif task.result.cancelled() or work.cancelled():
            task.result.cancel()
        elif error := work.exception():
            task.result.set_exception(error)
        elif run := work.result():
            self._held_bytes += run.size - task.size
            task.size, task.pieces = run.size, run.pieces
            task.result.set_result(run)
        self._start_waiting()

    def _free(self, task: Task) -> None:
        self._holding -= 1
        self._held_bytes -= task.size
        task.pieces.clear()  # The run may live on in a traceback, until a collection.

    def _trim(self) -> None:
        self._trimming = None
        with contextlib.suppress(RuntimeError):  # The pool has been shut down.
            self.pool.submit(allocator.trim)
