"""Prefetching: batches built, and given to the caller's functions, ahead of need."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from time import perf_counter
from typing import Any, NamedTuple

from .core.batch import Batch
from .core.plan import ResumePoint
from .core.source import Frames
from .core.wire import Frame
from .errors import RequestError
from .stats import Meter

_OBJECT_BYTES = 40
_FEATURE_BYTES = 500


class Stage(NamedTuple):
    """One call of `Stream.map`."""

    function: Callable[[Any], Any]
    workers: int


class Prefetcher:
    """A thread and its queue, which holds `max_bytes` and the one batch that crosses that line."""

    def __init__(
        self,
        frames: Frames,
        build: Callable[[Frame], tuple[Batch, ResumePoint]],
        stages: Sequence[Stage],
        max_bytes: int,
        meter: Meter,
    ) -> None:
        self.pid = os.getpid()
        self._frames = frames
        self._meter = meter
        self._mapper = _Mapper(stages) if stages else None
        # What a function makes of a batch has no known size, so those are counted instead.
        self._room = self._mapper.depth if self._mapper else max_bytes
        self._ready: deque[tuple[Any, ResumePoint, int, int]] = deque()
        self._finished = self._closed = False
        self._error: BaseException | None = None
        self._asked_at = self._taken_at = self._mapping_seconds = 0.0
        self._changed = threading.Condition()
        self._thread = threading.Thread(
            target=self._run, args=(build,), name="shardserve-prefetch", daemon=True
        )
        self._thread.start()

    def wait(self, timeout: float) -> bool:
        """Whether `take` can now return at once."""
        self._asked_at = self._asked_at or perf_counter()
        with self._changed:
            if not self._changed.wait_for(lambda: bool(self._ready) or self._finished, timeout):
                return False
            if not (self._mapper and self._ready):
                return True
            future = self._ready[0][0]
        began = perf_counter()
        is_done = bool(futures.wait([future], timeout).done)
        self._mapping_seconds += perf_counter() - began
        return is_done

    def take(self) -> tuple[Batch, ResumePoint, int] | None:
        """The next batch, the point after it and its count of errors; or None at the end.

        An error comes after the batches before it.
        """
        self._asked_at = self._asked_at or perf_counter()
        with self._changed:
            while not self._ready:
                if self._error:
                    raise self._error
                if self._finished:
                    return None
                self._changed.wait()
            batch, point, errors, size = self._ready.popleft()
            self._room += size
            self._changed.notify_all()
        began = perf_counter()
        try:
            batch = batch.result() if self._mapper else batch
        except futures.CancelledError:
            if self._closed:
                return None
            raise
        now = perf_counter()
        if self._taken_at:  # The wait for the first batch says nothing of the pace.
            mapping = self._mapping_seconds + now - began if self._mapper else 0
            self._meter.add_turn(now - self._taken_at, now - self._asked_at, mapping)
        self._taken_at, self._asked_at, self._mapping_seconds = now, 0, 0
        return batch, point, errors

    def close(self) -> None:
        if self.pid != os.getpid():
            return  # A forked child shares the connection, which is its parent's to end.
        with self._changed:
            self._closed = self._finished = True
            self._ready.clear()
            self._changed.notify_all()
        self._frames.abort()
        if self._mapper:
            self._mapper.close()
        if self._thread is not threading.current_thread():
            self._thread.join(timeout=2)

    def _run(self, build: Callable[[Frame], tuple[Batch, ResumePoint]]) -> None:
        error, mapper = None, self._mapper
        try:
            began = perf_counter()
            for frame in self._frames:
                fetched = perf_counter()
                batch, point = build(frame)
                self._meter.add(frame, fetched - began, perf_counter() - fetched)
                errors, size = len(batch.errors), 1 if mapper else _size_of(batch, frame)
                item = mapper.submit(batch) if mapper else batch
                with self._changed:
                    if self._closed:
                        break
                    self._ready.append((item, point, errors, size))
                    self._room -= size
                    self._changed.notify_all()
                    while self._ready and self._room <= 0:
                        self._changed.wait()
                began = perf_counter()
        except BaseException as caught:
            error = caught
        with self._changed:
            self._error = None if self._closed else error
            self._finished = True
            self._changed.notify_all()
        if mapper:
            mapper.finish()


class _Mapper:
    """The threads of each stage. A stage with one thread sees the batches in order."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.depth = sum(stage.workers for stage in stages) + 1
        """How many batches it takes to keep every thread busy."""
        self._stages = [
            (function, futures.ThreadPoolExecutor(workers, "shardserve-map"))
            for function, workers in stages
        ]

    def submit(self, batch: Batch) -> futures.Future[Any]:
        future: futures.Future[Any] = futures.Future()
        future.set_result(batch)
        for function, pool in self._stages:
            future = pool.submit(_apply, function, future)
        return future

    def finish(self) -> None:
        """Wait for the calls that were submitted, and for the threads to end."""
        for _, pool in self._stages:
            pool.shutdown()

    def close(self) -> None:
        """Calls that have begun run to their end."""
        for _, pool in self._stages:
            pool.shutdown(wait=False, cancel_futures=True)


def _apply(function: Callable[[Any], Any], before: futures.Future[Any]) -> Any:
    given = before.result()
    try:
        result = function(given)
    except StopIteration as error:  # It would pass for the end of the stream.
        raise RuntimeError("The function given to map raised StopIteration.") from error
    if result is None:
        raise RequestError("The function given to map returned None; it must return the batch.")
    is_bare = isinstance(result, dict) and not getattr(result, "state", None)
    return given.with_features(result) if is_bare and isinstance(given, Batch) else result


def _size_of(batch: Batch, frame: Frame) -> int:
    """An estimate: arrays know their size, and objects hold about what the frame did."""
    size, has_objects = batch.indices.nbytes, False
    for value in (*batch.values(), *batch.segment_ids.values(), *batch.positions.values()):
        is_objects = value.dtype.kind == "O"
        size += _FEATURE_BYTES + value.nbytes * (1 + is_objects * _OBJECT_BYTES // 8)
        has_objects |= is_objects
    return size + frame.nbytes if has_objects else size
