"""The executor: one for a process, which runs all work for HTTP and `shardserve.open` alike.

Threads. `threads` tasks run at once, first come, first served. Long work calls `checkpoint`,
where it stops if nobody waits for it, and goes to the back of the queue if its time slice is over.

Memory. A task holds the bytes that it has reserved until it is released. Together they fit the
budget, but for one task, so that a batch of any size gets its turn.

Waiting. Work is a pure function, so a task that must wait is unwound, which frees its thread, and
is later run again from the start. Only a task with a permit keeps its thread while it waits.
"""

import atexit
import os
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

from shardserve.settings import Settings

T = TypeVar("T")

_SLICE_SECONDS = 0.05
_LONG_SECONDS = 0.5
_MAX_PAUSED, _MAX_PAUSED_LONG = 16, 256
"""Tasks without a permit that may keep a thread between slices; and once a slice has run long."""
_MIN_PERMITS = 8
_SMALL_BYTES = 256 << 10
"""A task this small does not wait for memory, which large batches may hold for a long time."""


class Cancelled(BaseException):
    """Raised in a task that nobody waits for."""


class _Restart(BaseException):
    """Unwinds a task that must wait. `enqueue` says what for, under the executor's lock."""

    def __init__(self, enqueue: Callable[[], None]) -> None:
        self.enqueue = enqueue


class _Trial(NamedTuple):
    """A permit for one time slice, so that short work need not queue behind long work."""

    kind: Hashable


class Task(Generic[T]):
    """A call on the executor. Whoever submits it must release it."""

    def __init__(self, work: Callable[[], T], is_needed: bool, parent: "Task[Any] | None") -> None:
        self.work = work
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()  # Only `release` cancels.
        self.is_needed = is_needed
        """False for work done ahead, which gets only idle threads and half of the memory."""
        self.root: Task[Any] = parent.root if parent else self
        """The task that this one is a part of."""
        self.is_part = False
        """If so, and it is its own root, its caller is not a task, and it holds no memory."""
        self.is_released = False
        self.followers: list[list[Task[Any] | None]] = []
        """For each shared result that it is computing, those who wait for it."""
        self.awaited: dict[Hashable, Future[Any]] = {}
        """The shared result that it last waited for."""
        self.used = 0
        """The bytes that it needs, as far as it has come."""
        self._reserved = 0
        self._queue: dict[Task[Any], None] | None = None
        self._inbox: SimpleQueue[Task[Any]] | None = None  # That of its thread, once started.
        self._permit: Hashable = None
        self._slice_end = 0.0
        self._has_had_trial = False

    @property
    def is_wanted(self) -> bool:
        if self.root is not self:
            return not self.is_released and self.root.is_wanted
        return not self.is_released or any(
            task is None or task.is_wanted for tasks in self.followers for task in tasks
        )


_Queue = dict[Task[Any], None]


class _Thread(threading.local):
    """The state of each thread."""

    task: Task[Any] | None = None


_this_thread = _Thread()


