"""Converted copies count towards the cache's size, and those in use are never lost."""

import gc
import gzip
import os
import pickle
import random

import pytest
from s3_support import Seaweed

import shardserve
import shardserve_client as ss
from shardserve.storage import usage
from shardserve.storage.cache import Cache
from support import Server, framed, ids, run_here, write_file

BUDGET = 1_000_000


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDSERVE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("SHARDSERVE_CACHE_SIZE", str(BUDGET))
    return Cache(tmp_path / "cache", BUDGET)


@pytest.fixture
def table(tmp_path):
    """A CSV file of 100 rows, whose copy takes a little over that share of the budget."""

    def write(name, share):
        rows = "".join(f"{i},{'x' * int(share * BUDGET / 100)}\n" for i in range(100))
        return write_file(tmp_path / f"{name}.csv", f"id,text\n{rows}".encode())

    return write


def records(share):
    noise = random.Random(0)
    return framed([{"id": i, "x": noise.randbytes(960)} for i in range(int(share * 1000))])


def taken(cache):
    parts = usage.measure(cache)
    return sum(parts[name].bytes for name in ("converted", "inflated", "objects"))


def converts(path):
    """Whether a command had to convert it. The copy is idle afterwards."""
    result = run_here("count", path, check=True)
    gc.collect()
    assert result.stdout == "100\n"
    return "Converting" in result.stderr


def test_the_copy_used_longest_ago_makes_way(cache, table):
    first, second, third = (table(name, 0.4) for name in "abc")
    assert converts(first) and converts(second)
    for folder in cache.folder.glob("converted-*/*/"):
        os.utime(folder, (0, 0))
    assert not converts(first) and converts(third)
    assert 0.8 * BUDGET < taken(cache) <= BUDGET
    assert not converts(first) and converts(second)


def test_copies_in_use_stay_even_over_the_budget(cache, table):
    first = pickle.loads(pickle.dumps(shardserve.open(table("a", 0.6))))
    gc.collect()
    with pytest.warns(UserWarning, match="exceeds --cache-size by"):
        second = shardserve.open(table("b", 1.2))
    usage.prune(cache, 0)
    assert ids(first) == ids(second) == list(range(100))
    assert taken(cache) > 1.8 * BUDGET
    del first, second
    gc.collect()
    assert converts(table("c", 0.1)) and taken(cache) <= BUDGET


def test_inflating_evicts_an_idle_copy_but_is_not_refused_for_one_in_use(cache, table, tmp_path):
    packed = write_file(tmp_path / "z.tfrecord", gzip.compress(records(0.6), 1))
    path = table("a", 0.6)
    assert converts(path)
    inflated = shardserve.open(packed)
    assert len(ids(inflated)) == 600 and taken(cache) <= BUDGET
    del inflated
    gc.collect()
    converted = shardserve.open(path)
    assert taken(cache) <= BUDGET
    assert len(ids(shardserve.open(packed))) == 600 and len(ids(converted)) == 100


@pytest.mark.slow
def test_a_server_keeps_its_copies_whatever_shares_its_cache(cache, table):
    paths = [table(name, 0.6) for name in "ab"]
    assert converts(paths[1])
    with Server(*paths, "--workers", 2) as server, ss.Client(server.url) as client:
        assert server.log.count("Converting") == 1 and "exceeds --cache-size" in server.log
        assert converts(table("c", 0.6))
        assert ids(client.dataset("a")) == ids(client.dataset("b")) == list(range(100))


@pytest.mark.slow
def test_fetched_ranges_give_way_unless_a_request_would_be_refused(
    cache, table, tmp_path, monkeypatch
):
    (tmp_path / "store").mkdir()
    with Seaweed(tmp_path / "store") as store:
        for name, value in store.environment().items():
            monkeypatch.setenv(name, value)
        store.bucket().put("d/0.tfrecord", records(0.8))
        stored = shardserve.open("s3://data/d")
        assert ids(stored) == list(range(800)) and taken(cache) > 0.7 * BUDGET
        converted = shardserve.open(table("a", 0.5))
        assert ids(stored) == list(range(800))
        assert cache.blocks.totals()[0] + usage.measure(cache)["converted"].bytes <= BUDGET
        assert sorted(ids(stored, shuffle=True)) == list(range(800))
        assert len(ids(converted)) == 100
