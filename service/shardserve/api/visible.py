"""The catalog as one token sees it. What lies outside its scope does not seem to exist."""

from shardserve.catalog.catalog import BaseCatalog, Entry
from shardserve.catalog.files import Skipped
from shardserve.catalog.snapshot import Snapshot
from shardserve_client.errors import NotFoundError, unknown_name

from .access import Grant


class VisibleCatalog:
    def __init__(self, catalog: BaseCatalog, grant: Grant) -> None:
        self._catalog = catalog
        self._grant = grant
        self.settings, self.cache = catalog.settings, catalog.cache

    @property
    def is_settled(self) -> bool:
        """Of the whole server, as `/readyz` tells anyone."""
        return self._catalog.is_settled

    @property
    def entries(self) -> dict[str, Entry]:
        return {n: entry for n, entry in self._catalog.entries.items() if self._grant.allows(n)}

    @property
    def skipped(self) -> list[Skipped]:
        return self._catalog.skipped if self._grant.patterns is None else []

    def entry(self, name: str) -> Entry:
        self._require(name)
        if (entry := self._catalog.entries.get(name)) is None:
            raise self._unknown(name)
        return entry

    def snapshot(self, name: str, fingerprint: str | None = None) -> Snapshot:
        self._require(name)
        try:
            return self._catalog.snapshot(name, fingerprint)
        except NotFoundError as error:  # Its message lists every dataset.
            raise self._unknown(name) if error.code == "unknown_dataset" else error from None

    def _require(self, name: str) -> None:
        if not self._grant.allows(name):
            raise self._unknown(name)

    def _unknown(self, name: str) -> NotFoundError:
        return NotFoundError(unknown_name("dataset", name, self.entries), "unknown_dataset")
