"""Objects in a store, each pinned to the version that was listed."""

import io
import os
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import BinaryIO, TypeVar, cast

from shardserve_client.errors import RequestError

from .cache import digest
from .object_store import SCHEMES, Patience, bucket_at

T = TypeVar("T")

REQUESTS_AT_ONCE = 32

_URL = re.compile(r"(?P<scheme>[a-zA-Z][a-zA-Z0-9]+)://(?P<bucket>[^/]*)/*(?P<key>.*)", re.S)
_GLANCE_BYTES = 1 << 14
_STREAM_BYTES = 4 << 20
_STREAM_AHEAD = 3


def split_url(path: str) -> tuple[str, str] | None:
    """The bucket's URL and the key, or None for a local path."""
    if not (match := _URL.fullmatch(path)):
        return None
    if match["scheme"] not in SCHEMES or not match["bucket"]:
        forms = ", ".join(f"{scheme}://BUCKET/PATH" for scheme in SCHEMES)
        raise RequestError(f"{path} is neither a local path nor one of {forms}.")
    return f"{match['scheme']}://{match['bucket']}", match["key"]


def in_background(purpose: str, work: Callable[[], T]) -> Future[T]:
    """Each purpose has its own threads, so that work for one may wait on work for another."""
    return _pool(purpose, os.getpid()).submit(work)


def results_of(futures: list[Future[T]]) -> list[T]:
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


@cache
def _pool(purpose: str, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(REQUESTS_AT_ONCE, f"shardserve-{purpose}")


@dataclass(frozen=True)
class StoredObject:
    bucket: str
    key: str
    size: int
    etag: str | None
    modified: str = ""
    """Stands for the version in a store that gives no ETag."""

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}"

    @property
    def stamp(self) -> str:
        return digest(f"{self.size}:{self.etag or self.modified}".encode())

    def read(self, start: int, stop: int, patience: Patience) -> bytes:
        if (stop := min(stop, self.size)) <= start:
            return b""
        return bucket_at(self.bucket).read(self.key, self.etag, self.size, (start, stop), patience)

    def open(self, patience: Patience, in_full: bool = False) -> BinaryIO:
        """With `in_full`, requests are large and run ahead of the reader."""
        sizes = (_STREAM_BYTES, _STREAM_AHEAD) if in_full else (_GLANCE_BYTES, 0)
        return cast(BinaryIO, _ObjectFile(self, patience, *sizes))


class _ObjectFile(io.BufferedIOBase):
    def __init__(self, source: StoredObject, patience: Patience, piece: int, ahead: int) -> None:
        self._source, self._patience = source, patience
        self._piece, self._ahead = piece, ahead
        self._position = 0
        self._pieces: dict[int, Future[bytes]] = {}

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        end, parts = self._source.size, []
        stop = end if size is None or size < 0 else min(end, self._position + size)
        while self._position < stop:
            number, skip = divmod(self._position, self._piece)
            self._pieces = {
                n: self._pieces.get(n) or self._request(n * self._piece)
                for n in range(number, number + self._ahead + 1)
            }
            parts.append(self._pieces[number].result()[skip : skip + stop - self._position])
            self._position += len(parts[-1])
        return b"".join(parts)

    def _request(self, start: int) -> Future[bytes]:
        source, stop, patience = self._source, start + self._piece, self._patience
        return in_background("stream", lambda: source.read(start, stop, patience))
