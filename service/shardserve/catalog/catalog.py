"""Every dataset that a server offers, indexed in the background."""

import contextlib
import ctypes
import logging
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Self

from natsort import natsorted

from shardserve.execution.executor import executor
from shardserve.settings import Settings
from shardserve.storage.cache import Cache
from shardserve_client.core.saved import most_telling
from shardserve_client.errors import (
    DataError,
    MismatchError,
    NotFoundError,
    ShardserveError,
    UnavailableError,
    unknown_name,
)

from .discovery import Found, discover
from .entries import Entry, Status, index_entries
from .files import Skipped
from .indexer import InflationError, Interrupted, Shard
from .lint import listed
from .repairs import Repairs
from .restoring import Restorer, Wanted, earlier_files
from .retired import Patterns, Retired
from .roster import Roster
from .shutdown import shutting_down
from .snapshot import Snapshot
from .splits import words_in

__all__ = ["BaseCatalog", "Catalog", "Entry", "Status"]

_FINGERPRINT = re.compile("[0-9a-f]{32}")
_MAX_RELATED = 8
"""The datasets that are searched for the shards of one that has been renamed."""

logger = logging.getLogger("shardserve")


class BaseCatalog:
    """The part of a catalog that requests read: datasets by name, and their snapshots."""

    def __init__(self, settings: Settings, cache: Cache) -> None:
        self.settings = settings
        self.cache = cache
        self.entries: dict[str, Entry] = {}
        self.skipped: list[Skipped] = []
        self.retired = Retired()
        self.is_reloading = False
        self._indexes_all = True
        self._cancelled = threading.Event()
        self.repairs = Repairs(cache, self._cancelled)

    @property
    def is_indexed(self) -> bool:
        return all(entry.outcome for entry in self.entries.values())

    @property
    def is_stale(self) -> bool:
        """Whether a request has to call `refresh` first, as only a copy of a catalog may."""
        return False

    def refresh(self) -> None:
        """Take up the changes to the catalog that this one is a copy of."""

    def close(self) -> None:
        self._cancelled.set()

    def within(self, patterns: Patterns) -> dict[str, Entry]:
        return {n: entry for n, entry in self.entries.items() if entry.found.is_in_scope(patterns)}

    def find(self, name: str, patterns: Patterns = None) -> Entry | None:
        """The dataset that has this name, or had it in an earlier release."""
        entries = self.entries
        renamed = (entry for entry in entries.values() if name in entry.found.former_names)
        entry = entries.get(name) or next(renamed, None)
        return entry if entry and entry.found.is_in_scope(patterns) else None

    def entry(self, name: str, patterns: Patterns = None) -> Entry:
        if (entry := self.find(name, patterns)) is None:
            entries = self.within(patterns)
            message = unknown_name("dataset", name, entries)
            if parts := [repr(n) for n, e in entries.items() if name in e.found.formerly_in]:
                message = (
                    f"There is no dataset {name!r}. An earlier release gave that name to files "
                    f"that are now in {listed(parts)}. Choose one; or, for the same records and "
                    f"states as before, give those files as {name}=PATH."
                )
            raise NotFoundError(message, "unknown_dataset")
        return entry

    def snapshot(
        self, name: str, fingerprint: str | None = None, patterns: Patterns = None
    ) -> Snapshot:
        current = self.find(name, patterns)
        outcome = current.outcome if current else None
        if fingerprint and not (
            isinstance(outcome, Snapshot) and outcome.fingerprint == fingerprint
        ):
            if retired := self.retired.find(name, fingerprint, patterns):
                return retired
            if self.is_reloading:  # Another replica may have finished first.
                raise UnavailableError(f"{name!r} is being reloaded.", "reloading")
        entry = self.entry(name, patterns)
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

    def pinned(
        self, name: str, fingerprint: str | None, roster: str | None, patterns: Patterns = None
    ) -> Snapshot | Wanted:
        """As `snapshot`; but for one that might be restored, what to ask `restore` for."""
        entry = self.find(name, patterns)
        if not entry and fingerprint and _FINGERPRINT.fullmatch(fingerprint):
            return self._renamed(name, fingerprint, roster, patterns)
        outcome = entry.outcome if entry else None
        if not (entry and outcome and entry.found.shards and fingerprint):
            return self.snapshot(name, fingerprint, patterns)
        # A new shard that is cut short in its first record adds damage, and changes nothing else.
        is_current = isinstance(outcome, Snapshot) and outcome.fingerprint == fingerprint
        is_served = is_current and not (roster and entry.trouble)
        if is_served or not _FINGERPRINT.fullmatch(fingerprint):
            return self.snapshot(name, fingerprint, patterns)
        wanted = Wanted(entry.name, fingerprint, Roster.parse(roster) if roster else None)
        if kept := self._kept(wanted, entry, patterns):
            return kept
        if not (displaced := self._displaced(entry, patterns)):
            return wanted
        return self._among(displaced, wanted._replace(within=(entry.name,)), roster, patterns)

    def restore(self, wanted: Wanted) -> None:
        """Have the snapshot restored in the background. Once it has failed to be, this raises."""
        if refusal := self.ask_for(wanted):
            if self.is_reloading:  # Another replica may have finished first.
                raise UnavailableError(f"{wanted.name!r} is being reloaded.", "reloading")
            raise type(refusal)(str(refusal), refusal.code)

    def ask_for(self, wanted: Wanted) -> ShardserveError | None:
        raise NotImplementedError

    def _renamed(
        self, name: str, fingerprint: str, roster: str | None, patterns: Patterns
    ) -> Snapshot | Wanted:
        """As `pinned`, for a name that no dataset has now.

        A second set in the folder `d` turns its dataset into `d.first`, and deleting it, back.
        """
        if not roster and (retired := self.retired.find(name, fingerprint, patterns)):
            return retired
        related = [
            entry
            for other, entry in self.entries.items()
            if other.startswith(f"{name}.") or name.startswith(f"{other}.")
            if entry.found.shards and entry.found.is_in_scope(patterns)
        ]
        if not related:
            return self.snapshot(name, fingerprint, patterns)
        wanted = Wanted(name, fingerprint, Roster.parse(roster) if roster else None)
        return self._among(related, wanted, roster, patterns)

    def _displaced(self, entry: Entry, patterns: Patterns) -> list[Entry]:
        """The sets whose name it may have taken: a loose file in `d` turns its set into `d.part`.

        Splits are left out, or the state of a training set would open it in a held-out one's place.
        """
        prefix, found = f"{entry.name}.", entry.found
        return [
            other
            for name, other in self.entries.items()
            if self._indexes_all and name.startswith(prefix)
            if bool(other.found.leaves) == bool(found.leaves) and other.found.is_in_scope(patterns)
            if not words_in(name.removeprefix(prefix))
            if not set(_folders(found)).isdisjoint(_folders(other.found))
        ]

    def _among(
        self, related: list[Entry], wanted: Wanted, roster: str | None, patterns: Patterns
    ) -> Snapshot | Wanted:
        """The wanted snapshot, if one of those datasets has it; or else a search of theirs too."""
        for entry in related:
            now = entry.outcome
            if not now or (isinstance(now, Snapshot) and now.fingerprint == wanted.fingerprint):
                return self.pinned(entry.name, wanted.fingerprint, roster, patterns)
        nearest = sorted(related, key=lambda e: (not e.found.leaves, len(e.name)))[:_MAX_RELATED]
        wanted = wanted._replace(within=(*wanted.within, *(entry.name for entry in nearest)))
        kept = (self._kept(wanted, entry, patterns) for entry in nearest)
        return next(filter(None, kept), wanted)

    def _kept(self, wanted: Wanted, entry: Entry, patterns: Patterns = None) -> Snapshot | None:
        """The retired snapshot. A job that resumes must hear now if that has lost shards."""
        kept = self.retired.find(entry.name, wanted.fingerprint, patterns)
        if not (kept and wanted.roster and isinstance(current := entry.outcome, Snapshot)):
            return kept
        present = {(shard.file.label, shard.summary.digest) for shard in current.shards}
        is_whole = all(
            (shard.file.label, shard.summary.digest) in present
            or not shard.summary.records
            or shard.file.path.is_relative_to(self.cache.folder)  # A converted copy is leased.
            for shard in kept.shards
        )
        return kept if is_whole else None


