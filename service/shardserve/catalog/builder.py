"""Reading a shard through, to write its index and any copy that it needs."""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from shardserve.formats.compression import Compression, InflateError
from shardserve.formats.framing import ENTRY, FRAMING_SIZE
from shardserve.formats.scanner import new_scanner
from shardserve.formats.shard import Damage, scan_shard
from shardserve.formats.sniff import sniff
from shardserve.formats.tally import Tally
from shardserve.storage.cache import Cache, Slot, stamp_of
from shardserve.storage.object_store import Patience
from shardserve_client.errors import DataError

from .files import ShardFile
from .index import IndexWriter, Summary
from .seals import toggled
from .streaming import Unsound, contents, in_ranges, scan_stream

_COPY_TIME = 10**18
"""Every inflated copy is given this time, so a write shows, and its index is the same anywhere."""

Indexed = tuple[Summary, Tally]


class Cancelled(Exception):
    pass


@dataclass(frozen=True)
class Builder:
    """Its caller holds the slot's lock."""

    file: ShardFile
    cache: Cache
    cancelled: threading.Event
    report: Callable[[int], None]
    """Told how many of the file's bytes are done."""
    keeps: bool = False
    """Whether what is read from a store stays in the cache, as far as there is room."""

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

    def _open(self, in_full: bool) -> BinaryIO:
        if remote := self.file.remote:
            return remote.open(Patience(cancelled=self.cancelled), in_full=in_full)
        return self.file.path.open("rb")

    def _read_through(self, slot: Slot, out: BinaryIO) -> Indexed:
        with contextlib.ExitStack() as stack:
            remote = self.file.remote
            data = stack.enter_context(self._open(in_full=True))
            content = sniff(data)
            stamp = fault = None
            if content.looks_like:
                fault = content.problem
            elif remote or content.compression != "none":
                if remote:
                    with contextlib.suppress(Unsound, InflateError):
                        return self._stream(data, content.compression, slot, out)
                    stack.callback(self._discard, slot.inflated)
                fault = self._copy(data, content.compression, slot.inflated)
                data = stack.enter_context(slot.inflated.open("rb"))
                stamp = None if content.compression == "none" else copy_stamp(slot.inflated)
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


def _forget_pages(path: Path) -> None:
    """Or the kernel would answer a second read with the first."""
    with contextlib.suppress(OSError, AttributeError), path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def copy_stamp(copy: Path) -> str:
    status = copy.stat()
    return f"{status.st_size}:{status.st_mtime_ns}"
