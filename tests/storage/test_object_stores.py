"""Datasets in a real S3 server."""

import gzip
import json
import multiprocessing
import os
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from s3_support import KEY, SECRET, Seaweed

import shardserve
import shardserve_client as ss
from shardserve.catalog import published
from shardserve.catalog.discovery import discover
from shardserve.catalog.reader import ColumnReader
from shardserve.storage import block_cache, object_store
from support import Server, framed, ids, numbered, run_cli, wait_until, write_file

pytestmark = pytest.mark.slow

RECORDS = 48_000
BLOCKS = {"shuffle": "blocks", "block_size": 16, "seed": 3}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Seaweed(tmp_path_factory.mktemp("s3")) as store, pytest.MonkeyPatch.context() as patch:
        for name, value in store.environment().items():
            patch.setenv(name, value)
        yield store


@pytest.fixture(scope="module")
def upload(store, tmp_path_factory):
    """Puts the same files in the store and in a local folder of the same name."""
    root, bucket = tmp_path_factory.mktemp("local"), store.bucket()

    def put(folder, files):
        for name, data in files.items():
            write_file(root / folder / name, data)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: bucket.put(f"{folder}/{name}", files[name]), files))
        return f"s3://data/{folder}", root / folder

    return put


def filled(count, start=0, size=2000):
    noise = random.Random(start)
    return framed([{"id": start + i, "x": noise.randbytes(size)} for i in range(count)])


@pytest.fixture(scope="module")
def big(upload):
    """Each of its shards is larger than a quarter of it."""
    each = RECORDS // 3
    url, folder = upload("big", {f"{n}.tfrecord": filled(each, n * each) for n in range(3)})
    return url, shardserve.open(folder), sum(path.stat().st_size for path in folder.iterdir())


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fetched(monkeypatch):
    """The size of each request for data."""
    requests, read = [], object_store.StoredObject.read

    def counting(self, *arguments):
        data = read(self, *arguments)
        if data and "_shardserve" not in self.key:
            requests.append(len(data))
        return data

    monkeypatch.setattr(object_store.StoredObject, "read", counting)
    return requests


def held(cache):
    return sum(path.stat().st_blocks * 512 for path in cache.rglob("*.mirror"))


def assert_same(batches, expected):
    for one, other in zip(batches, expected, strict=True):
        assert one.indices.tolist() == other.indices.tolist()
        assert all(np.array_equal(one[name], other[name]) for name in other)


def test_a_filter_on_partition_keys_fetches_nothing(upload, tmp_path, monkeypatch):
    names = ["at=10%3A30/n=07/part-0", "at=a b/n=8/part-0", "at=a b/n=9/part-0"]
    files = {name: filled(5, 5 * number) for number, name in enumerate(names)}
    url, folder = upload("days", {**files, "_SUCCESS": b"", "at=a b_$folder$": b""})
    ds = shardserve.open(url, cache_dir=tmp_path)
    assert ds.fingerprint == shardserve.open(folder).fingerprint
    view = ds.where('at == "10:30" or n == 9')
    with monkeypatch.context() as patch:
        patch.delattr("shardserve.storage.fetcher.Fetcher.fetch")
        patch.delattr(ColumnReader, "__call__")
        assert len(view) == 10
    assert ids(view) == [*range(5), *range(10, 15)]


def test_discovery_follows_the_rules_for_folders(upload):
    shard = framed(numbered(3))
    names = [
        *(f"mnist-train.tfrecord-0000{n}-of-00003" for n in (0, 2)),
        "mnist-test.tfrecord-00000-of-00001",
        "deep/date=1/a b%20é#.tfrecord",
        "_hidden/x.tfrecord",
        ".dot.tfrecord",
    ]
    others = {"README.md": b"hi", "notes": b"some plain text", "z/packed": gzip.compress(shard)}
    url, folder = upload("tree", {**dict.fromkeys(names, shard), **others, "z/0.tfrecord": b""})

    def found(source):
        discovery = discover([source])
        datasets = [(d.name, [s.label for s in d.shards], d.warnings) for d in discovery.datasets]
        return datasets, sorted(map(repr, discovery.skipped))

    assert len(found(url)[0]) == 5
    for form in ["{}", "{}/", "all={}", "{}/*train*", "{}/**/*.tfrecord", "{}/**", "{}/d*"]:
        assert found(form.format(url)) == found(form.format(folder)), form
    for tail in ("z/packed", "mnist-train.tfrecord@3"):
        assert found(f"{url}/{tail}") == found(f"{folder}/{tail}")
    assert ids(shardserve.open(f"{url}/deep")) == [0, 1, 2]


