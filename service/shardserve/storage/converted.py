"""Converted copies as the cache's budget sees them: a folder for each source, idle or leased."""

import contextlib
import shutil
import uuid
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from .leases import leased_shards

_VERSIONS = "converted-v*"


class Copy(NamedTuple):
    """The folder of one source."""

    folder: Path
    size: int
    last_used: float


class ConvertedCopies:
    """Those of one cache folder, of any version, so that what an upgrade leaves can be evicted."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._counted: tuple[list[int], int] = [], 0

    def size(self, recount: bool = False) -> int:
        """Their bytes. Whoever adds or removes one changes the time of the folder above it."""
        with contextlib.suppress(OSError):
            times = [top.stat().st_mtime_ns for top in self._cache.glob(_VERSIONS)]
            if recount or times != self._counted[0]:
                self._counted = times, sum(copy.size for copy in self._all())
        return self._counted[1]

    def idle(self) -> list[Copy]:
        copies = self._all()
        leased = self._leased() if copies else set()
        return [copy for copy in copies if copy.folder.resolve() not in leased]

    def remove(self, folder: Path) -> bool:
        """Unless it is being made, or has just been leased: its user does that before it locks."""
        with contextlib.suppress(OSError), FileLock(folder.with_suffix(".lock"), timeout=0):
            if folder.resolve() not in self._leased():
                # Renamed first, so that a killed process leaves no copy with some of its shards.
                shutil.rmtree(folder.rename(folder.with_suffix(f".{uuid.uuid4().hex}")))
                return True
        return False

    def _leased(self) -> set[Path]:
        folders = {shard.parent for shard in leased_shards(self._cache, clears=True)}
        return folders | {folder.parent for folder in folders}

    def _all(self) -> list[Copy]:
        copies = []
        for folder in self._cache.glob(f"{_VERSIONS}/*/"):
            with contextlib.suppress(OSError):
                copies.append(Copy(folder, _bytes_in(folder), folder.stat().st_mtime))
        return copies


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
