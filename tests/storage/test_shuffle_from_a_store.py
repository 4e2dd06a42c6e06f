"""Global shuffles of more than the cache holds, straight from a real S3 server."""

import gzip
import io
import random
import runpy
import sqlite3
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from s3_support import Seaweed

import shardserve
import shardserve_client as ss
from shardserve.catalog.reader import ColumnReader
from shardserve.execution.executor import executor
from shardserve.pipeline import read_ahead
from shardserve.storage.fetcher import Fetcher
from shardserve.storage.object_store import StoredObject
from shardserve.storage.threads import in_background
from shardserve_client.http.channel import Channel
from support import Server, framed, wait_until, write_file

pytestmark = pytest.mark.slow

delayed = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/delay_proxy.py"))["delayed"]

TRANSFORMS = Path(__file__).parents[1] / "training/example_transforms.py"
PHOTOS = 384
PIXELS = {"id": ss.Fixed(), "image": ss.Image(32)}


def photo(number):
    noise, out = np.random.default_rng(number), io.BytesIO()
    pixels = noise.integers(0, 256, (128, 128 + number % 64, 3), np.uint8)
    Image.fromarray(pixels).save(out, "JPEG", quality=98)
    return {"id": number, "image": out.getvalue(), "words": list(range(1 + number % 7))}


def episode(number):
    noise = random.Random(number)
    frames = [noise.randbytes(20_000) for _ in range(12 if number % 8 else 1)]
    return {"frame": frames, "ids": list(range(number, number + 999))}


class Copies:
    """The same records in the store and in a local folder."""

    def __init__(self, store, root, name, records):
        self.url, self.folder, self.size = f"s3://data/{name}", root / name, 0
        for shard in range(3):
            data, key = framed(records[shard::3]), f"{name}/part-{shard}.tfrecord"
            write_file(root / key, data)
            store.bucket().put(key, data)
            self.size += len(data)
        self.local = shardserve.open(self.folder, cache_dir=root / "cache")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Seaweed(tmp_path_factory.mktemp("s3")) as store, pytest.MonkeyPatch.context() as patch:
        for name, value in store.environment().items():
            patch.setenv(name, value)
        yield store


@pytest.fixture(scope="module")
def photos(store, tmp_path_factory):
    records = list(map(photo, range(PHOTOS)))
    return Copies(store, tmp_path_factory.mktemp("local"), "photos", records)


@pytest.fixture
def fetched(monkeypatch):
    """The size of each request for data."""
    sizes, read = [], StoredObject.read

    def counting(self, *arguments):
        data = read(self, *arguments)
        if data and "_shardserve" not in self.key:
            sizes.append(len(data))
        return data

    monkeypatch.setattr(StoredObject, "read", counting)
    return sizes


