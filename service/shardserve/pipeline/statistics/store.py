"""Statistics on request: computed once, in the background, and kept in the cache folder."""

import contextlib
import copy
import hashlib
import logging
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Self

from shardserve.catalog.cache import Cache, CacheError
from shardserve.catalog.catalog import Entry
from shardserve.catalog.snapshot import Snapshot
from shardserve.settings import Settings
from shardserve_client.errors import UnavailableError

from .compute import Digester, compute_statistics
from .report import Statistics

FORMAT_VERSION = 2

_DATASETS_AT_ONCE = 2
_MAX_THREADS = 4
"""Each holds a run of records, and more would only wait for the one that adds them up."""

logger = logging.getLogger("shardserve")


@dataclass
class Computation:
    snapshot: Snapshot
    siblings: list[Snapshot]
    progress: float = 0.0
    result: Future[Statistics] = field(init=False)

    @property
    def names(self) -> tuple[str, ...]:
        return self.snapshot.name, *(sibling.name for sibling in self.siblings)


class Datasets(Protocol):
    """A catalog, or the part of one that a token may see."""

    settings: Settings
    cache: Cache

    @property
    def entries(self) -> Mapping[str, Entry]: ...

    def snapshot(self, name: str) -> Snapshot: ...


class StatisticsStore:
    """The statistics of a catalog. Nothing is computed unasked: that would slow the streams."""

    def __init__(self, catalog: Datasets, digester: Digester | None = None) -> None:
        self._catalog = catalog
        self._digester = digester
        self._pool = ThreadPoolExecutor(_DATASETS_AT_ONCE, "shardserve-statistics")
        self._computations: dict[tuple[str, ...], Computation] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def within(self, catalog: Datasets) -> Self:
        """A store that shares this one's work, but compares and names only those datasets."""
        store = copy.copy(self)
        store._catalog = catalog
        return store

    def request(self, snapshot: Snapshot) -> Computation:
        wanted = Computation(snapshot, self._siblings(snapshot))
        with self._lock:
            known = self._computations.get(wanted.names)
            if known and (known.snapshot, known.siblings) == (snapshot, wanted.siblings):
                return known
            self._computations[wanted.names] = wanted
            wanted.result = self._pool.submit(self._obtain, wanted)
            return wanted

    def collect(self, computation: Computation) -> Statistics:
        """Waits for the result. After a failure, the next request tries again."""
        if computation.result.exception():
            with self._lock:
                if self._computations.get(computation.names) is computation:
                    del self._computations[computation.names]
        return computation.result.result()

    def close(self) -> None:
        self._closed.set()
        self._pool.shutdown(cancel_futures=True)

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

    def _obtain(self, computation: Computation) -> Statistics:
        def on_progress(progress: float) -> None:
            if self._closed.is_set():
                raise UnavailableError("The server is shutting down.", "shutting_down")
            computation.progress = progress

        path = self._path(computation)
        with contextlib.suppress(OSError, ValueError):
            checksum, document = path.read_bytes().split(b"\n", 1)
            if checksum == _checksum(document):
                return Statistics.model_validate_json(document)
        threads = min(self._catalog.settings.threads, _MAX_THREADS)
        statistics = compute_statistics(
            computation.snapshot, computation.siblings, threads, on_progress, self._digester
        )
        try:
            self._save(path, statistics)
        except CacheError as error:
            logger.warning(
                "The statistics of %s are not kept. %s", computation.snapshot.name, error
            )
        return statistics

    def _path(self, computation: Computation) -> Path:
        snapshot = computation.snapshot
        features = [(f.name, f.type) for f in snapshot.schema.values()]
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


def _checksum(document: bytes) -> bytes:
    """A file's first line. Without it, a flipped digit would be served as true."""
    return hashlib.sha256(document).hexdigest().encode()
