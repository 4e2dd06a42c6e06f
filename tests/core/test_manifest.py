"""A start on many shards reads one manifest, and trusts no shard that has changed."""

import gzip
import os
import shutil

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from natsort import natsort_key

import shardserve
from shardserve.catalog import indexer, manifest
from shardserve.catalog.naming import natural_key
from shardserve.storage.leases import resolved
from support import framed, ids, numbered, run_here, write_file, write_shard


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "MIN_SHARDS", 3)
    monkeypatch.setenv("SHARDSERVE_CACHE_DIR", str(tmp_path / "cache"))
    write_shard(tmp_path / "d" / "0.tfrecord", numbered(2))
    write_shard(tmp_path / "d" / "1.tfrecord", [{"id": 2, "rare": [b"a", b"bc"]}])
    write_file(tmp_path / "d" / "2.tfrecord", gzip.compress(framed(numbered(2, 3))))
    write_shard(tmp_path / "d" / "3.tfrecord", [])
    return tmp_path / "d"


def facts(dataset):
    snapshot = dataset._source.snapshot(None)
    shards = [(s.file, s.slot.index, s.summary.records, s.size) for s in snapshot.shards]
    return dataset.fingerprint, dict(dataset.schema), snapshot.warnings, shards, ids(dataset)


def test_a_second_start_opens_no_index(folder, monkeypatch, parser):
    first = facts(shardserve.open(folder))
    with monkeypatch.context() as patch:
        patch.delattr(indexer.Indexer, "run")
        assert facts(shardserve.open(folder)) == first
        assert run_here("verify", folder).returncode == 1  # It does not use the manifest.


def test_changed_added_and_removed_shards_are_noticed(folder):
    shardserve.open(folder)
    before = (shard := folder / "0.tfrecord").stat()
    write_shard(shard, numbered(2, 7))
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ids(shardserve.open(folder)) == [7, 8, 2, 3, 4]
    write_shard(folder / "4.tfrecord", numbered(1, 9))
    assert ids(shardserve.open(folder)) == [7, 8, 2, 3, 4, 9]
    (folder / "1.tfrecord").unlink()
    assert list(shardserve.open(folder).schema) == ["id"]


@pytest.mark.parametrize("pattern", ["manifests-v1/*", "*/*/*.index", "*/*/*.inflated"])
@pytest.mark.parametrize("harm", ["flipped", "cut", "deleted"])
def test_a_corrupt_cache_gives_the_same_dataset(folder, tmp_path, pattern, harm):
    first = facts(shardserve.open(folder))
    paths = list((tmp_path / "cache").glob(pattern))
    assert paths
    for path in paths:
        data = bytearray(path.read_bytes())
        data[14] ^= 1
        path.write_bytes(data[:20] if harm == "cut" else data)
        if harm == "deleted":
            path.unlink()
    assert facts(shardserve.open(folder)) == first


def test_pruning_removes_manifests(folder, tmp_path):
    run_here("index", folder, check=True)
    assert list((tmp_path / "cache" / manifest.FOLDER).iterdir())
    run_here("cache", "prune", "--all", check=True)
    assert not list((tmp_path / "cache" / manifest.FOLDER).iterdir())


@given(st.text("01 9a-+._eZ\n²é", min_size=1, max_size=8))
@example("nan")
@example("1inf2")
def test_shards_are_in_natsorts_order(name):
    assert natural_key(name) == natsort_key(name)


def test_paths_are_resolved_as_by_pathlib(folder, tmp_path):
    (tmp_path / "link").symlink_to(folder)
    (folder / "alias").symlink_to(shutil.copy(folder / "0.tfrecord", tmp_path / "real"))
    paths = [tmp_path / "link" / name for name in ("0.tfrecord", "alias", "missing", "..")]
    assert list(resolved(paths)) == [str(path.resolve()) for path in paths]
