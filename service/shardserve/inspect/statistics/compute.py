"""The pass over a dataset that gives its statistics."""

from collections.abc import Callable, Iterator, Sequence

from shardserve.catalog.snapshot import Snapshot
from shardserve.pipeline.views.selection import Everything

from ..stored import StoredColumn, scan_columns
from .duplicates import find_duplicates
from .features import ChunkSummary, FeatureSummary, summarize
from .findings import duplicate_findings, feature_findings
from .report import Statistics

_ROOM_IN_ALL = 4 << 20
"""Distinct values that are counted exactly, shared among the features within these bounds."""
_MIN_ROOM, _MAX_ROOM = 256, 1 << 18

_SCAN_SHARE = 0.95

Summarizer = Callable[[Snapshot], Iterator[tuple[int, list[ChunkSummary]]]]
"""Gives each chunk's length and summaries, in order, in place of this process's threads."""


def compute_statistics(
    snapshot: Snapshot,
    siblings: Sequence[Snapshot],
    on_progress: Callable[[float], None],
    summarizer: Summarizer | None = None,
) -> Statistics:
    """`on_progress` may raise to stop the work."""
    features, records = list(snapshot.schema.values()), snapshot.records
    room = max(_MIN_ROOM, min(_MAX_ROOM, _ROOM_IN_ALL // max(len(features), 1)))
    summaries = [FeatureSummary(feature, room) for feature in features]

    def summarize_chunk(columns: list[StoredColumn]) -> list[ChunkSummary]:
        return list(map(summarize, features, columns))

    done = 0
    chunks = (
        summarizer(snapshot)
        if summarizer
        else scan_columns(snapshot, features, summarize_chunk, Everything(records))
    )
    for length, found in chunks:
        for summary, chunk in zip(summaries, found, strict=True):
            summary.add(chunk)
        done += length
        on_progress(_SCAN_SHARE * done / records)

    copies = find_duplicates(snapshot, siblings, lambda: on_progress(_SCAN_SHARE))
    statistics = Statistics(
        duplicates=copies.duplicates,
        shared=copies.shared,
        approximate=[] if copies.is_exact else ["duplicates", "shared"],
        warnings=list(duplicate_findings(copies, records)),
    )
    for summary in summaries:
        stats = statistics.features[summary.feature.name] = summary.finish(records)
        statistics.warnings += feature_findings(summary, stats, records)
    return statistics
