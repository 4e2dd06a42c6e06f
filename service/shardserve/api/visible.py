"""The catalog as one token sees it. What lies outside its scope does not seem to exist."""

from shardserve.catalog.catalog import BaseCatalog, Entry
from shardserve.catalog.files import Skipped
from shardserve.catalog.snapshot import Snapshot

from .auth import Grant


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
        return self._catalog.within(self._grant.patterns)

    @property
    def skipped(self) -> list[Skipped]:
        return self._catalog.skipped if self._grant.patterns is None else []

    def entry(self, name: str) -> Entry:
        return self._catalog.entry(name, self._grant.patterns)

    def snapshot(self, name: str, fingerprint: str | None = None) -> Snapshot:
        return self._catalog.snapshot(name, fingerprint, self._grant.patterns)
