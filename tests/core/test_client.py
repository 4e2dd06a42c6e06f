"""The client against a real server."""

import asyncio
import gc
import json
import multiprocessing
import pickle
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx
import numpy as np
import psutil
import pytest
from filelock import FileLock

import shardserve
import shardserve_client as ss
from shardserve.storage.cache import Cache
from support import Server, ids, numbered, wait_until, write_shard

COUNT = 1000


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("client")
    records = [
        {"id": i, "x": [i + 0.5] * 300, "tags": [i] * (i % 3), "blob": bytes([i % 256]) * 4001}
        for i in range(COUNT)
    ]
    write_shard(root / "big" / "0.tfrecord", records)
    write_shard(root / "a b%c" / "0.tfrecord", numbered(10))
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server(*root.iterdir(), "--stall-seconds", 0.5) as server:
        yield server
    assert "Traceback" not in server.log and "ERROR" not in server.log


@pytest.fixture
def client(server):
    with ss.Client(server.url) as client:
        yield client


def connections(server):
    found = psutil.Process(server.process.pid).net_connections()
    return {connection.raddr for connection in found if connection.raddr}


def test_an_epoch(client, root):
    assert client.datasets() == ["a b%c", "big"]
    dataset = client.dataset("big")
    batches = list(dataset.batches(64, {**dataset.specs(), "pixels": ss.Raw("uint8", key="blob")}))
    seen = np.concatenate([batch.indices for batch in batches])
    assert seen.dtype == np.int64 and sorted(seen) == list(range(len(dataset)))
    assert seen.tolist() == ids(shardserve.open(root / "big"), shuffle=True)
    for batch in batches:
        assert isinstance(batch, dict) and batch.mask.all() and batch.epoch == 0
        assert (batch["x"] == batch.indices[:, None] + 0.5).all()
        assert (batch["pixels"] == batch.indices[:, None] % 256).all()
        assert batch["tags"].tolist() == [[i] * (i % 3) for i in batch.indices]
        for array in (batch["id"], batch["x"], batch["pixels"], batch["tags"].values):
            assert array.flags.writeable and array.flags.aligned and array.flags.c_contiguous
    copy = pickle.loads(pickle.dumps(batches[0]))
    assert (copy.state, copy["tags"].tolist()) == (batches[0].state, batches[0]["tags"].tolist())


def test_single_records(client):
    dataset = client.dataset("big")
    assert (dataset[17]["id"], dataset[17]["tags"].tolist()) == (17, [17, 17])
    assert dataset[-1]["blob"] == bytes([999 % 256]) * 4001
    with pytest.raises(IndexError, match="no record 1000"):
        dataset[COUNT]
    assert [record["id"] for record in client.dataset("a b%c")] == list(range(10))


def test_a_view_is_serialised_once_for_all_its_requests(server, monkeypatch):
    indices, dumped, dumps = list(range(COUNT))[::-1], [], json.dumps
    monkeypatch.setattr(json, "dumps", lambda *a, **k: dumped.append(dumps(*a, **k)) or dumped[-1])
    with ss.Client([server.url, f"http://localhost:{server.port}"]) as replicas:
        view = replicas.dataset("big")[indices]
        assert view[0]["id"] == COUNT - 1
        assert ids(view, batch_size=50) == ids(view) == indices
    assert sum("997, 996, 995" in text for text in dumped) == 1


def test_one_url_is_read_on_the_prefetch_thread(client):
    before = set(threading.enumerate())
    with client.dataset("big").batches(10, epochs=None) as stream:
        next(stream)
        assert [t.name for t in {*threading.enumerate()} - before] == ["shardserve-prefetch"]


def test_only_a_remote_stream_primes_the_allocator(client, root):
    """Freeing a large block makes glibc keep blocks up to that size from then on."""

    def peak(dataset):
        tracemalloc.start()
        try:
            assert ids(dataset) == list(range(10))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(shardserve.open(root / "a b%c")) < 16e6 < peak(client.dataset("a b%c"))


