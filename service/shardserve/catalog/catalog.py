"""Every dataset that a server offers, indexed in the background."""

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, Self

from natsort import natsorted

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
from .retired import Retired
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
    def trouble(self) -> ShardserveError | None:
        return self.outcome.refusal() if isinstance(self.outcome, Snapshot) else self.outcome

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
        if not any(found.failure for found in discovery.datasets):
            for name in settings.datasets:
                self.entry(name)
        self.cache = Cache(settings.cache_dir, settings.cache_size)
        self.on_settled: Callable[[Entry], None] = lambda entry: None
        self.retired = Retired()
        self._force = force
        self._suspects: set[Path] = set()
        """Shards whose index was found wrong, so that a published one must not replace it."""
        self._reloading = threading.Lock()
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

    def reload(self, only_failed: bool = False) -> list[str]:
        """Discover again, index what is new or changed, and name the datasets that differ.

        The old snapshots serve until this returns, and afterwards for those pinned to them.
        A dataset that was ready is not replaced by one that has failed or is damaged.
        `only_failed` takes up only what could not be read from a store.
        """
        with self._reloading:
            discovery = discover(self.settings.sources())
            old, found = self.entries, discovery.datasets
            stale = _unread_families(old, found) if only_failed else _stale_families(old, found)
            fresh = [Entry(f) for f in found if f.family in stale]
            self._index(fresh)
            if self._cancelled.is_set():
                return []
            entries = {f.name: old[f.name] for f in found if f.name in old}
            # What a silent store holds is not known to be gone.
            if only_failed or any(f.failure for f in found):
                served = {name: e for name, e in old.items() if e.status != "failed"}
                entries = {**served, **entries}
            for entry in fresh:
                before = old.get(entry.name)
                if before and before.status == "ready" and entry.status != "ready":
                    logger.warning("%s stays as it was. %s", entry.name, entry.trouble)
                elif before or not entry.found.failure:
                    entries[entry.name] = entry
                else:
                    logger.warning("%s", entry.trouble)
            changed = [n for n in {**old, **entries} if old.get(n) is not entries.get(n)]
            with self._changed:
                for name in changed:
                    if name in old and isinstance(outcome := old[name].outcome, Snapshot):
                        self.retired.add(outcome)
                self.entries = {name: entries[name] for name in natsorted(entries)}
                self.skipped = discovery.skipped
                self._changed.notify_all()
            return changed

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise NotFoundError(unknown_name("dataset", name, self.entries), "unknown_dataset")
        return self.entries[name]

    def snapshot(self, name: str, fingerprint: str | None = None) -> Snapshot:
        current = self.entries.get(name)
        outcome = current.outcome if current else None
        if fingerprint and not (
            isinstance(outcome, Snapshot) and outcome.fingerprint == fingerprint
        ):
            if retired := self.retired.find(name, fingerprint):
                return retired
            if self._reloading.locked():  # Another replica may have finished first.
                raise UnavailableError(f"{name!r} is being reloaded.", "reloading")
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
            if not isinstance(entry.outcome, Snapshot) or shard not in entry.outcome.shards:
                return
            if self.entries.get(entry.name) is not entry:
                self.retired.drop(entry.outcome)
            else:
                self._suspects.add(shard.file.path)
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
            fits = entry.size <= self.settings.cache_size
            for number, file in enumerate(entry.found.shards):
                report = partial(entry.report, number)
                indexer = Indexer(file, self.cache, self._cancelled, report, fits)
                force = self._force or file.path in self._suspects
                self._suspects.discard(file.path)
                yield pool.submit(indexer.run, force)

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
        contents, failure = Contents(), entry.found.failure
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
            return take_snapshot(entry.found, contents, siblings, preset, skips, repair, self.cache)
        except Exception as error:
            return _as_failure(entry, error)


def _stale_families(old: dict[str, Entry], found: list[Found]) -> set[str]:
    """Sibling splits share a schema, so a change to one is a change to all."""
    names = {dataset.name for dataset in found}
    return {entry.found.family for name, entry in old.items() if name not in names} | {
        dataset.family
        for dataset in found
        if not (entry := old.get(dataset.name))
        or entry.status == "failed"
        or entry.found != dataset
    }


def _unread_families(old: dict[str, Entry], found: list[Found]) -> set[str]:
    return {
        dataset.family
        for dataset in found
        if any(shard.remote for shard in dataset.shards) or dataset.failure
        if dataset.name not in old or old[dataset.name].status == "failed"
    }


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
