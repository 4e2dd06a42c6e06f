"""Output that appears whole or not at all.

It is made in a hidden folder beside its place, and renamed. The folder is locked while in use,
so one that a killed run has left can be told from one in use, and is cleared by the next run.
"""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from shardserve.catalog.naming import is_named_like_a_shard
from shardserve.formats import sidecar
from shardserve_client.errors import RequestError, ShardserveError

LABEL_MAP = "label_map.pbtxt"
LABEL_MAP_HEADER = "# Written by shardserve convert boxes.\n"
"""Tells a label map that may be replaced from one that a user wrote."""

_OURS = re.compile(r".*-\d{5,}-of-\d{5,}\..*|shardserve\.json|\.DS_Store|Thumbs\.db", re.S)


class OutputError(ShardserveError):
    """A failure to write the output."""

    code = "output_error"
    status = 507


class Staging:
    """Output in the making: write into `folder`, then `commit`. `is_file` makes one file."""

    def __init__(
        self, out: Path, overwrite: bool, inputs: Iterable[Path] = (), is_file: bool = False
    ) -> None:
        self.out = out.expanduser().resolve()
        self._overwrite, self._is_file = overwrite, is_file
        for source in inputs if self.out.exists() else ():
            places = (source.resolve(), source.parent.resolve() / source.name)
            if any(place.is_relative_to(self.out) for place in places):
                raise RequestError(f"{out} is or holds the input {source}; write elsewhere.")
        if os.path.ismount(self.out) or self.out == Path.cwd():
            raise RequestError(f"{self.out} cannot be replaced as a whole; name a folder in it.")
        self.scratch = self.out.with_name(f".{self.out.name}.partial")
        self.folder, self._old = self.scratch / "new", self.scratch / "old"
        self._lock: int | None = None
        with self.writing():
            self._claim()
            try:
                self._restore()
                self._check_vacant()
                for path in self.scratch.iterdir():
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
                self.folder.mkdir()
            except BaseException:
                self.discard()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.discard()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(f"Cannot write {self.out}: {error.strerror or error}.") from error

    def commit(self) -> None:
        with self.writing():
            for path in (*self.folder.iterdir(), self.folder):
                _sync(path)
            self._check_vacant()
            if self._is_file:
                (self.folder / sidecar.NAME).replace(sidecar.path_of_own(self.out))
                (file,) = self.folder.iterdir()
                file.replace(self.out)
            else:
                if self.out.exists():
                    self.out.rename(self._old)
                self.folder.rename(self.out)
            _sync(self.out.parent)
        self.discard()

    def discard(self) -> None:
        if self._lock is not None:
            with contextlib.suppress(OSError):
                self._restore()
                shutil.rmtree(self.scratch)
            os.close(self._lock)
            self._lock = None

    def _claim(self) -> None:
        self.scratch.mkdir(parents=True, exist_ok=True)
        lock = os.open(self.scratch, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise RequestError(f"Something else is writing {self.out} now.") from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        self._lock = lock

    def _restore(self) -> None:
        """Put back what was moved aside, if its replacement never arrived."""
        if self._old.exists() and self.folder.exists() and not self.out.exists():
            self._old.rename(self.out)

    def _check_vacant(self) -> None:
        if not self.out.exists():
            return
        if self.out.is_dir() == self._is_file:
            raise RequestError(f"{self.out} is {'a folder' if self._is_file else 'not a folder'}.")
        held = [self.out] if self._is_file else sorted(self.out.iterdir())
        if held and not self._overwrite:
            raise RequestError(
                f"{self.out} already exists; --overwrite, or overwrite=True, replaces it.", "exists"
            )
        for path in held:
            is_our_map = path.name == LABEL_MAP and _is_generated(path)
            if path.is_dir() or not (
                is_our_map or _OURS.fullmatch(path.name) or is_named_like_a_shard(path.name)
            ):
                raise RequestError(
                    f"{self.out} holds {path.name}, which is not a shard and would be lost; "
                    "move it, or write elsewhere."
                )


def _is_generated(label_map: Path) -> bool:
    return label_map.is_file() and label_map.read_bytes().startswith(LABEL_MAP_HEADER.encode())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
