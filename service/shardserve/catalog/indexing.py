"""Indexing the shards of many datasets at once, and taking a snapshot of each."""

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from shardserve.formats.tally import Tally
from shardserve.settings import Settings
from shardserve.storage.cache import Cache
from shardserve_client.errors import ShardserveError
from shardserve_client.specs import Spec

from .builder import Cancelled
from .entries import Entry
from .indexer import Indexer, Shard
from .schema import Contents
from .snapshot import Snapshot, take_snapshot

_MAX_THREADS = 16
"""Each holds a few descriptors, of which a process may have as few as 256."""

logger = logging.getLogger("shardserve")

Outcome = Snapshot | ShardserveError
_Indexed = Future[tuple[Shard, Tally]]


@dataclass(frozen=True)
class Settler:
    settings: Settings
    cache: Cache
    cancelled: threading.Event
    repair: Callable[[Entry, Shard], None]
    force: bool

    def outcomes(self, entries: list[Entry]) -> Iterator[tuple[Entry, Outcome]]:
        """For those that have none, a family at a time, until cancelled."""
        families: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            families[entry.found.family].append(entry)
        threads = min(self.settings.threads, _MAX_THREADS)
        with ThreadPoolExecutor(threads, "shardserve-index") as pool:
            ordered = (entry for family in families.values() for entry in family)
            results = _run_ahead(self._submit(pool, ordered), 8 * threads)
            try:
                for family in families.values():
                    gathered = [(entry, self._gather(entry, results)) for entry in family]
                    siblings = [found for _, found in gathered if isinstance(found, Contents)]
                    for entry, contents in gathered:
                        if entry.outcome is None:
                            yield entry, self._take(entry, contents, siblings)
            except Cancelled:
                pool.shutdown(cancel_futures=True)

    def _submit(self, pool: ThreadPoolExecutor, entries: Iterable[Entry]) -> Iterator[_Indexed]:
        for entry in entries:
            fits = entry.size <= self.settings.cache_size
            for number, file in enumerate(entry.found.shards):
                report = partial(entry.report, number)
                indexer = Indexer(file, self.cache, self.cancelled, report, fits)
                yield pool.submit(indexer.run, self.force)

    def _gather(self, entry: Entry, results: Iterator[_Indexed]) -> Contents | ShardserveError:
        contents, failure = Contents(), entry.found.failure
        for _ in entry.found.shards:
            if self.cancelled.is_set():
                raise Cancelled
            try:
                contents.add(*next(results).result())
            except Cancelled:
                raise
            except Exception as error:
                failure = failure or _as_failure(entry, error)
        try:
            contents.kind()
        except ShardserveError as error:
            failure = failure or error
        return failure or contents

    def _take(
        self, entry: Entry, contents: Contents | ShardserveError, siblings: list[Contents]
    ) -> Outcome:
        if isinstance(contents, ShardserveError):
            return contents
        skips = self.settings.on_damage == "skip"
        try:
            presets = map(self.settings.preset, (entry.name, *entry.found.formerly_in))
            preset: dict[str, Spec] = next(filter(None, presets), {})
            repair = partial(self.repair, entry)
            return take_snapshot(entry.found, contents, siblings, preset, skips, repair, self.cache)
        except Exception as error:
            return _as_failure(entry, error)


def _as_failure(entry: Entry, error: Exception) -> ShardserveError:
    """Whatever goes wrong, the dataset must fail rather than seem to be indexing for ever."""
    if isinstance(error, ShardserveError):
        return type(error)(str(error), error.code)  # Its traceback would hold cache slots.
    logger.error("Indexing %s failed.", entry.name, exc_info=error)
    return ShardserveError(f"Indexing {entry.name!r} failed: {error!r}.")


def _run_ahead(futures: Iterator[_Indexed], count: int) -> Iterator[_Indexed]:
    """Keep `count` jobs submitted, and no more: each result holds a whole tally."""
    submitted: deque[_Indexed] = deque()
    for future in futures:
        submitted.append(future)
        if len(submitted) >= count:
            yield submitted.popleft()
    yield from submitted