class Catalog(BaseCatalog):
    """A catalog that discovers at once, and indexes after `start`. `force` ignores the cache."""

    def __init__(self, settings: Settings, force: bool = False) -> None:
        executor.configure(settings)
        self._sources = settings.sources()
        discovery = discover(self._sources, settings.anonymous)
        super().__init__(settings, Cache(settings.cache_dir, settings.cache_size))
        self.entries = {found.name: Entry(found) for found in discovery.datasets}
        self.skipped = discovery.skipped
        former = {name for found in discovery.datasets for name in found.formerly_in}
        for name in settings.datasets:
            if name not in former and not _may_be_unlisted(name, discovery.datasets):
                self.entry(name)
        self.on_indexed: Callable[[Entry], None] = lambda entry: None
        self.generation = ctypes.c_uint64()
        """The number of changes so far. A server with workers puts it in shared memory."""
        self.lock = threading.Condition()
        self._reload_lock = threading.Lock()
        self._force = force
        self._threads: list[threading.Thread] = []
        self._restorer = Restorer(self._restore)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self, only: str | None = None) -> None:
        """Index every dataset, or only one and its sibling splits."""
        self._indexes_all = not only
        self._index_later(self._family(self.entry(only)) if only else list(self.entries.values()))

    def wait(self, timeout: float | None = None, name: str | None = None) -> bool:
        """Whether the dataset, or every one, has been indexed or has failed to be."""
        with self.lock:
            return self.lock.wait_for(
                lambda: bool(self.entry(name).outcome) if name else self.is_indexed, timeout
            )

    def close(self) -> None:
        super().close()
        for thread in self._threads:
            thread.join()
        self._restorer.join()

    def ask_for(self, wanted: Wanted) -> ShardserveError | None:
        return self._restorer.ask(wanted)

    def reload(self, only_failed: bool = False) -> list[str]:
        """Discover again, index what is new or changed, and name the datasets that differ.

        The old snapshots serve until this returns, and afterwards for those pinned to them.
        A dataset that was ready is not replaced by one that has failed or is damaged.
        `only_failed` takes up only what failed for a reason that may have passed.
        """
        with self._reloading():
            if not only_failed:
                self._sources = self.settings.current_sources()
            discovery = discover(self._sources, self.settings.anonymous)
            old, found = self.entries, discovery.datasets
            stale = _unread_families(old, found) if only_failed else _stale_families(old, found)
            fresh = [Entry(f) for f in found if f.family in stale]
            self._index(fresh)
            if self._cancelled.is_set():
                return []
            entries = {f.name: old[f.name] for f in found if f.name in old}
            for name, entry in old.items():
                if entry.status != "failed" and (only_failed or _may_be_unlisted(name, found)):
                    entries.setdefault(name, entry)
            for entry in fresh:
                before = old.get(entry.name)
                if before and before.status == "ready" and entry.status != "ready":
                    logger.warning("%s stays as it was. %s", entry.name, entry.trouble)
                elif before or not entry.found.failure:
                    entries[entry.name] = entry
                else:
                    logger.warning("%s", entry.trouble)
            changed = [n for n in {**old, **entries} if old.get(n) is not entries.get(n)]
            with self.changing():
                for name in changed:
                    if name in old and isinstance(outcome := old[name].outcome, Snapshot):
                        self.retired.add(outcome, old[name].found)
                self.entries = {name: entries[name] for name in natsorted(entries)}
                self.skipped = discovery.skipped
                if changed:
                    self._restorer.forget()
            return changed

    def invalidate(self, snapshot: Snapshot) -> None:
        """Stop serving a snapshot of records that are not there, and index its dataset again."""
        with self.changing():
            entry = self.entries.get(snapshot.name)
            if entry and entry.outcome is snapshot:
                entry.outcome = None
                self._restorer.forget()
                self._index_later(self._family(entry))
            else:
                self.retired.drop(snapshot)

    def expire(self) -> None:
        """Drop the retired snapshots that have been idle for too long."""
        if idle := self.retired.expired():
            with self.changing():
                for snapshot in idle:
                    self.retired.drop(snapshot)

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """The context of every change to what is served. Whoever holds `lock` sees it whole."""
        with self.lock:
            self.generation.value += 1
            yield
            self.lock.notify_all()

    def _family(self, entry: Entry) -> list[Entry]:
        return [e for e in self.entries.values() if e.found.family == entry.found.family]

    @contextlib.contextmanager
    def _reloading(self) -> Iterator[None]:
        with self._reload_lock:
            with self.changing():
                self.is_reloading = True
            try:
                yield
            finally:
                with self.changing():
                    self.is_reloading = False

    def _repair(self, entry: Entry, shard: Shard) -> None:
        if self.repairs.run(shard):
            return
        if isinstance(snapshot := entry.outcome, Snapshot) and shard in snapshot.shards:
            self.invalidate(snapshot)

    def _restore(self, wanted: Wanted) -> ShardserveError | None:
        """Retire a snapshot of the wanted shards, or say why there is none."""
        refusals = []
        for name in wanted.within or [wanted.name]:
            if not (refusal := self._restore_from(self.entries.get(name), wanted)):
                return None
            refusals.append(refusal)
        return most_telling(refusals)

    def _restore_from(self, entry: Entry | None, wanted: Wanted) -> ShardserveError | None:
        if self._cancelled.is_set():
            return shutting_down()
        if not (entry and entry.outcome):
            return None  # The dataset has changed, and the request will find out how.
        if self._kept(wanted, entry):
            return None
        failure = entry.outcome if isinstance(entry.outcome, ShardserveError) else None
        shards = self._indexed_shards(entry)
        try:
            earlier = Entry(earlier_files(wanted, entry.found, shards, failure, self._cancelled))
        except Interrupted:
            return shutting_down()
        except MismatchError as error:
            is_outage = failure and not (isinstance(failure, DataError) and shards)
            return failure if is_outage else MismatchError(str(error))
        others = (e for e in self._family(entry) if e is not entry and e.status != "failed")
        siblings = [sibling.contents for sibling in others if sibling.contents]
        outcomes = index_entries(
            [earlier], self.settings, self.cache, self._cancelled, self._repair, False, siblings
        )
        for _, outcome in outcomes:
            if isinstance(outcome, ShardserveError):
                return outcome
            if outcome.fingerprint != wanted.fingerprint:
                message = f"A pinned shard of {wanted.name!r} has changed since it was indexed."
                return DataError(message, "changed")
            with self.changing():
                earlier.outcome = outcome
                self.retired.add(outcome, earlier.found)
                for snapshot in self.retired.surplus(entry.name):
                    self.retired.drop(snapshot)
            return None
        return shutting_down()

    def _indexed_shards(self, entry: Entry) -> list[Shard]:
        """A tree that has failed has those of its leaves."""
        if entry.contents:
            return entry.contents.shards
        leaves = (self.entries.get(leaf.name) for leaf in entry.found.leaves)
        contents = [leaf.contents for leaf in leaves if leaf and leaf.contents]
        by_path = {shard.file.path: shard for own in contents for shard in own.shards}
        return [replace(by_path[f.path], file=f) for f in entry.found.shards if f.path in by_path]

    def _index_later(self, entries: list[Entry]) -> None:
        thread = threading.Thread(target=self._index, args=(entries,), name="shardserve-catalog")
        thread.daemon = True
        self._threads = [*(t for t in self._threads if t.is_alive()), thread]
        thread.start()

    def _index(self, entries: list[Entry]) -> None:
        outcomes = index_entries(
            entries, self.settings, self.cache, self._cancelled, self._repair, self._force
        )
        for entry, outcome in outcomes:
            with self.changing():
                entry.outcome = outcome
                self.on_indexed(entry)


