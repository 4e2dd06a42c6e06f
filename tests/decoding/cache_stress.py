"""A script in which processes fight over a small decode cache, and are stopped and killed."""

import mmap
import os
import signal
import time
from random import Random

import numpy as np

from shardserve.decode.cache import WorkloadCache
from shardserve.native import kernels

BUDGET = 1 << 20
BYTE = np.dtype(np.uint8)

memory = mmap.mmap(-1, (128 << 10) + BUDGET)
memory.write(os.urandom(4096))
hits = np.frombuffer(mmap.mmap(-1, 8), np.int64)


def begin(name, lookups):
    return WorkloadCache(memory, kernels.cache_begin_batch(memory, name, lookups), 0)


def use(cache, number, size):
    """Whether the image was found. If so, it must be the right one."""
    key = memoryview(b"%d" % number)
    if found := cache.get(key, BYTE):
        assert (found[0].size, *found[1:]) == (size, number + 1, 1)
        assert found[0].min() == found[0].max() == number % 256
    else:
        cache.offer(key, np.full(size, number % 256, BYTE), number + 1, 1)
    return bool(found)


def fight(pick):
    while True:  # Each new workload makes all the others idle.
        cache = begin(pick.getrandbits(64), 10**6)
        for number in pick.sample(range(30), 5):
            hits[0] += use(cache, number, 1 + number * 7919)


def start(seed):
    if child := os.fork():
        return child
    try:
        fight(Random(seed))
    finally:
        os._exit(1)


def kill(child):
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL, "it found the wrong pixels"


pick, children = Random(0), [start(seed) for seed in range(3)]
try:
    for turn in range(10**4):
        if turn >= 100 and hits[0] >= 100:
            break
        os.kill(paused := pick.choice(children), signal.SIGSTOP)
        time.sleep(pick.uniform(0, 0.005))
        os.kill(paused, signal.SIGCONT)
        time.sleep(pick.uniform(0, 0.005))
        kill(children.pop(0))
        children.append(start(3 + turn))
finally:
    for child in children:
        os.kill(child, signal.SIGKILL)
for child in children:
    kill(child)

# No lock or block is still held: one image can take nearly all of the memory.
last = begin(1, 10**15)
assert [use(last, 99, BUDGET * 98 // 100) for _ in "12"] == [False, True] and hits[0] >= 100
