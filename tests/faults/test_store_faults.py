"""An S3 store that misbehaves as a real one cannot be made to: a mock on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

import shardserve
import shardserve_client as ss
from shardserve.catalog.discovery import discover
from shardserve.storage.object_store import StoredObject
from shardserve.storage.protocol import Retry
from support import framed, ids, numbered, wait_until

URL, DATA = "s3://data/set", framed(numbered(6))


class Mock(BaseHTTPRequestHandler):
    """Holds one object, and heeds no If-Match."""

    def do_GET(self):
        store, url = self.server, urlsplit(self.path)
        if url.query:
            etag = f"<ETag>{store.etag}</ETag>" if store.etag else ""
            found = (
                f"<Contents><Key>set/0.tfrecord</Key><Size>{len(store.data)}</Size>{etag}"
                f"<LastModified>{store.year}-01-01T00:00:00Z</LastModified></Contents>"
            )
            found = "" if "_shardserve" in url.query else found
            return self.respond(200, f"<ListBucketResult>{found}</ListBucketResult>".encode())
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = store.data[first : last + 1]
        span = f"bytes {first}-{first + len(body) - 1}/{len(store.data)}"
        fault = store.faults.pop() if store.faults else None
        if fault == "whole" or first == store.failing_byte:
            return self.respond(200 if fault else 500, store.data)
        if fault == "flipped":
            body = body[:-6] + b"?" + body[-5:]
        sent = body[:-3] if fault in ("cut", "short") else body
        self.respond(206, sent, span, len(sent if fault == "short" else body))

    def respond(self, status, body, span="", length=None):
        self.send_response(status)
        self.send_header("Content-Length", length or len(body))
        self.send_header("Content-Range", span)
        if self.server.etag:
            self.send_header("ETag", f'"{self.server.etag}"')
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def store(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.data, server.etag, server.year = DATA, "v1", 2024
        server.faults, server.failing_byte = [], None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_CONFIG_FILE": tmp_path / "absent",
            "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "absent",
            "SHARDSERVE_CACHE_DIR": tmp_path / "cache",
        }.items():
            monkeypatch.setenv(name, str(value))
        StoredObject.sniff.cache_clear()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def listed():
    return discover([URL]).datasets[0].shards[0].source


@pytest.mark.parametrize("fault", ["cut", "short", "flipped"])
def test_one_bad_response_condemns_nothing(store, tmp_path, fault):
    listed()
    store.faults = [fault]
    dataset = shardserve.open(URL)
    assert ids(dataset) == list(range(6)) and not store.faults
    for sparse in tmp_path.rglob("*.mirror"):
        sparse.write_bytes(bytes(len(DATA)))
    store.faults = [fault]
    assert ids(dataset) == list(range(6)) and not store.faults


@pytest.mark.parametrize(("etag", "data"), [("v2", framed(numbered(6, 1))), ("v1", DATA * 2)])
def test_a_store_that_ignores_the_condition_gives_no_other_version(store, etag, data):
    found = listed()
    store.etag, store.data = etag, data
    with pytest.raises(ss.DataError, match=r"set/0\.tfrecord has changed"):
        found.read(0, 10, Retry())


def test_without_etags_an_overwrite_of_the_same_size_is_noticed(store):
    store.etag = None
    assert ids(shardserve.open(URL)) == list(range(6))
    store.data, store.year = framed(numbered(6, 1)), 2025
    assert ids(shardserve.open(URL)) == list(range(1, 7))


def test_a_store_that_ignores_ranges_is_refused_rather_than_waited_for(store):
    found, store.faults = listed(), ["whole"]
    with pytest.raises(ss.DataError, match="non-partial response when range requested"):
        found.read(0, 10, Retry())


@pytest.mark.slow
def test_a_request_gives_up_even_while_others_succeed(store):
    found, store.failing_byte, errors = listed(), 1, []
    retry = Retry(0.3)

    def fail():
        with pytest.raises(ss.UnavailableError) as raised:
            found.read(1, 10, retry)
        errors.append(raised.value)

    threading.Thread(target=fail, daemon=True).start()
    try:
        wait_until(lambda: found.read(0, 10, Retry()) and errors)
    finally:
        retry.cancelled.set()
    assert errors[0].code == "store_unavailable"


@pytest.mark.slow
def test_a_long_wait_for_the_store_can_be_cancelled(store):
    found, store.failing_byte, retry = listed(), 1, Retry(3600)
    retry.cancelled.set()
    with pytest.raises(ss.UnavailableError):
        found.read(1, 10, retry)
