"""The way in."""

import os
from collections.abc import Iterable
from typing import Self

from .connection import Address, Connection
from .dataset import Dataset
from .errors import RequestError
from .remote import RemoteSource


class Client:
    """A Shardserve server, or a list of replicas. It may be pickled, and used after a fork.

    `url` and `token` default to SHARDSERVE_URL, in which commas part replicas, and
    SHARDSERVE_TOKEN. A request that meets `timeout` seconds of silence, or any other passing
    fault, is tried again until `retry_seconds` have gone by without progress.
    """

    def __init__(
        self,
        url: str | Iterable[str] | None = None,
        token: str | None = None,
        *,
        timeout: float = 60.0,
        retry_seconds: float = 30.0,
    ) -> None:
        if url is None:
            url = os.environ.get("SHARDSERVE_URL", "").replace(",", " ").split()
        if token is None:
            token = os.environ.get("SHARDSERVE_TOKEN", "").strip()
        urls = list(url) if isinstance(url, Iterable) and not isinstance(url, str) else [url]
        if not urls:
            raise RequestError("No server was named: pass its URL, or set SHARDSERVE_URL.")
        addresses = dict.fromkeys(Address(str(url).rstrip("/"), token, timeout) for url in urls)
        self._source = RemoteSource(list(map(Connection, addresses)), retry_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def datasets(self) -> list[str]:
        return self._source.names()

    def dataset(
        self, name: str, fingerprint: str | None = None, *, wait: float | None = None
    ) -> Dataset:
        """The dataset as it now is, or the snapshot with that `fingerprint`.

        If it is still being indexed, this waits: for `wait` seconds at most, if given.
        """
        return Dataset(self._source, self._source.describe(name, fingerprint, wait))

    def close(self) -> None:
        """Release idle connections. A stream has its own, which lasts until it is closed."""
        for connection in self._source.connections:
            connection.close()