@pytest.fixture
def remote(monkeypatch, tmp_path, fetched):
    """Opens the store's copy, with a quarter of the room that it needs."""

    def opened(copies, **settings):
        for name, value in {"cache_size": copies.size // 4, **settings}.items():
            monkeypatch.setenv(f"SHARDSERVE_{name.upper()}", str(value))
        dataset = shardserve.open(copies.url, cache_dir=tmp_path)
        fetched.clear()
        return dataset

    return opened


def ledger(cache, statement="SELECT mirror, start, stop FROM ranges"):
    with closing(sqlite3.connect(next(cache.rglob("ledger")))) as db, db:
        return db.execute(statement).fetchall()


def forbid_misses(monkeypatch):
    """A reader that lacked something would fetch it into the cache."""
    monkeypatch.delattr(Fetcher, "_fetch")


def assert_same(batches, expected):
    for one, other in zip(batches, expected, strict=True):
        assert one.indices.tolist() == other.indices.tolist()
        assert all(one[name].tolist() == other[name].tolist() for name in other)


@pytest.fixture
def most_open(monkeypatch):
    """For each replica's URL, the most requests for batches that were open at once."""
    now, most, frames, lock = Counter(), Counter(), Channel.frames, threading.Lock()

    def counting(self, plan):
        with lock:
            now[url := self.endpoint.url] += 1
            most[url] = max(most[url], now[url])
        try:
            yield from frames(self, plan)
        finally:
            with lock:
                now[url] -= 1

    monkeypatch.setattr(Channel, "frames", counting)
    return most


def test_replicas_share_the_fetching(store, photos, tmp_path, most_open):
    with delayed(store.endpoint, 0.02) as proxy, ExitStack() as stack:
        servers = []
        for number, workers in enumerate((1, 1, 2)):
            flags = ["--cache-dir", tmp_path / str(number), "--cache-size", photos.size // 4]
            env = {"AWS_ENDPOINT_URL": proxy.endpoint}
            server = Server(photos.url, *flags, "--workers", workers, env=env, ready=False)
            servers.append(stack.enter_context(server))
        wait_until(lambda: all(s.http.get("/readyz").status_code == 200 for s in servers), 120)
        for count in (1, 2, 3):  # Each time, one has an empty cache.
            proxy.take_traffic()
            with ss.Client([server.url for server in servers[:count]]) as client:
                both = client.dataset("photos"), photos.local
                assert_same(*(ds.batches(16, PIXELS, seed=count, epochs=2) for ds in both))
            requests, size = proxy.take_traffic()
            assert 0.7 < size / photos.size / 2 <= 1.3
            assert requests / 2 <= 1.3 * PHOTOS
            assert max(most_open.values()) == (1 if count == 1 else 3)

        with ss.Client([server.url for server in servers]) as client:
            both = client.dataset("photos"), photos.local
            most_open.clear()
            assert_same(*(ds.batches(4, ["id"], shuffle=False) for ds in both))
            assert max(most_open.values()) == 1  # What comes from the cache has no such wait.

            stream, expected = (ds.batches(4, ["id"], epochs=3) for ds in both)
            assert_same(islice(stream, 40), islice(expected, 40))
            servers[0].process.kill()
            assert_same(stream, expected)


def test_a_fixed_share_stays_and_the_rest_is_fetched_once(
    photos, remote, fetched, tmp_path, parser
):
    dataset = remote(photos)
    assert_same(*(ds.batches(10, ["id"], seed=5) for ds in (dataset, photos.local)))
    before = ledger(tmp_path)
    fetched.clear()
    assert_same(*(ds.batches(10, ["id", "image"], epochs=3) for ds in (dataset, photos.local)))
    assert 0.74 < sum(fetched) / photos.size / 3 < 0.85
    after = ledger(tmp_path)
    assert set(before) <= set(after)
    assert 0.23 < sum(stop - start for _, start, stop in after) / photos.size <= 0.25


def test_the_share_takes_room_that_other_data_left_idle(store, photos, remote, fetched, tmp_path):
    other = Copies(store, tmp_path / "local", "other", list(map(photo, range(1000, 1120))))
    assert len(list(remote(other, cache_size=photos.size // 4).batches(10, ["id"]))) == 12
    ledger(tmp_path, "UPDATE ranges SET used = used - 7200000000000")
    dataset = remote(photos)
    for epoch, least, most in ((0, 0.99, 1.1), (1, 0.74, 0.8)):
        fetched.clear()
        assert_same(*(ds.batches(10, ["id"], epoch=epoch) for ds in (dataset, photos.local)))
        assert least < sum(fetched) / photos.size < most


@pytest.mark.parametrize("last", ["short", "wrap", "pad"])
def test_a_rank_fetches_its_own_records_and_resumes(photos, remote, fetched, last):
    order = {"rank": 1, "world_size": 3, "last": last, "epochs": 2}
    dataset = remote(photos)
    expected = list(photos.local.batches(9, PIXELS, **order))
    assert_same(dataset.batches(9, PIXELS, **order), expected)
    assert 0.2 < sum(fetched) / photos.size / 2 < 0.38
    with dataset.batches(9, PIXELS, **order) as stream:
        assert_same(islice(stream, 5), expected[:5])
        state = stream.state_dict()
    resumed = dataset.batches(9, PIXELS, **order)
    resumed.load_state_dict(state)
    assert_same(resumed, expected[5:])


def test_views_and_streams_together(photos, remote, monkeypatch, tmp_path):
    write_file(tmp_path / "near/0.tfrecord", framed(list(map(photo, range(500, 520)))))
    near = shardserve.open(tmp_path / "near", cache_dir=tmp_path / "cache")

    def views(ds):
        train = ds.where("id >= 40")
        yield train
        yield ds.split({"a": 0.8, "b": 0.2})["a"]
        yield ss.mix([(train, 3), (near, 1)], length=PHOTOS)

    ours, theirs = list(views(remote(photos))), list(views(photos.local))
    assert [len(view) for view in ours] == [len(view) for view in theirs]  # Filters are run.
    monkeypatch.delattr(ColumnReader, "read_with_protobuf")
    forbid_misses(monkeypatch)
    streams = [[view.batches(16, PIXELS) for view in own] for own in (ours, theirs)]
    for one, other in zip(*(zip(*own, strict=False) for own in streams), strict=True):
        assert_same(one, other)
    for stream in streams[0] + streams[1]:
        stream.close()


def test_bucketing_goes_through_the_cache(photos, remote, fetched):
    both = remote(photos, cache_size=photos.size // 2), photos.local
    assert_same(*(ds.batches(1, ["id"], bucket_by="words") for ds in both))
    assert sum(fetched) < 2 * photos.size


@pytest.mark.parametrize("memory", ["100kB", "2MB"])
def test_downloads_are_within_the_memory_budget(photos, remote, monkeypatch, memory):
    dataset, held, read = remote(photos, stream_memory=memory), [], StoredObject.read

    def noting(self, *arguments):
        held.append(executor._reserved)
        return read(self, *arguments)

    expected = list(photos.local.batches(8, ["id"]))
    monkeypatch.setattr(StoredObject, "read", noting)
    assert_same(dataset.batches(8, ["id"]), expected)
    assert max(held) <= executor.settings.stream_memory * 1.05
    assert memory == "100kB" or max(held) > 500_000
    wait_until(lambda: not executor._reserved)


def test_requests_go_ahead_across_epochs_and_end_with_the_stream(photos, remote, monkeypatch):
    dataset, read = remote(photos), StoredObject.read
    begun, ended, gate = [], [], threading.Event()

    def waiting(self, *arguments):
        begun.append(1)
        gate.wait(60)
        ended.append(data := read(self, *arguments))
        return data

    monkeypatch.setattr(StoredObject, "read", waiting)
    stream = dataset.batches(8, ["id"], rank=0, world_size=12, epochs=None)  # 32 an epoch.
    reading = threading.Thread(target=lambda: next(stream, None))
    reading.start()
    try:
        wait_until(lambda: len(begun) == 128)
    finally:
        stream.close()
        wait_until(lambda: not executor._reserved)
        gate.set()
        reading.join()
    wait_until(lambda: len(ended) >= 128)
    time.sleep(0.1)
    assert len(begun) == 128


def test_a_bad_response_is_never_served_and_a_fault_comes_in_its_turn(photos, remote, monkeypatch):
    dataset, read, calls = remote(photos), StoredObject.read, iter(range(10**6))
    expected = list(photos.local.batches(8, ["image"]))

    def garbling(self, *arguments):
        data = read(self, *arguments)
        return data[::-1] if next(calls) in (3, 90) else data

    monkeypatch.setattr(StoredObject, "read", garbling)
    assert_same(dataset.batches(8, ["image"]), expected)

    def failing(self, *arguments):
        if any(image in (data := read(self, *arguments)) for image in expected[20]["image"][:4]):
            raise ss.DataError("It has changed.", "changed")
        return data

    monkeypatch.setattr(StoredObject, "read", failing)
    stream, given = dataset.batches(8, ["image"]), []
    with pytest.raises(ss.DataError, match="It has changed"):
        given.extend(stream)
    assert_same(given, expected[:20])


def test_a_download_that_failed_long_before_its_turn_is_tried_again(photos, remote, monkeypatch):
    dataset, read, calls = remote(photos), StoredObject.read, iter(range(10**6))

    def failing_once(self, *arguments):
        if next(calls) == 200:
            raise ss.DataError("The keys have expired.", "store_refused")
        return read(self, *arguments)

    monkeypatch.setattr(StoredObject, "read", failing_once)
    monkeypatch.setattr(read_ahead, "_FRESH_SECONDS", 0)
    assert_same(*(ds.batches(8, ["id"]) for ds in (dataset, photos.local)))
    assert next(calls) > 200


def test_small_records_need_the_setting(store, remote, tmp_path):
    records = [{"id": number, "x": bytes([number % 251]) * 2000} for number in range(600)]
    small = Copies(store, tmp_path / "local", "small", records)
    with pytest.raises(ss.RequestError, match=r"--min-fetch-size \(SHARDSERVE_MIN_FETCH_SIZE\)"):
        next(remote(small).batches(32))
    assert_same(*(ds.batches(32) for ds in (remote(small, min_fetch_size=0), small.local)))


def test_windows_and_chunks_fetch_only_their_ranges(store, remote, fetched, tmp_path, monkeypatch):
    episodes = Copies(store, tmp_path / "local", "episodes", list(map(episode, range(40))))
    both = remote(episodes), episodes.local
    windows = [ds.windows({"frame": (0, 2)}) for ds in both]
    chunks = [ds.chunks("ids", 400) for ds in both]
    mixes = [ss.mix([(view, 1), (view, 2)], length=200) for view in windows]
    rows = len(windows[0])
    assert list(map(len, windows + chunks)) == [rows, rows, 100, 100]  # Item indexes are made.
    forbid_misses(monkeypatch)
    for views, name, shuffle, most in (
        (windows, "frame", True, rows * 40_000 * 0.9),
        (windows, "frame", False, episodes.size),
        (mixes, "frame", True, 200 * 40_000 * 0.9),
        (chunks, "ids", True, episodes.size / 8),
    ):
        fetched.clear()
        assert_same(*(view.batches(8, [name], shuffle=shuffle) for view in views))
        assert 0 < sum(fetched) < most


def test_packing_and_transforms(photos, remote, fetched, tmp_path, monkeypatch):
    both = remote(photos, cache_size=photos.size * 3 // 4), photos.local
    features = {"words": ss.Padded(), "id": None}
    with pytest.raises(ss.RequestError, match=f"Reading {PHOTOS} records at once"):
        next(both[0].batches(2, features, pack=16))
    assert_same(*(ds[::4].batches(2, features, pack=16, epochs=2) for ds in both))

    opened = {"cache_dir": tmp_path / "other", "transforms": TRANSFORMS}
    both = [shardserve.open(path, **opened) for path in (photos.url, photos.folder)]
    forbid_misses(monkeypatch)
    assert_same(*(ds.batches(16, PIXELS, apply=ss.Apply("noise")) for ds in both))


class Tree:
    """Twenty days, of which the last seven fit in half of the whole, in the store and locally."""

    def __init__(self, store, root, name, record_bytes, count, compress=bytes):
        self.url, self.folder, self.size = f"s3://data/{name}", root / name, 0
        for day in range(20):
            noise, first = random.Random(day), day * count
            ids = range(first, first + count)
            data = framed([{"id": id, "x": noise.randbytes(record_bytes)} for id in ids])
            write_file(root / (key := f"{name}/day={day}/part.tfrecord"), compress(data))
            store.bucket().put(key, compress(data))
            self.size += len(data)
        self.local = shardserve.open(self.folder, cache_dir=root / "cache")


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_some_days_of_a_tree_need_room_only_for_themselves(
    store, remote, fetched, tmp_path, compress
):
    tree = Tree(store, tmp_path / "local", f"small_{compress.__name__}", 500, 200, compress)
    both = remote(tree, cache_size=tree.size // 2), tree.local
    with pytest.raises(ss.RequestError, match="in the cache"):
        next(both[0].batches(64))

    def views(ds):
        yield (week := ds.where("day >= 13"))
        yield ds.where("day > 2").where("day >= 13")
        yield ds.where("day >= 13 and id > 2700")
        yield week.split({"a": 0.9, "b": 0.1})["a"]
        yield week.rename({"x": "y"})
        yield ss.mix([(week, 1), (ds.where("day == 19"), 1)])
        yield week.chunks("id", 1)

    for pair in zip(*map(views, both), strict=True):
        assert_same(*(view.batches(64, ["id"], epochs=2) for view in pair))
    assert 0 < len(fetched) <= 2 * 7  # Whole objects, not a page for each record.
    assert sum(fetched) < 0.4 * tree.size
    assert_same(*(ds.where("day < 7").batches(64, ["day", "x"]) for ds in both))


def test_days_that_do_not_fit_come_with_their_keys(store, remote, fetched, tmp_path, monkeypatch):
    tree = Tree(store, tmp_path / "local", "large", 20_000, 12)
    weeks = [ds.where("day >= 13") for ds in (remote(tree, cache_size=tree.size // 10), tree.local)]
    forbid_misses(monkeypatch)
    assert_same(*(week.batches(8, ["day"]) for week in weeks))
    assert not fetched
    assert_same(*(week.batches(8, ["x", "day", "id"]) for week in weeks))
    # Requests are widened to whole pages until the cache is full, however many that is by then.
    assert 0.99 < sum(fetched) / (tree.size * 7 / 20) < 1.3


def test_an_outage_in_the_middle_of_an_epoch_is_waited_out(store, photos, tmp_path):
    flags = ["--cache-dir", tmp_path, "--cache-size", photos.size // 4, "--stream-memory", "8MB"]
    with Server(photos.url, *flags) as server, ss.Client(server.url, retry_seconds=120) as client:
        both = client.dataset("photos"), photos.local
        stream, expected = (ds.batches(8, ["id", "image"], epochs=5) for ds in both)
        assert_same(islice(stream, 5), islice(expected, 5))
        store.kill_gateway()
        rest = in_background("test", lambda: list(stream))
        try:
            wait_until(lambda: 'code="store_unavailable"' in server.http.get("/metrics").text, 60)
        finally:
            store.start_gateway()
        assert_same(rest.result(), expected)


def test_new_data_keeps_a_state_and_an_overwritten_object_is_an_error(store, remote, tmp_path):
    days = Tree(store, tmp_path / "local", "growing", 20_000, 12)
    expected = list(days.local.batches(8, ["id", "x", "day"], epochs=40))
    with remote(days).batches(8, ["id", "x", "day"], epochs=40) as stream:
        assert_same(islice(stream, 5), expected[:5])
        state = stream.state_dict()

    def shard(letter):
        return framed([{"id": 200 + id, "x": letter * 20_000} for id in range(12)])

    store.bucket().put("growing/day=10/new.tfrecord", shard(b"n"))
    pinned = shardserve.open(days.url, cache_dir=tmp_path / "empty", state=state)
    stream = pinned.batches(8, ["id", "x", "day"], epochs=40)
    stream.load_state_dict(state)
    assert_same(islice(stream, 5), expected[5:10])

    for day in (17, 18, 19):  # Of the same size and layout as before.
        store.bucket().put(f"growing/day={day}/part.tfrecord", shard(b"o"))
    given = []
    with pytest.raises(ss.DataError, match=r"day=1[789]/part.tfrecord.* has changed") as caught:
        given.extend(stream)
    assert caught.value.code == "changed"
    assert_same(given, expected[10 : 10 + len(given)])
