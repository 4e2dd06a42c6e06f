"""The item index: the length of a feature in each record, and the pieces of large records.

Both are made for a shard when first needed, and are kept beside its index in the cache. A small
record has no pieces, as the native reader parses all of it sooner than Python reads a part.
"""

import contextlib
import io
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c

from shardserve.catalog.indexer import Shard
from shardserve.catalog.schema import StoredKey
from shardserve.catalog.snapshot import Snapshot
from shardserve.execution.memo import Memo
from shardserve.formats.example import VALUE_TYPES
from shardserve.formats.framing import ENTRY_DTYPE, HEADER_SIZE
from shardserve.settings import memory_limit
from shardserve.storage.cache import digest
from shardserve_client.core.columns import Array, Layout, offsets_of
from shardserve_client.core.schema import ValueType

from ..scan import Scan
from .pieces import Piece, locate
from .selection import Numbers, groups
from .tables import StoredTable

FORMAT_VERSION = 1
LARGE_RECORD_BYTES = 32 << 10

_TYPES = (None, *VALUE_TYPES)
_FIRST = Piece._fields.index("first")

_loaded: Memo[Any] = Memo(memory_limit() // 4)


class Found(NamedTuple):
    """The pieces that cover a range of one feature of a record."""

    shard: Shard
    origin: int
    """Where the record begins in the shard."""
    type: ValueType | None
    length: int
    """That of the whole feature."""
    pieces: list[list[int]]


class _ShardPieces:
    """The pieces of a shard's large records. An entry is one feature of one of those."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.nbytes = sum(array.nbytes for array in arrays.values())
        self.records, self._origins = arrays["records"], arrays["origins"].tolist()
        self._ranks = {record: rank for rank, record in enumerate(self.records.tolist())}
        self._keys = {name: number for number, name in enumerate(arrays["keys"].tolist())}
        self._pieces, self._entries = arrays["pieces"], arrays["entries"]
        # Bisection reads these without making NumPy's scalars.
        self._ids, self._firsts = self._entries[:, 0].data, self._pieces[:, _FIRST].data

    def find(
        self, shard: Shard, record: int, key: StoredKey, start: int, stop: int
    ) -> Found | None:
        if (rank := self._ranks.get(record)) is None:
            return None
        wanted = rank << 32 | self._keys.get(_key_name(*key), len(self._keys))
        at = bisect_left(self._ids, wanted)
        if at == len(self._ids) or self._ids[at] != wanted:
            return Found(shard, 0, None, 0, [])
        _, type, length, low, high = self._entries[at].tolist()
        high = bisect_left(self._firsts, stop, low, high)
        if key[1]:
            low = bisect_left(self._firsts, start, low, high)
        else:
            low = max(low, bisect_right(self._firsts, start, low, high) - 1)
        pieces = self._pieces[low:high].tolist()
        return Found(shard, self._origins[rank], _TYPES[type], length, pieces)


class ItemIndex:
    """The item index of one snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._starts = offsets_of(np.array([s.summary.records for s in snapshot.shards], np.int64))

    def find(self, record: int, name: str, start: int, stop: int) -> Found | None:
        """The pieces that hold those values or steps, or None if the record has no pieces."""
        which = bisect_right(self._starts.data, record) - 1
        shard, number = self.snapshot.shards[which], record - self._starts.data[which]
        key = self.snapshot.keys.get(name)
        return key and self._pieces(which).find(shard, number, key, start, stop)

    def lengths(self, records: Numbers, name: str) -> Numbers:
        """The values of a feature in each record; of a feature list, its steps."""
        lengths = np.empty(len(records), np.int64)
        key = digest(_key_name(*self.snapshot.keys.get(name, (b"", False))).encode())
        for which, rows, numbers in self._by_shard(records):
            path = self._path(which, f"{key}.lengths")
            load = partial(self._stored, path, partial(self._measure, which, name))
            lengths[rows] = _loaded.get(path, partial(_only, load))[numbers]
        return lengths

    def have_pieces(self, records: Numbers) -> Array:
        found = np.zeros(len(records), bool)
        for which, rows, numbers in self._by_shard(records):
            found[rows] = np.isin(numbers, self._pieces(which).records)
        return found

    def _by_shard(self, records: Numbers) -> Iterator[tuple[int, Numbers, Numbers]]:
        """Each shard, the places of its records in the array, and their numbers within it."""
        for which, rows in groups(self._starts, records):
            yield which, rows, records[rows] - self._starts[which]

    @cached_property
    def _scan(self) -> Scan:
        return Scan(StoredTable(self.snapshot))

    def _path(self, which: int, suffix: str) -> Path:
        slot = self.snapshot.shards[which].slot
        return slot.index.with_suffix(f".{suffix}-v{FORMAT_VERSION}")

    def _pieces(self, which: int) -> _ShardPieces:
        def load() -> _ShardPieces:
            index = partial(self._index, which)
            if shard.summary.record_sizes[1] < LARGE_RECORD_BYTES:
                return _ShardPieces(index())
            return _ShardPieces(self._stored(self._path(which, "pieces"), index))

        shard = self.snapshot.shards[which]
        pieces: _ShardPieces = _loaded.get(
            (shard.slot.folder, shard.slot.stamp, shard.slot.records), load
        )
        return pieces

    def _index(self, which: int) -> dict[str, Array]:
        reader, first = self.snapshot.reader, int(self._starts[which])
        keys: dict[str, int] = {}
        records: list[int] = []
        origins, entries, pieces, total = [], [], [np.empty((0, len(Piece._fields)), np.uint32)], 0

        def read(chunk: Numbers) -> list[Any]:
            reader.fetch(chunk)
            return [(n, locate(reader.record(n))) for n in chunk.tolist()]

        large = first + self._large_records(which)
        for chunk in self._scan.map(read, len(large), large.take):
            for record, features in (pair for pair in chunk if pair[1] is not None):
                for key, is_list, type, length, own in features:
                    number = len(records) << 32 | keys.setdefault(
                        _key_name(key, is_list), len(keys)
                    )
                    entries.append((number, _TYPES.index(type), length, total, total + len(own)))
                    pieces.append(np.array(own, np.uint32).reshape(-1, len(Piece._fields)))
                    total += len(own)
                records.append(record - first)
                origins.append(reader.place(record).offset + HEADER_SIZE)
        return {
            "records": np.array(records, np.int64),
            "origins": np.array(origins, np.int64),
            "keys": np.array(list(keys), str),
            "entries": np.array(sorted(entries), np.int64).reshape(-1, 5),
            "pieces": np.concatenate(pieces),
        }

    def _large_records(self, which: int) -> Numbers:
        """A corrupt index can only make this choice a slow one: each record is verified later."""
        shard = self.snapshot.shards[which]
        if shard.summary.record_sizes[1] < LARGE_RECORD_BYTES:
            return np.empty(0, np.int64)
        self.snapshot.reader.place(int(self._starts[which + 1]) - 1)  # Rebuilds a missing index.
        entries = np.fromfile(shard.slot.index, ENTRY_DTYPE, shard.summary.records)
        return np.flatnonzero(entries["length"] >= LARGE_RECORD_BYTES)

    def _measure(self, which: int, name: str) -> dict[str, Array]:
        first, stop = self._starts[which : which + 2].tolist()
        lengths, feature = np.full(stop - first, -1, np.int32), self.snapshot.schema[name]
        for number in self._pieces(which).records.tolist():
            if found := self.find(first + number, name, 0, 0):
                lengths[number] = found.length
        read = self.snapshot.columns([Layout(name, feature.type or "int64", None, True, False)])

        def measure(records: Numbers) -> Any:
            (column,) = read(records)
            return column.counts if column.steps is None else column.steps

        if len(rest := np.flatnonzero(lengths < 0)):
            lengths[rest] = np.concatenate(
                [*self._scan.map(measure, len(rest), (first + rest).take)]
            )
        return {"lengths": lengths}

    def _stored(self, path: Path, compute: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        """Arrays from a file, which is made anew if its checksum fails. That covers its name."""

        def checksum(body: bytes | memoryview) -> bytes:
            return crc32c(body, crc32c(f"{path.parent.name}/{path.name}".encode())).to_bytes(4)

        with contextlib.suppress(OSError):
            data = path.read_bytes()
            if data[4:] and data[:4] == checksum(memoryview(data)[4:]):
                return dict(np.load(io.BytesIO(data[4:])))
        arrays, body, cache = compute(), io.BytesIO(), self.snapshot.reader.fetcher.cache
        np.savez(body, **arrays)  # type: ignore[arg-type]
        with cache.writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            with cache.create(path) as file:
                file.writelines([checksum(body.getbuffer()), body.getbuffer()])
        return arrays


def _only(load: Callable[[], dict[str, Array]]) -> Array:
    (array,) = load().values()
    return array


def _key_name(key: bytes, is_list: bool) -> str:
    return f"{'list' if is_list else 'plain'} {key.hex()}"
