"""Getting one shard's index: from the cache, from beside the data, or by reading it through."""

import contextlib
import errno
import io
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, cast

from filelock import FileLock, Timeout

from shardserve.formats.compression import Compression, InflateError, contents
from shardserve.formats.framing import ENTRY, FRAMING_SIZE
from shardserve.formats.scanner import Damage, new_scanner, scan_shard
from shardserve.formats.sniff import format_named_by, sniff
from shardserve.formats.tally import Tally
from shardserve.storage.block_cache import in_ranges
from shardserve.storage.cache import Cache, CacheError, Slot
from shardserve.storage.fetcher import ShardData
from shardserve.storage.protocol import Retry, read_whole
from shardserve_client.errors import DataError

from .files import ShardFile
from .index import Indexed, IndexWriter, Summary, convert_index, load_index, read_index

MAX_INFLATION = 100
MAX_INFLATED_BYTES = 16 << 30
"""A shard may pass one of the two. No ratio would do alone: constant masks reach a codec's best."""

_TRIES = 3
_COPY_TIME = 10**18
"""Every inflated copy is given this time, so a write shows, and its index is the same anywhere."""

logger = logging.getLogger("shardserve")


class Interrupted(Exception):
    """The end of indexing, because the catalog is closing."""


class InflationError(DataError):
    """An error for a shard that inflates too far, which is not worth trying again."""


@dataclass(frozen=True)
class Shard:
    """An indexed shard."""

    file: ShardFile
    slot: Slot
    summary: Summary

    @property
    def size(self) -> int:
        """Its bytes, once inflated."""
        stamp = self.summary.inflated_stamp
        return int(stamp.partition(":")[0]) if stamp else self.file.size

    @cached_property
    def data(self) -> ShardData:
        compression = self.summary.compression if self.summary.inflated_stamp else "none"
        return ShardData(self.file.source, self.slot, compression, self.size)


