"""Threads that wait for stores and disks, which would idle the executor's."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")

_REQUESTS_AT_ONCE = 32
_DOWNLOADS_AT_ONCE = 128
"""Enough for 4,000 records a second from a store that takes 30 ms."""
_IDLE_SECONDS = 0.1


def in_background(purpose: str, work: Callable[[], T]) -> Future[T]:
    """Each purpose has its own threads, so that work for one may wait on work for another."""
    return _pool(purpose, os.getpid()).submit(work)


def run_all(purpose: str, calls: Iterable[Callable[[], T]]) -> list[T]:
    """The results of many calls, in order. An error cancels those that have not started."""
    return list(_pool(purpose, os.getpid()).map(lambda call: call(), calls))


def start_all(calls: Sequence[Callable[[], None]]) -> None:
    """Start calls that raise nothing, in order. They are too many to have a Future each."""
    _downloader(os.getpid()).add(calls)


class _Downloader:
    """A queue of calls, and threads that take from it for as long as more keep coming."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "shardserve-download")
        self._lock, self._running = threading.Lock(), 0

    def add(self, calls: Sequence[Callable[[], None]]) -> None:
        with self._lock:
            for call in calls:
                self._calls.put(call)
            for _ in range(min(len(calls), _DOWNLOADS_AT_ONCE - self._running)):
                self._pool.submit(self._serve)
                self._running += 1

    def _serve(self) -> None:
        while True:
            try:
                self._calls.get(timeout=_IDLE_SECONDS)()
            except Empty:
                with self._lock:
                    if self._calls.empty():
                        self._running -= 1
                        return


@cache
def _downloader(process: int) -> _Downloader:
    return _Downloader()


@cache
def _pool(purpose: str, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_REQUESTS_AT_ONCE, f"shardserve-{purpose}")
