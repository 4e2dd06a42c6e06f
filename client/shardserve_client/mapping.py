"""The caller's own functions, run on batches ahead of need."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from .core.batch import Batch
from .errors import RequestError


class Stage(NamedTuple):
    function: Callable[[Any], Any]
    workers: int


class Mapper:
    """Each stage has its own threads, and with one of them sees the batches in order."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.depth = sum(stage.workers for stage in stages) + 1
        """How many batches it takes to keep every thread busy."""
        self._stages = [
            (function, ThreadPoolExecutor(workers, "shardserve-map"))
            for function, workers in stages
        ]

    def submit(self, batch: Batch) -> Future[Any]:
        future: Future[Any] = Future()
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


def _apply(function: Callable[[Any], Any], before: Future[Any]) -> Any:
    given = before.result()
    try:
        result = function(given)
    except StopIteration as error:  # It would pass for the end of the stream.
        raise RuntimeError("The function given to map raised StopIteration.") from error
    if result is None:
        raise RequestError("The function given to map returned None; it must return the batch.")
    is_bare = isinstance(result, dict) and not getattr(result, "state", None)
    return given.with_features(result) if is_bare and isinstance(given, Batch) else result
