"""The cache folder: an index for each shard, and copies of data within a budget.

Each shard has a folder, named by a hash of its path. The files in it are named by a hash of
the shard's size and times, and an index also by a hash of the records that it lists, so a name
never stands for two contents, whoever shares the cache.
"""

import contextlib
import gc
import hashlib
import logging
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from weakref import WeakSet, WeakValueDictionary

from filelock import FileLock

from shardserve_client.errors import ShardserveError

from .block_cache import SPARSE_SUFFIX, BlockCache
from .converted import ConvertedCopies

FORMAT_VERSION = 2

_FREE_DISK_MARGIN = 64 << 20
_LEAST_SHARE = 4
"""However large the converted copies, they leave fetched ranges one part in so many."""
_EVICT_AGAIN_SECONDS = 10

logger = logging.getLogger("shardserve")


class CacheError(ShardserveError):
    """An error for a cache folder that is full, or cannot be written."""

    code = "cache_error"
    status = 507


def stamp_of(file: Path | os.stat_result) -> str:
    """Changes with the file. The change time catches a rewrite that restores the other."""
    status = file.stat() if isinstance(file, Path) else file
    return digest(f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}".encode())


def folder_name(shard: Path) -> str:
    return digest(os.fsencode(shard.resolve()))


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@dataclass(frozen=True, eq=False)
class Slot:
    """Where one version of one shard is cached. Its copy is not evicted while this lives."""

    root: Path
    name: str
    stamp: str
    objects: Path
    records: str = ""
    """Once an index is known, the start of its digest."""
    origin: "Slot | None" = None
    """Keeps alive the slot by which the cache knows that this version is in use."""

    def with_index(self, digest: str) -> "Slot":
        return Slot(
            self.root, self.name, self.stamp, self.objects, digest[:32], self.origin or self
        )

    def indexed(self) -> "Slot":
        """With the index that is there, if there is one."""
        with contextlib.suppress(OSError):
            for name in os.listdir(self.folder):  # noqa: PTH208
                if name.startswith(self.stamp) and name.endswith(".index"):
                    return self.with_index(name.split(".")[1])
        return self

    @property
    def folder(self) -> Path:
        return self.root / self.name

    @property
    def index(self) -> Path:
        return Path(self.index_name)

    @property
    def index_name(self) -> str:
        """The same as a string, which is several times quicker to make."""
        return f"{self.root}/{self.name}/{self.stamp}.{self.records}.index"

    @property
    def sparse(self) -> Path:
        """Its file in the block cache, if it is an object in a store."""
        return self.objects / f"{self.name}-{self.stamp}{SPARSE_SUFFIX}"

    @property
    def inflated(self) -> Path:
        return self.folder / f"{self.stamp}.inflated"

    @property
    def lock(self) -> Path:
        return self.folder / "lock"


_slots_in_use: WeakSet[Slot] = WeakSet()
_lock = threading.Lock()


