"""Which records a page shows."""

from dataclasses import dataclass

import numpy as np

from shardserve.catalog.snapshot import Snapshot
from shardserve.execution.memo import Memo
from shardserve.pipeline.permutation import permute
from shardserve.pipeline.views import Selection, select
from shardserve.pipeline.views.selection import Filtered

from .search import search

_searches: Memo[Selection] = Memo(256 << 20)


@dataclass(frozen=True)
class Choice:
    where: str | None = None
    search: str | None = None
    seed: int | None = None
    """If given, the order is that of epoch 0 of a stream with this seed."""


def choose_records(snapshot: Snapshot, choice: Choice, page: range) -> tuple[int, list[int]]:
    """How many records match, and the numbers of those at the page's positions."""
    where, text = (choice.where or "").strip(), choice.search
    selection = filtered = select(snapshot, where or [])
    if text:
        key = (
            snapshot.fingerprint,
            where,
            text,
            *((f.name, f.type) for f in snapshot.schema.values()),
        )
        selection = _searches.get(key, lambda: _search(snapshot, filtered, text))
    positions = np.array(range(selection.count)[page.start : page.stop], np.int64)
    if choice.seed is not None and len(positions):
        positions = permute(positions, selection.count, choice.seed, 0)
    return selection.count, selection.records(positions).tolist()


def _search(snapshot: Snapshot, among: Selection, text: str) -> Selection:
    packed, rest = [], np.empty(0, bool)
    for matches in search(snapshot, among, text):
        rest = np.concatenate([rest, matches])
        whole = len(rest) - len(rest) % 8
        packed.append(np.packbits(rest[:whole], bitorder="little"))
        rest = rest[whole:]
    return Filtered(among, np.concatenate([*packed, np.packbits(rest, bitorder="little")]))
