"""Finding text in the bytes values of a run of records."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from shardserve.catalog.snapshot import Snapshot
from shardserve.pipeline.views import Selection
from shardserve_client.core.columns import Array, offsets_of

from . import media
from .scanning import Stored, scan


def search(snapshot: Snapshot, among: Selection, text: str) -> Iterator[Array]:
    """For each run of records, which hold the text in any case. Images and audio are passed by."""
    features = [feature for feature in snapshot.schema.values() if feature.type == "bytes"]
    pattern = re.compile(b"".join(map(_any_case, text)))

    def digest(columns: Sequence[Stored]) -> list[Array]:
        return [_rows_holding(pattern, stored) for stored in columns]

    for length, found in scan(snapshot, features, digest, among):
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


def _rows_holding(pattern: re.Pattern[bytes], stored: Stored) -> Array:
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
