"""Threads that wait for stores and disks, which would idle the executor's."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")

_REQUESTS_AT_ONCE = 32


def in_background(
    purpose: str, work: Callable[[], T], threads: int = _REQUESTS_AT_ONCE
) -> Future[T]:
    """Each purpose has its own threads, so that work for one may wait on work for another."""
    return _pool(purpose, os.getpid(), threads).submit(work)


def run_all(purpose: str, calls: Iterable[Callable[[], T]]) -> list[T]:
    """The results of many calls, in order. An error cancels those that have not started."""
    return list(_pool(purpose, os.getpid(), _REQUESTS_AT_ONCE).map(lambda call: call(), calls))


@cache
def _pool(purpose: str, process: int, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, f"shardserve-{purpose}")