def test_a_listing_may_have_many_pages(upload):
    files = {f"{n:04}.json": b"{}" for n in range(1005)}
    url, _ = upload("pages", {**files, "last.tfrecord": framed(numbered(2))})
    discovery = discover([url])
    assert len(discovery.skipped) == 1005 and len(discovery.datasets[0].shards) == 1


def test_batches_equal_those_of_local_files(upload, cache, parser, fetched):
    files = {"0": filled(700), "1": gzip.compress(filled(700, 700)), "2": filled(1, 1400, 3 << 20)}
    url, folder = upload("mixed", files)
    remote, local = shardserve.open(url), shardserve.open(folder)
    assert remote.fingerprint == local.fingerprint
    fetched.clear()
    assert_same(remote.batches(100), local.batches(100))
    assert not fetched, "indexing should have left the data in the cache"
    pairs = zip(*(discover([str(p)]).datasets[0].shards for p in (url, folder)), strict=True)
    assert all(published.build_index(a) == published.build_index(b) for a, b in pairs)
    for sparse in cache.rglob("*.mirror"):
        sparse.write_bytes(b"\xff" * sparse.stat().st_size)
    assert_same(remote.batches(100), local.batches(100))
    shutil.rmtree(cache / "objects-v1")
    assert remote[900]["x"] == local[900]["x"]
    assert_same(remote.batches(100), local.batches(100))
    write_file(cache / "objects-v1" / "ledger", b"not a database" * 1000)
    assert_same(shardserve.open(url).batches(100), local.batches(100))


