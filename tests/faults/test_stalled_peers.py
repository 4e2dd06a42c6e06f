"""Readers that stall, crawl or vanish cost the server nothing that lasts."""

import contextlib
import json
import socket
import ssl
import struct
import threading
import time

import httpx
import psutil
import pytest
import trustme
import uvicorn

import shardserve_client as ss
from shardserve.api.app import create_app
from shardserve.catalog.catalog import Catalog
from shardserve.settings import Settings
from support import Server, ids, wait_until, write_shard

ENDLESS = "/v1/datasets/d/batches?batch_size=100&epochs=99999"


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    records = [{"id": i, "filler": b"x" * 100_000} for i in range(100)]
    return write_shard(tmp_path_factory.mktemp("stalled") / "d.tfrecord", records)


def get(path):
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()


def connect(server, request, tls=None):
    peer = socket.socket()
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    peer.settimeout(60)
    peer.connect(("127.0.0.1", server.port))
    peer = tls.wrap_socket(peer, server_hostname="localhost") if tls else peer
    peer.sendall(request)
    return peer


@pytest.mark.slow
def test_no_thread_or_descriptor_outlasts_its_peer(shard):
    with Server(shard, "--stall-seconds", 0.5, "--threads", 1) as server:
        process = psutil.Process(server.process.pid)
        with ss.Client(server.url) as client:
            assert len(ids(client.dataset("d"))) == 100
        threads, descriptors = process.num_threads(), process.num_fds()
        stalled = [
            connect(server, request)
            for request in (
                b"",
                get("/healthz")[:-4],
                b"POST /v1/batches HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{",
                get("/v1/datasets/d/records?limit=100&whole=true"),
                get(ENDLESS),
                get(ENDLESS),
            )
        ]
        for peer in stalled[-3:]:
            assert peer.recv(12) == b"HTTP/1.1 200"
        stalled[-1].shutdown(socket.SHUT_WR)
        for number in range(40):
            with connect(server, get(ENDLESS)) as peer:
                peer.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", number % 2, 0)
                )
                peer.recv(number % 3)
        ports = {peer.getsockname()[1] for peer in stalled}
        wait_until(
            lambda: not any(c.raddr[1:] and c.raddr[1] in ports for c in process.net_connections())
        )
        # The pool that runs routes lets a thread go only when it is next used.
        wait_until(lambda: server.http.get("/v1/datasets") and process.num_threads() <= threads)
        wait_until(lambda: process.num_fds() <= descriptors + 1)
        assert "shardserve_open_streams 0" in server.http.get("/metrics").text
        for peer in stalled:
            peer.close()
    assert "Traceback" not in server.log and "ERROR" not in server.log


@pytest.mark.slow
def test_a_slow_reader_is_not_taken_for_a_stalled_one(shard, tmp_path):
    """Under TLS, where the transport's own buffer shows least."""
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("localhost", "127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(tls := ssl.create_default_context())
    server = Server(shard, "--stall-seconds", 2, "--tls-cert", pem, verify=tls)
    with server, connect(server, get(ENDLESS), tls) as reader:
        assert reader.recv(12) == b"HTTP/1.1 200"
        for _ in range(200):
            assert reader.recv(1 << 14)
            time.sleep(0.02)
        assert "shardserve_open_streams 1" in server.http.get("/metrics").text
        wait_until(lambda: "shardserve_open_streams 0" in server.http.get("/metrics").text)


@pytest.mark.slow
def test_many_paused_readers_stay_within_the_memory_for_streams(shard):
    with (
        Server(shard, "--stream-memory", "60MB", "--threads", 1) as server,
        contextlib.ExitStack() as stack,
    ):
        process, dataset = psutil.Process(server.process.pid), ss.Client(server.url).dataset("d")
        assert len(ids(dataset, features=None)) == 100
        before = peak = process.memory_info().rss
        readers = [stack.enter_context(connect(server, get(ENDLESS))) for _ in range(40)]
        for reader in readers:  # A batch each is 400 MB.
            assert reader.recv(12) == b"HTTP/1.1 200"
            peak = max(peak, process.memory_info().rss)
        assert ids(dataset) == list(range(100))
        assert peak - before < 200e6


@pytest.mark.slow
def test_a_host_that_cannot_push_back_gets_streams_in_parts(shard, monkeypatch):
    """As Ray Serve is given them, here under plain uvicorn."""
    pytest.importorskip("ray")
    from shardserve.cluster import replica

    monkeypatch.setattr(replica, "_PART_BYTES", 2_500_000)
    built = []
    monkeypatch.setattr("shardserve.api.stream._report", lambda run: built.append(run.steps))
    app = replica.InParts(create_app(Catalog(Settings(paths=[str(shard)]))))
    host = uvicorn.Server(uvicorn.Config(app, ws="none", log_config=None))
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    (thread := threading.Thread(target=host.run, args=([listener],))).start()
    try:
        stream = ss.Client(url, retry_seconds=0).dataset("d").batches(10, shuffle=False)
        assert [number for batch in stream for number in batch["id"]] == list(range(100))
        assert stream.stats.retries and sum(built) == 10  # None was built and thrown away.

        found, skip, is_whole = [], 0, False
        while not is_whole:
            asked = f"{url}/v1/datasets/d/batches?batch_size=10&shuffle=false&skip={skip}"
            with (
                httpx.stream(
                    "GET", asked, headers={"Accept": "application/jsonl"}, timeout=60
                ) as part,
                contextlib.suppress(httpx.RemoteProtocolError),
            ):
                lines = []
                lines.extend(part.iter_lines())
                is_whole = True
            if not is_whole:
                problem = json.loads(lines.pop().removeprefix("error: "))
                assert problem["code"] == "stream_too_long"
                assert f"after {len(lines) // 10} batches" in problem["detail"]
            found += [json.loads(line)["id"] for line in lines]
            skip += len(lines) // 10
        assert found == list(range(100)) and len(lines) < 100
    finally:
        host.should_exit = True
        thread.join()
