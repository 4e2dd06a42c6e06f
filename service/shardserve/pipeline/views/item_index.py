"""The item index: the length of a feature in each record, and the pieces of large records.

Both are made for a shard when first needed, and are kept beside its index in the cache. A small
record has no pieces, as the native reader parses all of it sooner than Python reads a part.
"""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from crc32c import crc32c

from shardserve.catalog.indexer import Shard
from shardserve.catalog.snapshot import Snapshot
from shardserve.execution.memo import Memo
from shardserve.formats.example import VALUE_TYPES
from shardserve.formats.framing import ENTRY_DTYPE, HEADER_SIZE
from shardserve.settings import memory_limit
from shardserve.storage.cache import digest
from shardserve_client.core.arguments import MAX_INT64
from shardserve_client.core.columns import Array, Layout, offsets_of, packed_bytes

from ..scan import Scan
from .pieces import Piece, locate
from .selection import Numbers, groups
from .tables import StoredTable

FORMAT_VERSION = 3
LARGE_RECORD_BYTES = 32 << 10

TYPES = (None, *VALUE_TYPES)
"""By the numbers that stand for them."""

_FIRST = Piece._fields.index("first")
_ABSENT = (1 << 32) - 1
"""The number of a key that no record has."""

_Key = tuple[bytes, bool, bool]
"""A stored name, whether it is a feature list's, and whether its bytes count as its values."""

