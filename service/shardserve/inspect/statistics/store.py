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
from shardserve.execution.memo import Memo
from shardserve.storage.cache import Cache, CacheError

from .comparison import add_comparison
from .compute import Summarizer, compute_profile
from .profile import Profile
from .report import Statistics

FORMAT_VERSION = 3
_KEPT_BYTES = 64 << 20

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
        self._profiles: Memo[Profile] = Memo(_KEPT_BYTES)

    def within(self, catalog: Datasets) -> Self:
        """A store that shares this one's work, but compares and names only those datasets."""
        store = copy.copy(self)
        store._catalog = catalog
        return store

    def request(self, snapshot: Snapshot, compare: bool = True) -> Computation:
        siblings = self.siblings(snapshot) if compare else []
        wanted = Computation(snapshot, [self._catalog.snapshot(entry.name) for entry in siblings])
        known = self._computations.get(wanted.names)
        if known and (known.snapshot, known.siblings) == (snapshot, wanted.siblings):
            return known
        self._computations[wanted.names] = wanted
        return wanted

    def compute(
        self, computation: Computation, report: Callable[[float], None] = lambda progress: None
    ) -> Statistics:
        """Set the computation's result. Each split is read once, whichever was asked about."""
        family = [computation.snapshot, *computation.siblings]
        sizes = [snapshot.reader.size + 1 for snapshot in family]

        def profile(number: int) -> Profile:
            def on_progress(share: float) -> None:
                computation.progress = (sum(sizes[:number]) + share * sizes[number]) / sum(sizes)
                report(computation.progress)
                executor.checkpoint()

            return self._profile(family[number], on_progress)

        own = profile(0)
        lists = ("shared", "approximate", "comparisons", "warnings")
        copies = {name: copy.copy(getattr(own.statistics, name)) for name in lists}
        statistics = own.statistics.model_copy(update=copies)
        for number, sibling in enumerate(computation.siblings, 1):
            add_comparison(statistics, own, sibling.name, profile(number))
        computation.result = statistics
        return statistics

    def _profile(self, snapshot: Snapshot, on_progress: Callable[[float], None]) -> Profile:
        """From the cache folder, or else from every record."""
        path = self._path(snapshot)
        with contextlib.suppress(OSError, ValueError):
            return Profile.parse(path.read_bytes())

        def compute() -> Profile:
            profile = compute_profile(snapshot, on_progress, self._summarizer)
            try:
                self._save(path, profile)
            except CacheError as error:
                logger.warning("The statistics of %s are not kept. %s", snapshot.name, error)
            return profile

        return self._profiles.get(path, compute)

    def siblings(self, snapshot: Snapshot) -> list[Entry]:
        """A dataset that a reload has removed has none."""
        entries = self._catalog.entries
        own = entries.get(snapshot.name)
        return [
            entry
            for entry in entries.values()
            if own
            and entry is not own
            and entry.found.family == own.found.family
            and entry.status != "failed"
        ]

    def _path(self, snapshot: Snapshot) -> Path:
        schema = snapshot.schema
        features = [(f.name, f.type, f.partition, f.max_length == 1) for f in schema.values()]
        key = hashlib.sha256(ascii((snapshot.fingerprint, features)).encode())
        folder = self._catalog.cache.folder / f"statistics-v{FORMAT_VERSION}"
        return folder / f"{key.hexdigest()[:32]}.profile"

    def _save(self, path: Path, profile: Profile) -> None:
        cache = self._catalog.cache
        with cache.writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            with cache.create(path) as file:
                file.write(profile.serialize())
