"""The cache folder: an index for each shard, and inflated copies within a budget.

Each shard has a folder, named by a hash of its path. The files in it are named by a hash of
the shard's size and times, so a name never stands for two contents, whoever shares the cache.
"""

import contextlib
import gc
import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from weakref import WeakSet

from shardserve_client.errors import ShardserveError

FORMAT_VERSION = 1

_FREE_DISK_MARGIN = 64 << 20


class CacheError(ShardserveError):
    code = "cache_error"
    status = 507


def stamp_of(path: Path) -> str:
    """Changes with the file. The change time catches a rewrite that restores the other."""
    status = path.stat()
    return _digest(f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}".encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@dataclass(frozen=True, eq=False)
class Slot:
    """Where one version of one shard is cached. Its copy is not evicted while this lives."""

    folder: Path
    stamp: str

    @property
    def index(self) -> Path:
        return self.folder / f"{self.stamp}.index"

    @property
    def inflated(self) -> Path:
        return self.folder / f"{self.stamp}.inflated"

    @property
    def lock(self) -> Path:
        return self.folder / "lock"


_slots_in_use: WeakSet[Slot] = WeakSet()
_lock = threading.Lock()


class Cache:
    def __init__(self, folder: Path, budget: int) -> None:
        self.folder = folder
        self._budget = budget
        self._shards = folder / f"shards-v{FORMAT_VERSION}"
        self._used: int | None = None
        self._has_collected = False
        with self.writing():
            self._shards.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._shards).close()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CacheError(
                f"Cannot write to the cache folder {self.folder} ({error.strerror}); "
                "choose another with --cache-dir."
            ) from error

    def slot(self, shard: Path) -> Slot:
        slot = Slot(self._shards / _digest(os.fsencode(shard.resolve())), stamp_of(shard))
        with _lock:
            _slots_in_use.add(slot)
        return slot

    def clear(self, slot: Slot) -> None:
        """Remove every version of the shard. The caller holds the slot's lock."""
        for path in slot.folder.iterdir():
            if path != slot.lock:
                path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def create(self, path: Path) -> Iterator[BinaryIO]:
        """A file that appears whole or not at all. The caller holds a lock on the name."""
        partial = path.with_name(f"{path.name}.partial")
        try:
            with self.writing():
                file = partial.open("wb")
            try:
                yield file
                with self.writing():
                    file.flush()
                    os.fsync(file.fileno())
                    partial.replace(path)
            finally:
                with contextlib.suppress(OSError):
                    file.close()
        finally:
            partial.unlink(missing_ok=True)

    def reserve(self, size: int, held: int, purpose: str) -> None:
        """Claim room for `size` bytes on top of `held`, evicting idle copies, oldest first."""
        with _lock:
            if self._used is None:
                self._used = sum(status.st_size for status in self._copies().values())
            if self._shortfall(self._used + size, size) > 0:
                self._evict(size)
            if (short := self._shortfall(self._used + size, size)) > 0:
                over = self._used + size > self._budget
                limit = f"its budget of {self._budget:,} bytes" if over else "the disk's free space"
                raise CacheError(
                    f"{purpose} needs at least {held + size:,} bytes in the cache at "
                    f"{self.folder}, which would exceed {limit} by {short:,}; "
                    "see --cache-size and --cache-dir.",
                    "cache_full",
                )
            self._used += size

    def release(self, size: int) -> None:
        with _lock:
            self._used = max(0, (self._used or 0) - size)

    def _shortfall(self, total: int, size: int) -> int:
        free = shutil.disk_usage(self.folder).free - _FREE_DISK_MARGIN
        return max(total - self._budget, size - free)

    def _copies(self) -> dict[Path, os.stat_result]:
        copies = {}
        for path in self._shards.glob("*/*.inflated*"):
            with contextlib.suppress(OSError):
                copies[path] = path.stat()
        return copies

    def _evict(self, size: int) -> None:
        """Another server that has mapped an evicted copy goes on reading it."""
        copies = self._copies()
        self._used = sum(status.st_size for status in copies.values())
        if not self._has_collected:  # A dropped dataset holds its slots in a reference cycle.
            self._has_collected = True
            gc.collect()
        busy = {slot.inflated for slot in _slots_in_use}
        for path in sorted(copies, key=lambda path: copies[path].st_atime):
            if path.suffix == ".inflated" and path not in busy:
                if self._shortfall(self._used + size, size) <= 0:
                    return
                path.unlink(missing_ok=True)
                self._used -= copies[path].st_size
