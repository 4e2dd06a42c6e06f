"""Batches made ahead of need on a thread, up to a number of bytes."""

import os
import threading
from collections import deque
from collections.abc import Callable

from .batch import Batch
from .columns import reuse_freed_memory
from .source import Frames
from .wire import Frame

_OBJECT_BYTES = 40
_FEATURE_BYTES = 500


class Prefetcher:
    """Holds at most `max_bytes`, and the one batch that crosses that line."""

    def __init__(self, frames: Frames, build: Callable[[Frame], Batch], max_bytes: int) -> None:
        reuse_freed_memory()
        self.pid = os.getpid()
        self._frames = frames
        self._max_bytes = max_bytes
        self._ready: deque[tuple[Batch, int]] = deque()
        self._bytes = 0
        self._finished = self._closed = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(
            target=self._run, args=(build,), name="shardserve-prefetch", daemon=True
        )
        self._thread.start()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether `take` can now return at once."""
        with self._changed:
            return self._changed.wait_for(lambda: bool(self._ready) or self._finished, timeout)

    def take(self) -> Batch | None:
        """The next batch, or None at the end. An error comes after the batches before it."""
        with self._changed:
            while not self._ready:
                if self._error:
                    raise self._error
                if self._finished:
                    return None
                self._changed.wait()
            batch, size = self._ready.popleft()
            self._bytes -= size
            self._changed.notify_all()
            return batch

    def close(self) -> None:
        if self.pid != os.getpid():
            return  # A forked child shares the connection, which is its parent's to end.
        with self._changed:
            self._closed = self._finished = True
            self._ready.clear()
            self._changed.notify_all()
        self._frames.abort()
        if self._thread is not threading.current_thread():
            self._thread.join(timeout=2)

    def _run(self, build: Callable[[Frame], Batch]) -> None:
        error = None
        try:
            for frame in self._frames:
                batch = build(frame)
                size = _size_of(batch, frame)
                with self._changed:
                    if self._closed:
                        break
                    self._ready.append((batch, size))
                    self._bytes += size
                    self._changed.notify_all()
                    while self._ready and self._bytes >= self._max_bytes:
                        self._changed.wait()
        except BaseException as caught:
            error = caught
        with self._changed:
            self._error = None if self._closed else error
            self._finished = True
            self._changed.notify_all()


def _size_of(batch: Batch, frame: Frame) -> int:
    """An estimate: arrays know their size, and objects hold about what the frame did."""
    size, has_objects = batch.indices.nbytes, False
    for value in batch.values():
        is_objects = value.dtype.kind == "O"
        size += _FEATURE_BYTES + value.nbytes * (1 + is_objects * _OBJECT_BYTES // 8)
        has_objects |= is_objects
    return size + frame.nbytes if has_objects else size
