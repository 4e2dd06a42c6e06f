"""Storage on the local file system, network mounts included."""

import contextlib
import errno
import glob
import io
import os
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeVar

from shardserve.formats.sniff import Content, sniff
from shardserve_client.errors import DataError

from .cache import stamp_of
from .protocol import Folder, Retry, Unlisted

T = TypeVar("T")


@dataclass(frozen=True)
class LocalFile:
    """A `File` on the disk. Reads are not pinned to its version, so readers check `current`."""

    path: Path
    size: int = 0
    stamp: str = ""

    @property
    def local_path(self) -> Path:
        return self.path

    def current(self) -> "LocalFile":
        if not stat.S_ISREG((status := self.path.stat()).st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        return LocalFile(self.path, status.st_size, stamp_of(status))

    def open(self, retry: Retry, in_full: bool = False) -> BinaryIO:
        return self.path.open("rb")

    def read(self, start: int, stop: int, retry: Retry) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def sniff(self) -> Content | None:
        # Unbuffered, as nearly every file is told by its first read.
        with contextlib.suppress(OSError), io.FileIO(self.path) as file:
            return sniff(file)
        return None

    def drop_pages(self) -> None:
        with contextlib.suppress(OSError, AttributeError), self.path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def write_beside(self, relative: Path, data: bytes) -> None:
        path = self.path.parent / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


class Disk:
    """The local file system, as a `Storage`."""

    def is_dir(self, path: Path) -> bool:
        return os.path.isdir(path)  # noqa: PTH112

    def exists(self, path: Path) -> bool:
        return path.exists()

    def file(self, path: Path) -> LocalFile | None:
        try:
            return LocalFile(path).current()
        except (OSError, ValueError):
            return None

    def identity(self, folder: Path) -> tuple[Path, bool]:
        return folder.resolve(), os.path.islink(folder)  # noqa: PTH114

    def names(self, folder: Path) -> list[str]:
        with contextlib.suppress(OSError):
            return os.listdir(folder)  # noqa: PTH208
        return []

    def shadowed(self, folder: Path) -> list[str]:
        return []

    def walk(self, root: Path, unlisted: Unlisted) -> Iterator[Folder]:
        def note(error: OSError) -> None:
            unlisted[Path(error.filename)] = _unreadable(error.filename, error.strerror)

        for folder, subfolders, names in os.walk(root, onerror=note, followlinks=True):
            yield Path(folder), subfolders, names

    def glob(self, pattern: Path, unlisted: Unlisted) -> Iterable[Path]:
        def matches(pattern: Path) -> Iterable[Path]:
            return map(Path, glob.iglob(str(pattern), recursive=True))  # noqa: PTH207

        # `glob` passes over a folder that it cannot list.
        for part in (pattern, *pattern.parents):
            if glob.has_magic(str(part)):
                above = part if part.name == "**" else part.parent
                for folder in filter(self.is_dir, matches(above)):
                    if not os.access(folder, os.X_OK):
                        unlisted[folder] = _unreadable(folder, os.strerror(errno.EACCES))
                    elif glob.has_magic(part.name):
                        next(self.walk(folder, unlisted), None)
        return matches(pattern)

    def map(self, work: Callable[[Path], T], paths: Iterable[Path]) -> list[T]:
        return [work(path) for path in paths]


def _unreadable(folder: Path, reason: str | None) -> DataError:
    return DataError(f"Cannot list {folder}: {reason}.", "unreadable")


DISK = Disk()
