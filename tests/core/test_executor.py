"""The executor's rules, which no request can show as exactly: turns, memory and cancellation."""

import random
import threading
from functools import partial

import numpy as np
import pytest

from shardserve.execution.executor import Cancelled, executor
from shardserve.execution.memo import Memo
from shardserve.execution.parallel import for_each, ordered_map
from shardserve.settings import Settings
from support import wait_until


@pytest.fixture
def submit(monkeypatch):
    monkeypatch.setattr(executor, "_settings", Settings(threads=2, stream_memory=1000))
    tasks = []

    def submit(work, size=0):
        tasks.append(executor.submit(work, size))
        return tasks[-1]

    yield submit
    for task in tasks:
        executor.release(task)
    wait_until(lambda: executor.idle_threads == 2)


def until(event, stopped=None):
    """Long work."""
    try:
        while not event.wait(0.001):
            executor.checkpoint()
    except Cancelled:
        stopped and stopped.set()
        raise
    return np.arange(3)


def workers():
    return sum(thread.name == "shardserve-work" for thread in threading.enumerate())


def test_long_work_neither_keeps_the_threads_nor_takes_one_each(submit):
    memo, finish, before = Memo(1 << 20), threading.Event(), workers()
    long = [submit(partial(memo.get, n % 100, partial(until, finish))) for n in range(400)]
    assert submit(lambda: "short").future.result(60) == "short"
    assert submit(partial(Memo(1).get, 0, np.int64)).future.result(60) == 0
    assert workers() - before <= 13 and not any(task.future.done() for task in long)
    finish.set()
    assert all(task.future.result(60).tolist() == [0, 1, 2] for task in long)


def test_short_work_does_not_queue_behind_long_work_of_its_kind(submit):
    memo, finish = Memo(1 << 20), threading.Event()
    long = [submit(partial(memo.get, n, partial(until, finish))) for n in range(10)]
    assert submit(partial(memo.get, "short", np.int64)).future.result(60) == 0
    finish.set()
    assert all(task.future.result(60).tolist() == [0, 1, 2] for task in long)


def test_many_long_batches_still_take_turns(submit):
    for _ in range(20):
        submit(partial(until, threading.Event()))
    assert submit(lambda: "short").future.result(60) == "short"


def test_a_shared_result_is_computed_while_anybody_waits(submit):
    memo, never, stopped, calls = Memo(1 << 20), threading.Event(), threading.Event(), []
    ask = partial(memo.get, "key", lambda: calls.append(1) or until(never, stopped))
    first = submit(ask)
    wait_until(lambda: calls)
    second = submit(ask)
    wait_until(lambda: second.awaited)
    executor.release(first)
    assert not stopped.wait(0.1)
    executor.release(second)
    assert stopped.wait(60) and calls == [1]
    assert memo.get("key", lambda: np.int64(7)) == 7


def test_a_failure_reaches_all_who_waited_and_is_not_kept(submit):
    memo, fail, calls = Memo(1 << 20), threading.Event(), []
    tasks = [
        submit(partial(memo.get, "key", lambda: calls.append(1) or until(fail)[9])) for _ in "123"
    ]
    wait_until(lambda: sum(bool(task.awaited) for task in tasks) == 2)
    fail.set()
    assert all(isinstance(task.future.exception(60), IndexError) for task in tasks)
    assert calls == [1] and memo.get("key", lambda: np.int64(7)) == 7


def test_memory_is_held_to_the_budget_and_one_more_task(submit):
    fits, huge, late = (submit(partial(executor.reserve, size), size) for size in (900, 5000, 200))
    small = submit(partial(executor.reserve, 50), 50)
    for task in (fits, huge, small):
        task.future.result(60)
    assert not late.future.done() and executor.is_short_of_memory
    assert executor.submit_ahead(int, 1) is None
    for size in (50, 10):  # The first fills the budget.
        submit(partial(executor.reserve, size), size).future.result(60)
    executor.release(huge)
    late.future.result(60)


def test_a_task_that_outgrows_its_guess_waits_before_it_allocates(submit):
    holders = [submit(partial(executor.reserve, size), size) for size in (900, 900)]
    for task in holders:
        task.future.result(60)
    allocated = []
    grower = submit(lambda: executor.reserve(500) or allocated.append(500), 10)
    wait_until(lambda: executor.is_short_of_memory)
    assert not allocated
    executor.release(holders[0])
    grower.future.result(60)
    assert allocated == [500]


def test_parallel_loops_keep_order_and_raise_in_turn(submit):
    seen = []
    task = submit(lambda: seen.extend(ordered_map(lambda n: n // (50 - n), range(99))))
    assert isinstance(task.future.exception(60), ZeroDivisionError)
    assert seen == [n // (50 - n) for n in range(50)]
    submit(partial(for_each, seen.append, 500)).future.result(60)
    assert sorted(seen[50:]) == list(range(500))


@pytest.mark.parametrize("seed", range(3))
def test_any_mixture_of_work_ends_and_leaves_nothing_held(submit, seed):
    dice, outer, inner = random.Random(seed), Memo(1 << 14), Memo(1 << 14)

    def total(key):
        parts = (inner.get(n, partial(np.int64, n)) for n in ordered_map(abs, range(key)))
        return np.int64(sum(parts))

    def work(key, size):
        found = outer.get(key, partial(total, key))
        for_each(lambda _: executor.reserve(size), 3)
        return found

    keys = {}
    for _ in range(300):
        key = dice.randrange(30)
        task = submit(partial(work, key, dice.randrange(400)), dice.randrange(300))
        task.future.add_done_callback(lambda _, task=task: executor.release(task))
        keys[task] = key
        if dice.random() < 0.3:
            executor.release(gone := dice.choice(list(keys)))
            del keys[gone]
    assert all(task.future.result(60) == sum(range(key)) for task, key in keys.items())
    wait_until(lambda: executor.idle_threads == 2)
    executor.release(wait_until(lambda: executor.submit_ahead(int, 500)))
