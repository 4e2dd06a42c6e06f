"""What every kind's reader has to hand: files, an encoder, and somewhere to report."""

import contextlib
import gzip
import importlib
import io
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from shardserve_client.errors import DataError, RequestError

from .encoder import Encoder

_SHOWN_FAULTS = 10

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class Report:
    """How a run is going. `done` and `total` are in any one unit."""

    say: Callable[[str], None] = lambda message: None
    done: int = 0
    total: int | None = None
    skipped: int = 0


@dataclass
class Reading:
    report: Report
    skips_faults: bool
    threads: int
    out: Path
    encoder: Encoder = field(default_factory=Encoder)
    sidecars: dict[str, str] = field(default_factory=dict)
    """Text files to write beside the shards, by name."""
    _said: set[str] = field(default_factory=set)

    def note(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.report.say(message)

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
        """Inflated if its name ends in .gz. With `counts`, what is read is progress."""
        with readable(path), _CountedFile(path, self.report if counts else Report()) as raw:
            file = io.BufferedReader(raw, 1 << 16)
            yield cast(
                BinaryIO, gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file
            )

    def each(
        self, work: Callable[[Item], Iterator[Result]], items: Sequence[Item]
    ) -> Iterator[Result]:
        """All that `work` yields for each item. It may run elsewhere, so it changes only us."""
        for item in items:
            yield from work(item)

    def in_parallel(
        self, work: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[tuple[Item, Future[Result]]]:
        """In order, and only a little ahead of the caller."""
        self.report.total = len(items)
        pool = ThreadPoolExecutor(self.threads, "shardserve-convert")
        pending: deque[tuple[Item, Future[Result]]] = deque()
        try:
            for number, item in enumerate(items, 1):
                pending.append((item, pool.submit(work, item)))
                while len(pending) > (2 * self.threads if number < len(items) else 0):
                    yield pending.popleft()
                    self.report.done += 1
        finally:
            pool.shutdown(cancel_futures=True)


class _CountedFile(io.FileIO):
    def __init__(self, path: Path, report: Report) -> None:
        super().__init__(path)
        self._report = report

    def readinto(self, buffer: Any, /) -> int:
        count = super().readinto(buffer) or 0
        self._report.done += count
        return count


@contextlib.contextmanager
def readable(path: Path, *also: type[Exception]) -> Iterator[None]:
    """Names the file in any failure to read it."""
    failures: tuple[type[Exception], ...] = (
        OSError,
        EOFError,
        zlib.error,
        zipfile.BadZipFile,
        *also,
    )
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
    except ImportError:
        package = module.partition(".")[0]
        raise RequestError(f"This needs {package}: pip install 'shardserve[{name}]'.") from None