def test_errors_keep_their_kind_and_words(client):
    with pytest.raises(ss.NotFoundError, match="Did you mean 'big'"):
        client.dataset("bog")
    with pytest.raises(ss.MismatchError):
        client.dataset("big", fingerprint="0" * 32)
    for spec, row in [(ss.Fixed(2), 0), (ss.Fixed(dtype="uint8"), 256)]:
        with pytest.raises(ss.DataError, match=rf"0.tfrecord, record {row}, byte offset \d+: 'id'"):
            ids(client.dataset("big"), features={"id": spec})
    with pytest.raises(ss.RequestError, match="not a URL"):
        ss.Client("localhost:8000")


def test_a_server_that_is_not_there_or_says_nothing():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        for _ in range(2):
            with pytest.raises(ss.UnavailableError, match=url):
                ss.Client(url, timeout=0.1, retry_seconds=0.1).datasets()
            silent.listen()


def test_streams_are_one_shot_or_endless(client):
    dataset = client.dataset("a b%c")
    stream = dataset.batches(4, epochs=2)
    assert (len(stream), [batch.epoch for batch in stream], list(stream)) == (
        6,
        [0] * 3 + [1] * 3,
        [],
    )
    with dataset.batches(10, epoch=5, epochs=None) as endless:
        assert [batch.epoch for batch in islice(endless, 50)] == list(range(5, 55))
    assert list(endless) == []


def test_a_state_resumes_after_the_batch_handed_out(client):
    dataset = client.dataset("a b%c")
    batches = list(dataset.batches(3, seed=2, epochs=2))
    for done, batch in enumerate(batches, 1):
        resumed = dataset.batches(3, seed=2, epochs=2)
        resumed.load_state_dict(json.loads(json.dumps(batch.state)))
        assert [b["id"].tolist() for b in resumed] == [b["id"].tolist() for b in batches[done:]]


def test_prefetch_is_bounded_and_a_dropped_reader_resumes(client, server):
    dataset = client.dataset("big")
    before, memory = connections(server), psutil.Process().memory_info().rss
    stream = dataset.batches(100, epochs=60, prefetch_bytes=2_000_000)  # 300 MB in all.
    seen = [next(stream).indices]
    (ours,) = connections(server) - before
    wait_until(lambda: ours not in connections(server))
    assert psutil.Process().memory_info().rss - memory < 50e6
    seen += [batch.indices for batch in stream]
    assert np.concatenate(seen).tolist() == ids(dataset, shuffle=True, epochs=60)


def test_an_abandoned_stream_leaves_nothing_behind(client, server):
    dataset = client.dataset("big")
    before, threads = connections(server), set(threading.enumerate())
    for close in (True, False):
        stream = dataset.batches(10, epochs=None)
        next(stream)
        if close:
            stream.close()
        del stream
        gc.collect()
        assert set(threading.enumerate()) <= threads
    wait_until(lambda: connections(server) <= before)


def read_rank(dataset, rank):
    assert all(dataset[i]["id"] == i for i in range(rank, 40, 4))
    return ids(dataset, rank=rank, world_size=4, batch_size=10)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("local", [False, True])
def test_datasets_cross_into_other_processes(client, root, method, local):
    dataset = shardserve.open(root / "big") if local else client.dataset("big")
    with multiprocessing.get_context(method).Pool(2) as pool:
        parts = pool.starmap(read_rank, [(dataset, rank) for rank in range(4)])
    assert sorted(number for part in parts for number in part) == list(range(COUNT))


def test_many_streams_at_once(client):
    dataset = client.dataset("big")
    with ThreadPoolExecutor(12) as pool:
        orders = list(pool.map(lambda s: ids(dataset, shuffle=True, seed=s % 6), range(12)))
    assert orders[:6] == orders[6:] and len(set(map(tuple, orders))) == 6