def test_blocks_fetch_each_byte_about_once_in_a_quarter_of_the_room(
    big, cache, fetched, monkeypatch
):
    url, local, size = big
    monkeypatch.setenv("SHARDSERVE_CACHE_SIZE", str(size // 4))
    remote = shardserve.open(url)
    monkeypatch.delattr(ColumnReader, "read_with_protobuf")  # Only the kernel may parse.
    for order in (BLOCKS, {**BLOCKS, "epoch": 1}, {"shuffle": False}):
        fetched.clear()
        assert_same(remote.batches(256, **order), local.batches(256, **order))
        assert 0.7 * size < sum(fetched) < 1.2 * size
        assert len(fetched) < 1.2 * RECORDS / 16
        assert held(cache) <= size // 4 * 1.02

    with pytest.raises(ss.RequestError, match=rf'needs {size:,} bytes.*shuffle="blocks"'):
        next(remote.batches(256))
    with pytest.raises(ss.RequestError, match=r"Use block_size=2\d or less"):
        next(remote.batches(256, shuffle="blocks"))
    with pytest.raises(ss.RequestError, match="Reading 16,384 records at once"):
        next(remote.batches(256, bucket_by="x", **BLOCKS))
    bucketed = (islice(d.batches(32, bucket_by="x", **BLOCKS), 70) for d in (remote, local))
    assert_same(*bucketed)
    assert_same(remote.take(500).batches(64), local.take(500).batches(64))
    mixes = (ss.mix([(d, 3), (d.where("id < 900"), 1)], length=3000) for d in (remote, local))
    assert_same(*(mix.batches(256, **BLOCKS) for mix in mixes))


def test_a_file_system_without_holes_stays_within_the_budget(upload, cache, monkeypatch):
    url, _ = upload("holeless", {str(n): filled(500, 500 * n) for n in range(6)})
    monkeypatch.setattr(block_cache, "_fallocate", None)
    monkeypatch.setenv("SHARDSERVE_CACHE_SIZE", "2500000")
    assert ids(shardserve.open(url)) == list(range(3000))
    assert 0 < held(cache) < 2_600_000


def test_an_epoch_outlasts_a_restart_of_the_store(store, big, cache, tmp_path):
    url, local, size = big
    other = write_file(tmp_path / "other.tfrecord", framed(numbered(5)))
    with Server(url, other, "--cache-size", size // 4, "--workers", 2) as server:
        client = ss.Client(server.url, retry_seconds=120)
        stream = client.dataset("big").batches(256, **BLOCKS)
        batches = list(islice(stream, 10))
        store.kill_gateway()
        with ThreadPoolExecutor(1) as pool:
            try:
                rest = pool.submit(list, stream)
                query = "/v1/datasets/big/batches?shuffle=false&batch_size=10000&features=id"
                problem = server.http.get(query).json()
                assert problem["code"] == "store_unavailable"
                assert "s3://data/big/" in problem["detail"]
                assert ids(client.dataset("other")) == list(range(5))
                assert not rest.done()
            finally:
                store.start_gateway()
            assert_same(batches + rest.result(), local.batches(256, **BLOCKS))
    assert held(cache) <= size // 4 * 1.02


def test_a_store_that_was_down_at_the_start_is_tried_again(store, upload, cache, tmp_path):
    url, _ = upload("late", {"0.tfrecord": framed(numbered(4))})
    other = write_file(tmp_path / "other.tfrecord", framed(numbered(5)))
    store.kill_gateway()
    try:
        server = Server(url, other)
    finally:
        store.start_gateway()
    with server:
        assert "not answering" in server.log
        wait_until(lambda: server.http.get("/v1/datasets/late").json()["status"] == "ready")


def test_a_published_index_spares_a_new_replica_the_data(store, upload, cache, fetched):
    files = {"0": filled(50), "1": gzip.compress(filled(50, 50))}
    url, folder = upload("published", files)

    def keys():
        return {found["path"] for found in store.bucket().list("published").collect()}

    assert run_cli("index", url).returncode == 0 and len(keys()) == 2
    assert "of 2 new or changed shards" in run_cli("index", url, "--publish").stderr
    assert len(keys()) == 4
    remote = shardserve.open(url, cache_dir=cache / "new")
    assert len(remote) == 100 and not fetched
    assert_same(remote.batches(16), shardserve.open(folder).batches(16))

    upload("published", {"0": filled(50, 200)})
    for key in keys() - {"published/0", "published/1"}:
        store.bucket().put(key, b"damaged")
    assert ids(shardserve.open(url, cache_dir=cache / "newer")) == [
        *range(200, 250),
        *range(50, 100),
    ]


def test_sidecars_are_read_from_the_store(upload, cache):
    shard = framed([{"label": 1}])
    own = {"version": 1, "specs": {}, "class_names": {"label": ["a", "b"]}}
    own["splits"] = [{"name": "holdout"}, {"name": "rest"}]
    files = {"holdout.tfrecord": shard, "rest.tfrecord": shard}
    url, _ = upload("own", {**files, "shardserve.json": json.dumps(own).encode()})
    assert list(shardserve.open(url, "holdout").schema["label"].class_names) == ["a", "b"]
    files = {"dataset_info.json": b"{}", "label.labels.txt": b"cat\ndog\n"}
    url, _ = upload("tfds", {**files, "pets-train.tfrecord-00000-of-00001": shard})
    assert list(shardserve.open(url).schema["label"].class_names) == ["cat", "dog"]


def test_a_label_map_is_read_from_the_store(upload, cache):
    shard = framed([{"image/object/class/label": 3}])
    url, _ = upload("boxes", {"0.record": shard, "label_map.pbtxt": b"item { id: 3 name: 'cat' }"})
    with Server(url) as server:
        names = server.http.get("/v1/datasets/boxes/schema").json()["label_names"]
    assert names == {"image/object/class/label": {"3": "cat"}}


def test_damage_is_reported_as_in_a_file(upload, cache):
    data = bytearray(filled(20))
    data[5000] ^= 1
    files = {"0.tfrecord": bytes(data), "1.tfrecord": gzip.compress(filled(20, 20))[:-3000]}
    paths = upload("damaged", {**files, "2.tfrecord": b"<html></html>", "3": filled(3, 50)[:-1]})
    remote, local = (run_cli("verify", path) for path in paths)
    assert remote.returncode == 1 and remote.stdout == local.stdout
    assert_same(*(shardserve.open(path, on_damage="skip").batches(8) for path in paths))
    assert len(list(cache.rglob("*.inflated*"))) == 1  # The local file's.


def test_a_changed_or_deleted_object_is_named_and_never_served(store, upload, cache, monkeypatch):
    url, _ = upload("changing", {"0.tfrecord": filled(500), "1.tfrecord": filled(500, 500)})
    monkeypatch.setenv("SHARDSERVE_CACHE_SIZE", "500000")
    dataset = shardserve.open(url)
    upload("changing", {"0.tfrecord": filled(500, 1)})
    store.bucket().delete("changing/1.tfrecord")
    with pytest.raises(ss.DataError, match=r"s3://data/changing/0.tfrecord has changed"):
        ids(dataset)
    with pytest.raises(
        ss.DataError, match=r"s3://data/changing/1.tfrecord has changed or been deleted"
    ):
        dataset[900]


def test_compressed_objects_that_do_not_fit(upload, cache, monkeypatch):
    url, _ = upload("packed", {str(n): gzip.compress(filled(200, 200 * n)) for n in range(6)})
    monkeypatch.setenv("SHARDSERVE_CACHE_SIZE", "1000000")
    dataset = shardserve.open(url)
    assert ids(dataset) == list(range(1200))
    with pytest.raises(
        ss.RequestError, match=r"compressed.*needs 2,4\d\d,\d+ bytes.*shuffle=False"
    ):
        ids(dataset, **BLOCKS)
    monkeypatch.setenv("SHARDSERVE_CACHE_SIZE", "1000")
    with pytest.raises(ss.ShardserveError, match=r"'packed' needs 409,600 bytes.*uncompressed"):
        shardserve.open(url, cache_dir=cache / "tiny")[0]


def test_a_full_disk_is_named(upload, cache, monkeypatch):
    url, folder = upload("full", {"0": filled(50)})
    usage = shutil.disk_usage(folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=0))
    dataset = shardserve.open(url)
    for read in (lambda: dataset[0], lambda: ids(dataset)):
        with pytest.raises(ss.ShardserveError, match=f"disk's free space leaves 0 at {cache}"):
            read()
    assert ids(shardserve.open(folder)) == list(range(50))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert ids(dataset) == list(range(50))


def test_a_missing_bucket_or_refused_keys_fail_one_dataset(store, cache, tmp_path):
    other = write_file(tmp_path / "other.tfrecord", framed(numbered(5)))
    result = run_cli("count", "s3://absent/clicks")
    assert (result.returncode, result.stderr) == (
        1,
        "Error: The bucket s3://absent does not exist.\n",
    )
    with Server("s3://data/big", other, env={"AWS_SECRET_ACCESS_KEY": "mistaken"}) as server:
        client = ss.Client(server.url)
        assert ids(client.dataset("other")) == list(range(5))
        with pytest.raises(ss.DataError, match=r"credentials were refused.*s3://data/"):
            client.dataset("big")
        assert "mistaken" not in server.log
    with pytest.raises(ss.NotFoundError, match="s3://data/nothing does not exist"):
        shardserve.open("s3://data/nothing")


def test_keys_may_come_from_an_aws_profile(upload, tmp_path, monkeypatch):
    url, _ = upload("profile", {"0": filled(2)})
    keys = f"[team]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    monkeypatch.setenv(
        "AWS_SHARED_CREDENTIALS_FILE", str(write_file(tmp_path / "c", keys.encode()))
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "absent"))
    # Should the profile be missed, the search for keys ends at our own server.
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", os.environ["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("AWS_PROFILE", "team")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert ids(shardserve.open(url)) == [0, 1]
    monkeypatch.setenv("AWS_PROFILE", "other")
    with pytest.raises(ss.DataError, match=r"profile \(other\) could not be found"):
        shardserve.open(url)


def test_a_forked_reader_is_refused_rather_than_left_hanging(upload, cache, monkeypatch):
    url, _ = upload("forked", {"0": filled(500)})
    monkeypatch.setenv("SHARDSERVE_CACHE_SIZE", "500000")
    dataset = shardserve.open(url)

    def read():
        with pytest.raises(ss.RequestError, match="spawn"):
            dataset[7]
        sys.exit(7)

    child = multiprocessing.get_context("fork").Process(target=read, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 7 and dataset[7]["id"] == 7
