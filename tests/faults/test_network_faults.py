"""Whatever the network does, the client gives what it would have given, or says what is wrong."""

import asyncio
import random
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from crc32c import crc32c
from faulty_proxy import DOWN, UP, Fault, FaultyProxy

import shardserve
import shardserve_client as ss
from shardserve_client.core import checksum
from support import Server, wait_until, write_shard

COUNT = 37


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    rows = [{"id": i, "tokens": list(range(i % 7 + 1))} for i in range(COUNT)]
    heavy = [{"id": i, "filler": bytes([i]) * 100_000} for i in range(50)]
    return [
        write_shard(folder / f"{name}.tfrecord", records)
        for name, records in {"rows": rows, "rowr": rows[::-1], "heavy": heavy}.items()
    ]


@pytest.fixture(scope="module")
def server(shards):
    with Server(*shards, "--stall-seconds", 0.5, env={"SHARDSERVE_TOKEN": "sesame"}) as server:
        server.http.headers["Authorization"] = "Bearer sesame"
        len(ss.Client(server.url, "sesame").dataset("rows").where("id >= 12"))  # Never "computing".
        yield server
    assert "Traceback" not in server.log and "ERROR" not in server.log


@pytest.fixture
def proxy(server, monkeypatch):
    monkeypatch.setenv("SHARDSERVE_TOKEN", "sesame")
    monkeypatch.setattr("shardserve_client.http.retry._jitter.uniform", lambda low, high: 0.01)
    with FaultyProxy(server) as proxy:
        yield proxy


def plain(batch):
    return {name: value.tolist() for name, value in batch.items()}, batch.state


def everything(url, timeout=60):
    with ss.Client(url, timeout=timeout) as client:
        names, dataset = client.datasets(), client.dataset("rows")
        view = dataset.where("id >= 12")
        batches = list(map(plain, view.batches(10, seed=10)))
        return names, len(dataset), dataset.schema, len(view), view[11]["id"], batches


def everything_awaited(url, timeout=60):
    async def read():
        async with ss.AsyncClient(url, timeout=timeout) as client:
            names, dataset = await client.datasets(), await client.dataset("rows")
            view = await dataset.where("id >= 12")
            batches = [plain(batch) async for batch in view.batches(10, seed=10)]
            return names, len(dataset), dataset.schema, len(view), (await view[11])["id"], batches

    return asyncio.run(read())


def after(proxy, direction, pattern):
    """The offset of the byte after the first match, in what has been carried."""
    return re.search(pattern, proxy.carried[direction], re.DOTALL | re.IGNORECASE).end()


@pytest.mark.parametrize(
    "read", [everything, pytest.param(everything_awaited, marks=pytest.mark.slow)]
)
def test_a_change_that_still_parses_is_not_believed(proxy, read):
    expected = read(proxy.url)
    assert (expected[1], *expected[3:5]) == (COUNT, COUNT - 12, 23)
    faults = [
        Fault(UP, after(proxy, UP, rb"/row(?=s/schema)")),
        Fault(UP, after(proxy, UP, rb"id >= 1")),
        Fault(UP, after(proxy, UP, rb'"seed": 1')),
        Fault(UP, after(proxy, UP, rb'"batch_si')),
        Fault(UP, after(proxy, UP, rb'"position": 1(?=1)')),
        Fault(UP, after(proxy, UP, rb"Bearer ses")),
        Fault(UP, after(proxy, UP, rb"Accept: application/v")),
        Fault(UP, after(proxy, UP, rb"Content-Type: app")),
        Fault(DOWN, after(proxy, DOWN, rb'"name":"he')),
        Fault(DOWN, after(proxy, DOWN, rb'.*"records":3')),
        Fault(DOWN, after(proxy, DOWN, rb'"count":2')),
        Fault(DOWN, after(proxy, DOWN, rb"HTTP/1.1 "), bits=6),
        Fault(DOWN, after(proxy, DOWN, rb"vnd.shard")),
        Fault(DOWN, after(proxy, DOWN, rb"no-sto"), bits=128),
    ]
    unchecked = Fault(DOWN, after(proxy, DOWN, rb".*shardserve-check"))
    for chosen in [*([fault] for fault in faults), [unchecked, faults[10]]]:
        proxy.arm(*chosen)
        assert read(proxy.url) == expected, chosen
        assert not proxy.pending