_loaded: Memo[Any] = Memo(memory_limit() // 4)


class Wanted(NamedTuple):
    """Ranges of values, or of a feature list's steps. Each has an entry in every array."""

    numbers: Numbers
    """The caller's own for them."""
    records: Numbers
    features: Numbers
    """Places in a list of names."""
    starts: Numbers
    stops: Numbers

    def take(self, rows: Numbers, first_record: np.int64) -> "Wanted":
        taken = Wanted._make(part[rows] for part in self)
        return taken._replace(records=taken.records - first_record)


class Found(NamedTuple):
    """The pieces that cover some ranges in one shard."""

    shard: Shard
    numbers: Numbers
    types: Numbers
    """For each range, one of `TYPES`; or -1 if its record has no pieces."""
    lengths: Numbers
    """For each range, that of the whole feature."""
    counts: Numbers
    """For each range, how many of `pieces` are its own."""
    pieces: Numbers
    """A row for each field of `Piece`. Offsets are from the start of the shard."""


class _ShardPieces:
    """The pieces of a shard's large records. An entry is one feature of one of those.

    Entries are sorted by their record's rank and their key's number, and pieces by their entry's
    first piece and their own `first`. Each pair is packed in one number, for searching.
    """

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.nbytes = sum(array.nbytes for array in arrays.values())
        self.records, self._origins = arrays["records"], arrays["origins"]
        self._keys = {name: number for number, name in enumerate(arrays["keys"].tolist())}
        self._entries, self._pieces, self._places = (
            arrays[n] for n in ("entries", "pieces", "places")
        )

    def find(self, shard: Shard, wanted: Wanted, keys: Sequence[_Key | None]) -> Found:
        described = [
            (self._keys.get(_key_name(*key), _ABSENT), key[1]) if key else (-1, 0) for key in keys
        ]
        key_numbers, is_list = np.array(described)[wanted.features].T
        ranks = self.records.searchsorted(wanted.records)
        has_pieces = (self.records[ranks] == wanted.records) & (key_numbers >= 0)
        ids = np.where(has_pieces, ranks << 32 | key_numbers, -1)
        at = self._entries[0].searchsorted(ids)
        _, types, lengths, low, high = self._entries[
            :, np.where(self._entries[0, at] == ids, at, -1)
        ]
        # A plain feature's range may begin inside a piece.
        firsts = self._places.searchsorted((low << 32) + wanted.starts + 1 - is_list) - 1 + is_list
        firsts = np.minimum(np.maximum(firsts, low), high)
        stops = self._places.searchsorted((low << 32) + np.minimum(wanted.stops, lengths))
        counts = np.maximum(np.minimum(stops, high) - firsts, 0) * (wanted.stops > wanted.starts)
        chosen = np.arange(counts.sum()) + (firsts + counts - counts.cumsum()).repeat(counts)
        pieces = self._pieces[chosen].T.astype(np.int64)
        pieces[0] += self._origins[ranks].repeat(counts)
        return Found(
            shard, wanted.numbers, np.where(has_pieces, types, -1), lengths, counts, pieces
        )


class ItemIndex:
    """The item index of one snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._in_memory: WeakValueDictionary[int, _ShardPieces] = WeakValueDictionary()
        self._starts = offsets_of(np.array([s.summary.records for s in snapshot.shards], np.int64))

    def find(
        self, wanted: Wanted, names: Sequence[str], are_raw: Sequence[bool]
    ) -> Iterator[Found]:
        stored = zip(map(self.snapshot.keys.get, names), are_raw, strict=True)
        keys = [(*key, is_raw) if key else None for key, is_raw in stored]
        for which, rows in groups(self._starts, wanted.records):
            own = wanted.take(rows, self._starts[which])
            yield self._pieces(which).find(self.snapshot.shards[which], own, keys)

    def lengths(self, records: Numbers, name: str, is_raw: bool) -> Numbers:
        """The values of a feature in each record; of a feature list, its steps; or bytes."""
        lengths = np.empty(len(records), np.int64)
        key = digest(_key_name(*self.snapshot.keys.get(name, (b"", False)), is_raw).encode())
        for which, rows, numbers in self._by_shard(records):
            path = self._path(which, f"{key}.lengths")
            load = partial(self._stored, path, partial(self._measure, which, name, is_raw))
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
            is_small = self.snapshot.shards[which].summary.record_sizes[1] < LARGE_RECORD_BYTES
            return _ShardPieces(index() if is_small else self._stored(path, index))

        if (pieces := self._in_memory.get(which)) is None:
            path = self._path(which, "pieces")
            pieces = self._in_memory[which] = _loaded.get(path, load)
        return pieces

    def _index(self, which: int) -> dict[str, Array]:
        reader, first = self.snapshot.reader, int(self._starts[which])
        keys: dict[str, int] = {}
        records: list[int] = []
        origins, entries, total = [], [], 0
        pieces, places = [np.empty((0, len(Piece._fields)), np.uint32)], [np.empty(0, np.int64)]

        def read(chunk: Numbers) -> list[Any]:
            reader.fetch(chunk)
            return [(n, locate(reader.record(n))) for n in chunk.tolist()]

        large = first + self._large_records(which)
        for chunk in self._scan.map(read, len(large), large.take) if len(large) else ():
            for record, features in (pair for pair in chunk if pair[1] is not None):
                for key, is_list, type, length, own, is_raw in features:
                    number = len(records) << 32 | keys.setdefault(
                        _key_name(key, is_list, is_raw), len(keys)
                    )
                    entries.append((number, TYPES.index(type), length, total, total + len(own)))
                    pieces.append(np.array(own, np.uint32).reshape(-1, len(Piece._fields)))
                    places.append(pieces[-1][:, _FIRST].astype(np.int64) | total << 32)
                    total += len(own)
                records.append(record - first)
                origins.append(reader.place(record).offset + HEADER_SIZE)
        # A last record and a last entry, with nothing in them, end every search.
        return {
            "records": np.array([*records, MAX_INT64]),
            "origins": np.array([*origins, 0]),
            "keys": np.array(list(keys), str),
            "entries": np.array([*sorted(entries), (MAX_INT64, 0, 0, 0, 0)]).T.copy(),
            "pieces": np.concatenate(pieces),
            "places": np.concatenate(places),
        }

    def _large_records(self, which: int) -> Numbers:
        """A corrupt index can only make this choice a slow one: each record is verified later."""
        shard = self.snapshot.shards[which]
        if shard.summary.record_sizes[1] < LARGE_RECORD_BYTES:
            return np.empty(0, np.int64)
        self.snapshot.reader.place(int(self._starts[which + 1]) - 1)  # Rebuilds a missing index.
        entries = np.fromfile(shard.slot.index, ENTRY_DTYPE, shard.summary.records)
        return np.flatnonzero(entries["length"] >= LARGE_RECORD_BYTES)

    def _measure(self, which: int, name: str, is_raw: bool) -> dict[str, Array]:
        first, stop = self._starts[which : which + 2].tolist()
        lengths, feature = np.full(stop - first, -1, np.int32), self.snapshot.schema[name]
        large = self._pieces(which).records[:-1]
        zeros = np.zeros_like(large)
        for found in self.find(Wanted(large, first + large, zeros, zeros, zeros), [name], [is_raw]):
            lengths[found.numbers] = np.where(found.types < 0, -1, found.lengths)
        read = self.snapshot.columns([Layout(name, feature.type or "int64", None, True, False)])

        def measure(records: Numbers) -> Any:
            (column,) = read(records)
            if is_raw:
                assert column.counts is not None
                return np.diff(offsets_of(packed_bytes(column)[1])[offsets_of(column.counts)])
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


@lru_cache(1024)
def _key_name(key: bytes, is_list: bool, is_raw: bool) -> str:
    return f"{'list' if is_list else 'raw' if is_raw else 'plain'} {key.hex()}"
