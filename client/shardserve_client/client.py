"""The way in."""

from typing import Self

from .connection import Address, Connection
from .dataset import Dataset
from .remote import RemoteSource


class Client:
    """A Shardserve server. It, and its datasets, may be pickled and used after a fork.

    A request that meets `timeout` seconds of silence, or any other passing fault, is tried
    again until `retry_seconds` have gone by without progress.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        timeout: float = 60.0,
        retry_seconds: float = 30.0,
    ) -> None:
        self._source = RemoteSource(Connection(Address(url, token, timeout)), retry_seconds)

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
        self._source.connection.close()
