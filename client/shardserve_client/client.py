"""The client of a server, from which datasets are opened."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, Self

from .core.saved import open_pinned
from .dataset import Dataset
from .errors import RequestError
from .http.endpoint import Endpoint
from .http.remote import RemoteSource


class Client:
    """A Shardserve server, or a list of replicas. It may be pickled, and used after a fork.

    `url`, `token` and `ca` default to SHARDSERVE_URL, in which commas separate replicas,
    SHARDSERVE_TOKEN and SHARDSERVE_CA. `ca` is a file of the authorities to trust for https.
    A request that meets `timeout` seconds of silence, or any other transient fault, is tried
    again until `retry_seconds` have gone by without progress. Batches are compressed while that
    helps, on a slow link; `compress` forces it on or off.
    """

    def __init__(
        self,
        url: str | Iterable[str] | None = None,
        token: str | None = None,
        *,
        timeout: float = 60.0,
        retry_seconds: float = 30.0,
        ca: str | os.PathLike[str] | None = None,
        compress: bool | None = None,
    ) -> None:
        if compress not in (None, True, False):
            raise RequestError(f"compress must be True, False or None, not {compress!r:.80}.")
        if url is None:
            url = os.environ.get("SHARDSERVE_URL", "").replace(",", " ").split()
        if token is None:
            token = os.environ.get("SHARDSERVE_TOKEN", "").strip()
        urls = list(url) if isinstance(url, Iterable) and not isinstance(url, str) else [url]
        if not urls:
            raise RequestError("No server was named: pass its URL, or set SHARDSERVE_URL.")
        ca = ca or os.environ.get("SHARDSERVE_CA")
        trusted = str(Path(ca).absolute()) if ca else None
        distinct = dict.fromkeys(str(u).rstrip("/") for u in urls)
        endpoints = [Endpoint(u, token, timeout, trusted, compress) for u in distinct]
        self._source = RemoteSource(endpoints, retry_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def datasets(self) -> list[str]:
        return self._source.names()

    def dataset(
        self,
        name: str,
        fingerprint: str | None = None,
        *,
        state: Any = None,
        wait: float | None = None,
    ) -> Dataset:
        """The dataset as it now is, or the snapshot with that `fingerprint`.

        With `state`, it has the shards that the state was saved on, and none that came later. That
        is a stream's state, or a checkpoint of dicts and lists that holds one.

        If it is still being indexed, this waits: for `wait` seconds at most, if given.
        """
        describe = partial(self._source.describe, name, wait=wait)
        return Dataset(self._source, open_pinned(name, fingerprint, state, describe))

    def close(self) -> None:
        """Release idle connections. A stream has its own, which lasts until it is closed."""
        for endpoint in self._source.endpoints:
            endpoint.close()
