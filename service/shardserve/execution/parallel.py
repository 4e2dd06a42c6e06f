"""Parallel loops, which run on the calling thread and on any of the executor's that are idle."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from .executor import Task, executor

Item = TypeVar("Item")
T = TypeVar("T")


def ordered_map(work: Callable[[Item], T], items: Iterable[Item], most: int = 8) -> Iterator[T]:
    """`work(item)` for each item, in order, with up to `most` threads working ahead."""
    items, parts = iter(items), deque[Task[T]]()
    ahead = min(most, executor.settings.threads) + 1
    try:
        while True:
            executor.checkpoint()
            for item in islice(items, ahead - len(parts)):
                parts.append(executor.submit_part(partial(_in_context(work), item)))
            if not parts:
                return
            for part in parts:
                if not parts[0].future.done() and executor.take_back(part):
                    try:
                        part.future.set_result(part.work())
                    except Exception as error:  # Raised in its turn, after the earlier results.
                        part.future.set_exception(error)
            yield parts.popleft().future.result()
    finally:
        for part in parts:  # Without the lock: the garbage collector may be running this.
            part.is_released = True


def for_each(work: Callable[[int], Any], count: int, in_parallel: bool = True) -> None:
    """Call `work` on each number below `count`, in any order. It suits many short calls."""
    numbers = iter(range(count))

    def drain(is_part: bool) -> None:
        # A part gives its thread up to work that has come since.
        while not (is_part and executor.is_busy) and (number := next(numbers, None)) is not None:
            executor.checkpoint()
            work(number)

    spare = min(executor.idle_threads - (not executor.current), count - 1) if in_parallel else 0
    parts = [executor.submit_part(partial(_in_context(drain), True)) for _ in range(spare)]
    try:
        drain(False)
        for part in parts:
            if not executor.take_back(part):
                part.future.result()
    finally:
        for part in parts:
            part.is_released = True


def _in_context(work: Callable[[Item], T]) -> Callable[[Item], T]:
    """The same work, seeing this thread's context variables wherever it runs."""
    context = copy_context()
    return lambda item: context.run(work, item)
