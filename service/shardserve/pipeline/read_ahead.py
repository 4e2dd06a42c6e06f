"""Reading straight from a store: each step's records are downloaded, some steps before their turn.

A request fetches for its own steps and its own rank alone, so replicas and ranks share the work.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from shardserve.execution.executor import Cancelled, Task, executor
from shardserve.execution.memory import require_within_limit
from shardserve.storage.download import Download
from shardserve_client.core.schedule import Cursor, Step
from shardserve_client.errors import ShardserveError

_AHEAD_ROWS = 512
_AHEAD_BYTES = 32 << 20
"""A stream fetches so far beyond the runs that it is building, and at least one step."""
_FRESH_SECONDS = 1.0
"""An older failure may be over, so its download is tried again."""


class _Ahead(NamedTuple):
    """A download that began before its step's turn, and what holds its memory."""

    download: Download
    memory: Task[Any]


_begun: ContextVar[Mapping[Cursor, _Ahead] | None] = ContextVar("begun", default=None)


class ReadAhead:
    """The downloads of one stream. `following` gives its steps after some step, to its end."""

    def __init__(
        self,
        download_of: Callable[[Step], Download],
        following: Callable[[Step], Iterator[Step]],
        batch_size: int,
    ) -> None:
        self._download_of, self._following = download_of, following
        self._most_steps = -(-_AHEAD_ROWS // batch_size)
        self._begun: dict[Cursor, _Ahead] = {}
        self._reached: Cursor | None = None
        """The last step of any run that has started. Up to there, runs fetch for themselves."""
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def awaiting(self, steps: Sequence[Step]) -> Iterator[None]:
        """A context for building a run. It waits first, while unwinding the task loses nothing."""
        with self._lock:
            self._reached = max(self._reached or steps[-1].start, steps[-1].start)
        with contextlib.suppress(ShardserveError):  # A step meets its fault again, in its turn.
            if all(self._begin(step, is_ahead=False) for step in steps):
                self._begin_after(steps[-1])
        for step in steps:
            if ahead := self._begun.get(step.start):
                executor.wait_for(ahead.download.ended)
        token = _begun.set(self._begun)
        try:
            yield
        finally:
            _begun.reset(token)

    def release(self, steps: Sequence[Step]) -> int:
        """Free the downloads of steps that have been built, and say how many bytes they had."""
        with self._lock:
            ended = [self._begun.pop(step.start) for step in steps if step.start in self._begun]
        return sum(map(_release, ended))

    def clear(self) -> None:
        """Stop fetching, and free everything. The stream's tasks must have been released."""
        with self._lock:
            ended, self._reached = list(self._begun.values()), None
            self._begun.clear()
        for ahead in ended:
            _release(ahead)

    def _begin_after(self, last: Step) -> None:
        size, room = 0, min(_AHEAD_BYTES, executor.settings.stream_memory // 16)
        for _, step in zip(range(self._most_steps), self._following(last), strict=False):
            if size >= room or not (ahead := self._begin(step, is_ahead=True)):
                return
            size += ahead.download.size

    def _begin(self, step: Step, is_ahead: bool) -> _Ahead | None:
        """None if there is no memory for it, or if another run has taken it on."""

        def is_taken() -> bool:
            return is_ahead and self._reached is not None and step.start <= self._reached

        if is_taken():
            return None
        if ahead := self._begun.get(step.start):
            return ahead
        download = self._download_of(step)
        with self._lock:
            if executor.current and not executor.current.is_wanted:  # `clear` may have run.
                raise Cancelled
            if step.start in self._begun or is_taken():
                return self._begun.get(step.start)
            fits = download.size <= executor.settings.batch_memory
            if not (fits and (memory := executor.reserve_ahead(download.size))):
                return None
            ahead = self._begun[step.start] = _Ahead(download, memory)
        download.start()
        return ahead


@contextlib.contextmanager
def downloading(step: Step, rows: int, download_of: Callable[[Step], Download]) -> Iterator[None]:
    """A context for reading a step's records: from the download that was begun, or a new one."""
    ahead = (_begun.get() or {}).get(step.start)
    with contextlib.ExitStack() as stack:
        if ahead and not _has_failed_earlier(ahead.download):
            download = ahead.download
        else:
            executor.require_permit(Download)  # Or waiting would unwind the task, and lose it all.
            download = download_of(step)
            require_within_limit(download.size, rows)
            executor.reserve(download.size)
            stack.callback(download.cancel)
            download.start()
        executor.wait_for(download.ended)
        executor.checkpoint()
        if download.error:
            raise download.error
        with download.in_use():
            yield


def _has_failed_earlier(download: Download) -> bool:
    return download.error is not None and time.monotonic() - download.failed_at > _FRESH_SECONDS


def _release(ahead: _Ahead) -> int:
    ahead.download.cancel()
    executor.release(ahead.memory)
    return ahead.download.size
