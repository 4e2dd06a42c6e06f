"""The interface of storage: a `Storage` lists folders, and a `File` is one version of a file.

local.py and object_store.py implement both. Records are always read from the local disk, so
fetcher.py brings the ranges of a file that has no `local_path` into the block cache.
"""

import contextlib
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Protocol, Self, TypeVar

from shardserve.formats.sniff import Content
from shardserve_client.errors import DataError, ShardserveError

T = TypeVar("T")

Folder = tuple[Path, list[str], list[str]]
"""As `os.walk` gives: removing a subfolder's name keeps the walk out of it."""

Unlisted = dict[Path, ShardserveError]
"""The folders that cannot be listed, and why."""

_MAX_SIDECAR_BYTES = 64 << 20


class ObjectError(DataError):
    """An error for one object that cannot be read, in a store that otherwise works."""

    why = ""
    """The cause alone, as a clause."""

    @classmethod
    def because(cls, why: str, message: str, code: str = "store_refused") -> Self:
        error = cls(message, code)
        error.why = why
        return error


@dataclass(frozen=True)
class Retry:
    """A retry policy: how long into an outage a request goes on being tried."""

    seconds: float = 60
    cancelled: threading.Event = field(default_factory=threading.Event)


class File(Protocol):
    """A file or an object, as it was when listed. It can be compared and pickled."""

    @property
    def path(self) -> Path:
        """Its name in its storage."""

    @property
    def local_path(self) -> Path | None:
        """Where this machine can map it, if it can."""

    @property
    def size(self) -> int: ...

    @property
    def stamp(self) -> str:
        """A hash that changes with its contents."""

    def current(self) -> Self:
        """The version that a read would give. Raises OSError if there is none."""

    def open(self, retry: Retry, in_full: bool = False) -> BinaryIO:
        """A seekable reader, which with `in_full` reads ahead."""

    def read(self, start: int, stop: int, retry: Retry) -> bytes: ...

    def sniff(self) -> Content | None:
        """What its first bytes are, or None if it is unreadable. An object raises ObjectError."""

    def drop_pages(self) -> None:
        """Make the next read come from the storage itself, and not from memory."""

    def write_beside(self, relative: Path, data: bytes) -> None:
        """Write another file, whole or not at all, below this one's folder."""


class Storage(Protocol):
    """A tree of folders and files. It may remember its listings, so each discovery makes one."""

    def is_dir(self, path: Path) -> bool: ...

    def exists(self, path: Path) -> bool: ...

    def file(self, path: Path) -> File | None:
        """None unless it is a regular file: opening a pipe would hang."""

    def identity(self, folder: Path) -> tuple[Path, bool]:
        """Where a folder really is, and whether this way to it is a link."""

    def names(self, folder: Path) -> list[str]: ...

    def shadowed(self, folder: Path) -> list[str]:
        """The keys that lead to this folder, as `a//b` does to `a`, but whose names are taken."""

    def walk(self, root: Path, unlisted: Unlisted) -> Iterator[Folder]: ...

    def glob(self, pattern: Path, unlisted: Unlisted) -> Iterable[Path]: ...

    def map(self, work: Callable[[Path], T], paths: Iterable[Path]) -> list[T]:
        """`work` for each path, as many at once as suits this storage."""


def read_whole(file: File) -> bytes:
    return file.read(0, file.size, Retry())


def read_sidecar(file: File) -> bytes:
    """Its text. An object that was uploaded with Content-Encoding: gzip comes compressed."""
    data = read_whole(file)
    if not file.local_path:
        with contextlib.suppress(zlib.error):
            return (
                zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(data, _MAX_SIDECAR_BYTES) or data
            )
    return data