class Executor:
    """Threads and a byte budget, shared among tasks."""

    def __init__(self) -> None:
        self._settings: Settings | None = None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._finish)

    def _reset(self) -> None:
        _this_thread.task = None
        self._lock = threading.Lock()
        self._needed: _Queue = {}
        self._ahead: _Queue = {}
        self._short_of_memory: _Queue = {}
        self._short_of_permit: defaultdict[Hashable, _Queue] = defaultdict(dict)
        self._suspended: _Queue = {}
        self._permits: Counter[Hashable] = Counter()
        self._idle: list[SimpleQueue[Task[Any]]] = []
        self._started: _Queue = {}
        self._running = self._reserved = 0
        self._over_budget: Task[Any] | None = None

    def configure(self, settings: Settings) -> None:
        # Only the fields: the original also keeps its converted copies from eviction.
        self._settings = Settings.model_construct(**dict(settings))

    @property
    def settings(self) -> Settings:
        """Those last configured, or else the SHARDSERVE_* variables."""
        self._settings = self._settings or Settings()
        return self._settings

    @property
    def idle_threads(self) -> int:
        return max(0, self.settings.threads - self._running)

    @property
    def is_busy(self) -> bool:
        """Whether a task that is needed now waits for a thread."""
        return bool(self._needed)

    @property
    def is_short_of_memory(self) -> bool:
        """Whether a task that is needed now waits for memory."""
        return bool(self._short_of_memory)

    # For those who submit work.

    def submit(self, work: Callable[[], T], size: int = 0) -> Task[T]:
        """Run work that somebody waits for. `size` is a guess at its bytes."""
        task = Task(work, True, None)
        with self._lock:
            task.used = size
            self._admit(task)
            self._dispatch()
        return task

    def submit_ahead(self, work: Callable[[], T], size: int) -> Task[T] | None:
        """Run work that will be needed soon; or None if there is no room to."""
        task = Task(work, False, None)
        with self._lock:
            if len(self._ahead) > self.settings.threads + 1 or not self._charge(task, size):
                return None
            self._move(task, self._ahead)
            self._dispatch()
        return task

    def reserve_ahead(self, size: int) -> Task[None] | None:
        """Hold bytes that will be needed soon, until `release`; or None if there is no room to."""
        holder: Task[None] = Task(lambda: None, False, None)
        with self._lock:
            return holder if self._charge(holder, size) else None

    def submit_part(self, work: Callable[[], T]) -> Task[T]:
        """Offer a part of the current task to idle threads. Set `is_released` to withdraw it."""
        task = Task(work, False, _this_thread.task)
        task.is_part = True
        with self._lock:
            self._move(task, self._ahead)
            self._dispatch()
        return task

    def take_back(self, part: Task[Any]) -> bool:
        """Whether no thread had started the part, which none now will."""
        with self._lock:
            if is_queued := part._queue is self._ahead and not part._inbox:
                self._move(part, None)
            return is_queued

    def need(self, task: Task[Any]) -> None:
        """Say that somebody now waits for work that was submitted ahead."""
        with self._lock:
            task.is_needed = True
            if task._queue is self._ahead:
                self._move(task, self._needed)
            elif task._queue is self._suspended and not task._inbox:
                self._admit(task)
            self._dispatch()

    def release(self, task: Task[Any]) -> None:
        """Free the task's memory, or cancel it if it has not finished."""
        with self._lock:
            task.is_released = True
            if not task._inbox:
                self._move(task, None)
                self._free(task)
            elif task._queue is not None:  # It must run, to unwind.
                self._move(task, self._needed)
            self._dispatch()

    def run(self, work: Callable[[], T]) -> T:
        """Submit and wait, from a thread that is not the executor's."""
        task = self.submit(work)
        try:
            return task.future.result()
        finally:
            self.release(task)

    # For the work itself. Outside a task, these do nothing but wait.

    @property
    def current(self) -> Task[Any] | None:
        return _this_thread.task

    def checkpoint(self) -> None:
        """Stop if nobody waits, and let others have a turn. Hold no lock when calling this."""
        if not (task := _this_thread.task):
            return
        if not task.is_part and (overrun := time.monotonic() - task._slice_end) > 0:
            if isinstance(trial := task._permit, _Trial):
                with self._lock:
                    task._has_had_trial = True
                    self._return_permit(task)
                    self._dispatch()
                self.require_permit(trial.kind)
            paused = len(self._started) - self._running - self._permits.total()
            most = _MAX_PAUSED_LONG if overrun > _LONG_SECONDS else _MAX_PAUSED
            if self._needed and (task._permit is not None or paused < most):
                self._pause(task, lambda: self._move(task, self._needed))
        if not task.is_wanted:
            raise Cancelled

    def reserve(self, size: int) -> None:
        """Add to the current task's bytes before allocating them, waiting for room if need be.

        A negative size gives bytes back.
        """
        if not (current := _this_thread.task) or (task := current.root).is_part:
            return
        with self._lock:
            if not task._inbox:  # This is a part of a task that has ended.
                raise Cancelled
            task.used += size
            if size < 0 and task is self._over_budget:
                self._charge(task, task.used)
                self._admit_waiting()
                self._dispatch()
            if task.used <= task._reserved or self._charge(task, task.used):
                return
            task.used = max(task.used, 2 * task._reserved)  # So that restarts are few.
        raise _Restart(lambda: self._admit(task))

    def hold(self, size: int) -> None:
        """Say that, of all that the current task has reserved, it still uses so many bytes."""
        if task := _this_thread.task:
            task.used = size

    def require_permit(self, kind: Hashable) -> None:
        """Make the current task one of the few of its kind that may be long.

        A thread is kept for each, so the others of that kind wait, without one, in a queue.
        """
        task = _this_thread.task
        if not task or task.is_part or task._permit is not None:
            return
        kinds = [kind] if task._has_had_trial else [kind, _Trial(kind)]
        with self._lock:
            if any(self._grant(task, one) for one in kinds):
                return

        def enqueue() -> None:
            if any(self._grant(task, one) for one in kinds):
                self._admit(task)
            else:
                self._move(task, self._short_of_permit[kinds[-1]])

        raise _Restart(enqueue)

    def wait_for(self, future: Future[Any]) -> None:
        """Return once the future is done, leaving the thread's turn to others meanwhile."""
        if not (task := _this_thread.task) or task.is_part:
            future.exception()
            return

        def resume(_: object) -> None:
            with self._lock:
                if task._queue is self._suspended:
                    enqueue()
                    self._dispatch()

        def enqueue() -> None:
            if not future.done() and task.is_wanted:
                self._move(task, self._suspended)
            elif task._inbox:
                self._move(task, self._needed)
            else:
                self._admit(task)

        future.add_done_callback(resume)
        while not future.done():
            if task._permit is None:
                raise _Restart(enqueue)
            self._pause(task, enqueue)
            self.checkpoint()

    # The threads.

    def _pause(self, task: Task[Any], enqueue: Callable[[], None]) -> None:
        assert task._inbox
        with self._lock:
            self._running -= 1
            enqueue()
            self._dispatch()
        task._inbox.get()

    def _serve(self, inbox: SimpleQueue[Task[Any]]) -> None:
        while self._run(inbox.get(), inbox):
            pass

    def _run(self, task: Task[Any], inbox: SimpleQueue[Task[Any]]) -> bool:
        """Run one task, and say whether the thread should stay for another."""
        result, error, _this_thread.task = None, None, task
        try:
            self.checkpoint()
            result = task.work()
        except BaseException as caught:
            error = caught
        _this_thread.task = None
        if error:  # Its frames would keep what they had allocated.
            traceback.clear_frames(error.__traceback__)
        is_restart = isinstance(error, _Restart) and not task.is_part
        with self._lock:
            self._running, task._inbox = self._running - 1, None
            del self._started[task]
            if task.is_released or error:
                self._free(task)
            else:
                self._return_permit(task)
                self._charge(task, task.used, is_allocated=True)
                self._admit_waiting()
            if is_restart and not task.is_released:
                assert isinstance(error, _Restart)
                error.enqueue()
            if stays := len(self._idle) + self._running < self.settings.threads:
                self._idle.append(inbox)
            self._dispatch()
        if error is None:
            task.future.set_result(result)
        elif not (is_restart or (task.is_released and not task.is_part)):
            task.future.set_exception(error)
        return stays

    def _finish(self) -> None:
        """At exit, since a thread that is in C when the interpreter ends may crash it."""
        deadline = time.monotonic() + 2
        while self._started and time.monotonic() < deadline:
            for task in list(self._started):
                self.release(task)
            time.sleep(0.005)

    # The rest is called with the lock held.

    def _move(self, task: Task[Any], queue: _Queue | None) -> None:
        if task._queue is not None:
            task._queue.pop(task, None)
        task._queue = queue
        if queue is not None:
            queue[task] = None

    def _dispatch(self) -> None:
        while self._running < self.settings.threads and (queue := self._needed or self._ahead):
            self._move(task := next(iter(queue)), None)
            if not task._inbox:
                task.used, self._started[task] = 0, None
                task._inbox = self._idle.pop() if self._idle else self._new_thread()
            self._running += 1
            task._slice_end = time.monotonic() + _SLICE_SECONDS
            task._inbox.put(task)

    def _new_thread(self) -> SimpleQueue[Task[Any]]:
        inbox: SimpleQueue[Task[Any]] = SimpleQueue()
        threading.Thread(None, self._serve, "shardserve-work", (inbox,), daemon=True).start()
        return inbox

    def _admit(self, task: Task[Any]) -> None:
        """Queue a task for a thread once it has its memory."""
        if self._charge(task, task.used):
            self._move(task, self._needed if task.is_needed else self._ahead)
        elif task._queue is not self._short_of_memory:
            self._move(task, self._short_of_memory if task.is_needed else self._suspended)

    def _admit_waiting(self) -> None:
        for task in list(self._short_of_memory):
            self._admit(task)

    def _charge(self, task: Task[Any], size: int, is_allocated: bool = False) -> bool:
        """Set the task's reservation, if there is room."""
        is_over, budget = task is self._over_budget, self.settings.stream_memory
        small = min(_SMALL_BYTES, budget // 64)
        total = self._reserved - (0 if is_over else task._reserved) + size
        if total <= budget // (1 if task.is_needed else 2) or not size:
            self._reserved, self._over_budget = total, None if is_over else self._over_budget
        elif is_over:
            pass
        elif is_allocated or size <= task._reserved or (task.is_needed and size <= small):
            self._reserved = total
        elif task.is_needed and not self._over_budget:
            self._reserved, self._over_budget = total - size, task
        else:
            return False
        task._reserved = size
        return True

    def _free(self, task: Task[Any]) -> None:
        self._charge(task, 0)
        self._admit_waiting()
        self._return_permit(task)

    def _grant(self, task: Task[Any], kind: Hashable) -> bool:
        most = 1 if isinstance(kind, _Trial) else max(_MIN_PERMITS, self.settings.threads)
        if has_room := self._permits[kind] < most:
            self._permits[kind] += 1
            task._permit = kind
        return has_room

    def _return_permit(self, task: Task[Any]) -> None:
        if (kind := task._permit) is None:
            return
        task._permit = None
        self._permits[kind] -= 1
        queue = self._short_of_permit[kind] or self._short_of_permit.get(_Trial(kind), {})
        if (waiter := next(iter(queue), None)) and self._grant(waiter, kind):
            self._admit(waiter)


executor = Executor()
