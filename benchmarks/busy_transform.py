"""A transform for the pipelines suite: plain Python that takes 1 ms of CPU a row."""

import time

import shardserve


@shardserve.transform(version=1)
def busy(row, rng):
    end = time.thread_time() + 0.001
    while time.thread_time() < end:
        sum(range(200))
    return row