def _folders(found: Found) -> Iterator[Path]:
    return (leaf.shards[0].path.parent for leaf in found.leaves or [found] if leaf.shards)


def _may_be_unlisted(name: str, found: list[Found]) -> bool:
    """Whether it may lie in an unreadable folder, or in a store that is down, and not be gone."""
    return any(
        dataset.failure.code != "unreadable" or f"{name}.".startswith(f"{dataset.name}.")
        for dataset in found
        if dataset.failure
    )


def _stale_families(old: dict[str, Entry], found: list[Found]) -> set[str]:
    """Sibling splits share a schema, so a change to one is a change to all."""
    names = {dataset.name for dataset in found}
    return {entry.found.family for name, entry in old.items() if name not in names} | {
        dataset.family
        for dataset in found
        if not (entry := old.get(dataset.name))
        or (entry.status == "failed" and not isinstance(entry.outcome, InflationError))
        or entry.found != dataset
    }


def _unread_families(old: dict[str, Entry], found: list[Found]) -> set[str]:
    """A store that was silent may turn out to hold datasets of other names."""
    was_silent = any(entry.found.failure for entry in old.values())

    def is_unread(dataset: Found) -> bool:
        if entry := old.get(dataset.name):
            return entry.may_recover
        return was_silent and not all(shard.source.local_path for shard in dataset.shards)

    return {dataset.family for dataset in found if is_unread(dataset)}
