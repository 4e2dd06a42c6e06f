"""What discovery asks of a file system, answered from the disk or from a bucket's listings."""

import contextlib
import errno
import fnmatch
import glob
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from shardserve_client.errors import DataError, ShardserveError

from .cache import stamp_of
from .object_store import Patience, bucket_at
from .objects import StoredObject, in_background, results_of

T = TypeVar("T")

Folder = tuple[Path, list[str], list[str]]
"""As `os.walk` gives: removing a subfolder's name keeps the walk out of it."""

Unlisted = dict[Path, ShardserveError]
"""The folders that cannot be listed, and why."""


@dataclass(frozen=True)
class Version:
    """A file or an object, as it was when found."""

    path: Path
    size: int
    stamp: str
    remote: StoredObject | None = None

    def read(self) -> bytes:
        return self.remote.read(0, self.size, Patience()) if self.remote else self.path.read_bytes()


class Tree:
    """The local file system."""

    def is_dir(self, path: Path) -> bool:
        return os.path.isdir(path)  # noqa: PTH112

    def exists(self, path: Path) -> bool:
        return path.exists()

    def version(self, path: Path) -> Version | None:
        """None unless it is a regular file: opening a pipe would hang."""
        with contextlib.suppress(OSError):
            if path.is_file():
                return Version(path, path.stat().st_size, stamp_of(path))
        return None

    def open(self, path: Path) -> BinaryIO:
        return path.open("rb")

    def identity(self, folder: Path) -> tuple[Path, bool]:
        """Where a folder really is, and whether this way to it is a link."""
        return folder.resolve(), os.path.islink(folder)  # noqa: PTH114

    def names(self, folder: Path) -> list[str]:
        with contextlib.suppress(OSError):
            return [path.name for path in folder.iterdir()]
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


DISK = Tree()


class BucketTree(Tree):
    """`s3://bucket/key` goes by the path `/s3:/bucket/key`, which is never opened."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.root = Path("/", url)
        self._listings: dict[Path, tuple[list[str], dict[str, StoredObject]]] = {}

    def is_dir(self, path: Path) -> bool:
        return any(self._list(path)) or path == self.root

    def exists(self, path: Path) -> bool:
        return self.version(path) is not None

    def version(self, path: Path) -> Version | None:
        found = self._list(path.parent)[1].get(path.name)
        return Version(path, found.size, found.stamp, found) if found else None

    def open(self, path: Path) -> BinaryIO:
        return self._list(path.parent)[1][path.name].open(Patience(5))

    def identity(self, folder: Path) -> tuple[Path, bool]:
        return folder, False

    def names(self, folder: Path) -> list[str]:
        subfolders, objects = self._list(folder)
        return [*subfolders, *objects]

    def walk(self, root: Path, unlisted: Unlisted) -> Iterator[Folder]:
        def fetch(folder: Path) -> None:
            try:
                self._list(folder)
            except ShardserveError as error:
                if error.code != "store_refused":  # A store that is down fails as a whole.
                    raise
                unlisted[folder] = type(error)(str(error), error.code)

        subfolders, objects = self._list(root)
        yield root, (chosen := list(subfolders)), list(objects)
        self.map(fetch, [root / name for name in chosen])
        for name in chosen:
            if root / name not in unlisted:
                yield from self.walk(root / name, unlisted)

    def glob(self, pattern: Path, unlisted: Unlisted) -> Iterable[Path]:
        base = next(p for p in pattern.parents if not glob.has_magic(str(p)))
        return set(self._match(base, pattern.relative_to(base).parts))

    def map(self, work: Callable[[Path], T], paths: Iterable[Path]) -> list[T]:
        return results_of([in_background("discover", partial(work, path)) for path in paths])

    def _match(self, folder: Path, parts: tuple[str, ...]) -> Iterator[Path]:
        if not parts:
            yield folder
            return
        part, rest = parts[0], parts[1:]
        if part == "**":
            yield from self._match(folder, rest)
        names = self._list(folder)[0] if rest or part == "**" else self.names(folder)
        for name in fnmatch.filter(names, part):
            if part.startswith(".") or not name.startswith("."):
                yield from self._match(folder / name, parts if part == "**" else rest)

    def _list(self, folder: Path) -> tuple[list[str], dict[str, StoredObject]]:
        if folder not in self._listings:
            prefix = "/".join(folder.relative_to(self.root).parts)
            subfolders, found = bucket_at(self._url).list(prefix)
            objects = {
                Path(o["path"]).name: StoredObject(
                    self._url,
                    o["path"],
                    o["size"],
                    o["e_tag"],
                    "" if o["e_tag"] else str(o["last_modified"]),
                )
                for o in found
                # Consoles mark a folder with an empty object of its name.
                if o["path"] != prefix and (o["size"] or o["path"] not in subfolders)
            }
            self._listings[folder] = [Path(name).name for name in subfolders], objects
        return self._listings[folder]
