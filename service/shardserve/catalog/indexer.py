"""Getting one shard's index: from the cache, or by reading the shard through."""

import contextlib
import errno
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from shardserve.formats.compression import Compression, InflateError
from shardserve.formats.framing import ENTRY, FRAMING_SIZE
from shardserve.formats.scanner import new_scanner
from shardserve.formats.shard import Damage, scan_shard
from shardserve.formats.sniff import sniff
from shardserve.formats.tally import Tally
from shardserve_client.errors import DataError

from .buckets import Patience
from .cache import Cache, CacheError, Slot, stamp_of
from .files import ShardFile
from .index import IndexWriter, Summary, load_index
from .seals import copy_toggled, toggled
from .streaming import Unsound, contents, in_ranges, scan_stream

_COPY_TIME = 10**18
"""Every inflated copy is given this time, so a write shows, and its index is the same anywhere."""

_TRIES = 3

logger = logging.getLogger("shardserve")

Indexed = tuple[Summary, Tally]


class Cancelled(Exception):
    pass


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
class Indexer:
    file: ShardFile
    cache: Cache
    cancelled: threading.Event
    report: Callable[[int], None]
    """Told how many of the file's bytes are done."""
    keeps: bool = False
    """Whether what is read from a store stays in the cache, as far as there is room."""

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
        if found is None or not self._has_copy(slot, found[0]):
            return None
        for path in (slot.listing(found[0].digest).index, slot.inflated):
            with contextlib.suppress(OSError):  # Eviction goes by the time of last use.
                os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
        return found

    def _has_copy(self, slot: Slot, summary: Summary) -> bool:
        """Whether the inflated copy is there, if the shard needs one."""
        if self.file.remote or not summary.inflated_stamp:
            return True
        with contextlib.suppress(OSError):
            return _copy_stamp(slot.inflated) == summary.inflated_stamp
        return False

    def _adopt(self, slot: Slot) -> Indexed | None:
        """An index that is published, or that lacks only its inflated copy."""
        found, published = _cached_index(slot), self.file.published
        if found is None and published and slot.stamp == self.file.stamp:
            with contextlib.suppress(OSError, DataError):
                found = self._install(slot, published.read())
            if found is None:
                logger.warning("The published index of %s cannot be used.", self.file.label)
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

    def _check_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled

    def _build(self, slot: Slot) -> Indexed:
        with self.cache.writing():
            self.cache.clear(slot)
        with self.cache.create_index(slot, lambda: summary.digest) as out:
            summary, tally = self._read_through(slot, out)
            if summary.damage_count:
                # The verdict is kept, so one bad read must not be able to give it.
                if not self.file.remote:
                    _forget_pages(self.file.path)
                summary, tally = self._read_through(slot, out)
        return summary, tally

    def _start(self, out: BinaryIO, summary: Summary) -> IndexWriter:
        with self.cache.writing():
            out.truncate(out.seek(0))
        return IndexWriter(out, summary)

    def _read_through(self, slot: Slot, out: BinaryIO) -> Indexed:
        with contextlib.ExitStack() as stack:
            remote = self.file.remote
            data: BinaryIO = stack.enter_context(
                remote.open(Patience(cancelled=self.cancelled), in_full=True)
                if remote
                else self.file.path.open("rb")
            )
            content = sniff(data)
            stamp = fault = None
            if content.looks_like:
                fault = f"this is not a TFRecord file; it looks like {content.looks_like}"
            elif remote or content.compression != "none":
                if remote:
                    with contextlib.suppress(Unsound, InflateError):
                        return self._stream(data, content.compression, slot, out)
                    stack.callback(self._discard, slot.inflated)
                fault = self._copy(data, content.compression, slot.inflated)
                data = stack.enter_context(slot.inflated.open("rb"))
                stamp = None if content.compression == "none" else _copy_stamp(slot.inflated)
            for examples_only in (False, True):
                summary = Summary(content.compression, stamp)
                writer = self._start(out, summary)
                tally = (
                    Tally()
                    if content.looks_like
                    else self._scan(data, writer, summary, examples_only)
                )
                # Only now is it known whether records that do not parse are the odd ones out.
                if tally.kind == "bytes" or not tally.malformed:
                    break
            if fault:
                end = 0 if content.looks_like else os.fstat(data.fileno()).st_size
                lost = self.file.size if content.looks_like else 0
                writer.add_damage(Damage(summary.records + summary.damage_count, end, lost, fault))
            if not remote and stamp_of(self.file.path) != slot.stamp:
                raise DataError(f"{self.file.label} changed while it was being indexed.", "changed")
            with self.cache.writing():
                writer.finish(tally)
        return summary, tally

    def _stream(
        self, file: BinaryIO, compression: Compression, slot: Slot, out: BinaryIO
    ) -> Indexed:
        """Index a sound object as it arrives, however large it is."""
        size = 0

        def pieces() -> Iterator[bytes]:
            nonlocal size
            for offset, piece in in_ranges(contents(file, compression)):
                self._check_cancelled()
                if self.keeps:
                    self.cache.keep(slot.mirror, offset, piece, evicts=False)
                size += len(piece)
                self.report(file.tell())
                yield piece

        summary, scanner = Summary(compression), new_scanner(False)
        writer = self._start(out, summary)
        with self.cache.writing():
            for entries in scan_stream(pieces(), scanner):
                writer.add_entries(toggled(entries, summary.records))
            tally = scanner.tally()
            if tally.kind != "bytes" and tally.malformed:
                raise Unsound
            summary.inflated_stamp = None if compression == "none" else f"{size}:{_COPY_TIME}"
            writer.finish(tally)
        return summary, tally

    def _discard(self, copy: Path) -> None:
        with contextlib.suppress(OSError):
            self.cache.release(copy.stat().st_size)
            copy.unlink()

    def _copy(self, file: BinaryIO, compression: Compression, copy: Path) -> str | None:
        """Copy or inflate as much as possible, and say what went wrong, if anything did."""
        verb = "Stepping round the damage in" if compression == "none" else "Inflating"
        self._discard(copy)
        fault, size = None, 0
        try:
            with self.cache.create(copy) as out:
                try:
                    for piece in contents(file, compression):
                        self._check_cancelled()
                        self.cache.reserve(len(piece), size, f"{verb} {self.file.label}")
                        size += len(piece)
                        with self.cache.writing():
                            out.write(piece)
                        self.report(file.tell())
                except InflateError as error:
                    fault = str(error)
        except BaseException:
            self.cache.release(size)
            raise
        with contextlib.suppress(OSError):
            os.utime(copy, ns=(time.time_ns(), _COPY_TIME))
        return fault

    def _scan(
        self, data: BinaryIO, writer: IndexWriter, summary: Summary, examples_only: bool
    ) -> Tally:
        scanner, end = new_scanner(examples_only), 0
        for found in scan_shard(data, scanner):
            self._check_cancelled()
            if isinstance(found, Damage):
                writer.add_damage(found)
                end = found.offset + found.size
                continue
            with self.cache.writing():
                writer.add_entries(toggled(found, summary.records))
            offset, length, _ = ENTRY.unpack_from(found, -ENTRY.size)
            end = offset + FRAMING_SIZE + length
            self.report(min(self.file.size, end))
        if end < os.fstat(data.fileno()).st_size:  # The dataset would be shorter in silence.
            raise OSError(errno.EIO, f"it ended early, at byte {end}")
        return scanner.tally()


def _cached_index(slot: Slot) -> Indexed | None:
    index = slot.indexed().index
    found = load_index(index)
    return found if found and slot.listing(found[0].digest).index == index else None


def _version(slot: Slot) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = slot.indexed().index.stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _forget_pages(path: Path) -> None:
    """Or the kernel would answer a second read with the first."""
    with contextlib.suppress(OSError, AttributeError), path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _copy_stamp(copy: Path) -> str:
    status = copy.stat()
    return f"{status.st_size}:{status.st_mtime_ns}"