@pytest.mark.slow
@pytest.mark.parametrize("read", [everything, everything_awaited])
@pytest.mark.parametrize(("kind", "cases"), [("flip", 60), ("cut", 16), ("stall", 4)])
def test_faults_at_seeded_points_change_nothing(proxy, read, kind, cases):
    expected, dice = read(proxy.url), random.Random(f"{read.__name__} {kind}")
    sizes = {direction: len(carried) - 50 for direction, carried in proxy.carried.items()}
    for direction in [UP, DOWN] * (cases // 2):
        offsets = dice.sample(range(sizes[direction]), dice.randint(1, 2))
        faults = [Fault(direction, at, kind, 1 << dice.randrange(8)) for at in offsets]
        proxy.arm(*faults)
        assert read(proxy.url, timeout=0.5) == expected, faults
        assert len(proxy.pending) < len(faults)


@pytest.mark.parametrize(
    "order",
    [
        {"last": "drop", "world_size": 2, "rank": 1},
        {"last": "wrap", "bucket_by": "tokens"},
        {"last": "pad", "pack": 16, "features": ["tokens"]},
    ],
)
def test_a_stream_goes_on_from_a_cut_before_any_frame(proxy, order):
    dataset = ss.Client(proxy.url).dataset("rows")
    proxy.arm()
    expected = list(map(plain, dataset.batches(8, epochs=2, **order)))
    frames = [found.start() for found in re.finditer(b"__metadata__", proxy.carried[DOWN])]
    assert len(frames) == len(expected) + 1
    for offset in frames:
        proxy.arm(Fault(DOWN, offset, "cut"))
        assert list(map(plain, dataset.batches(8, epochs=2, **order))) == expected
        assert not proxy.pending


def test_responses_that_are_always_changed_end_in_an_error_that_says_so(proxy):
    client = ss.Client(proxy.url, retry_seconds=0)
    client.datasets()
    proxy.arm(Fault(DOWN, after(proxy, DOWN, rb'"name":"he')))
    with pytest.raises(ss.UnavailableError, match="changed on the way"):
        ss.Client(proxy.url, retry_seconds=0).datasets()


def test_a_refusal_with_a_checksum_is_requested_once(proxy):
    with pytest.raises(ss.NotFoundError, match="Did you mean 'heavy'"):
        ss.Client(proxy.url).dataset("héavy")
    assert proxy.carried[UP].count(b"GET ") == 1


def test_the_checksum_never_changes(server):
    """Clients and servers of different releases must compute the same one."""
    headers, view = {"Content-Type": "application/json; charset=utf-8"}, b'{"dataset": "rows"}'
    response = server.http.post("/v1/count/records?b=%C3%A9&a=", content=view, headers=headers)
    covered = f'application/json{view.decode()}/v1/count/records?a=&b=é200{{"count":{COUNT}}}'
    assert response.headers["Shardserve-Checksum"] == f"{crc32c(covered.encode()):08x}"


def test_a_server_without_checksums_is_believed(proxy, monkeypatch):
    expected = everything(proxy.url)
    monkeypatch.setattr(checksum, "HEADER", "Not-Sent")
    assert everything(proxy.url) == expected
    with pytest.raises(ss.NotFoundError, match="Did you mean 'heavy'"):
        ss.Client(proxy.url).dataset("heave")


@pytest.mark.parametrize("token", ["sesame\n", "sésame"])
def test_a_token_that_cannot_be_sent_is_refused_and_not_shown(token):
    with pytest.raises(ss.RequestError, match="printable ASCII") as refusal:
        ss.Client("http://127.0.0.1:8000", token)
    assert "same" not in str(refusal.value)


def heavy_ids(batches):
    found = []
    for batch in batches:
        assert [filler[-1] for filler in batch["filler"]] == batch["id"].tolist()
        found += batch["id"].tolist()
    return found


@pytest.mark.slow
def test_a_reader_pauses_for_longer_than_every_timeout(server, shards):
    expected = heavy_ids(shardserve.open(shards[2]).batches(10, epochs=12))
    hasty = {"token": "sesame", "timeout": 3, "retry_seconds": 3}
    replicas = ss.Client([server.url, f"http://localhost:{server.port}"], **hasty)
    spread = replicas.dataset("heavy").batches(10, epochs=12, prefetch_bytes=0)
    first = next(spread)

    async def read():
        async with ss.AsyncClient(server.url, **hasty) as client:
            dataset = await client.dataset("heavy")
            stream = dataset.batches(10, epochs=12, prefetch_bytes=0)
            batches = [await anext(stream)]
            await asyncio.sleep(5.5)  # Idle connections are closed after 5.
            wait_until(lambda: "shardserve_open_streams 0" in server.http.get("/metrics").text)
            batches += [batch async for batch in stream]
            assert stream.stats.retries and len(await dataset.where("id < 9")) == 9
            return batches

    assert heavy_ids(asyncio.run(read())) == heavy_ids([first, *spread]) == expected


@pytest.mark.slow
def test_the_server_is_killed_and_comes_back(shards, tmp_path):
    arguments = (f"heavy={shards[2]}", "--cache-dir", tmp_path)
    expected = heavy_ids(shardserve.open(shards[2]).batches(10, epochs=40))
    with Server(*arguments) as first, ThreadPoolExecutor() as pool:
        dataset = ss.Client(first.url, retry_seconds=120).dataset("heavy")
        stream, stale = (dataset.batches(10, epochs=40, prefetch_bytes=0) for _ in range(2))
        seen = heavy_ids(islice(stream, 3))
        next(stale)
        first.process.kill()
        rest, record = pool.submit(heavy_ids, stream), pool.submit(dataset.__getitem__, 7)
        with Server(*arguments, port=first.port):
            assert seen + rest.result() == expected
            assert record.result()["id"] == 7
    with Server(f"heavy={shards[0]}", port=first.port), pytest.raises(ss.MismatchError):
        list(stale)


def test_every_request_takes_the_same_way_past_a_proxy(server, proxy, monkeypatch):
    """Python takes this NO_PROXY to cover the host, and httpx does not."""
    for name in ("http_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    url = f"http://localhost:{server.port}"
    expected = everything(url)
    assert f"POST {url}/v1/batches".encode() in proxy.carried[UP]
    proxy.arm()
    monkeypatch.setenv("NO_PROXY", ".localhost")
    assert everything(url) == expected and not proxy.carried[UP]