@dataclass(frozen=True)
class Indexer:
    """The maker of one shard's cached files: its index, and any inflated copy."""

    file: ShardFile
    cache: Cache
    cancelled: threading.Event = field(default_factory=threading.Event)
    report: Callable[[int], None] = lambda done: None
    """Told how many of the file's bytes are done."""
    keeps: bool = False
    """Whether what is read from a store stays in the cache, as far as there is room."""

    def run(self, force: bool = False) -> tuple[Shard, Tally]:
        def obtain(slot: Slot) -> Indexed:
            if found := None if force else self._load(slot):
                return found
            with self._locked(slot):
                return self._build(slot) if force else self._fill(slot)

        return self._retrying(obtain)

    def repair(self) -> Shard:
        """For a reader that the cached files have failed, even if they look valid."""

        def obtain(slot: Slot) -> Indexed:
            suspect = _index_identity(slot) if self._load(slot) else None
            with self._locked(slot):  # Whoever held it may have just made them anew.
                is_same = suspect is not None and suspect == _index_identity(slot)
                return self._build(slot) if is_same else self._fill(slot)

        return self._retrying(obtain)[0]

    def _retrying(self, obtain: Callable[[Slot], Indexed]) -> tuple[Shard, Tally]:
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
        file = replace(self.file, source=self.file.source.current())
        slot = self.cache.slot(file.path, file.source.stamp)
        summary, tally = obtain(slot)
        self.report(self.file.size)
        return Shard(file, slot.with_index(summary.digest), summary), tally

    def _fill(self, slot: Slot) -> Indexed:
        return self._load(slot) or self._adopt(slot) or self._build(slot)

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
            raise Interrupted

    # Using an index that exists.

    def install(self, index: bytes) -> bool:
        """Take an index that was built elsewhere. False if it is damaged."""
        slot = self.cache.slot(self.file.path, self.file.source.stamp)
        with self._locked(slot):
            return self._install(slot, io.BytesIO(index)) is not None

    def _install(self, slot: Slot, index: BinaryIO) -> Indexed | None:
        if found := read_index(index):
            summary, tally = found
            with self.cache.writing():
                self.cache.clear(slot)
                with self.cache.create_index(slot, lambda: summary.digest) as out:
                    convert_index(index, summary, tally, out)
        return found

    def _load(self, slot: Slot) -> Indexed | None:
        found = _cached_index(slot)
        if found is None or self._is_outdated(found[0]) or not self._has_copy(slot, found[0]):
            return None
        for path in (slot.with_index(found[0].digest).index, slot.inflated):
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
        if not self.file.source.local_path or not summary.inflated_stamp:
            return True
        with contextlib.suppress(OSError):
            return copy_stamp(slot.inflated) == summary.inflated_stamp
        return False

    def _adopt(self, slot: Slot) -> Indexed | None:
        """An index that is published, or that lacks only its inflated copy."""
        found, published = _cached_index(slot), self.file.published
        if found is None and published and slot.stamp == self.file.source.stamp:
            with contextlib.suppress(OSError, DataError):
                found = self._install(slot, io.BytesIO(read_whole(published)))
            if found is None:
                logger.warning("The published index of %s cannot be used.", self.file.label)
        if found and self._is_outdated(found[0]):
            return None
        if found and not self._has_copy(slot, found[0]):
            with self.cache.writing():
                self.cache.clear(slot)
            with self._open(in_full=True) as file:
                self._copy(file, found[0].compression, slot.inflated)
        return found if found and self._has_copy(slot, found[0]) else None

    # Building one. The caller holds the slot's lock.

    def _open(self, in_full: bool) -> BinaryIO:
        return self.file.source.open(Retry(cancelled=self.cancelled), in_full)

    def _build(self, slot: Slot) -> Indexed:
        with self.cache.writing():
            self.cache.clear(slot)
        with self.cache.create_index(slot, lambda: summary.digest) as out:
            summary, tally = self._read_through(slot, out)
            if summary.damage_count:  # The verdict is kept, so one bad read must not give it.
                self.file.source.drop_pages()
                summary, tally = self._read_through(slot, out)
            if self.file.source.current().stamp != slot.stamp:
                raise DataError(f"{self.file.label} changed while it was being indexed.", "changed")
        return summary, tally

    def _read_through(self, slot: Slot, out: BinaryIO) -> Indexed:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(self._open(in_full=True))
            content = sniff(file)
            compression = content.compression
            file.seek(0)
            if content.problem:
                writer = self._new_writer(out, summary := Summary(compression))
                writer.add_damage(Damage(0, 0, self.file.size, content.problem))
                with self.cache.writing():
                    writer.finish(Tally())
                return summary, Tally()
            if not self.file.source.local_path:
                # A valid object is indexed as it arrives. Stepping round damage takes a copy.
                with contextlib.suppress(io.UnsupportedOperation, InflateError):
                    stream = _Stream(self._cached_as_read(file, compression, slot))
                    return self._scan(cast(BinaryIO, stream), out, compression)
                stack.callback(self._discard, slot.inflated)
            elif compression == "none":
                return self._scan(file, out, compression)
            fault = self._copy(file, compression, slot.inflated)
            copy = stack.enter_context(slot.inflated.open("rb"))
            return self._scan(copy, out, compression, copy_stamp(slot.inflated), fault)

    def _new_writer(self, out: BinaryIO, summary: Summary) -> IndexWriter:
        with self.cache.writing():
            out.truncate(out.seek(0))
        return IndexWriter(out, summary)

    def _scan(
        self,
        data: BinaryIO,
        out: BinaryIO,
        compression: Compression,
        stamp: str = "",
        fault: str | None = None,
    ) -> Indexed:
        """Index the uncompressed `data`. `fault` is what stopped it from inflating further."""
        for examples_only in (False, True):
            writer = self._new_writer(out, summary := Summary(compression))
            scanner, end = new_scanner(examples_only), 0
            for found in scan_shard(data, scanner):
                self._check_cancelled()
                if isinstance(found, Damage):
                    writer.add_damage(found)
                    end = found.offset + found.size
                    continue
                with self.cache.writing():
                    writer.add_entries(found)
                offset, length, _ = ENTRY.unpack_from(found, -ENTRY.size)
                end = offset + FRAMING_SIZE + length
                self.report(min(self.file.size, end) if compression == "none" else 0)
            if data.seekable() and end < data.seek(0, os.SEEK_END):  # Or it would seem shorter.
                raise OSError(errno.EIO, f"it ended early, at byte {end}")
            # Only now is it known whether records that do not parse are the odd ones out.
            if (tally := scanner.tally()).kind == "bytes" or not tally.malformed:
                break
            data.seek(0)
        if fault:
            writer.add_damage(Damage(summary.records + summary.damage_count, end, 0, fault))
        if compression != "none":
            summary.inflated_stamp = stamp or f"{end}:{_COPY_TIME}"
        with self.cache.writing():
            writer.finish(tally)
        return summary, tally

    def _contents(self, file: BinaryIO, compression: Compression) -> Iterator[bytes]:
        """The file's uncompressed bytes, within the limit on inflation."""
        size = 0
        limit = max(MAX_INFLATED_BYTES, MAX_INFLATION * self.file.size)
        for piece in contents(file, compression):
            self._check_cancelled()
            if (size := size + len(piece)) > limit:
                raise self._inflation_error(
                    f"The limit is {limit:,}; write real data as more shards."
                )
            yield piece
            self.report(file.tell())

    def _inflation_error(self, reason: str) -> InflationError:
        return InflationError(
            f"{self.file.label} inflates to over {MAX_INFLATION} times its {self.file.size:,} "
            f"bytes. {reason}",
            "inflation_limit",
        )

    def _cached_as_read(self, file: BinaryIO, codec: Compression, slot: Slot) -> Iterator[bytes]:
        for offset, piece in in_ranges(self._contents(file, codec)):
            if self.keeps:
                self.cache.keep(slot.sparse, offset, piece, evicts=False)
            yield piece

    def _copy(self, file: BinaryIO, compression: Compression, copy: Path) -> str | None:
        """Copy or inflate as much as possible, and say what went wrong, if anything did."""
        verb = "Stepping round the damage in" if compression == "none" else "Inflating"
        self._discard(copy)
        fault, size = None, 0
        try:
            with self.cache.create(copy) as out:
                try:
                    for piece in self._contents(file, compression):
                        self.cache.reserve(len(piece), size, f"{verb} {self.file.label}")
                        size += len(piece)
                        with self.cache.writing():
                            out.write(piece)
                except InflateError as error:
                    fault = str(error)
        except BaseException as error:
            self.cache.release(size)
            is_full = isinstance(error, CacheError) and error.code == "cache_full"
            if is_full and size > MAX_INFLATION * self.file.size:  # Each try would fill the cache.
                raise self._inflation_error(str(error)) from None
            raise
        with contextlib.suppress(OSError):
            os.utime(copy, ns=(time.time_ns(), _COPY_TIME))
        return fault

    def _discard(self, copy: Path) -> None:
        with contextlib.suppress(OSError):
            self.cache.release(copy.stat().st_size)
            copy.unlink()


class _Stream(io.RawIOBase):
    """A file of the given pieces, which cannot seek."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._piece = pieces, io.BytesIO()

    def readinto(self, buffer: Any) -> int:
        if count := self._piece.readinto(buffer):
            return count
        self._piece = io.BytesIO(next(self._pieces, b""))
        return self._piece.readinto(buffer)


def _cached_index(slot: Slot) -> Indexed | None:
    index = slot.indexed().index
    found = load_index(index)
    return found if found and slot.with_index(found[0].digest).index == index else None


def _index_identity(slot: Slot) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = slot.indexed().index.stat()
        return status.st_ino, status.st_mtime_ns
    return None


def copy_stamp(copy: Path) -> str:
    status = copy.stat()
    return f"{status.st_size}:{status.st_mtime_ns}"
