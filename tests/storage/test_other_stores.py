"""gs:// and az://, against a mock on loopback that knows only listings and ranges."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

import shardserve
from support import framed, ids, numbered

OBJECTS = {f"set/{n}.tfrecord": framed(numbered(3, 3 * n)) for n in range(2)}
DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


def listing(prefix, is_azure):
    found = {key: len(data) for key, data in OBJECTS.items() if key.startswith(prefix)}
    if is_azure:
        blobs = "".join(
            f"<Blob><Name>{key}</Name><Properties><Last-Modified>{DATE}</Last-Modified>"
            f"<Etag>v1</Etag><Content-Length>{size}</Content-Length>"
            "<Content-Type>x/y</Content-Type></Properties></Blob>"
            for key, size in found.items()
        )
        return f"<EnumerationResults><Blobs>{blobs}</Blobs></EnumerationResults>"
    contents = "".join(
        f"<Contents><Key>{key}</Key><Size>{size}</Size><ETag>v1</ETag>"
        "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
        for key, size in found.items()
    )
    return f"<ListBucketResult>{contents}</ListBucketResult>"


class Mock(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        if query := parse_qs(url.query):
            return self.answer(200, listing(query["prefix"][0], "restype" in query).encode())
        if self.headers["If-Match"] != "v1":
            return self.answer(400, b"not pinned")
        if self.server.faults:
            return self.answer(self.server.faults.pop(), b"")
        data = OBJECTS[unquote(url.path).removeprefix("/data/")]
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.answer(206, data[first : last + 1], f"bytes {first}-{last}/{len(data)}")

    def answer(self, status, body, span=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "Content-Range": span, "Last-Modified": DATE}
        for name, value in {**headers, "ETag": "v1"}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_reads_are_pinned_and_throttling_is_waited_out(scheme, monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.faults = [503, 429]
        endpoint = f"http://127.0.0.1:{server.server_port}"
        account = dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
        account |= {"gcs_base_url": endpoint, "disable_oauth": True}
        variables = {
            "gs": {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account), "GOOGLE_BASE_URL": endpoint},
            "az": {
                "AZURE_STORAGE_ACCOUNT_NAME": "test",
                "AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(b"test-key").decode(),
                "AZURE_STORAGE_ENDPOINT": endpoint,
            },
        }
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
        for name, value in variables[scheme].items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert ids(shardserve.open(f"{scheme}://data/set")) == list(range(6))
            assert not server.faults
        finally:
            server.shutdown()
