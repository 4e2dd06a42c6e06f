"""The client behind forward proxies, and behind gateways that fail or redirect."""

import asyncio
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

import shardserve_client as ss
from shardserve_client.errors import to_problem
from shardserve_client.http.proxies import proxy_for
from support import Server, ids, numbered, write_shard

HTML = {"Content-Type": "text/html"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(write_shard(tmp_path_factory.mktemp("gateway") / "d.tfrecord", numbered(9))) as one:
        yield one


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("shardserve_client.http.retry._jitter.uniform", lambda low, high: 0.01)


class Gateway(BaseHTTPRequestHandler):
    """Gives what `answer` returns for a path; or if that is None, what the real server does."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self.path)
        path = httpx.URL(self.path).raw_path.decode()
        if not (answer := self.server.answer(path)):
            sent = {name: value for name, value in self.headers.items() if name != "Host"}
            real = self.server.upstream.request(self.command, path, content=body, headers=sent)
            kept = {n: v for n, v in real.headers.items() if n.startswith(("content-t", "shard"))}
            answer = real.status_code, kept, real.content
        status, headers, content = answer
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def gateway(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as gateway:
        gateway.upstream, gateway.seen, gateway.answer = server.http, [], lambda path: None
        gateway.url = f"http://127.0.0.1:{gateway.server_port}"
        threading.Thread(target=gateway.serve_forever, args=(0.01,)).start()
        yield gateway
        gateway.shutdown()


def read_sync(url, **options):
    with ss.Client(url, **options) as client:
        return ids(client.dataset("d"))


def read_async(url, **options):
    async def read():
        async with ss.AsyncClient(url, **options) as client:
            stream = (await client.dataset("d")).batches(4, shuffle=False)
            return [number async for batch in stream for number in batch["id"].tolist()]

    return asyncio.run(read())


both_clients = pytest.mark.parametrize("read", [read_sync, read_async])


@both_clients
@pytest.mark.parametrize(
    "failure",
    [(500, HTML, b"<h1>Oops"), (500, {}, b'{"message": "no"}'), (520, HTML, b""), (529, {}, b"")],
)
def test_a_gateways_failure_is_tried_again(gateway, read, failure):
    gateway.answer = lambda path: failure if gateway.seen.count(path) <= 4 else None
    assert read(gateway.url) == list(range(9))
    assert gateway.seen.count("/v1/batches") == 5
    gateway.answer = lambda path: failure
    with pytest.raises(ss.UnavailableError, match=f"Gave up .* {failure[0]} .* gateway"):
        read(gateway.url, retry_seconds=0)


@both_clients
@pytest.mark.parametrize("route", ["/v1/datasets/d", "/v1/batches"])
def test_the_servers_own_500_is_final(gateway, read, route):
    own = 500, {}, json.dumps(to_problem(ss.ShardserveError("The server failed."))).encode()
    gateway.answer = lambda path: own if path == route else None
    with pytest.raises(ss.ShardserveError, match=r"^The server failed") as raised:
        read(gateway.url)
    assert raised.value.code == "internal_error"


@both_clients
@pytest.mark.parametrize("route", ["/v1/datasets/d", "/v1/batches"])
@pytest.mark.parametrize(("status", "origin"), [(302, ""), (308, "https://me:secret@127.0.0.1:1")])
def test_a_redirect_is_shown_and_not_followed(gateway, read, route, status, origin):
    moved = status, {"Location": f"{origin}/moved?state=secret"}, b""
    gateway.answer = lambda path: moved if path == route else None
    with pytest.raises(ss.ShardserveError) as raised:
        read(gateway.url)
    target = "https://127.0.0.1:1" if origin else gateway.url
    assert f"{status} with a redirect to {target}/moved. " in str(raised.value)
    assert raised.value.code == "unexpected_response"
    assert not any("moved" in path for path in gateway.seen)


@both_clients
def test_a_range_in_no_proxy_keeps_every_request_from_the_proxy(server, gateway, read, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", gateway.url.removeprefix("http://"))
    monkeypatch.setenv("NO_PROXY", "fd00::/8, 127.0.0.0/8")
    assert read(server.url) == list(range(9)) and not gateway.seen
    monkeypatch.setenv("NO_PROXY", "fd00::/8, 127.1.0.0/16")
    assert read(server.url) == list(range(9))
    assert {f"{server.url}/v1/datasets/d", f"{server.url}/v1/batches"} <= set(gateway.seen)


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_direct"),
    [
        ("127.0.0.9/24", "127.0.0.200", True),
        ("127.0.0.0/25", "127.0.0.200", False),
        ("::/64", "[::1]", True),
        ("::1", "[::1]", True),
        ("[::1]", "[::1]", True),
        ("0.0.0.0/0", "[::1]", False),
        ("127.0.0.0/8", "localhost", False),
        ("127.0.0.0/99,,/", "127.0.0.1", False),
        ("other,*", "localhost", True),
        ("http://localhost", "localhost", True),
        ("https://localhost", "localhost", False),
        ("127.0.0.1:8000", "127.0.0.1", True),
        ("127.0.0.1:8001", "127.0.0.1", False),
    ],
)
def test_what_no_proxy_covers(monkeypatch, no_proxy, host, is_direct):
    monkeypatch.setenv("all_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert proxy_for(f"http://{host}:8000") == (None if is_direct else "http://127.0.0.1:1")
