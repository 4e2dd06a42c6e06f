"""A filter's result is kept in the cache folder, and nothing depends on finding it there."""

import errno
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import shardserve
from shardserve.execution.memo import Memo
from shardserve.pipeline.views import stored_filter, subset
from shardserve.storage import results
from shardserve.storage.cache import Cache
from support import ids, numbered, run_here, write_shard

VIEWS = [
    lambda ds: ds.where("id >= 1990"),
    lambda ds: ds.where("id >= 1991"),
    lambda ds: ds.skip(5).where("id >= 1990"),
    lambda ds: ds.where("id > 9").sample(0.1, among="id > 99", seed=1),
    lambda ds: ds.split({"a": 0.5, "b": 0.5}, by="id")["b"],
]


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Opens the data with no results in memory."""
    write_shard(tmp_path / "d.tfrecord", numbered(2000))

    def reopen():
        monkeypatch.setattr(subset, "_selections", Memo(1 << 20))
        return shardserve.open(tmp_path / "d.tfrecord", cache_dir=tmp_path / "cache")

    return reopen


def stored(tmp_path):
    return sorted((tmp_path / "cache" / results.FOLDER).iterdir())


@pytest.mark.parametrize("mapped_bytes", [0, 1 << 20])
def test_a_restart_does_not_scan_again(restart, monkeypatch, mapped_bytes):
    for module in (results, stored_filter):
        monkeypatch.setattr(module, "MAPPED_BYTES", mapped_bytes)
    before = [ids(view(restart())) for view in VIEWS]
    assert before[:3] == [list(range(start, 2000)) for start in (1990, 1991, 1990)]
    monkeypatch.setattr(subset.Subset, "_masks", lambda *_: pytest.fail("it scanned"))
    assert [ids(view(restart())) for view in VIEWS] == before


def test_another_process_finds_the_result(restart, tmp_path):
    assert len(restart().where("id < 7")) == 7
    before = stored(tmp_path)
    script = (
        "import shardserve as s, sys; len(s.open(sys.argv[1], cache_dir='cache').where('id < 7'))"
    )
    subprocess.run([sys.executable, "-c", script, "d.tfrecord"], cwd=tmp_path, check=True)
    assert stored(tmp_path) == before and len(before) == 1


def test_other_records_and_corrupt_files_are_scanned(restart, tmp_path):
    assert len(restart().where("id < 7")) == 7
    (path,) = stored(tmp_path)
    valid = path.read_bytes()
    assert len(restart().where("id < 9")) == 9
    (other,) = set(stored(tmp_path)) - {path}
    for corrupt in (b"", valid[:-8], valid[:-3], b"\xff" + valid[1:], other.read_bytes()):
        path.unlink()
        path.write_bytes(corrupt)
        assert ids(restart().where("id < 7")) == list(range(7))
        assert path.read_bytes() == valid
    write_shard(tmp_path / "d.tfrecord", numbered(2000, 5))
    assert ids(restart().where("id < 7")) == [5, 6]


@pytest.mark.parametrize("fault", ["no folder", "full"])
def test_a_cache_that_cannot_be_written_is_harmless(restart, tmp_path, monkeypatch, fault):
    def fail(_):
        raise OSError(errno.ENOSPC, "full")

    dataset = restart()
    if fault == "full":
        monkeypatch.setattr(os, "fsync", fail)
    else:
        (tmp_path / "cache" / results.FOLDER).touch()
    assert ids(dataset.where("id < 3")) == [0, 1, 2]
    assert fault != "full" or not stored(tmp_path)


def test_results_are_shown_and_pruned(restart, tmp_path):
    def files(*action):
        ran = run_here("cache", *action, "--json", "--cache-dir", tmp_path / "cache", check=True)
        return json.loads(ran.stdout)["parts"]["filters"]["files"]

    len(restart().where("id < 7"))
    assert [files(), files("prune"), files("prune", "--all")] == [1, 1, 0]


def test_results_stay_within_their_share_of_the_budget(tmp_path):
    cache, words = Cache(tmp_path / "cache", 16 * 100_000), np.arange(500, dtype=np.uint64)
    for number in range(60):
        result = results.StoredResult(cache, str(number))
        with result.computing(pytest.fail):
            result.save(words)
        assert np.array_equal(result.load(), words)
        assert sum(path.stat().st_size for path in stored(tmp_path)) <= 100_000
    assert len(stored(tmp_path)) > 15


def test_one_computes_while_others_wait_unless_it_stalls(tmp_path, monkeypatch):
    one, other = (results.StoredResult(Cache(tmp_path, 1 << 20), "key") for _ in range(2))
    waits = []

    def wait():
        waits.append(None)
        if len(waits) == 3:
            monkeypatch.setattr(results, "_STALLED_SECONDS", -1)

    with one.computing(pytest.fail), other.computing(wait):
        assert len(waits) == 3
