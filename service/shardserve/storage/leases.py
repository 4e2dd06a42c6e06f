"""How a process tells pruning and eviction which shards it serves.

A lease is a file of their paths. It counts while it is locked, so it ends with its process.
"""

import contextlib
import fcntl
import functools
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

FOLDER = "leases-v1"


class Lease:
    """One lease in a cache folder."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._held: tuple[Path, BinaryIO] | None = None
        self._is_closed = False
        self._pid = os.getpid()

    def hold(self, shards: Iterable[Path]) -> None:
        """These, in place of those held so far."""
        if self._is_closed:
            return
        path = self._cache / FOLDER / uuid.uuid4().hex
        with contextlib.ExitStack() as on_failure:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = on_failure.enter_context(_create_locked(path))
            on_failure.callback(path.unlink, missing_ok=True)
            file.write(b"\0".join(map(os.fsencode, resolved(shards))))
            file.flush()
            on_failure.pop_all()
        self._release()
        self._held = path, file

    def close(self) -> None:
        self._is_closed = True
        self._release()

    def _release(self) -> None:
        held, self._held = self._held, None
        if held:
            with contextlib.suppress(OSError), held[1]:
                if self._pid == os.getpid():  # A forked child leaves its parent's.
                    held[0].unlink()


def resolved(paths: Iterable[Path]) -> Iterator[str]:
    """As `Path.resolve`, but with each folder resolved only once."""
    real = functools.cache(os.path.realpath)
    for path in map(str, paths):
        folder, name = os.path.split(path)
        is_plain = name not in ("", "..") and not os.path.islink(path)  # noqa: PTH114
        yield os.path.join(real(folder), name) if is_plain else real(path)  # noqa: PTH118


def _create_locked(path: Path) -> BinaryIO:
    """In place, so that a killed process leaves only a dead lease, which pruning clears."""
    while True:
        file = path.open("wb")
        fcntl.flock(file, fcntl.LOCK_EX)
        if os.fstat(file.fileno()).st_nlink:
            return file
        file.close()  # Not locked yet, it was taken for dead.


def leased_shards(cache: Path, clears: bool = False) -> set[Path]:
    """`clears` removes the leases of processes that have died."""
    shards: set[Path] = set()
    for path in (cache / FOLDER).glob("*"):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                shards.update(Path(os.fsdecode(name)) for name in file.read().split(b"\0") if name)
            else:
                if clears and not path.suffix:
                    path.unlink()
    return shards
