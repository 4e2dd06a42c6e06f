"""The records that a page shows: those that match a filter, and hold a text."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardserve.catalog.snapshot import Snapshot
from shardserve.execution.memo import Memo
from shardserve.pipeline.permutation import permute
from shardserve.pipeline.views import Selection, select
from shardserve.pipeline.views.selection import Filtered
from shardserve_client.core.columns import Array, offsets_of

from . import media
from .stored import StoredColumn, scan_columns

_searches: Memo[Selection] = Memo(256 << 20)


@dataclass(frozen=True)
class Search:
    """A filter, a text to find, and an order."""

    where: str | None = None
    search: str | None = None
    seed: int | None = None
    """If given, the order is that of epoch 0 of a stream with this seed."""


def choose_records(snapshot: Snapshot, search: Search, page: range) -> tuple[int, list[int]]:
    """How many records match, and the numbers of those at the page's positions."""
    where, text = (search.where or "").strip(), search.search
    selection = filtered = select(snapshot, where or [])
    if text:
        key = (
            snapshot.fingerprint,
            where,
            text,
            *((f.name, f.type, f.partition) for f in snapshot.schema.values()),
        )
        selection = _searches.get(
            key, lambda: Filtered(filtered, _matches(snapshot, filtered, text))
        )
    positions = np.array(range(selection.count)[page.start : page.stop], np.int64)
    if search.seed is not None and len(positions):
        positions = permute(positions, selection.count, search.seed, 0)
    return selection.count, selection.records(positions).tolist()


def _matches(snapshot: Snapshot, among: Selection, text: str) -> Iterator[Array]:
    """For each chunk of records, which hold the text in any case. Images and audio are skipped."""
    features = [feature for feature in snapshot.schema.values() if feature.type == "bytes"]
    pattern = re.compile(b"".join(map(_any_case, text)))

    def find(columns: Sequence[StoredColumn]) -> list[Array]:
        return [_rows_holding(pattern, stored) for stored in columns]

    for length, found in scan_columns(snapshot, features, find, among):
        matches = np.zeros(length, bool)
        for rows in found:
            matches[rows] = True
        yield matches


def _any_case(character: str) -> bytes:
    """A pattern for data whose ASCII is in lower case already."""
    cases = sorted(
        {case.encode().lower() for case in (character, character.lower(), character.upper())}
    )
    return b"(?:%s)" % b"|".join(map(re.escape, cases))


def _rows_holding(pattern: re.Pattern[bytes], stored: StoredColumn) -> Array:
    assert stored.column.sizes is not None
    data = stored.column.values.tobytes()
    lowered, offsets = data.lower(), offsets_of(stored.column.sizes).tolist()
    values, at = [], 0
    while found := pattern.search(lowered, at):
        value = bisect_right(offsets, found.start()) - 1
        start, at = offsets[value : value + 2]
        is_inside = found.end() <= at or pattern.search(lowered, start, at)
        if is_inside and not media.media_type(data, start, at):
            values.append(value)
    return np.searchsorted(stored.row_ends(), values, "right")
