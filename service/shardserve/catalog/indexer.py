"""Getting one shard's index: from the cache, or by reading the shard through."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from shardserve.formats.compression import Compression, InflateError, inflate
from shardserve.formats.framing import ENTRY
from shardserve.formats.scanner import new_scanner
from shardserve.formats.shard import Damage, scan_shard
from shardserve.formats.sniff import sniff
from shardserve.formats.tally import Tally
from shardserve_client.errors import DataError

from .cache import Cache, Slot, stamp_of
from .files import ShardFile
from .index import IndexWriter, Summary, load_index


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
        return self.slot.inflated if self.summary.inflated_stamp else self.file.path


@dataclass(frozen=True)
class Indexer:
    file: ShardFile
    cache: Cache
    cancelled: threading.Event
    report: Callable[[int], None]
    """Told how many of the file's bytes are done."""

    def run(self, force: bool = False) -> tuple[Shard, Tally]:
        try:
            if self.file.path.exists() and not self.file.path.is_file():
                raise DataError(f"{self.file.label} is not a regular file.", "unreadable")
            slot = self.cache.slot(self.file.path)
            found = None if force else _load(slot)
            if found is None:
                with self._locked(slot):
                    found = (None if force else _load(slot)) or self._build(slot)
        except OSError as error:
            raise DataError(
                f"Cannot read {self.file.label}: {error.strerror}.", "unreadable"
            ) from error
        self.report(self.file.size)
        return Shard(self.file, slot, found[0]), found[1]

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

    def _build(self, slot: Slot) -> tuple[Summary, Tally]:
        with self.cache.writing():
            self.cache.clear(slot)
        with contextlib.ExitStack() as stack:
            data: BinaryIO = stack.enter_context(self.file.path.open("rb"))
            content = sniff(data)
            stamp = fault = None
            if content.looks_like:
                fault = f"this is not a TFRecord file; it looks like {content.looks_like}"
            elif content.compression != "none":
                fault = self._inflate(data, content.compression, slot.inflated)
                data = stack.enter_context(slot.inflated.open("rb"))
                stamp = _copy_stamp(slot.inflated)
            out = stack.enter_context(self.cache.create(slot.index))
            for examples_only in (False, True):
                out.truncate(out.seek(0))
                summary = Summary(content.compression, stamp)
                writer = IndexWriter(out, summary)
                tally = Tally() if content.looks_like else self._scan(data, writer, examples_only)
                # Only now is it known whether records that do not parse are the odd ones out.
                if tally.kind == "bytes" or not tally.malformed:
                    break
            if fault:
                end = 0 if content.looks_like else os.fstat(data.fileno()).st_size
                lost = self.file.size if content.looks_like else 0
                writer.add_damage(Damage(summary.records + summary.damage_count, end, lost, fault))
            if stamp_of(self.file.path) != slot.stamp:
                raise DataError(f"{self.file.label} changed while it was being indexed.", "changed")
            with self.cache.writing():
                writer.finish(tally)
        return summary, tally

    def _inflate(self, file: BinaryIO, compression: Compression, copy: Path) -> str | None:
        """Inflate as much as possible, and say what went wrong, if anything did."""
        fault, size = None, 0
        try:
            with self.cache.create(copy) as out:
                try:
                    for piece in inflate(file, compression):
                        self._check_cancelled()
                        self.cache.reserve(len(piece), size, f"Inflating {self.file.label}")
                        size += len(piece)
                        with self.cache.writing():
                            out.write(piece)
                        self.report(file.tell())
                except InflateError as error:
                    fault = str(error)
        except BaseException:
            self.cache.release(size)
            raise
        return fault

    def _scan(self, data: BinaryIO, writer: IndexWriter, examples_only: bool) -> Tally:
        scanner = new_scanner(examples_only)
        for found in scan_shard(data, scanner):
            self._check_cancelled()
            if isinstance(found, Damage):
                writer.add_damage(found)
                continue
            with self.cache.writing():
                writer.add_entries(found)
            self.report(min(self.file.size, ENTRY.unpack_from(found, -ENTRY.size)[0]))
        return scanner.tally()


def _copy_stamp(copy: Path) -> str:
    status = copy.stat()
    return f"{status.st_size}:{status.st_mtime_ns}"


def _load(slot: Slot) -> tuple[Summary, Tally] | None:
    found = load_index(slot.index)
    if found and found[0].inflated_stamp:
        try:
            if _copy_stamp(slot.inflated) != found[0].inflated_stamp:
                return None
        except OSError:
            return None
        with contextlib.suppress(OSError):  # Eviction goes by the time of last use.
            os.utime(slot.inflated, ns=(time.time_ns(), slot.inflated.stat().st_mtime_ns))
    return found
