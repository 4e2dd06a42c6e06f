"""The index, the schema that it infers, and the cache that holds it."""

import gzip
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardserve
import shardserve_client as ss
from shardserve.catalog import indexer
from support import entry, example, field, framed, ids, numbered, write_file, write_shard


@pytest.fixture
def scans(monkeypatch):
    """The files that are read through."""
    files, scan_shard = [], indexer.scan_shard

    def counting(file, scanner):
        files.append(file.name)
        return scan_shard(file, scanner)

    monkeypatch.setattr(indexer, "scan_shard", counting)
    return files


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    write_shard(tmp_path / "d" / "0.tfrecord", numbered(3))
    write_file(tmp_path / "d" / "1.tfrecord", gzip.compress(framed(numbered(3, 3))))
    return tmp_path / "d"


def test_the_schema_comes_from_every_record(dataset_of, parser):
    usual = {"one": 1, "three": [1.0, 2.0, 3.0], "name": b"ab", "late": 1, "kindless": None}
    last = example({**usual, "late": [1, 2], "name": b"abcd", "rare": b""})
    dataset = dataset_of([usual] * 999 + [last + field(1, entry("empty", field(2, b"")))])
    seen = {n: (f.type, f.min_length, f.max_length, f.present) for n, f in dataset.schema.items()}
    assert seen == {
        "empty": ("float32", 0, 0, 1),
        "kindless": (None, 0, 0, 0),
        "late": ("int64", 1, 2, 1000),
        "name": ("bytes", 1, 1, 1000),
        "one": ("int64", 1, 1, 1000),
        "rare": ("bytes", 1, 1, 1),
        "three": ("float32", 3, 3, 1000),
    }
    assert (dataset.schema["name"].min_bytes, dataset.schema["name"].max_bytes) == (2, 4)
    ragged = dict.fromkeys(["empty", "kindless", "late", "rare"], ss.VarLen())
    assert dataset.specs() == {
        **ragged,
        "name": ss.Fixed(),
        "one": ss.Fixed(),
        "three": ss.Fixed(3),
    }
    assert next(dataset.batches(2, shuffle=False))["kindless"].tolist() == [[], []]


def test_sibling_splits_share_their_shapes(tmp_path):
    for names in (("a/train.tfrecord", "a/test.tfrecord"), ("b/train/0", "b/test/0")):
        write_shard(tmp_path / names[0], [{"x": 1, "y": 1}])
        write_shard(tmp_path / names[1], [{"x": [1, 2], "y": 2}])
        train, test = (shardserve.open(tmp_path / names[0][0], s) for s in ("train", "test"))
        assert train.specs() == test.specs() == {"x": ss.VarLen(), "y": ss.Fixed()}


def test_splits_that_disagree_on_a_type_each_keep_their_own(tmp_path):
    write_shard(tmp_path / "train.tfrecord", [{"x": 1}] * 2)
    write_shard(tmp_path / "test.tfrecord", [{"x": 0.5}])
    assert [shardserve.open(tmp_path, split)[0]["x"] for split in ("train", "test")] == [1, 0.5]


def test_clashing_and_unreadable_keys_get_names_of_their_own(dataset_of, parser):
    record = dataset_of([example({"x": 1, b"\xff": 2}, {"x": [3, 4]})])[0]
    values = {name: value.tolist() for name, value in record.items()}
    assert values == {"x": 1, "\\xff": 2, "feature_lists/x": [3, 4]}


def test_a_schema_is_capped_and_says_so(dataset_of):
    dataset = dataset_of([{"id": 5}, {f"key{i}": 1 for i in range(20_001)}])
    assert dataset.schema.truncated and len(dataset.schema) == 20_000
    with pytest.raises(ss.RequestError, match="name the features"):
        dataset.batches(1)
    assert ids(dataset, features={"id": ss.Fixed(default=6)}) == [5, 6]


