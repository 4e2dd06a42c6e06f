"""Results that are computed once, however many threads ask, and kept while there is room."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent import futures
from typing import Generic, Protocol, TypeVar

from shardserve_client.errors import UnavailableError

_ENTRY_BYTES = 1 << 12


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=Sized)


class Memo(Generic[T]):
    """Forgets the least recently used results beyond `max_bytes`, but never the newest."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._done: OrderedDict[Hashable, T] = OrderedDict()
        self._bytes = 0
        self._forget_work()
        os.register_at_fork(after_in_child=self._forget_work)

    def _forget_work(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[Hashable, futures.Future[T]] = {}

    def get(self, key: Hashable, compute: Callable[[], T], wait: float | None = None) -> T:
        """After `wait` seconds this raises UnavailableError, and the work goes on."""
        with self._lock:
            if key in self._done:
                self._done.move_to_end(key)
                return self._done[key]
            is_new = key not in self._running
            future = self._running.setdefault(key, futures.Future())
        if is_new and wait is None:
            self._run(key, compute, future)
        elif is_new:
            arguments = (key, compute, future)
            threading.Thread(None, self._run, "shardserve-view", arguments, daemon=True).start()
        if not futures.wait([future], wait).done:
            raise UnavailableError("The answer is still being computed; ask again.", "computing")
        with self._lock:  # A failure stays until now, so that someone hears of it.
            if self._running.get(key) is future:
                del self._running[key]
        return future.result()

    def _run(self, key: Hashable, compute: Callable[[], T], future: futures.Future[T]) -> None:
        try:
            result = compute()
        except BaseException as error:
            future.set_exception(error)
            return
        with self._lock:
            del self._running[key]
            self._done[key] = result
            self._bytes += result.nbytes + _ENTRY_BYTES
            while self._bytes > self._max_bytes and len(self._done) > 1:
                self._bytes -= self._done.popitem(last=False)[1].nbytes + _ENTRY_BYTES
        future.set_result(result)
