"""Shared results: each is computed once, however many ask, and kept while there is room."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from .executor import Task, executor

_ENTRY_BYTES = 1 << 12
_LEAST_SHARE_BYTES = 32 << 20


class Sized(Protocol):
    """A result that knows its bytes."""

    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=Sized)


class _Flight(NamedTuple):
    """A computation under way. Its result is None if it was abandoned."""

    future: Future[Any]
    followers: list[Task[Any] | None]


class Memo(Generic[T]):
    """An LRU cache of `max_bytes`, divided among workers, which always keeps its newest result.

    The first to ask computes the result, and goes on for as long as anybody waits for it.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._done: OrderedDict[Hashable, T] = OrderedDict()
        self._bytes = 0
        self._forget_flights()
        os.register_at_fork(after_in_child=self._forget_flights)

    def _forget_flights(self) -> None:
        self._lock = threading.Lock()
        self._flights: dict[Hashable, _Flight] = {}

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        task = executor.current
        # A task that was restarted finds what it waited for, even if that is an error.
        future = task.awaited.get((self, key)) if task else None
        while not (future and future.done()) or (result := future.result()) is None:
            executor.checkpoint()
            with self._lock:
                if key in self._done:
                    self._done.move_to_end(key)
                    return self._done[key]
                if flight := self._flights.get(key):
                    flight.followers.append(task)
                else:
                    executor.require_permit(self)
                    own = self._flights[key] = _Flight(Future(), [])
            if not flight:
                return self._compute(key, compute, own)
            future = flight.future
            if task:
                task.awaited = {(self, key): future}
            executor.wait_for(future)
        shared: T = result
        return shared

    def _compute(self, key: Hashable, compute: Callable[[], T], flight: _Flight) -> T:
        followers = executor.current.followers if executor.current else []
        followers.append(flight.followers)
        result = error = None
        try:
            return (result := compute())
        except Exception as caught:
            error = caught
            raise
        finally:
            followers.pop()
            with self._lock:
                del self._flights[key]
                if result is not None:
                    self._keep(key, result)
            if error:
                flight.future.set_exception(error)
            else:
                flight.future.set_result(result)

    def _keep(self, key: Hashable, result: T) -> None:
        self._done[key] = result
        self._bytes += result.nbytes + _ENTRY_BYTES
        share = max(self._max_bytes // executor.settings.workers, _LEAST_SHARE_BYTES)
        while self._bytes > min(self._max_bytes, share) and len(self._done) > 1:
            self._bytes -= self._done.popitem(last=False)[1].nbytes + _ENTRY_BYTES
