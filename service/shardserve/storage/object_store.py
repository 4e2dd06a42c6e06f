"""Storage in an object store, whose reads are pinned to the versions that were listed."""

import fnmatch
import glob
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import BinaryIO, Self, TypeVar, cast

from shardserve.formats.sniff import Content, sniff
from shardserve_client.errors import RequestError, ShardserveError

from .bucket import SCHEMES, bucket_at, forget_if_reconfigured
from .cache import digest
from .protocol import Folder, Retry, Unlisted
from .threads import in_background, run_all

T = TypeVar("T")

_URL = re.compile(r"(?P<scheme>[a-zA-Z][a-zA-Z0-9]+)://(?P<bucket>[^/]*)/*(?P<key>.*)", re.S)
_HEAD_BYTES = 1 << 14
_STREAM_BYTES = 4 << 20
_STREAM_AHEAD = 3


def split_url(path: str) -> tuple[str, str] | None:
    """The bucket's URL and the key, or None for a local path."""
    if not (match := _URL.fullmatch(path)):
        return None
    if match["scheme"] not in SCHEMES or not match["bucket"]:
        forms = ", ".join(f"{scheme}://BUCKET/PATH" for scheme in SCHEMES)
        raise RequestError(f"{path} is neither a local path nor one of {forms}.")
    return f"{match['scheme']}://{match['bucket']}", match["key"]


def _parts(key: str) -> list[str]:
    return [part for part in key.split("/") if part not in ("", ".", "..")]


@dataclass(frozen=True)
class StoredObject:
    """A `File` in an object store."""

    bucket: str
    key: str
    size: int
    etag: str | None
    modified: str = ""
    """Stands for the version in a store that gives no ETag."""
    anonymous: bool = field(default=False, compare=False)
    local_path = None

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}"

    @property
    def stamp(self) -> str:
        return digest(f"{self.size}:{self.etag or self.modified}".encode())

    @cached_property
    def path(self) -> Path:
        return Path("/", self.bucket, *_parts(self.key))

    def current(self) -> Self:
        return self

    def read(self, start: int, stop: int, retry: Retry) -> bytes:
        if (stop := min(stop, self.size)) <= start:
            return b""
        bucket = bucket_at(self.bucket, self.anonymous)
        return bucket.read(self.key, self.etag, self.size, (start, stop), retry)

    def open(self, retry: Retry, in_full: bool = False) -> BinaryIO:
        sizes = (_STREAM_BYTES, _STREAM_AHEAD) if in_full else (_HEAD_BYTES, 0)
        return cast(BinaryIO, _ObjectFile(self, retry, *sizes))

    @lru_cache(1 << 18)  # noqa: B019 (Or each reload would cost a request for each object.)
    def sniff(self) -> Content:
        with self.open(Retry(5)) as file:
            return sniff(file)

    def drop_pages(self) -> None:
        """Nothing of an object is kept in memory."""

    def write_beside(self, relative: Path, data: bytes) -> None:
        bucket = bucket_at(self.bucket, self.anonymous)
        bucket.write((Path(self.key).parent / relative).as_posix(), data)


class _ObjectFile(io.BufferedIOBase):
    """A reader of an object, which requests `ahead` pieces beyond the one that it is in."""

    def __init__(self, source: StoredObject, retry: Retry, piece: int, ahead: int) -> None:
        self._source, self._retry = source, retry
        self._piece, self._ahead = piece, ahead
        self._position = 0
        self._pieces: dict[int, Future[bytes]] = {}

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        end, parts = self._source.size, []
        stop = end if size is None or size < 0 else min(end, self._position + size)
        while self._position < stop:
            number, skip = divmod(self._position, self._piece)
            self._pieces = {
                n: self._pieces.get(n) or self._request(n * self._piece)
                for n in range(number, number + self._ahead + 1)
            }
            parts.append(self._pieces[number].result()[skip : skip + stop - self._position])
            self._position += len(parts[-1])
        return b"".join(parts)

    def _request(self, start: int) -> Future[bytes]:
        source, stop, retry = self._source, start + self._piece, self._retry
        return in_background("stream", lambda: source.read(start, stop, retry))


class ObjectStore:
    """A bucket, as a `Storage`. `s3://bucket/key` goes by the path `/s3:/bucket/key`."""

    def __init__(self, url: str, anonymous: bool = False) -> None:
        forget_if_reconfigured(url, anonymous)
        self._url, self._anonymous = url, anonymous
        self.root = Path("/", url)
        self._listings: dict[Path, tuple[list[str], dict[str, StoredObject]]] = {}
        self._misplaced: dict[Path, list[StoredObject]] = {}
        """Objects such as `a//b/c`, which come with the listing of a folder above their own."""
        self._shadowed: dict[Path, list[str]] = {}

    def is_dir(self, path: Path) -> bool:
        return any(self._list(path)) or path == self.root

    def exists(self, path: Path) -> bool:
        return self.file(path) is not None

    def file(self, path: Path) -> StoredObject | None:
        return self._list(path.parent)[1].get(path.name)

    def identity(self, folder: Path) -> tuple[Path, bool]:
        return folder, False

    def names(self, folder: Path) -> list[str]:
        subfolders, objects = self._list(folder)
        return [*subfolders, *objects]

    def shadowed(self, folder: Path) -> list[str]:
        return self._shadowed.get(folder, [])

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
        return run_all("discover", (partial(work, path) for path in paths))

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
        if folder in self._listings:
            return self._listings[folder]
        prefix = "/".join(folder.relative_to(self.root).parts)
        keys, found = bucket_at(self._url, self._anonymous).list(prefix)
        subfolders = dict.fromkeys(key.rpartition("/")[2] for key in keys)
        objects, misplaced = {}, list(self._misplaced.get(folder, []))
        for o in found:
            key, etag = o["path"], o["e_tag"]
            name = key.removeprefix(prefix and f"{prefix}/")
            # Consoles mark a folder with an empty object of its name.
            if key == prefix or (not o["size"] and name in subfolders):
                continue
            modified = "" if etag else str(o["last_modified"])
            stored = StoredObject(self._url, key, o["size"], etag, modified, self._anonymous)
            if _parts(name) == [name]:
                objects[name] = stored
            else:
                misplaced.append(stored)
        for stored in misplaced:
            name, *below = stored.path.relative_to(folder).parts or [""]
            if below:
                subfolders[name] = None
                self._misplaced.setdefault(folder / name, []).append(stored)
            elif not name or objects.setdefault(name, stored) is not stored:
                self._shadowed.setdefault(folder, []).append(stored.key)
        self._listings[folder] = list(subfolders), objects
        return self._listings[folder]
