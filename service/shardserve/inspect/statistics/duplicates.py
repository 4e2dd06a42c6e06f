"""Records that come twice, in one dataset or in two splits.

The indexes hold each record's length and checksum. Only records that share those are read, and
compared by a strong hash, since 32 bits collide by chance in any large dataset. Past
`_MAX_RECORDS`, a share of the checksums is examined, which keeps copies together, and the counts
are scaled up.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardserve.catalog.index import load_index
from shardserve.catalog.snapshot import Snapshot
from shardserve.formats.framing import ENTRY_DTYPE
from shardserve.pipeline.permutation import mix_bits
from shardserve.pipeline.scan import Scan
from shardserve.pipeline.views.tables import StoredTable
from shardserve_client.core.columns import Array, Layout, stored_values
from shardserve_client.errors import UnavailableError

from .sketches import Counts

_MAX_RECORDS = 8_000_000
_ENTRIES_AT_ONCE = 1 << 20
_NOTHING = Counts(np.empty(0, np.uint64), np.empty(0, np.int64))


@dataclass(frozen=True)
class Duplicates:
    """Counts of records that repeat another, in a dataset and by sibling split."""

    duplicates: int
    shared: dict[str, int]
    is_exact: bool


def find_duplicates(
    own: Snapshot, siblings: Sequence[Snapshot], check: Callable[[], None]
) -> Duplicates:
    """`check` is called often, and may raise to stop the work."""
    family = [own, *siblings]
    stride = max(1, -(-sum(snapshot.records for snapshot in family) // _MAX_RECORDS))
    mine, *theirs = (_count(keys for _, keys in _keys(s, stride, check)) for s in family)
    common = [np.intersect1d(mine.values, other.values, assume_unique=True) for other in theirs]

    def contents(snapshot: Snapshot, suspects: Array) -> Counts:
        return _count(_hashes(snapshot, suspects, stride, check))

    copies = contents(own, np.concatenate([mine.values[mine.times > 1], *common]))
    shared = {}
    for sibling, suspects in zip(siblings, common, strict=True):
        is_shared = np.isin(copies.values, contents(sibling, suspects).values)
        shared[sibling.name] = min(stride * int(copies.times[is_shared].sum()), own.records)
    duplicates = min(stride * int((copies.times - 1).sum()), max(own.records - 1, 0))
    return Duplicates(duplicates, shared, stride == 1)


def _count(pieces: Iterator[Array]) -> Counts:
    parts, held = [_NOTHING], 0
    for piece in filter(len, pieces):
        parts.append(Counts.of_sorted(np.sort(piece)))
        if (held := held + len(piece)) > _MAX_RECORDS:
            parts, held = [Counts.merged(parts)], 0
    return Counts.merged(parts)


def _keys(
    snapshot: Snapshot, stride: int, check: Callable[[], None]
) -> Iterator[tuple[Array, Array]]:
    """Record numbers, and each one's length and checksum as a single number."""
    first = 0
    for shard in snapshot.shards:
        # Nothing else checks these entries, as the records are not read.
        if shard.summary.records and load_index(shard.slot.index) is None:
            snapshot.reader.repair(shard)
        for start in range(0, shard.summary.records, _ENTRIES_AT_ONCE):
            check()
            count = min(_ENTRIES_AT_ONCE, shard.summary.records - start)
            offset = start * ENTRY_DTYPE.itemsize
            try:
                entries = np.fromfile(shard.slot.index, ENTRY_DTYPE, count, offset=offset)
            except OSError:
                entries = np.empty(0, ENTRY_DTYPE)
            if len(entries) < count:
                snapshot.reader.record(first + start + count - 1)  # Says why, and starts a repair.
                raise UnavailableError(f"The index of {shard.file.label} cannot be read.")
            keys = entries["length"].astype(np.uint64) << np.uint64(32) | entries["checksum"]
            chosen = np.flatnonzero(mix_bits(keys) % np.uint64(stride) == 0)
            yield first + start + chosen, keys[chosen]
        first += shard.summary.records


def _hashes(
    snapshot: Snapshot, suspects: Array, stride: int, check: Callable[[], None]
) -> Iterator[Array]:
    if not len(suspects):
        return
    suspects = np.sort(suspects)
    reader, scan = snapshot.columns([Layout(None, "bytes", 1)]), Scan(StoredTable(snapshot))
    for indices, keys in _keys(snapshot, stride, check):
        indices = indices[suspects.take(np.searchsorted(suspects, keys), mode="clip") == keys]
        for chunk in scan.chunks(len(indices), indices.take):
            check()
            records = stored_values(reader.read(chunk)[0], "bytes")
            digests = b"".join(hashlib.sha256(record).digest()[:8] for record in records)
            yield np.frombuffer(digests, np.uint64)
