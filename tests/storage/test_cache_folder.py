"""Indexes that travel, and `shardserve cache`."""

import gzip
import json
import pickle
import sys

import pytest

import shardserve
import shardserve_client as ss
from shardserve.catalog import indexer, published
from shardserve.catalog.discovery import discover
from shardserve.storage import usage
from shardserve.storage.cache import Cache
from support import Server, framed, ids, numbered, run_cli, wait_until, write_file, write_shard


@pytest.fixture
def folder(tmp_path):
    write_shard(tmp_path / "d" / "0.tfrecord", numbered(3))
    write_file(tmp_path / "d" / "1.tfrecord", gzip.compress(framed(numbered(3, 3))))
    return tmp_path / "d"


def test_an_index_built_elsewhere_is_the_same_and_is_used(folder, tmp_path, monkeypatch):
    shardserve.open(folder, cache_dir=tmp_path / "own")
    cache = Cache(tmp_path / "given", 1 << 20)
    for file in discover([str(folder)]).datasets[0].shards:
        index = published.build_index(pickle.loads(pickle.dumps(file)))
        with pytest.raises(ss.DataError, match="damaged"):
            published.install_index(cache, file, index[1:])
        assert not published.has_index(cache, file)
        published.install_index(cache, file, index)
        assert published.has_index(cache, file)
        own, given = (
            c.slot(file.path).indexed().index for c in (Cache(tmp_path / "own", 0), cache)
        )
        assert own.read_bytes() == given.read_bytes()
    monkeypatch.delattr(indexer.Indexer, "_build")
    assert ids(shardserve.open(folder, cache_dir=cache.folder)) == list(range(6))


@pytest.mark.slow
def test_an_index_published_beside_files_is_used_until_they_change(folder, tmp_path, monkeypatch):
    assert "of 2 new" in run_cli("index", folder, "--publish").stderr
    again = run_cli("index", folder, "--publish").stderr
    assert "of 0 new" in again and "Skipped" not in again
    with monkeypatch.context() as patch:
        patch.delattr(indexer.Indexer, "_build")
        assert ids(shardserve.open(folder, cache_dir=tmp_path / "new")) == list(range(6))
    write_shard(folder / "0.tfrecord", numbered(3, 7))
    assert ids(shardserve.open(folder, cache_dir=tmp_path / "newer")) == [7, 8, 9, 3, 4, 5]


def test_a_wrong_published_index_is_replaced(folder, tmp_path):
    write_shard(folder / "1.tfrecord", numbered(3, 3))
    run_cli("index", folder, "--publish")
    one, other = (folder / "_shardserve" / "index-v1").iterdir()
    one.write_bytes(other.read_bytes())
    with pytest.raises(ss.MismatchError):
        ids(shardserve.open(folder, cache_dir=tmp_path / "new"))
    assert ids(shardserve.open(folder, cache_dir=tmp_path / "new")) == list(range(6))


@pytest.mark.slow
def test_pruning_spares_the_recent_the_served_and_what_is_not_ours(folder, tmp_path):
    cache = Cache(tmp_path / "cache", 1 << 20)
    flag = ("--cache-dir", cache.folder)
    stranger = write_file(cache.folder / "notes" / "mine.txt", b"keep")
    served = write_file(tmp_path / "served.csv", b"id\n1\n2\n")
    assert run_cli("stats", folder, *flag).returncode == 0
    write_shard(cache.folder / "demo-v1" / "shapes" / "0.tfrecord", numbered(1))
    write_file(cache.folder / "filters-v1" / "0123", bytes(24))
    assert cache.keep(cache.blocks.folder / "a-b.mirror", 1 << 30, b"x" * 8192, evicts=True)
    with Server(served, *flag) as server:
        wait_until(lambda: usage.measure(cache)["converted"].in_use)
        shown = json.loads(run_cli("cache", "--json", *flag).stdout)
        assert all(part["bytes"] for part in shown["parts"].values()) and shown["bytes"] < 1 << 20
        assert json.loads(run_cli("cache", "prune", "--json", *flag).stdout)["freed"] == 0
        assert "Freed" in run_cli("cache", "prune", "--all", *flag).stderr
        left = usage.measure(cache)
        assert {name for name, part in left.items() if part.bytes} == {"indexes", "converted"}
        assert ss.Client(server.url).dataset("served")[1]["id"] == 2
    usage.prune(cache, 0)
    assert not any(part.files for part in usage.measure(cache).values())
    assert stranger.exists() and cache.blocks.totals()[0] == 0
    assert "belong to" in run_cli("cache", "--all", *flag).stderr


def test_urls_that_cannot_be_read_say_why(monkeypatch):
    with pytest.raises(ss.RequestError, match="s3://BUCKET/PATH"):
        discover(["ftp://127.0.0.1/data"])
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(ss.RequestError, match=r"shardserve\[cloud\]"):
        discover(["s3://without-obstore/data"])


def test_copies_that_an_older_release_inflated_make_way(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDSERVE_CACHE_SIZE", "10000")
    old = write_file(tmp_path / "cache/shards-v1/shard/stamp.inflated", bytes(10_000))
    dataset = shardserve.open(folder, cache_dir=tmp_path / "cache")
    assert ids(dataset) == list(range(6)) and not old.exists()
