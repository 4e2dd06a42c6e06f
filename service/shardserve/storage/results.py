"""Stored results: arrays that took a scan to compute, kept in the cache folder for all processes.

A result's file holds its 64-bit words, then a checksum of its key and those words. Files are
replaced and removed, but never rewritten. Nothing fails for want of one.
"""

import contextlib
import mmap
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from crc32c import crc32c
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from .cache import Cache, CacheError, digest

FOLDER = "filters-v1"
MAPPED_BYTES = 4 << 20
"""Larger results are mapped, so a machine holds them once. Smaller ones are not worth a map."""

_SHARE_OF_BUDGET = 16
_MAX_FILES = 1 << 14
_STALLED_SECONDS = 60

Words = NDArray[np.uint64]

_bytes_before_trim: dict[Path, int] = {}


class StoredResult:
    """The place of one result. `key` must cover everything that decides it."""

    def __init__(self, cache: Cache, key: str) -> None:
        self._cache, self._key = cache, key.encode()
        self._path = cache.folder / FOLDER / digest(self._key)
        self._lock = self._path.with_suffix(".lock")

    def load(self) -> Words | None:
        """None if it is missing or corrupt."""
        try:
            with self._path.open("rb") as file:
                is_large = os.fstat(file.fileno()).st_size >= MAPPED_BYTES
                data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if is_large else file.read()
            words = np.frombuffer(data, "<u8")
        except (OSError, ValueError):
            return None
        if not len(words) or words[-1] != self._checksum(words[:-1]):
            return None
        with contextlib.suppress(OSError):  # Eviction goes by the time of last use.
            os.utime(self._path)
        return words[:-1]

    def save(self, words: Words) -> None:
        folder, budget = self._path.parent, self._cache.budget // _SHARE_OF_BUDGET
        with contextlib.suppress(OSError, CacheError):
            if words.nbytes > min(budget // 2, self._cache.free()):
                return
            # Listing the folder for every small result would cost more than computing it.
            left = _bytes_before_trim.get(folder, 0) - (size := _charge(words.nbytes + 8, budget))
            if left < 0:
                left = budget // 8
                _trim(folder, budget, budget - left - size)
            _bytes_before_trim[folder] = left
            with self._cache.create(self._path) as file:
                os.fchmod(file.fileno(), os.fstat(file.fileno()).st_mode & 0o444)
                file.write(words.data)
                file.write(self._checksum(words).to_bytes(8, "little"))

    @contextlib.contextmanager
    def computing(self, wait: Callable[[], None]) -> Iterator[None]:
        """A context that one process is in at a time, unless it stops calling `report_progress`."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):  # Not every mount has locks.
                self._lock.parent.mkdir(parents=True, exist_ok=True)
                while not self._acquire(stack):
                    wait()
            yield

    def report_progress(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._lock.with_suffix(".progress.lock"))

    def _acquire(self, stack: contextlib.ExitStack) -> bool:
        """Whether to go ahead. Trying a lock touches its file, so progress has a file to itself."""
        progress = self._lock.with_suffix(".progress.lock")
        with contextlib.suppress(Timeout):
            stack.enter_context(FileLock(self._lock, timeout=0))
            stack.callback(_remove, self._lock, progress)
            progress.touch()
            return True
        with contextlib.suppress(FileNotFoundError):
            return time.time() - progress.stat().st_mtime > _STALLED_SECONDS
        return False

    def _checksum(self, words: Words) -> int:
        return crc32c(words.data, crc32c(self._key))


def _charge(size: int, budget: int) -> int:
    return max(size, budget // _MAX_FILES)


def _trim(folder: Path, budget: int, room: int) -> None:
    """Keep the most recently used files that fit in `room`."""
    files = {}
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            files[path] = path.stat()
    for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
        room -= _charge(files[path].st_size, budget)
        is_in_use = path.suffix and time.time() - files[path].st_mtime < _STALLED_SECONDS
        if room < 0 and not is_in_use:
            _remove(path)


def _remove(*paths: Path) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
