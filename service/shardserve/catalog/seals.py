"""Tying each entry of a cached index to its place there.

An entry that had moved would still match its own record, and so give the wrong one. In the cache,
each offset is therefore XORed with a multiple of the entry's number: anywhere else it points far
outside the shard. Indexes that travel are not sealed. `shards_locate` is the twin of this in C.
"""

from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardserve.formats.framing import ENTRY, ENTRY_DTYPE
from shardserve.formats.tally import Tally

from .index import IndexWriter, Summary

_SEAL = 0x9E3779B97F4A7C15
_ENTRIES_AT_ONCE = 1 << 16


def seal_of(number: int) -> int:
    return (number + 1) * _SEAL % 2**64


def seals_of(numbers: NDArray[np.int64]) -> NDArray[np.uint64]:
    return (numbers + 1).astype(np.uint64) * np.uint64(_SEAL)


def toggled(entries: bytes, first: int) -> bytes:
    """Consecutive entries, sealed if they were not, and unsealed if they were."""
    rows = np.frombuffer(entries, ENTRY_DTYPE).copy()
    rows["offset"] ^= seals_of(np.arange(first, first + len(rows)))
    return rows.tobytes()


def copy_toggled(index: Path, summary: Summary, tally: Tally, out: BinaryIO) -> None:
    """The same for a whole index, which has been loaded."""
    count, summary.records = summary.records, 0
    writer = IndexWriter(out, summary)
    with index.open("rb") as file:
        for first in range(0, count, _ENTRIES_AT_ONCE):
            entries = file.read(min(_ENTRIES_AT_ONCE, count - first) * ENTRY.size)
            writer.add_entries(toggled(entries, first))
    writer.finish(tally)
