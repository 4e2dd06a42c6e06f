"""The block cache: ranges of objects, kept on the local disk within a budget.

Each object has a sparse file of its own length, holding only the ranges that have been fetched,
so the kernels read it as they would the shard. Evicting a range punches a hole. A database, which
all processes share, lists the ranges. It is only advice: every record that is read is checked
against the index.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from .download import Extent

T = TypeVar("T")

Range = tuple[int, int]

FORMAT_VERSION = 1
SPARSE_SUFFIX = ".mirror"
MAX_RANGE_BYTES = 1 << 20

_SCHEMA = """
PRAGMA synchronous = OFF; PRAGMA journal_mode = TRUNCATE;
CREATE TABLE IF NOT EXISTS ranges (
    mirror TEXT, start INTEGER, stop INTEGER, used INTEGER, PRIMARY KEY (mirror, start)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_use ON ranges (used);
CREATE TABLE IF NOT EXISTS totals (id INTEGER PRIMARY KEY, held INTEGER, evicted_through INTEGER);
INSERT OR IGNORE INTO totals VALUES (0, 0, 0);
"""
_OVERLAPS = f"mirror = ?1 AND start > ?2 - {MAX_RANGE_BYTES} AND start < ?3 AND stop > ?2"
_WHOLLY_HELD = f"""
WITH wanted AS (
    SELECT key, json_extract(value, '$[0]') AS name, json_extract(value, '$[1]') AS low,
        json_extract(value, '$[2]') AS high FROM json_each(?)
) SELECT json_group_array(key) FROM wanted WHERE high - low = (
    SELECT TOTAL(MIN(stop, high) - MAX(start, low)) FROM ranges
    WHERE mirror = name AND start > low - {MAX_RANGE_BYTES} AND start < high AND stop > low
)"""
"""One statement for a whole batch, as each row that Python takes gives up the GIL."""
_EVERYTHING = (0, 1 << 62)
_PUNCH_HOLE_KEEPING_SIZE = 3

_fallocate = getattr(ctypes.CDLL(None), "fallocate", None)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Excludes threads and processes alike. Unlike FileLock, it wakes at once."""
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


def ensure_size(path: Path, size: int) -> None:
    """Make the file if it is missing or short."""
    with contextlib.suppress(FileNotFoundError):
        if path.stat().st_size == size:
            return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.truncate(size)


def in_ranges(pieces: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """The same bytes, cut evenly, each with its offset. What came before an error is given."""
    pending, offset, failure = bytearray(), 0, None
    try:
        for piece in pieces:
            pending += piece
            while len(pending) >= MAX_RANGE_BYTES:
                yield offset, bytes(pending[:MAX_RANGE_BYTES])
                del pending[:MAX_RANGE_BYTES]
                offset += MAX_RANGE_BYTES
    except Exception as error:
        failure = error
    if pending:
        yield offset, bytes(pending)
    if failure:
        raise failure


class BlockCache:
    """The sparse files of a cache folder, and the database of the ranges that they hold."""

    def __init__(self, cache: Path) -> None:
        self.folder = cache / f"objects-v{FORMAT_VERSION}"
        self._path = self.folder / "ledger"
        self._connections: dict[int, tuple[int, sqlite3.Connection]] = {}

    def totals(self) -> tuple[int, int]:
        """The bytes held; and a time, such that every range used since then is still held."""
        return self._run(_totals) if self.folder.exists() else (0, 0)

    def missing(self, wanted: Mapping[Path, Iterable[Range]]) -> dict[Path, list[Range]]:
        """The parts of the ranges that are not held. The rest count as just used."""

        def work(db: sqlite3.Connection) -> dict[Path, list[Range]]:
            gaps, now = {}, time.time_ns()
            for sparse, ranges in wanted.items():
                rows = [(sparse.name, *span, now) for span in ranges]
                for edge in (edge for row in rows for edge in row[1:3]):
                    _split(db, sparse.name, edge)
                db.executemany(f"UPDATE ranges SET used = ?4 WHERE {_OVERLAPS}", rows)
                gaps[sparse] = [gap for row in rows for gap in _gaps(db, *row[:3])]
            return {sparse: ranges for sparse, ranges in gaps.items() if ranges}

        return self._run(work)

    def lacking(self, extents: Sequence[Extent]) -> list[Extent]:
        """Those that are not wholly held. It writes nothing, so none counts as used."""
        wanted = (json.dumps(extents),)
        (found,) = self._run(lambda db: db.execute(_WHOLLY_HELD, wanted).fetchall()[0])
        held = set(json.loads(found))
        return [extent for number, extent in enumerate(extents) if number not in held]

    def evict_idle(self, size: int, used_before: int, spared: Iterable[str]) -> None:
        """Free about so many bytes, of ranges last used before that time, but for some files'."""
        query = (
            "SELECT mirror, start, stop FROM ranges WHERE used < ? "
            "AND mirror NOT IN (SELECT value FROM json_each(?)) ORDER BY used LIMIT ?"
        )
        arguments = used_before, json.dumps(list(spared)), -(-size // MAX_RANGE_BYTES)

        def work(db: sqlite3.Connection) -> None:
            if rows := db.execute(query, arguments).fetchall():
                db.execute(
                    "UPDATE totals SET evicted_through = MAX(evicted_through, ?)", (used_before,)
                )
            for row in rows:
                self._evict(db, *row)

        self._run(work)

    def add(
        self, sparse: Path, start: int, data: bytes, limit: Callable[[int], int], evicts: bool
    ) -> bool:
        """Whether there was room. `limit` is told the bytes held, and says how many may be."""

        def work(db: sqlite3.Connection) -> bool:
            gaps, held = _gaps(db, sparse.name, start, start + len(data)), _totals(db)[0]
            size = sum(stop - first for first, stop in gaps)
            if (room := limit(held) - size) < (0 if evicts else held):
                return False
            self._shrink(db, room)
            db.commit()  # The holes are there, even if the write fails.
            with os.fdopen(os.open(sparse, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                for first, stop in gaps:
                    file.seek(first)
                    file.write(memoryview(data)[first - start : stop - start])
            rows = [(sparse.name, *gap, time.time_ns()) for gap in gaps]
            db.executemany("INSERT INTO ranges VALUES (?, ?, ?, ?)", rows)
            db.execute("UPDATE totals SET held = held + ?", (size,))
            return True

        return self._run(work)

    def forget(self, sparse: Path, span: Range) -> None:
        def work(db: sqlite3.Connection) -> None:
            query = f"SELECT mirror, start, stop FROM ranges WHERE {_OVERLAPS}"
            for row in db.execute(query, (sparse.name, *span)).fetchall():
                self._evict(db, *row)

        self._run(work)

    def remove(self, sparse: Path) -> None:
        def work(db: sqlite3.Connection) -> None:
            _empty(sparse)  # Frees the disk even if some process has it mapped.
            sparse.unlink(missing_ok=True)
            _delete_rows(db, sparse.name, *_EVERYTHING)

        self._run(work)

    def shrink(self, size: int) -> None:
        if self.folder.exists():
            self._run(lambda db: self._shrink(db, size))

    def _shrink(self, db: sqlite3.Connection, size: int) -> None:
        oldest = "SELECT mirror, start, stop, used FROM ranges ORDER BY used LIMIT 1"
        while _totals(db)[0] > size and (row := db.execute(oldest).fetchone()):
            self._evict(db, *row[:3])
            db.execute("UPDATE totals SET evicted_through = ?", row[3:])

    def _evict(self, db: sqlite3.Connection, name: str, start: int, stop: int) -> None:
        if not _punch(self.folder / name, start, stop):
            _empty(self.folder / name)
            start, stop = _EVERYTHING
        _delete_rows(db, name, start, stop)

    def _run(self, work: Callable[[sqlite3.Connection], T], may_reset: bool = True) -> T:
        with locked(self.folder / "lock"):
            try:
                with self._connect() as db:
                    return work(db)
            except sqlite3.DatabaseError as error:
                self._connections.pop(os.getpid(), None)
                is_full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
                if is_full or not may_reset:
                    raise OSError(0, str(error)) from error
                self._path.unlink(missing_ok=True)
        return self._run(work, may_reset=False)

    def _connect(self) -> sqlite3.Connection:
        if not self._path.exists():
            for sparse in self.folder.glob(
                f"*{SPARSE_SUFFIX}"
            ):  # What they hold is not accounted for.
                _empty(sparse)
            self._path.touch()
        inode, known = self._path.stat().st_ino, self._connections.get(os.getpid())
        if known and known[0] == inode:
            return known[1]
        # SQLite's own locks do not survive a fork, and ours already excludes everyone else.
        db = sqlite3.connect(
            f"{self._path.absolute().as_uri()}?nolock=1", uri=True, check_same_thread=False
        )
        db.executescript(_SCHEMA)
        self._connections[os.getpid()] = inode, db
        return db


def _totals(db: sqlite3.Connection) -> tuple[int, int]:
    held, evicted_through = db.execute("SELECT held, evicted_through FROM totals").fetchone()
    return held, evicted_through


def _split(db: sqlite3.Connection, name: str, at: int) -> None:
    """Ranges are used and evicted whole. Were a few wanted bytes to renew a long one, a window
    would renew the whole cache, and then evict what it had counted on."""
    query = f"SELECT start, stop, used FROM ranges WHERE {_OVERLAPS}"
    if row := db.execute(query, (name, at, at)).fetchone():
        start, stop, used = row
        db.execute("UPDATE ranges SET stop = ? WHERE mirror = ? AND start = ?", (at, name, start))
        db.execute("INSERT INTO ranges VALUES (?, ?, ?, ?)", (name, at, stop, used))


def _delete_rows(db: sqlite3.Connection, name: str, start: int, stop: int) -> None:
    where, span = "WHERE mirror = ? AND start >= ? AND start < ?", (name, start, stop)
    freed = f"SELECT COALESCE(SUM(stop - start), 0) FROM ranges {where}"
    db.execute(f"UPDATE totals SET held = held - ({freed})", span)
    db.execute(f"DELETE FROM ranges {where}", span)


def _gaps(db: sqlite3.Connection, name: str, start: int, stop: int) -> list[Range]:
    gaps, query = [], f"SELECT start, stop FROM ranges WHERE {_OVERLAPS} ORDER BY start"
    for first, after in [*db.execute(query, (name, start, stop)), (stop, stop)]:
        if first > start:
            gaps.append((start, first))
        start = after
    return gaps


def _punch(path: Path, start: int, stop: int) -> bool:
    """False where the file system cannot."""
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        span = ctypes.c_int64(start), ctypes.c_int64(stop - start)
        return bool(_fallocate and not _fallocate(file.fileno(), _PUNCH_HOLE_KEEPING_SIZE, *span))
    return True


def _empty(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.truncate(0)
        file.truncate(size)
