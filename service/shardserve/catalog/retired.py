"""Snapshots that have been replaced or restored, kept for the streams that are pinned to them."""

import time
from collections.abc import Sequence

from .discovery import Found
from .snapshot import Snapshot

KEPT_SECONDS = 3600
"""From the last read, so that a stream may pause, lose its connection and come back."""

_IDLE_SECONDS = 300
_MAX_IDLE = 8
"""Of one dataset. Each holds maps of all its shards, and a process may have only so many."""
_MAX_KEPT = 32
"""Of one dataset, when a request has another restored."""

Patterns = Sequence[str] | None
"""The scope of a token. None is every dataset."""


class Retired:
    """The retired snapshots of a catalog, whose lock guards `add` and `drop`."""

    def __init__(self) -> None:
        self.snapshots: dict[Snapshot, Found] = {}
        """With the files of each, oldest first. Replaced whole, so that reading needs no lock."""

    def add(self, snapshot: Snapshot, found: Found) -> None:
        snapshot.reader.last_read = time.monotonic()
        key = snapshot.name, snapshot.fingerprint
        others = {s: f for s, f in self.snapshots.items() if (s.name, s.fingerprint) != key}
        self.snapshots = {**others, snapshot: found}

    def find(self, name: str, fingerprint: str, patterns: Patterns) -> Snapshot | None:
        for snapshot, found in reversed(self.snapshots.items()):
            is_named = name == found.name or name in found.former_names
            if snapshot.fingerprint == fingerprint and is_named and found.is_in_scope(patterns):
                snapshot.reader.last_read = time.monotonic()
                return snapshot
        return None

    def drop(self, snapshot: Snapshot) -> None:
        self.snapshots = {s: found for s, found in self.snapshots.items() if s is not snapshot}

    def surplus(self, name: str) -> list[Snapshot]:
        """Those of a dataset that are too many, and have gone unread for longest."""
        named = [snapshot for snapshot in self.snapshots if snapshot.name == name]
        return sorted(named, key=lambda s: -s.reader.last_read)[_MAX_KEPT:]

    def expired(self) -> list[Snapshot]:
        now, idle_names, expired = time.monotonic(), [], []
        for snapshot in sorted(self.snapshots, key=lambda s: -s.reader.last_read):
            if (idle := now - snapshot.reader.last_read) >= min(_IDLE_SECONDS, KEPT_SECONDS):
                idle_names.append(snapshot.name)
                if idle >= KEPT_SECONDS or idle_names.count(snapshot.name) > _MAX_IDLE:
                    expired.append(snapshot)
        return expired
