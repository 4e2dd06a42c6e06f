"""Getting one shard's index: from the cache, from beside the data, or by building it."""

import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from shardserve.formats.sniff import format_named_by, sniff
from shardserve.formats.tally import Tally
from shardserve.storage.cache import CacheError, Slot
from shardserve_client.errors import DataError

from .builder import Builder, Indexed, copy_stamp
from .files import ShardFile
from .index import Summary, load_index
from .seals import copy_toggled

_TRIES = 3

logger = logging.getLogger("shardserve")


@dataclass(frozen=True)
class Shard:
    """An indexed shard."""

    file: ShardFile
    slot: Slot
    summary: Summary

    @property
    def data(self) -> Path:
        """The file that the index's offsets point into."""
        if self.file.remote:
            return self.slot.mirror
        return self.slot.inflated if self.summary.inflated_stamp else self.file.path

    @property
    def size(self) -> int:
        """That of `data`."""
        stamp = self.summary.inflated_stamp
        return int(stamp.partition(":")[0]) if stamp else self.file.size


@dataclass(frozen=True)
class Indexer(Builder):
    def run(self, force: bool = False) -> tuple[Shard, Tally]:
        def obtain(slot: Slot) -> Indexed:
            if found := None if force else self._load(slot):
                return found
            with self._locked(slot):
                return self._build(slot) if force else self._fill(slot)

        return self._persist(obtain)

    def mend(self) -> Shard:
        """For a reader that the cached files have failed, even if they look sound."""

        def obtain(slot: Slot) -> Indexed:
            suspect = _version(slot) if self._load(slot) else None
            with self._locked(slot):  # Whoever held it may have just made them anew.
                is_same = suspect is not None and suspect == _version(slot)
                return self._build(slot) if is_same else self._fill(slot)

        return self._persist(obtain)[0]

    def _persist(self, obtain: Callable[[Slot], Indexed]) -> tuple[Shard, Tally]:
        """A read may fail only once, and the cache may be deleted under us."""
        for _ in range(_TRIES - 1):
            try:
                return self._attempt(obtain)
            except OSError:
                pass
            except CacheError as error:
                if not isinstance(error.__cause__, FileNotFoundError):
                    raise
        try:
            return self._attempt(obtain)
        except OSError as error:
            message = f"Cannot read {self.file.label}: {error.strerror}."
            raise DataError(message, "unreadable") from error

    def _attempt(self, obtain: Callable[[Slot], Indexed]) -> tuple[Shard, Tally]:
        file = self.file
        if not file.remote and file.path.exists() and not file.path.is_file():
            raise DataError(f"{file.label} is not a regular file.", "unreadable")
        slot = self.cache.slot(file.path, file.stamp if file.remote else None)
        if slot.stamp != file.stamp:  # It has changed since it was discovered.
            file = replace(file, size=file.path.stat().st_size)
        summary, tally = obtain(slot)
        self.report(self.file.size)
        return Shard(file, slot.listing(summary.digest), summary), tally

    def _fill(self, slot: Slot) -> Indexed:
        return self._load(slot) or self._adopt(slot) or self._build(slot)

    def install(self, index: bytes) -> bool:
        """Take an index that was built elsewhere. False if it is damaged."""
        slot = self.cache.slot(self.file.path, self.file.stamp)
        with self._locked(slot):
            return self._install(slot, index) is not None

    def _install(self, slot: Slot, index: bytes) -> Indexed | None:
        with self.cache.writing():
            self.cache.clear(slot)
            with tempfile.NamedTemporaryFile(dir=slot.folder) as given:
                given.write(index)
                given.flush()
                if (found := load_index(Path(given.name))) is None:
                    return None
                summary, tally = found
                with self.cache.create_index(slot, lambda: summary.digest) as out:
                    copy_toggled(Path(given.name), summary, tally, out)
        return found

    def _load(self, slot: Slot) -> Indexed | None:
        found = _cached_index(slot)
        if found is None or self._is_outdated(found[0]) or not self._has_copy(slot, found[0]):
            return None
        for path in (slot.listing(found[0].digest).index, slot.inflated):
            with contextlib.suppress(OSError):  # Eviction goes by the time of last use.
                os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
        return found

    def _is_outdated(self, summary: Summary) -> bool:
        """Whether a release that knew fewer formats took this one for damage."""
        if not summary.damage or summary.damage[0].offset:
            return False
        with self._open(in_full=False) as file:
            content = sniff(file)
        recorded = summary.compression, format_named_by(summary.damage[0].problem)
        return recorded != (content.compression, content.looks_like)

    def _has_copy(self, slot: Slot, summary: Summary) -> bool:
        """Whether the inflated copy is there, if the shard needs one."""
        if self.file.remote or not summary.inflated_stamp:
            return True
        with contextlib.suppress(OSError):
            return copy_stamp(slot.inflated) == summary.inflated_stamp
        return False

    def _adopt(self, slot: Slot) -> Indexed | None:
        """An index that is published, or that lacks only its inflated copy."""
        found, published = _cached_index(slot), self.file.published
        if found is None and published and slot.stamp == self.file.stamp:
            with contextlib.suppress(OSError, DataError):
                found = self._install(slot, published.read())
            if found is None:
                logger.warning("The published index of %s cannot be used.", self.file.label)
        if found and self._is_outdated(found[0]):
            return None
        if found and not self._has_copy(slot, found[0]):
            with self.cache.writing():
                self.cache.clear(slot)
            with self.file.path.open("rb") as file:
                self._copy(file, found[0].compression, slot.inflated)
        return found if found and self._has_copy(slot, found[0]) else None

    @contextlib.contextmanager
    def _locked(self, slot: Slot) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with self.cache.writing():
                slot.folder.mkdir(parents=True, exist_ok=True)
                while True:
                    self._check_cancelled()
                    with contextlib.suppress(Timeout):
                        stack.enter_context(FileLock(slot.lock, timeout=0.2))
                        break
            yield


def _cached_index(slot: Slot) -> Indexed | None:
    index = slot.indexed().index
    found = load_index(index)
    return found if found and slot.listing(found[0].digest).index == index else None


def _version(slot: Slot) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = slot.indexed().index.stat()
        return status.st_ino, status.st_mtime_ns
    return None
