"""A reader that keeps several requests open to each replica, over channels that need no server."""

import threading
import time
from itertools import islice
from types import SimpleNamespace

import httpx
import pytest

from shardserve_client.core.plan import Plan, ResumePoint
from shardserve_client.http import reader
from shardserve_client.stats import ReceivedFrame

STEPS = 200
RUN_BYTES = 16 << 20


class Channel:
    """Gives a frame for each step, each as large as a run may be."""

    overlap = 3

    def __init__(self, endpoint, takes_pins):
        self.endpoint, self.is_aborted = endpoint, False

    def abort(self):
        self.is_aborted = True

    def frames(self, plan):
        for step in islice(range(plan.start.position + plan.start.skip, STEPS), plan.steps):
            while (state := self.endpoint.state(step)) == "silent" and not self.is_aborted:
                time.sleep(0.002)
            if state != "well":
                raise httpx.ReadError("cut")
            metadata = {"epoch": "0", "next_epoch": "0", "next_position": str(step + 1)}
            yield ReceivedFrame(metadata, {}, plain_size=RUN_BYTES)


@pytest.fixture
def read(monkeypatch):
    """Reads every step from replicas with those states, and gives the threads that it took."""
    monkeypatch.setattr(reader, "Channel", Channel)
    monkeypatch.setattr(reader, "_GRACE_SECONDS", 0.02)

    def read(*states):
        endpoints = [SimpleNamespace(url=str(n), state=state) for n, state in enumerate(states)]
        frames = reader.Reader(endpoints, Plan(None, None, ResumePoint(0), {}, {}), 60, True)
        watchdog = threading.Timer(60, frames.abort)
        watchdog.start()
        before, threads, steps = set(threading.enumerate()), set(), []
        for frame in frames:
            steps.append(int(frame.metadata["next_position"]) - 1)
            threads |= set(threading.enumerate()) - before
        watchdog.cancel()
        assert steps == list(range(STEPS))
        lanes = [thread for thread in threads if thread.name == "shardserve-reader"]
        for thread in lanes:
            thread.join(60)
            assert not thread.is_alive()
        return len(lanes)

    return read


def well(step):
    return "well"


@pytest.mark.parametrize(("replicas", "most"), [(2, 6), (12, 24), (30, 30)])
def test_a_large_fleet_has_fewer_lanes_for_each_replica(read, replicas, most):
    assert read(*[well] * replicas) <= most


@pytest.mark.parametrize("fault", ["dead", "silent"])
def test_every_lane_of_a_lost_replica_gives_up_its_steps(read, fault):
    read(well, lambda step: "well" if step < 50 else fault)


def test_a_process_that_is_out_of_threads_goes_on_with_those_it_has(read, monkeypatch):
    start = threading.Thread.start

    def refusing(thread):
        if threading.current_thread().name == "shardserve-reader":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refusing)
    assert read(well, well) == 2
