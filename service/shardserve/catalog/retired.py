"""Snapshots that a reload has replaced, kept for the streams that are pinned to them."""

import threading
import time

from .snapshot import Snapshot

KEPT_SECONDS = 3600
"""From the last read, so that a stream may pause, lose its connection and come back."""

_IDLE_SECONDS = 300
_MAX_IDLE = 8
"""Of one dataset. Each holds maps of all its shards, and a process may have only so many."""


class Retired:
    def __init__(self) -> None:
        self.snapshots: dict[tuple[str, str], Snapshot] = {}
        """Replaced whole at each change, so that reading it needs no lock."""
        self._lock = threading.Lock()

    def add(self, snapshot: Snapshot) -> None:
        snapshot.reader.last_read = time.monotonic()
        with self._lock:
            self.snapshots = {**self.snapshots, (snapshot.name, snapshot.fingerprint): snapshot}

    def find(self, name: str, fingerprint: str) -> Snapshot | None:
        if snapshot := self.snapshots.get((name, fingerprint)):
            snapshot.reader.last_read = time.monotonic()
        return snapshot

    def drop(self, snapshot: Snapshot) -> None:
        with self._lock:
            self.snapshots = {key: s for key, s in self.snapshots.items() if s is not snapshot}

    def expired(self) -> list[Snapshot]:
        now, idle_names, expired = time.monotonic(), [], []
        for snapshot in sorted(self.snapshots.values(), key=lambda s: -s.reader.last_read):
            if (idle := now - snapshot.reader.last_read) >= min(_IDLE_SECONDS, KEPT_SECONDS):
                idle_names.append(snapshot.name)
                if idle >= KEPT_SECONDS or idle_names.count(snapshot.name) > _MAX_IDLE:
                    expired.append(snapshot)
        return expired