def test_the_fingerprint_follows_the_records_alone(tmp_path, folder):
    write_shard(tmp_path / "copy" / "a", numbered(3))
    write_shard(tmp_path / "copy" / "b", numbered(3, 3))
    assert shardserve.open(tmp_path / "copy").fingerprint == shardserve.open(folder).fingerprint
    assert (
        shardserve.open(folder).fingerprint == "fecf889b779c32b7d4ef9224876ad8a7"
    )  # Saved states hold these.
    write_shard(tmp_path / "copy" / "b", numbered(3, 3)[::-1])
    assert shardserve.open(tmp_path / "copy").fingerprint != shardserve.open(folder).fingerprint


def test_a_warm_cache_reads_no_shard_and_the_data_is_left_alone(folder, cache, scans):
    for _ in range(2):
        assert ids(shardserve.open(folder)) == list(range(6))
        assert len(scans) == 2
    assert sorted(path.name for path in folder.iterdir()) == ["0.tfrecord", "1.tfrecord"]


def test_a_rewrite_is_noticed_even_with_the_same_size_and_time(folder, cache, scans):
    shardserve.open(folder)
    shard = folder / "0.tfrecord"
    before = shard.stat()
    write_shard(shard, numbered(3, 7))
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ids(shardserve.open(folder)) == [7, 8, 9, 3, 4, 5]
    assert len(scans) == 3 and len(list(cache.rglob("*.index"))) == 2


@pytest.mark.parametrize("suffix", ["index", "inflated"])
@pytest.mark.parametrize("harm", ["cut", "emptied", "flipped", "deleted"])
@pytest.mark.parametrize("when", ["closed", "open"])
def test_a_damaged_cache_is_rebuilt(folder, cache, parser, suffix, harm, when):
    dataset = shardserve.open(folder)
    for path in cache.rglob(f"*.{suffix}"):
        data = bytearray(path.read_bytes())
        data[14] ^= 1
        path.write_bytes({"cut": data[:20], "flipped": data}.get(harm, b""))
        if harm == "deleted":
            path.unlink()
    assert ids(dataset if when == "open" else shardserve.open(folder)) == list(range(6))


def test_the_whole_cache_may_be_deleted_under_a_reader(folder, cache, parser):
    dataset = shardserve.open(folder)
    shutil.rmtree(cache)
    assert ids(dataset) == list(range(6))


def test_an_interrupted_index_leaves_nothing_behind(folder, cache, monkeypatch):
    def fail(self, tally):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(indexer.IndexWriter, "finish", fail)
        with pytest.raises(ss.ShardserveError, match=r"cache folder .*No space left"):
            shardserve.open(folder)
    assert not list(cache.rglob("*.index*"))
    assert len(shardserve.open(folder)) == 6


def test_readers_that_share_a_cache_index_each_shard_once(folder, cache, scans):
    with ThreadPoolExecutor(4) as pool:
        assert [len(dataset) for dataset in pool.map(shardserve.open, [folder] * 4)] == [6] * 4
    assert len(scans) == 2


def test_inflated_copies_stay_within_the_budget(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("SHARDSERVE_CACHE_SIZE", "150000")
    data = gzip.compress(framed([{"id": 1, "filler": bytes(100_000)}]))
    first, second = (write_file(tmp_path / name, data) for name in ("a.gz", "b.gz"))
    in_use = shardserve.open(first)
    with pytest.raises(ss.ShardserveError, match=r"b.gz needs at least 100,0.. bytes.*150,000"):
        shardserve.open(second)
    assert ids(in_use) == [1]
    del in_use
    assert ids(shardserve.open(second)) == [1]
    assert len(list(cache.rglob("*.inflated*"))) == 1


@pytest.mark.slow
def test_offsets_past_4_gib(tmp_path, cache):
    path, record = tmp_path / "sparse.tfrecord", framed([bytes(1 << 26)])
    with path.open("wb") as file:
        for _ in range(65):
            file.write(record[:12])
            file.seek(1 << 26, os.SEEK_CUR)
            file.write(record[-4:])
        file.write(framed([b"the end"]))
    dataset = shardserve.open(path)
    assert dataset[65] == {"record": b"the end"}
    assert np.equal(dataset._source.snapshot(None).reader.place(65).offset, 65 * len(record))
