"""Costly requests, abandoned or not, to a server with little memory: others are still served."""

import contextlib
import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import shardserve_client as ss
from support import Server, command, framed, ids, wait_until, write_file, write_shard

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")]

CAPPED = ["prlimit", f"--data={3 << 29}", "--cpu=120", *command("serve")]
ONE_POOL = {"OPENBLAS_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("overload")
    ten = [{"id": i, "tokens": [1] * (1 + i)} for i in range(10)]
    write_shard(root / "ten.tfrecord", ten)
    write_file(root / "many.tfrecord", framed(ten) * 30_000)
    write_shard(root / "large.tfrecord", [{"id": i, "x": bytes([i]) * 10**6} for i in range(64)])
    return sorted(root.iterdir())


@pytest.fixture
def server(paths):
    """It must also stop when told to, whatever it was doing."""
    with Server(*paths, "--threads", 2, program=CAPPED, env=ONE_POOL) as server:
        yield server
    assert "Traceback" not in server.log


def post(server, path, document, headers=""):
    body = json.dumps(document)
    peer = socket.create_connection(("127.0.0.1", server.port), 60)
    peer.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n{headers}"
        f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return peer


def assert_serves(server):
    with ss.Client(server.url) as client:
        assert ids(client.dataset("ten")) == list(range(10))
        assert len(ids(client.dataset("ten"), features=["id"], batch_size=1)) == 10
    for path in ("/metrics", "/v1/datasets/ten/records", "/v1/datasets/ten/records/0/raw"):
        assert server.http.get(path).status_code == 200


def is_idle(server):
    """By its share of the time that it could run, so that a busy machine does not seem idle."""
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(0.5)
    return sum(process.cpu_times()[:2]) - before <= 0.01


def packed(seed, **options):
    return {"view": {"dataset": "ten"}, "pack": {"tokens": 16}, "seed": seed, **options}


COSTLY = {
    "wrapped": (
        "/v1/batches",
        [{"view": {"dataset": "ten"}, "last": "wrap", "batch_size": 1 << 22, "features": ["id"]}]
        * 2,
    ),
    "counted": ("/v1/count/steps", [packed(seed, epochs=10**8) for seed in range(40)]),
    "skipped": ("/v1/batches", [packed(seed, epochs=None, skip=1 << 20) for seed in range(6)]),
}


@pytest.mark.parametrize("name", COSTLY)
def test_costly_work_takes_turns_and_stops_when_abandoned(server, name):
    path, plans = COSTLY[name]
    with contextlib.ExitStack() as peers:
        for plan in plans:
            peers.enter_context(post(server, path, plan))
        wait_until(lambda: not is_idle(server))
        assert_serves(server)
        with ss.Client(server.url) as client:
            assert len(list(client.dataset("ten").batches(2, pack=16))) == 2
    spent = sum(psutil.Process(server.process.pid).cpu_times()[:2])
    wait_until(lambda: is_idle(server))
    assert sum(psutil.Process(server.process.pid).cpu_times()[:2]) - spent < 1


def test_a_server_stops_in_the_middle_of_costly_work(paths):
    with contextlib.ExitStack() as peers, Server(*paths) as server:
        for path, plans in COSTLY.values():
            peers.enter_context(post(server, path, plans[0]))
        wait_until(lambda: not is_idle(server))


def test_polled_work_goes_on_while_somebody_asks(server):
    def ask(plan):
        return server.http.post("/v1/count/steps", json=plan, headers={"Prefer": "wait=0.01"})

    plan = packed(0, epochs=3000, batch_size=4)
    assert ask(plan).json()["code"] == "computing"
    assert wait_until(lambda: ask(plan).json().get("count")) == 3000

    assert ask(packed(0, epochs=10**8)).json()["code"] == "computing"
    wait_until(lambda: not is_idle(server))
    wait_until(lambda: is_idle(server), 30)


def test_polled_work_outlasts_the_upload_of_each_request(server):
    """Were it cancelled between them, each would begin it again, and none would get the count."""
    body = json.dumps(packed(0, epochs=3000, batch_size=4)).encode()

    def slowly():
        yield body[:1]
        time.sleep(6)
        yield body[1:]

    def ask(content):
        headers = {"Prefer": "wait=0.01", "Content-Type": "application/json"}
        return server.http.post("/v1/count/steps", content=content, headers=headers).json()

    assert ask(slowly())["code"] == "computing"
    assert wait_until(lambda: ask(slowly()).get("count"), 30) == 3000


def test_many_filters_share_a_few_threads(server):
    process = psutil.Process(server.process.pid)
    with contextlib.ExitStack() as stack:
        ops = ([{"op": "where", "expression": f"id < {n}"}] for n in range(400))
        peers = [
            stack.enter_context(post(server, "/v1/count/records", {"dataset": "many", "ops": op}))
            for op in ops
        ]
        assert_serves(server)
        for number, peer in enumerate(peers):
            assert process.num_threads() < 40
            with peer.makefile("rb") as response:
                while response.readline().strip():
                    pass
                assert json.loads(response.read1()) == {"count": 30_000 * min(number, 10)}


@pytest.mark.parametrize("budget", ["40MB", "1MB"])
def test_slow_ranks_are_not_dropped_when_memory_is_short(paths, budget):
    """Eight ranks in step, each of whose batches is more than a socket holds."""
    with Server(*paths, "--stream-memory", budget, program=CAPPED, env=ONE_POOL) as server:
        ds = ss.Client(server.url).dataset("large")
        options = {"epochs": None, "world_size": 8, "last": "wrap", "prefetch_bytes": 0}
        streams = [ds.batches(16, rank=rank, **options) for rank in range(8)]
        with ThreadPoolExecutor(8) as pool:
            for step in range(4):
                batches = list(pool.map(next, streams))
                for batch in batches:
                    assert list(batch["x"]) == [bytes([i]) * 10**6 for i in batch["id"]]
                assert (np.bincount(np.concatenate([b["id"] for b in batches])) == 2).all()
                time.sleep(2.5 if step < 2 else 0)
        assert [stream.stats.retries for stream in streams] == [0] * 8
        assert "reader_stalled" not in server.http.get("/metrics").text


def test_a_run_that_was_given_back_goes_on_at_the_same_byte(paths):
    """JSON Lines has no checksums to catch a slip."""
    url = "/v1/datasets/large/batches?batch_size=16&seed=3"
    accept = {"Accept": "application/x-ndjson"}
    with Server(*paths, "--stream-memory", "1MB") as server, contextlib.ExitStack() as stack:
        whole = server.http.get(url, headers=accept).content
        responses = [
            stack.enter_context(server.http.stream("GET", url, headers=accept)) for _ in range(3)
        ]
        assert all(response.read() == whole for response in responses)
