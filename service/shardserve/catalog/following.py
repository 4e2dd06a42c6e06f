"""A worker's copy of its parent's catalog, and the parent's side of keeping it current.

Only the parent discovers, indexes and reloads. It counts its changes in shared memory, and a
worker that is behind that count fetches the catalog before it handles a request. So no request
sees an older catalog than a finished one saw, whichever workers they reach.
"""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from shardserve.settings import Settings
from shardserve.storage.cache import Cache
from shardserve_client.errors import ShardserveError

from .catalog import BaseCatalog, Catalog, Entry
from .indexer import Shard
from .reader import Reader
from .reloading import OUTAGE_SECONDS
from .restoring import Wanted
from .shutdown import shutting_down
from .snapshot import Snapshot

Key = int
"""The `id`, in the parent, of a part of the catalog that never changes, such as a snapshot."""

_REFRESH_SECONDS = 10


@dataclass(frozen=True)
class _Report:
    """What a worker sends to ask for the catalog."""

    known: set[Key]
    last_reads: dict[Key, float]
    invalid: list[Key]
    """Snapshots of records that turned out not to be there."""
    wanted: Wanted | None


@dataclass(frozen=True)
class _State:
    """The catalog at one generation. `parts` has only those that the worker lacks."""

    generation: int
    entries: list[tuple[Key, Key, int]]
    """Of each dataset: its files, its outcome, and the bytes indexed."""
    retired: list[tuple[Key, Key]]
    """Each snapshot, and its files."""
    skipped: Key
    is_reloading: bool
    keys: set[Key]
    parts: dict[Key, Any]
    refusal: ShardserveError | None = None
    """Why the snapshot that the worker wants cannot be restored."""


def serve_follower(catalog: Catalog, connection: Connection) -> None:
    """Respond to one worker until it exits."""
    held: dict[Key, Any] = {}  # Kept alive while the worker knows them, so that no id is reused.
    with connection, contextlib.suppress(EOFError, OSError):
        while True:
            report: _Report = connection.recv()
            held = {key: held[key] for key in report.known}
            _take_up(catalog, report, held)
            refusal = catalog.ask_for(report.wanted) if report.wanted else None
            connection.send(replace(_state(catalog, held), refusal=refusal))


def _take_up(catalog: Catalog, report: _Report, held: dict[Key, Any]) -> None:
    for key, last_read in report.last_reads.items():  # The monotonic clock is the machine's.
        held[key].reader.last_read = max(held[key].reader.last_read, last_read)
    for key in report.invalid:
        catalog.invalidate(held[key])


def _state(catalog: Catalog, held: dict[Key, Any]) -> _State:
    """Adds the new parts to `held`."""
    keys, parts = set(), {}

    def key_of(part: Any) -> Key:
        keys.add(key := id(part))
        if key not in held:
            held[key] = part
            parts[key] = replace(part, reader=None) if isinstance(part, Snapshot) else part  # type: ignore[arg-type]
        return key

    with catalog.lock:
        entries = [
            (key_of(entry.found), key_of(entry.outcome), round(entry.progress * entry.size))
            for entry in catalog.entries.values()
        ]
        retired = [(key_of(s), key_of(found)) for s, found in catalog.retired.snapshots.items()]
        generation, skipped = catalog.generation.value, key_of(catalog.skipped)
        return _State(generation, entries, retired, skipped, catalog.is_reloading, keys, parts)


class Follower(BaseCatalog):
    """A worker's catalog. It lists no folder and reads no sidecar."""

    def __init__(
        self, settings: Settings, generation: ctypes.c_uint64, connection: Connection
    ) -> None:
        super().__init__(settings, Cache(settings.cache_dir, settings.cache_size, checks=False))
        self.cache.outage_seconds = self.repairs.wait_seconds = OUTAGE_SECONDS
        self._latest, self._connection = generation, connection
        self._current: int | None = None
        self._parts: dict[Key, Any] = {}
        self._lock = threading.Lock()

    @property
    def is_stale(self) -> bool:
        return self._current != self._latest.value

    def refresh(self) -> None:
        with self._lock:
            if self.is_stale:
                self._fetch([])

    def ask_for(self, wanted: Wanted) -> ShardserveError | None:
        with self._lock:
            return self._fetch([], wanted)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Also refreshes between requests: to report reads, and to free what has been dropped."""

        def fetch() -> None:
            with self._lock, contextlib.suppress(ShardserveError):  # Requests report it.
                self._fetch([])

        def follow() -> None:
            while not self._cancelled.wait(_REFRESH_SECONDS):
                fetch()

        fetch()
        threading.Thread(target=follow, name="shardserve-follow", daemon=True).start()
        with contextlib.closing(self):
            yield

    def _fetch(self, invalid: list[Key], wanted: Wanted | None = None) -> ShardserveError | None:
        """The caller holds the lock."""
        reads = {k: p.reader.last_read for k, p in self._parts.items() if isinstance(p, Snapshot)}
        try:
            self._connection.send(_Report(set(self._parts), reads, invalid, wanted))
            state: _State = self._connection.recv()
        except (EOFError, OSError):
            raise shutting_down() from None
        new = {key: self._opened(key, part) for key, part in state.parts.items()}
        parts = self._parts = {k: p for k, p in (self._parts | new).items() if k in state.keys}
        entries = [Entry(parts[found], parts[out], {0: done}) for found, out, done in state.entries]
        retired = {parts[snapshot]: parts[found] for snapshot, found in state.retired}
        # In this order, a request in progress finds its snapshot in one place or the other.
        self.retired.snapshots = self.retired.snapshots | retired
        self.entries = {entry.name: entry for entry in entries}
        self.retired.snapshots = retired
        self.skipped, self.is_reloading = parts[state.skipped], state.is_reloading
        # Progress moves within a generation, so a catalog that is indexing is always stale.
        self._current = state.generation if self.is_indexed else None
        return state.refusal

    def _opened(self, key: Key, part: Any) -> Any:
        if not isinstance(part, Snapshot):
            return part
        shards = [replace(shard, slot=self.cache.adopt(shard.slot)) for shard in part.shards]
        reader = Reader(shards, partial(self._repair, key), self.cache)
        return replace(part, shards=shards, reader=reader)

    def _repair(self, key: Key, shard: Shard) -> None:
        if self.repairs.run(shard):
            return
        with self._lock:
            if isinstance(snapshot := self._parts.get(key), Snapshot) and shard in snapshot.shards:
                self._fetch([key])
