"""What the cache folder holds, and pruning it. Folders that we did not make are left alone."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from .block_cache import SPARSE_SUFFIX
from .cache import Cache, folder_name
from .leases import leased_shards

PARTS = ("indexes", "inflated", "objects", "converted", "statistics", "filters", "demo")

_OURS = re.compile(r"(shards|manifests|objects|converted|statistics|filters|demo)-v\d+")


@dataclass
class Usage:
    """The size of one part of the cache."""

    bytes: int = 0
    files: int = 0
    in_use: int = 0
    """The bytes that running servers hold, and that pruning leaves."""


@dataclass(frozen=True)
class _Item:
    """A file or a folder that goes whole or not at all."""

    path: Path
    kind: str
    files: dict[Path, os.stat_result]
    is_leased: bool

    @property
    def last_used(self) -> float:
        return max((max(s.st_atime, s.st_mtime) for s in self.files.values()), default=0)


def measure(cache: Cache) -> dict[str, Usage]:
    usage = {part: Usage() for part in PARTS}
    for item in _items(cache, leased_shards(cache.folder)):
        for path, status in item.files.items():
            shard_part = "inflated" if ".inflated" in path.name else "indexes"
            part = usage[shard_part if item.kind in ("shards", "manifests") else item.kind]
            size = min(status.st_size, status.st_blocks * 512)  # A sparse file is mostly holes.
            part.bytes, part.files = part.bytes + size, part.files + 1
            part.in_use += size * item.is_leased
    return usage


def prune(cache: Cache, unused_seconds: float) -> None:
    """Remove what has not been used for so long, unless a server holds it or it is being made."""
    since = time.time() - unused_seconds
    with cache.writing():
        for item in _items(cache, leased_shards(cache.folder, clears=True)):
            if not item.is_leased and item.last_used <= since:
                with contextlib.suppress(Timeout, FileNotFoundError):
                    _remove(cache, item)


def _items(cache: Cache, leased: set[Path]) -> Iterator[_Item]:
    names = {folder_name(shard) for shard in leased}
    folders = {folder for shard in leased for folder in shard.parents}
    for top in sorted(cache.folder.iterdir()):
        if not (match := _OURS.fullmatch(top.name)) or not top.is_dir():
            continue
        for path in top.glob(f"*{SPARSE_SUFFIX}" if match[1] == "objects" else "*"):
            if path.suffix != ".lock":
                is_leased = path.name.partition("-")[0] in names or path.resolve() in folders
                yield _Item(path, match[1], _files(path), is_leased)


def _files(path: Path) -> dict[Path, os.stat_result]:
    files = {}
    for file in path.rglob("*") if path.is_dir() else [path]:
        with contextlib.suppress(OSError):
            if file.is_file() and file.name != "lock":
                files[file] = file.lstat()
    return files


def _remove(cache: Cache, item: _Item) -> None:
    path = item.path
    if item.kind == "objects":
        cache.blocks.remove(path)
        return
    lock = path / "lock" if item.kind == "shards" else path.with_suffix(".lock")
    with FileLock(lock, timeout=0):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
        lock.unlink(missing_ok=True)
