"""Which images the decode cache keeps, and how processes share it."""

import re
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
from pictures import decode, encode, picture

import shardserve_client as ss
from shardserve.decode import cache
from shardserve.execution.executor import executor
from shardserve.execution.meter import meter
from shardserve.settings import Settings
from support import Server, wait_until, write_shard

SIZES = {"old": 60, "new": 12, "train": 60, "small": 8, "large": 50}
SPECS = [ss.Image(32), ss.Image(fit="random_crop", padding=2)]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root, seeds = tmp_path_factory.mktemp("cache"), iter(range(1000))
    for name, size in SIZES.items():
        images = [encode(picture(32, 32, seed=next(seeds))) for _ in range(size)]
        write_shard(root / f"{name}.tfrecord", [{"x": image} for image in images])
    return sorted(root.iterdir())


def hits(server):
    metrics = httpx.get(f"{server.url}/metrics", timeout=60).text
    return float(re.search(r"^shardserve_cache_hits_total (.*)", metrics, re.MULTILINE)[1])


@pytest.fixture
def hits_in_epoch(paths):
    """On a new server, whose cache holds 20 of the images."""
    with Server(*paths, "--decode-cache", 65_000) as server, ss.Client(server.url) as client:
        epochs = iter(range(1000))

        def run(name, spec):
            before = hits(server)
            list(client.dataset(name).batches(4, {"x": spec}, epoch=next(epochs)))
            return hits(server) - before

        yield run


def test_the_cache_passes_to_the_dataset_in_use(hits_in_epoch):
    for spec in SPECS:
        assert [hits_in_epoch("old", spec) for _ in range(3)][-1] == 20
        assert [hits_in_epoch("new", spec) for _ in range(4)][-1] == SIZES["new"]


@pytest.mark.parametrize("validation", ["small", "large"])
def test_training_and_validation_do_not_evict_each_other(hits_in_epoch, validation):
    rounds = [[hits_in_epoch(name, SPECS[0]) for name in ("train", validation)] for _ in range(5)]
    assert rounds[2:] == [[20, 0]] * 3


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(("format", "second"), [("JPEG", 0), ("PNG", 5)])
def test_beyond_the_first_megabytes_a_jpeg_is_kept_from_its_second_time(
    monkeypatch, flip, format, second
):
    monkeypatch.setattr(executor, "_settings", Settings(decode_cache=1 << 30))
    monkeypatch.setattr(cache, "_mapped", {})
    filler = cache.WorkloadCache.begin_batch("another view", "", 1)
    filler.offer(memoryview(b"large"), np.zeros(16 << 20, np.uint8), 1, 1)
    values, found, results = [encode(picture(seed=n), format) for n in range(5)], [], []
    for _ in range(3):
        meter.reset()
        results.append(decode(ss.Image(20, flip=flip), values, np.arange(10).reshape(5, 2)))
        found.append(meter.cache_hits[True])
    assert found == [0, second, 5] and results == results[:1] * 3


@pytest.mark.slow
def test_a_first_epoch_of_windows_decodes_each_frame_once(tmp_path):
    frames = [encode(picture(32, 32, seed=n), "JPEG") for n in range(16)]
    write_shard(tmp_path / "episodes.tfrecord", [{"x": frames}])
    with Server(tmp_path / "episodes.tfrecord") as server, ss.Client(server.url) as client:
        windows = client.dataset("episodes").windows({"x": (0, 2)}, edges="drop")
        for step in range(15):  # One at a time, or two threads could miss the same frame.
            next(windows.skip(step).take(1).batches(1, {"x": ss.Video(1024)}))
        assert hits(server) == 2 * 15 - 16


@pytest.mark.slow
def test_workers_share_one_cache_that_outlives_each(paths):
    def epoch():
        with ss.Client(server.url) as client:
            return [batch["x"].tobytes() for batch in client.dataset("old").batches(4, specs)]

    specs = {"x": SPECS[0]}
    with Server(*paths, "--workers", 2) as server:
        first = epoch()
        children = psutil.Process(server.process.pid).children()
        workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
        for worker in workers:
            worker.kill()
        wait_until(lambda: not any(worker.is_running() for worker in workers))
        assert len(workers) == 2 and epoch() == first
        wait_until(lambda: hits(server) == SIZES["old"])


@pytest.mark.slow
def test_processes_that_are_killed_at_any_moment_leave_the_cache_valid():
    subprocess.run([sys.executable, Path(__file__).with_name("cache_stress.py")], check=True)
