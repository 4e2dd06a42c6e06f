"""What the readers of all kinds share: opening files, batching rows, and reporting faults."""

import bz2
import contextlib
import gzip
import importlib
import io
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from shardserve.execution.parallel import ordered_map
from shardserve_client.errors import DataError, RequestError

from .encoder import Encoder

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".zst": zstd.open,
    ".zstd": zstd.open,
    ".bz2": bz2.open,
}
_READ_ERRORS = (OSError, EOFError, zlib.error, zstd.ZstdError, zipfile.BadZipFile)
_SHOWN_FAULTS = 10
_CHUNK_BYTES = 1 << 20
_CHUNK_ROWS = 4096

Item = TypeVar("Item")
Result = TypeVar("Result")


class Unreadable(Exception):
    """A file that cannot be loaded. The message says why, as in "it has no frames"."""


@dataclass
class Report:
    """A run's progress and messages. `done` and `total` are in any one unit."""

    say: Callable[[str], None] = lambda message: None
    done: float = 0
    total: int | None = None
    skipped: int = 0

    def set_share(self, share: float) -> None:
        self.done, self.total = share, 1


@dataclass
class Reading:
    """The state of one conversion, which its kind's `read` is given."""

    report: Report
    skips_faults: bool
    threads: int
    out: Path
    encoder: Encoder = field(default_factory=Encoder)
    sidecars: dict[str, str] = field(default_factory=dict)
    """Text files to write beside the shards, by name."""
    stores_keys: bool = True
    """Whether records store the keys of `key=value` folders. Otherwise a sidecar has them."""
    _said: set[str] = field(default_factory=set)

    def note(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.report.say(message)

    def note_classes(self, names: Mapping[int, str]) -> None:
        shown = ", ".join(f"{number} {name}" for number, name in list(names.items())[:20])
        self.note(f"Classes: {shown}{f', of {len(names):,}' if len(names) > 20 else ''}.")

    def fault(self, place: object, problem: str) -> None:
        """Stop the run; or count what is being left out, and return."""
        if not self.skips_faults:
            raise DataError(f"{place}: {problem}. With --on-error skip, it is left out.")
        self.report.skipped += 1
        if self.report.skipped <= _SHOWN_FAULTS:
            self.report.say(f"Skipped {place}: {problem}.")

    def expect_bytes(self, files: Iterable[Path], passes: int = 1) -> None:
        self.report.total = passes * sum(path.stat().st_size for path in files)

    @contextlib.contextmanager
    def open(self, path: Path, counts: bool = True) -> Iterator[BinaryIO]:
        """Decompressed as its suffix says. With `counts`, what is read is progress."""
        with readable(path), _CountedFile(path, self.report if counts else Report()) as raw:
            file = io.BufferedReader(raw, 1 << 16)
            decompress = _DECOMPRESSORS.get(path.suffix.lower())
            yield cast(BinaryIO, decompress(file) if decompress else file)

    def each(
        self, work: Callable[[Item], Iterator[Result]], items: Sequence[Item]
    ) -> Iterator[Result]:
        """All that `work` yields for each item. It may run elsewhere, so it changes only us."""
        for item in items:
            yield from work(item)

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """`work(item)` for each item, in order. It runs in parallel, so it changes nothing."""
        return ordered_map(work, items, self.threads)

    def load_each(
        self, load: Callable[[Item], Result], items: Sequence[Item], place_of: Callable[[Item], str]
    ) -> Iterator[tuple[Item, Result]]:
        """Each item with what `load` makes of it. One that is `Unreadable` is a fault."""

        def attempt(item: Item) -> Result | Unreadable:
            try:
                return load(item)
            except Unreadable as error:
                return error

        self.report.total = len(items)
        for item, result in zip(items, self.map(attempt, items), strict=True):
            if isinstance(result, Unreadable):
                self.fault(place_of(item), str(result))
            else:
                yield item, result
            self.report.done += 1


class _CountedFile(io.FileIO):
    """A file that adds the bytes that are read to a report."""

    def __init__(self, path: Path, report: Report) -> None:
        super().__init__(path)
        self._report = report

    def readinto(self, buffer: Any, /) -> int:
        count = super().readinto(buffer) or 0
        self._report.done += count
        return count


def uncompressed_name(path: Path) -> str:
    """The file's name without a suffix such as .gz."""
    return path.stem if path.suffix.lower() in _DECOMPRESSORS else path.name


@contextlib.contextmanager
def readable(path: Path, *also: type[Exception]) -> Iterator[None]:
    """Names the file in any failure to read it."""
    failures: tuple[type[Exception], ...] = (*_READ_ERRORS, *also)
    try:
        yield
    except RequestError:
        raise
    except failures as error:
        reason = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        raise DataError(f"Cannot read {path}: {reason}.", "unreadable") from None


def extra(module: str, name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        if not isinstance(error, ModuleNotFoundError):  # As with a new PyArrow beside NumPy 1.
            raise RequestError(f"{package} cannot be imported: {error}.") from None
        raise RequestError(f"This needs {package}: pip install 'shardserve[{name}]'.") from None


def chunked(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    chunk: list[Item] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += size_of(item)
        if size >= _CHUNK_BYTES or len(chunk) >= _CHUNK_ROWS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def rows_in_a_chunk(row_bytes: int) -> int:
    return max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // max(row_bytes, 1)))
