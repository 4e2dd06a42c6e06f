"""The check that a split's parts share no stored record, where a view holds one more than once."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardserve.execution.executor import executor
from shardserve.execution.memo import Memo
from shardserve_client.core.columns import offsets_of
from shardserve_client.core.rows import rows_of
from shardserve_client.errors import RequestError

from .selection import Numbers, Selection
from .tables import Table

MAX_SCAN = 1 << 26
"""The most positions that are gone through in a view longer than its stored data."""

_CHUNK = 1 << 18
_verdicts: Memo[np.bool_] = Memo(4 << 20)


class Piece(NamedTuple):
    """One source's records before a split, and those of them in one part."""

    table: Table
    whole: Selection
    part: Selection


def require_disjoint(key: str, pieces: Sequence[Piece]) -> None:
    """Refuse a part that has a stored record which is also outside it."""
    if len(pieces) == 1 and not pieces[0].whole.may_repeat:
        return
    if _verdicts.get(key, lambda: np.bool_(_overlaps(pieces))):
        raise RequestError(
            "This view holds some stored records more than once, and the split would put them in "
            "several parts. Split first, and then mix or repeat the parts."
        )


def _overlaps(pieces: Sequence[Piece]) -> bool:
    keys = [piece.table.key for piece in pieces]
    tables = {piece.table.key: piece.table for piece in pieces}
    shards = {key: _shards(table) for key, table in tables.items()}
    sizes = {name: size for listed in shards.values() for name, size in listed}
    is_distinct = len(sizes) == sum(len(shards[key]) for key in keys)
    if is_distinct and not any(piece.whole.may_repeat for piece in pieces):
        return False
    if (rows := rows_of(pieces[0].table.schema)) and rows.name == "chunks":
        return True
    if any(piece.whole.count > max(piece.table.records, MAX_SCAN) for piece in pieces):
        return True
    firsts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    numbering = {}
    for key, listed in shards.items():
        starts = offsets_of(np.array([size for _, size in listed], np.int64))
        numbering[key] = starts, np.array([firsts[n] for n, _ in listed], np.int64) - starts[:-1]

    def stored(selections: Iterable[Selection]) -> Iterator[Numbers]:
        """Chunks of records, numbered through the distinct shards of all the sources."""
        for key, selection in zip(keys, selections, strict=True):
            starts, shifts = numbering[key]
            for at in range(0, selection.count, _CHUNK):
                executor.checkpoint()
                records = selection.records(np.arange(at, min(at + _CHUNK, selection.count)))
                records = tables[key].origins(records).records
                yield records + shifts[np.searchsorted(starts, records, "right") - 1]

    is_inside = np.zeros(sum(sizes.values()), bool)
    for chunk in stored(piece.part for piece in pieces):
        is_inside[chunk] = True
    inside = sum(int(is_inside[chunk].sum()) for chunk in stored(piece.whole for piece in pieces))
    return inside > sum(piece.part.count for piece in pieces)


def _shards(table: Table) -> list[tuple[tuple[str, int], int]]:
    """Each shard's name and records. Its digest names it, as two datasets may share a file."""
    listed = []
    for snapshot in table.snapshots:
        seen: Counter[str] = Counter()
        for summary in (shard.summary for shard in snapshot.shards if shard.summary.records):
            seen[summary.digest] += 1
            listed.append(((summary.digest, seen[summary.digest]), summary.records))
    return listed
