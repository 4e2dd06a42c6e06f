"""The checksum that ties a JSON response to its request.

Frames carry their own. Without this, one changed digit would give a dataset another length.
"""

from urllib.parse import parse_qsl

from crc32c import crc32c

HEADER = "Shardserve-Checksum"


class Checksum:
    """The CRC32C of a request and its response. The target is decoded: proxies respell it."""

    def __init__(self, path: str, query: bytes, content_type: str) -> None:
        pairs = sorted(parse_qsl(query.decode("latin-1"), keep_blank_values=True))
        self._target = f"{path}?{'&'.join(map('='.join, pairs))}"
        self._media_type = content_type.partition(";")[0].encode()
        self._body: int | None = None

    def add_body(self, part: bytes) -> None:
        if part:
            so_far = crc32c(self._media_type) if self._body is None else self._body
            self._body = crc32c(part, so_far)

    def of(self, status: int, response: bytes) -> str:
        middle = f"{self._target}{status}".encode(errors="replace")
        return f"{crc32c(response, crc32c(middle, self._body or 0)):08x}"