def _unlock() -> None:
    """A forked reader may have to repair the cache, and the lock's holder is not forked."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock)


class Cache:
    """A cache folder. With `checks`, one that cannot be written is an error at once."""

    def __init__(self, folder: Path, budget: int, checks: bool = True) -> None:
        self.folder = folder
        self.blocks = BlockCache(folder)
        self.outage_seconds = 60.0
        """How long a read waits for a store that is down."""
        self.budget = budget
        self._shards = folder / f"shards-v{FORMAT_VERSION}"
        self._own_slots: WeakValueDictionary[tuple[str, str], Slot] = WeakValueDictionary()
        self._used: int | None = None
        self._converted = ConvertedCopies(folder)
        self._overdrawn = 0
        self._evict_after = 0.0
        self._has_collected = False
        if checks:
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

    def slot(self, shard: Path, stamp: str | None = None) -> Slot:
        return self.named_slot(folder_name(shard), stamp or stamp_of(shard))

    def adopt(self, slot: Slot) -> Slot:
        """Another process's slot, as one that is in use here."""
        return self.named_slot(slot.name, slot.stamp).with_index(slot.records)

    def named_slot(self, name: str, stamp: str) -> Slot:
        with _lock:
            if (slot := self._own_slots.get((name, stamp))) is None:
                slot = Slot(self._shards, name, stamp, self.blocks.folder)
                self._own_slots[name, stamp] = slot
                _slots_in_use.add(slot)
        return slot

    def clear(self, slot: Slot) -> None:
        """Remove what is unfinished, and versions that we do not use. The caller holds the lock."""
        for path in slot.folder.iterdir():
            is_used = (slot.name, path.name.partition(".")[0]) in self._own_slots
            if path != slot.lock and (path.suffix == ".partial" or not is_used):
                path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def create(self, path: Path) -> Iterator[BinaryIO]:
        """A file that appears whole or not at all."""
        with self._partial_file(path) as file:
            yield file
            with self.writing():
                file.flush()
                os.fsync(file.fileno())
                Path(file.name).replace(path)

    @contextlib.contextmanager
    def create_index(self, slot: Slot, digest_of: Callable[[], str]) -> Iterator[BinaryIO]:
        """The same, in place of any other index of the slot. Its checksum spares it an fsync."""
        with self._partial_file(slot.index) as file:
            yield file
            with self.writing():
                file.flush()
                old, new = slot.indexed().index, slot.with_index(digest_of()).index
                if old != new:
                    old.unlink(missing_ok=True)
                Path(file.name).replace(new)

    @contextlib.contextmanager
    def _partial_file(self, path: Path) -> Iterator[BinaryIO]:
        # A lock whose file has been deleted excludes nobody, so no two writers share a name.
        partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
        with self.writing():
            file = partial.open("wb")
        try:
            yield file
        finally:
            with contextlib.suppress(OSError):
                file.close()
            partial.unlink(missing_ok=True)

    def reserve(self, size: int, held: int, purpose: str) -> None:
        """Claim room for `size` bytes on top of `held`, evicting idle copies, oldest first.

        Converted copies that are in use may take the cache over its budget, but refuse nothing.
        """
        with _lock:
            self._used = self._inflated_bytes()
            if self._shortfall(self._used + size, size) > 0 or self._is_crowded(size):
                self._evict(size)
            with self.writing():  # Fetched ranges give way, as they can be fetched again.
                if (left := self.budget - self._used - size) >= 0:
                    spare = self.blocks.totals()[0] + self.free() - size
                    self.blocks.shrink(min(self._share_of(left), spare))
            if (short := self._shortfall(self._used + size, size)) > 0:
                over = self._used + size > self.budget
                limit = f"its budget of {self.budget:,} bytes" if over else "the disk's free space"
                raise CacheError(
                    f"{purpose} needs at least {held + size:,} bytes in the cache at "
                    f"{self.folder}, which would exceed {limit} by {short:,}; "
                    "see --cache-size and --cache-dir.",
                    "cache_full",
                )
            self._used += size

    def count_converted(self) -> int:
        """Make room for new converted copies. Gives the bytes by which those in use exceed it."""
        with _lock, self.writing():
            if self._inflated_bytes() + self._converted.size(recount=True) > self.budget:
                self._evict(0)
            left = self.budget - self._inflated_bytes() - self._converted.size()
            self.blocks.shrink(max(0, left))
            return max(0, -left)

    def release(self, size: int) -> None:
        with _lock:
            self._used = max(0, (self._used or 0) - size)

    def room(self, wanted: int = 0) -> int:
        """The bytes that fetched ranges may take. Idle copies are evicted for those `wanted`."""
        with self.writing():
            held = self.blocks.totals()[0]
            if self._limit(held) < wanted and (self._inflated_bytes() or self._converted.size()):
                with _lock:
                    self._evict(wanted)
            return max(0, self._limit(held))

    def overdraw(self, needed: int) -> int:
        """As `room`, for a request that would be refused: it gets what converted copies take."""
        if (room := self.room(needed)) >= needed:
            return room
        with self.writing():
            if needed > min(self._left(), self.blocks.totals()[0] + self.free()):
                return room
        if not self._overdrawn:
            logger.warning("With its converted copies, the cache has to exceed --cache-size.")
        self._overdrawn = max(self._overdrawn, needed)
        return needed

    def describe_room(self) -> str:
        room = self.room()
        is_disk = room < self._share_of(self._left())
        cause = "the disk's free space" if is_disk else "--cache-size"
        return f"{cause} leaves {room:,} at {self.folder}"

    def require(self, size: int, purpose: str) -> None:
        if self.overdraw(size) < size:
            raise CacheError(
                f"{purpose} needs {size:,} bytes in the cache, and {self.describe_room()}.",
                "cache_full",
            )

    def keep(self, sparse: Path, start: int, data: bytes, evicts: bool) -> bool:
        """Put a fetched range in its sparse file, if there is room."""
        with self.writing():
            return self.blocks.add(sparse, start, data, self._limit, evicts)

    def _limit(self, held: int) -> int:
        return min(self._share_of(self._left()), held + self.free())

    def _left(self) -> int:
        return self.budget - self._inflated_bytes()

    def _share_of(self, left: int) -> int:
        """What fetched ranges may have of the bytes that inflated copies leave."""
        return min(left, max(left - self._converted.size(), left // _LEAST_SHARE, self._overdrawn))

    def _is_crowded(self, size: int) -> bool:
        """Whether converted copies leave too little room, and evicting is worth another try."""
        return self._converted.size() + size > self._left() and time.monotonic() > self._evict_after

    def free(self) -> int:
        """The bytes that the disk can spare."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return shutil.disk_usage(self.folder).free - _FREE_DISK_MARGIN

    def _inflated_bytes(self) -> int:
        if self._used is None:
            self._used = sum(status.st_size for status in self._copies().values())
        return self._used

    def _shortfall(self, total: int, size: int) -> int:
        return max(total - self.budget, size - self.free())

    def _copies(self) -> dict[Path, os.stat_result]:
        """Of any format version, so that those an upgrade leaves behind can be evicted."""
        copies = {}
        for path in self.folder.glob("shards-v*/*/*.inflated*"):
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
        idle = [(p, s.st_size, s.st_atime) for p, s in copies.items() if p not in busy]
        idle += self._converted.idle()
        converted = self._converted.size()
        for path, freed, _ in sorted(idle, key=lambda c: (c[0].suffix != ".partial", c[2])):
            if self._shortfall(self._used + converted + size, size) <= 0:
                break
            if path in copies:
                self._used -= freed * _remove_copy(path)
            else:
                converted -= freed * self._converted.remove(path)
        if self._used + self._converted.size(recount=True) + size > self.budget:
            self._evict_after = time.monotonic() + _EVICT_AGAIN_SECONDS


def _remove_copy(path: Path) -> bool:
    """Unless it is being made or indexed. A killed process leaves a part, but no lock."""
    with contextlib.suppress(OSError), FileLock(path.with_name("lock"), timeout=0):
        path.unlink(missing_ok=True)
        return True
    return False
