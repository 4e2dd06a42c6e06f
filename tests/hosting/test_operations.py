"""Metrics and limits, on real servers."""

import contextlib
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

import shardserve_client as ss
from support import Server, ids, wait_until, write_shard

PIXEL = b"GIF89a\1\0\1\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    records = [{"id": i, "image": PIXEL, "filler": bytes(50_000)} for i in range(100)]
    return write_shard(tmp_path_factory.mktemp("operations") / "d.tfrecord", records)


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {
        ":".join([s.name.removeprefix("shardserve_"), *s.labels.values()]): s.value for s in samples
    }


@contextlib.contextmanager
def paused_reader(server):
    with socket.create_connection(("127.0.0.1", server.port)) as reader:
        request = "GET /v1/datasets/d/batches?batch_size=100&epochs=99999 HTTP/1.1"
        reader.sendall(f"{request}\r\nHost: localhost\r\n\r\n".encode())
        assert reader.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
        yield


@pytest.mark.parametrize("workers", [1, 2])
def test_metrics_add_up(shard, workers):
    with Server(shard, "--workers", workers) as server:
        dataset = ss.Client(server.url).dataset("d")
        for _ in range(8):
            assert len(ids(dataset, features={"id": ss.Fixed(), "image": ss.Image(2)})) == 100
        with pytest.raises(ss.DataError):
            ids(dataset, features={"id": ss.Fixed(2)})
        found = wait_until(lambda: (m := metrics(server))["open_streams"] == 0 and m)
        assert (
            found["records_total"] == found["cache_hits_total"] + found["cache_misses_total"] == 800
        )
        assert found["cache_hits_total"] > 700 and found["bytes_total"] > 800 * 12
        assert found["errors_total:bad_feature"] == found["requests_total:422"] == 1
        assert all(found[f"stage_seconds_total:{s}"] > 0 for s in ("read", "decode", "send"))
        with paused_reader(server), paused_reader(server):
            assert metrics(server)["open_streams"] == 2


def test_limits_refuse_quickly_and_paused_readers_starve_nobody(shard):
    with Server(shard, "--max-streams", 3) as server, contextlib.ExitStack() as readers:
        dataset = ss.Client(server.url).dataset("d")
        for _ in range(2):
            readers.enter_context(paused_reader(server))
        assert ids(dataset) == list(range(100))
        wait_until(lambda: metrics(server)["open_streams"] == 2)
        readers.enter_context(paused_reader(server))
        refused = server.http.get("/v1/datasets/d/batches")
        assert (refused.status_code, refused.json()["code"]) == (503, "too_many_streams")
        assert refused.headers["retry-after"] == "1"
        assert server.http.get("/v1/datasets/d/records/0").status_code == 200

        with socket.create_connection(("127.0.0.1", server.port)) as sender:
            head = "POST /v1/batches HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999"
            sender.sendall(f"{head}\r\n\r\n".encode())
            answer = sender.recv(4096)
        assert answer.startswith(b"HTTP/1.1 413") and b"application/problem+json" in answer
        undeclared = server.http.post("/v1/batches", content=(bytes(1 << 20) for _ in range(65)))
        assert undeclared.json()["code"] == "request_too_large"


def test_a_paused_reader_shuts_nobody_out_and_is_not_dropped(shard):
    arguments = (shard, "--stream-memory", "1MB", "--stall-seconds", 9999)
    with Server(*arguments) as server, paused_reader(server):
        assert ids(ss.Client(server.url).dataset("d")) == list(range(100))
        wait_until(lambda: metrics(server)["open_streams"] == 1)
        assert "errors_total:reader_stalled" not in metrics(server)
