"""A mock of S3, Google Cloud Storage and Azure on loopback, with their credential services."""

import gzip
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

DATE = "Mon, 01 Jan 2024 00:00:00 GMT"
NEVER = "2100-01-01T00:00:00Z"


@dataclass
class Stored:
    """An object that is unusual."""

    data: bytes
    refusal: tuple[int, str] | None = None
    is_gzip_encoded: bool = False
    is_always_inflated: bool = False
    is_chunked: bool = False


@dataclass
class MockStore:
    """The bucket `data`. A request is from an access key, a bearer token, or None."""

    objects: dict = field(default_factory=dict)
    allowed: set = field(default_factory=lambda: {"test"})
    refusal: tuple[int, str] = (403, "InvalidAccessKeyId")
    region: str | None = None
    unlistable: str | None = None
    page: int = 1000
    faults: list = field(default_factory=list)
    """For each of the next requests to the bucket: None, or a delay and a status."""
    requests: list = field(default_factory=list)
    """Who made each request to the bucket, and its headers."""
    grants: int = 0
    instance_key: str | None = None

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._server.store, self._server.request_queue_size = self, 128
        self._server.server_bind()
        self._server.server_activate()
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()

    def stored(self, key):
        found = self.objects[key]
        return found if isinstance(found, Stored) else Stored(found)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        store, url = self.server.store, urlsplit(self.path)
        if not url.path.startswith("/data"):
            return self.grant(url.path)
        signature = self.headers["Authorization"] or ""
        who = re.search(r"(?:Credential=|Bearer |SharedKey )([^/:]+)", signature)
        store.requests.append((who := who and who[1], self.headers))
        if store.region and f"/{store.region}/" not in signature:
            return self.refuse(301, "PermanentRedirect", {"x-amz-bucket-region": store.region})
        if who not in store.allowed:
            return self.refuse(*store.refusal)
        if store.faults and (fault := store.faults.pop(0)):
            time.sleep(fault[0])
            return self.refuse(fault[1], "SlowDown")
        if url.query:
            return self.list(dict(parse_qsl(url.query)))
        self.read(unquote(url.path).removeprefix("/data/"))

    do_HEAD = do_POST = do_PUT = do_GET

    def grant(self, path):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.store.grants += 1
        if path.startswith("/latest/") and (key := self.server.store.instance_key):
            keys = {"AccessKeyId": key, "SecretAccessKey": "s", "Token": "t", "Expiration": NEVER}
            reply = json.dumps(keys) if path.endswith("/role") else "role"
        elif path == "/federation/credentials":
            keys = {"accessKeyId": "sso", "secretAccessKey": "s", "sessionToken": "t"}
            reply = json.dumps({"roleCredentials": {**keys, "expiration": 4102444800000}})
        elif b"Action=AssumeRole" in body:
            reply = (
                "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>role</AccessKeyId>"
                "<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken><Expiration>"
                f"{NEVER}</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"
            )
        elif b"subject_token=from-the-pod" in body:
            reply = json.dumps({"access_token": "federated", "expires_in": 3600})
        else:
            return self.refuse(404, "NotFound")
        self.respond(200, reply.encode())

    def list(self, query):
        store, prefix = self.server.store, query.get("prefix", "")
        if prefix == store.unlistable:
            return self.refuse(403, "AccessDenied")
        below = [key.removeprefix(prefix) for key in store.objects if key.startswith(prefix)]
        if "delimiter" in query:
            below = {"".join(rest.partition("/")[:2]) for rest in below}
        start = int(query.get("continuation-token", 0))
        is_azure, entries = "restype" in query, []
        for rest in sorted(below)[start : (stop := start + store.page)]:
            name = quote(prefix + rest) if "encoding-type" in query else prefix + rest
            if rest.endswith("/") and "delimiter" in query:
                outer, inner = ("BlobPrefix", "Name") if is_azure else ("CommonPrefixes", "Prefix")
                entries.append(f"<{outer}><{inner}>{name}</{inner}></{outer}>")
                continue
            size = len(store.stored(prefix + rest).data)
            entries.append(
                f"<Blob><Name>{name}</Name><Properties><Last-Modified>{DATE}</Last-Modified>"
                f"<Etag>v1</Etag><Content-Length>{size}</Content-Length>"
                "<Content-Type>x/y</Content-Type></Properties></Blob>"
                if is_azure
                else f"<Contents><Key>{name}</Key><Size>{size}</Size><ETag>v1</ETag>"
                "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
            )
        entries.sort(key=lambda entry: entry[:7])
        if "encoding-type" in query:
            entries.append("<EncodingType>url</EncodingType>")
        if stop < len(below):
            entries.append(f"<NextContinuationToken>{stop}</NextContinuationToken>")
            entries.append("<IsTruncated>true</IsTruncated>")
        body = f"<ListBucketResult>{''.join(entries)}</ListBucketResult>"
        if is_azure:
            body = f"<EnumerationResults><Blobs>{''.join(entries)}</Blobs></EnumerationResults>"
        self.respond(200, body.encode())

    def read(self, key):
        stored = self.server.store.stored(key)
        if self.headers["If-Match"] != "v1":
            return self.refuse(400, "NotPinned")
        if stored.refusal:
            return self.refuse(*stored.refusal)
        takes_gzip = "gzip" in (self.headers["Accept-Encoding"] or "")
        if stored.is_always_inflated or (stored.is_gzip_encoded and not takes_gzip):
            return self.respond(200, gzip.decompress(stored.data), has_length=False)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        headers = {"Content-Range": f"bytes {first}-{last}/{len(stored.data)}", "ETag": "v1"}
        headers |= {"Content-Encoding": "gzip"} if stored.is_gzip_encoded else {}
        self.respond(206, stored.data[first : last + 1], headers, not stored.is_chunked)

    def refuse(self, status, code, headers=None):
        self.respond(status, f"<Error><Code>{code}</Code></Error>".encode(), headers)

    def respond(self, status, body, headers=None, has_length=True):
        self.send_response(status)
        length = {"Content-Length": len(body)} if has_length else {}
        for name, value in {**length, "Last-Modified": DATE, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass
