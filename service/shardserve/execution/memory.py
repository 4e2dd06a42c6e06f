"""The memory of a batch, which is claimed before it is allocated."""

import threading
from contextvars import ContextVar
from typing import Self

from shardserve_client.errors import RequestError

from .executor import executor

_batch: ContextVar["BatchMemory | None"] = ContextVar("batch", default=None)


class BatchMemory:
    """A context in which all claims, on any thread of a parallel loop, are for one batch."""

    def __init__(self, rows: int) -> None:
        self._rows, self._size = rows, 0
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._token = _batch.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _batch.reset(self._token)

    def _add(self, size: int) -> None:
        with self._lock:
            self._size = total = self._size + size
        require_within_limit(total, self._rows)
        executor.reserve(size)


def claim(size: int) -> None:
    """Count bytes that are about to be allocated against the batch's limit and the budget.

    Outside a batch, as in a scan, each claim is only held to the limit.
    """
    if batch := _batch.get():
        batch._add(size)
    else:
        require_within_limit(size, 1)


def require_within_limit(size: int, rows: int) -> None:
    """Refuse a batch of that many bytes if it is above `--batch-memory`."""
    if size > (limit := executor.settings.batch_memory):
        fitting = rows * limit // size
        raise RequestError(
            f"A batch of {rows:,} would take {size:,} bytes or more; the limit is {limit:,} "
            "(--batch-memory, or SHARDSERVE_BATCH_MEMORY)."
            + (f" At most {fitting:,} such rows fit." if fitting else ""),
            "batch_too_large",
        )
