"""Downloads: the parts of objects that one batch needs, fetched together into memory.

They pass by the block cache, so they cost no write and evict nothing. Readers look in the
download of their context first, and check its bytes against the index as they would any others.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

from .threads import start_all

Extent = tuple[str, int, int]
"""The `name` of a shard's data, and where something starts and stops in it."""

_current: ContextVar["Download | None"] = ContextVar("download", default=None)


class RangeRequest(NamedTuple):
    """One request to a store, and the extents that lie in its response."""

    read: Callable[[int, int, threading.Event], bytes]
    """Is given the start, the stop, and an event that ends its retries."""
    start: int
    stop: int
    extents: list[Extent]


class Download:
    """Some requests, which are made many at a time. The first to fail cancels the rest."""

    def __init__(self, requests: Sequence[RangeRequest]) -> None:
        self.size = sum(request.stop - request.start for request in requests)
        self.parts: dict[Extent, memoryview] = {}
        self.ended: Future[None] = Future()
        self.error: Exception | None = None
        self.failed_at = 0.0
        self._requests, self._left = requests, len(requests)
        self._cancelled, self._lock = threading.Event(), threading.Lock()

    def start(self) -> None:
        start_all([partial(self._fetch, request) for request in self._requests])
        if not self._requests:
            self._end()

    def cancel(self) -> None:
        """Make no more requests, and free what has come."""
        self._end()
        self.parts = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """A context in which `downloaded` gives its parts."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def _fetch(self, request: RangeRequest) -> None:
        if self._cancelled.is_set():
            return
        read, first, last, extents = request
        parts = self.parts
        try:
            data = memoryview(read(first, last, self._cancelled))
        except Exception as error:
            self._end(error)
            return
        for extent in extents:
            parts[extent] = data[extent[1] - first : extent[2] - first]
        with self._lock:
            self._left = left = self._left - 1
        if not left:
            self._end()

    def _end(self, error: Exception | None = None) -> None:
        with self._lock:
            if self._cancelled.is_set():
                return
            self.error, self.failed_at = error, time.monotonic()
            self._cancelled.set()
        self.ended.set_result(None)


def downloaded() -> Mapping[Extent, memoryview]:
    """What has been fetched into memory for the batch that is being read."""
    return download.parts if (download := _current.get()) else {}