def test_the_async_client_mirrors_it(server, client):
    async def read():
        async with ss.AsyncClient(server.url) as aclient:
            assert await aclient.datasets() == client.datasets()
            dataset, seen = await aclient.dataset("big"), []
            assert (len(dataset), (await dataset[3])["id"]) == (COUNT, 3)
            async with dataset.batches(64, ["id"], seed=1) as stream:
                cancelled = asyncio.ensure_future(anext(stream))
                await asyncio.sleep(0)
                cancelled.cancel()
                async for batch in stream:
                    seen += batch["id"].tolist()
                assert (len(stream), stream.state_dict()) == (16, batch.state)
            return seen

    assert asyncio.run(read()) == ids(client.dataset("big"), shuffle=True, seed=1)


@pytest.mark.parametrize("is_view", [False, True])
def test_async_streams_make_no_request_on_the_event_loop(tmp_path, monkeypatch, is_view):
    with shardserve.Writer(tmp_path, specs={"grid": ss.Tensor()}) as writer:
        for i in range(10):
            writer.write({"id": i, "grid": np.full((2, 2), i, np.int16)})
    # The first records must be read to learn this spec's type.
    features, threads = {"id": None, "grid": ss.Tensor(shape=(2, 2))}, set()

    def watched(method):
        def call(*arguments, **options):
            threads.add(threading.current_thread())
            return method(*arguments, **options)

        return call

    async def read(url):
        async with ss.AsyncClient(url) as client:
            whole = await client.dataset("grids")

            def open_stream(size=4, **options):
                dataset = whole.where("id >= 0") if is_view else whole
                return dataset.batches(size, features, **options)

            with pytest.raises(ss.RequestError, match="batch_size"):
                open_stream(0)
            with pytest.raises(ss.RequestError, match="column 4"):
                await whole.where("id = 1").batches(4)
            async with open_stream() as first:
                assert len(first) == 3
                batches = [await anext(first)]
            with pytest.raises(ss.MismatchError, match="seed"):
                open_stream(seed=1).load_state_dict(first.state_dict())
            rest = open_stream().map(lambda batch: {**batch, "id": -batch["id"]})
            rest.load_state_dict(first.state_dict())
            assert (rest.state_dict(), rest.stats.batches) == (first.state_dict(), 0)
            cancelled = asyncio.ensure_future(rest)
            await asyncio.sleep(0)
            cancelled.cancel()
            closed = open_stream()
            await closed.close()
            assert [batch async for batch in closed] == []
            return batches + [batch async for batch in rest]

    with Server(f"grids={tmp_path}") as server:
        monkeypatch.setattr(socket.socket, "sendall", watched(socket.socket.sendall))
        monkeypatch.setattr(httpx.Client, "send", watched(httpx.Client.send))
        first, *rest = asyncio.run(read(server.url))
        monkeypatch.undo()
    assert threads and threading.main_thread() not in threads
    assert sorted([*first["id"], *(-i for batch in rest for i in batch["id"])]) == list(range(10))
    assert all((batch["grid"][:, 0, 0] == -batch["id"]).all() for batch in rest)
    assert first["grid"].dtype == np.int16


def test_the_server_responds_while_it_indexes_and_the_client_waits(tmp_path):
    shard = write_shard(tmp_path / "slow.tfrecord", numbered(5))
    slot = Cache(tmp_path / "cache", 0).slot(shard)
    slot.folder.mkdir()
    lock = FileLock(slot.lock)  # As if another server were indexing the shard.
    lock.acquire()
    with Server(shard, "--cache-dir", tmp_path / "cache", ready=False) as server:
        assert [server.http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
        assert server.http.get("/v1/datasets/slow").json()["status"] == "indexing"
        assert server.http.get("/v1/datasets/slow/batches").headers["retry-after"] == "1"
        client = ss.Client(server.url, retry_seconds=0.05)
        with pytest.raises(ss.UnavailableError, match="still being indexed"):
            client.dataset("slow", wait=0.05)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(client.dataset, "slow")
            time.sleep(0.3)
            assert not waiting.done()
            lock.release()
            assert ids(waiting.result()) == list(range(5))
