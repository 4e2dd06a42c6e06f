"""Every dataset that a server offers, indexed in the background."""

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, Self

from shardserve.formats.tally import Tally
from shardserve.settings import Settings
from shardserve_client.errors import (
    MismatchError,
    NotFoundError,
    ShardserveError,
    UnavailableError,
    unknown_name,
)

from .cache import Cache
from .discovery import Found, discover
from .indexer import Cancelled, Indexer, Shard
from .schema import Contents
from .snapshot import Snapshot, take_snapshot

Status = Literal["indexing", "ready", "damaged", "failed"]

_MAX_INDEXING_THREADS = 16
"""Each holds a few descriptors, of which a process may have as few as 256."""

logger = logging.getLogger("shardserve")

_Indexed = Future[tuple[Shard, Tally]]


@dataclass
class Entry:
    """A dataset, from its discovery on."""

    found: Found
    outcome: Snapshot | ShardserveError | None = None
    bytes_done: dict[int, int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.found.name

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.found.shards)

    @property
    def status(self) -> Status:
        if isinstance(outcome := self.outcome, Snapshot):
            return "damaged" if outcome.refusal() else "ready"
        return "failed" if outcome else "indexing"

    @property
    def progress(self) -> float:
        return 1.0 if self.outcome else sum(self.bytes_done.copy().values()) / max(self.size, 1)

    def report(self, shard: int, bytes_done: int) -> None:
        self.bytes_done[shard] = max(bytes_done, self.bytes_done.get(shard, 0))


class Catalog:
    """Discovers at once, and indexes after `start`. `force` ignores what is cached."""

    def __init__(self, settings: Settings, force: bool = False) -> None:
        discovery = discover(settings.sources())
        self.settings = settings
        self.entries = {found.name: Entry(found) for found in discovery.datasets}
        self.skipped = discovery.skipped
        for name in settings.datasets:
            self.entry(name)
        self.cache = Cache(settings.cache_dir, settings.cache_size)
        self.on_settled: Callable[[Entry], None] = lambda entry: None
        self._force = force
        self._cancelled = threading.Event()
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def is_settled(self) -> bool:
        return all(entry.outcome for entry in self.entries.values())

    def start(self, only: str | None = None) -> None:
        """Index every dataset, or only one and its sibling splits."""
        self._index_later(self._family(self.entry(only)) if only else list(self.entries.values()))

    def wait(self, timeout: float | None = None, name: str | None = None) -> bool:
        """Whether the dataset, or every one, has been indexed or has failed to be."""
        with self._changed:
            return self._changed.wait_for(
                lambda: bool(self.entry(name).outcome) if name else self.is_settled, timeout
            )

    def close(self) -> None:
        self._cancelled.set()
        for thread in self._threads:
            thread.join()

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise NotFoundError(unknown_name("dataset", name, self.entries), "unknown_dataset")
        return self.entries[name]

    def snapshot(self, name: str, fingerprint: str | None = None) -> Snapshot:
        entry = self.entry(name)
        outcome = entry.outcome
        if outcome is None:
            raise UnavailableError(
                f"{name!r} is still being indexed: {entry.progress:.0%} done.", "indexing"
            )
        if isinstance(outcome, ShardserveError):
            raise type(outcome)(str(outcome), outcome.code)
        if fingerprint not in (None, outcome.fingerprint):
            raise MismatchError(
                f"{name!r} has other data than was asked for: its fingerprint is "
                f"{outcome.fingerprint}, not {fingerprint}."
            )
        return outcome

    def _family(self, entry: Entry) -> list[Entry]:
        return [e for e in self.entries.values() if e.found.family == entry.found.family]

    def _repair(self, entry: Entry, shard: Shard) -> None:
        with self._changed:
            if isinstance(entry.outcome, Snapshot) and shard in entry.outcome.shards:
                logger.warning("%s: rebuilding the index of %s.", entry.name, shard.file.label)
                shard.slot.index.unlink(missing_ok=True)
                entry.outcome = None
                self._index_later(self._family(entry))

    def _index_later(self, entries: list[Entry]) -> None:
        thread = threading.Thread(target=self._index, args=(entries,), name="shardserve-catalog")
        thread.daemon = True
        self._threads = [*(t for t in self._threads if t.is_alive()), thread]
        thread.start()

    def _index(self, entries: list[Entry]) -> None:
        families: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            families[entry.found.family].append(entry)
        threads = min(self.settings.threads, _MAX_INDEXING_THREADS)
        with ThreadPoolExecutor(threads, "shardserve-index") as pool:
            ordered = (entry for family in families.values() for entry in family)
            results = _run_ahead(self._submit(pool, ordered), 8 * threads)
            try:
                for family in families.values():
                    self._settle(family, results)
            except Cancelled:
                pool.shutdown(cancel_futures=True)

    def _submit(self, pool: ThreadPoolExecutor, entries: Iterable[Entry]) -> Iterator[_Indexed]:
        for entry in entries:
            for number, file in enumerate(entry.found.shards):
                indexer = Indexer(file, self.cache, self._cancelled, partial(entry.report, number))
                yield pool.submit(indexer.run, self._force)

    def _settle(self, family: list[Entry], results: Iterator[_Indexed]) -> None:
        gathered = [(entry, self._gather(entry, results)) for entry in family]
        siblings = [contents for _, contents in gathered if isinstance(contents, Contents)]
        for entry, contents in gathered:
            if entry.outcome is None:
                outcome = self._take(entry, contents, siblings)
                with self._changed:
                    entry.outcome = outcome
                    self.on_settled(entry)
                    self._changed.notify_all()

    def _gather(self, entry: Entry, results: Iterator[_Indexed]) -> Contents | ShardserveError:
        contents, failure = Contents(), None
        for _ in entry.found.shards:
            if self._cancelled.is_set():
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
    ) -> Snapshot | ShardserveError:
        if isinstance(contents, ShardserveError):
            return contents
        skips = self.settings.on_damage == "skip"
        try:
            preset, repair = self.settings.preset(entry.name), partial(self._repair, entry)
            return take_snapshot(entry.found, contents, siblings, preset, skips, repair)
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
