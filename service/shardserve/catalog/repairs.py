"""Making a shard's cached files anew, under the readers that found them bad."""

import logging
import os
import threading
from concurrent import futures
from pathlib import Path

from shardserve.storage.cache import Cache
from shardserve.storage.threads import in_background
from shardserve_client.errors import UnavailableError

from .indexer import Indexer, Interrupted, Shard
from .shutdown import shutting_down

logger = logging.getLogger("shardserve")


class Repairs:
    """The repairs under way: one for a shard, which goes on after its readers have left."""

    def __init__(self, cache: Cache, cancelled: threading.Event) -> None:
        self.wait_seconds: float | None = None
        """After so long, a reader is told to come back, and the work goes on."""
        self._cache, self._cancelled = cache, cancelled
        self._running: dict[tuple[int, Path], futures.Future[bool]] = {}

    def run(self, shard: Shard) -> bool:
        """False if the shard turns out to hold other records than its index said."""
        key = os.getpid(), shard.slot.index  # Another process's threads would never finish.

        def forget_success(work: futures.Future[bool]) -> None:
            if not work.exception() and work.result():
                self._running.pop(key, None)

        if (work := self._running.get(key)) is None:
            work = self._running[key] = in_background("repair", lambda: self._rebuild(shard))
            work.add_done_callback(forget_success)
        if not futures.wait([work], self.wait_seconds).done:
            raise UnavailableError(f"{shard.file.label} is being indexed again.", "indexing")
        self._running.pop(key, None)  # A failure stays until now, so that someone hears of it.
        return work.result()

    def _rebuild(self, shard: Shard) -> bool:
        logger.warning("Rebuilding what the cache holds for %s.", shard.file.label)
        try:
            rebuilt = Indexer(shard.file, self._cache, self._cancelled).repair()
        except Interrupted:
            raise shutting_down() from None
        return rebuilt.slot.index == shard.slot.index
