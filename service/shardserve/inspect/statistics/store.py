"""Statistics on request: computed once, and kept in the cache folder."""

import contextlib
import copy
import hashlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from shardserve.catalog.catalog import Entry
from shardserve.catalog.snapshot import Snapshot
from shardserve.execution.executor import executor
from shardserve.storage.cache import Cache, CacheError

from .compute import Summarizer, compute_statistics
from .report import Statistics

FORMAT_VERSION = 2

logger = logging.getLogger("shardserve")


@dataclass(eq=False)
class Computation:
    """The statistics of one snapshot, or how far they have come."""

    snapshot: Snapshot
    siblings: list[Snapshot]
    progress: float = 0.0
    result: Statistics | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return self.snapshot.name, *(sibling.name for sibling in self.siblings)


class Datasets(Protocol):
    """A catalog, or the part of one that a token may see."""

    cache: Cache

    @property
    def entries(self) -> Mapping[str, Entry]: ...

    def snapshot(self, name: str) -> Snapshot: ...


class StatisticsStore:
    """The statistics of a catalog. Nothing is computed unasked: that would slow the streams."""

    def __init__(self, catalog: Datasets, summarizer: Summarizer | None = None) -> None:
        self._catalog = catalog
        self._summarizer = summarizer
        self._computations: dict[tuple[str, ...], Computation] = {}

    def within(self, catalog: Datasets) -> Self:
        """A store that shares this one's work, but compares and names only those datasets."""
        store = copy.copy(self)
        store._catalog = catalog
        return store

    def request(self, snapshot: Snapshot) -> Computation:
        wanted = Computation(snapshot, self._siblings(snapshot))
        known = self._computations.get(wanted.names)
        if known and (known.snapshot, known.siblings) == (snapshot, wanted.siblings):
            return known
        self._computations[wanted.names] = wanted
        return wanted

    def compute(
        self, computation: Computation, report: Callable[[float], None] = lambda progress: None
    ) -> Statistics:
        """Set the computation's result, from the cache folder or else from every record."""

        def on_progress(progress: float) -> None:
            computation.progress = progress
            report(progress)
            executor.checkpoint()

        path = self._path(computation)
        if not (statistics := _load(path)):
            executor.require_permit(StatisticsStore)
            snapshot, siblings = computation.snapshot, computation.siblings
            statistics = compute_statistics(snapshot, siblings, on_progress, self._summarizer)
            try:
                self._save(path, statistics)
            except CacheError as error:
                logger.warning("The statistics of %s are not kept. %s", snapshot.name, error)
        computation.result = statistics
        return statistics

    def _siblings(self, snapshot: Snapshot) -> list[Snapshot]:
        """A dataset that a reload has removed has none."""
        entries = self._catalog.entries
        own = entries.get(snapshot.name)
        return [
            self._catalog.snapshot(entry.name)
            for entry in entries.values()
            if own
            and entry is not own
            and entry.found.family == own.found.family
            and entry.status != "failed"
        ]

    def _path(self, computation: Computation) -> Path:
        snapshot = computation.snapshot
        features = [(f.name, f.type, f.partition) for f in snapshot.schema.values()]
        siblings = [(sibling.name, sibling.fingerprint) for sibling in computation.siblings]
        key = hashlib.sha256(ascii((snapshot.fingerprint, features, siblings)).encode())
        folder = self._catalog.cache.folder / f"statistics-v{FORMAT_VERSION}"
        return folder / f"{key.hexdigest()[:32]}.json"

    def _save(self, path: Path, statistics: Statistics) -> None:
        cache = self._catalog.cache
        document = statistics.model_dump_json().encode()
        with cache.writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            with cache.create(path) as file:
                file.write(_checksum(document) + b"\n" + document)


def _load(path: Path) -> Statistics | None:
    with contextlib.suppress(OSError, ValueError):
        checksum, document = path.read_bytes().split(b"\n", 1)
        if checksum == _checksum(document):
            return Statistics.model_validate_json(document)
    return None


def _checksum(document: bytes) -> bytes:
    """A file's first line. Without it, a flipped digit would be served as true."""
    return hashlib.sha256(document).hexdigest().encode()
