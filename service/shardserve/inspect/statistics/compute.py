"""The pass over a dataset that gives its statistics."""

from collections.abc import Callable, Iterator, Sequence

from shardserve.catalog.snapshot import Snapshot

from ..scanning import Stored, scan
from .features import Digest, FeatureSummary, digest
from .findings import feature_findings, repeat_findings
from .repeats import find_repeats
from .report import Statistics

_ROOM_IN_ALL = 4 << 20
"""Distinct values that are counted exactly, shared among the features within these bounds."""
_MIN_ROOM, _MAX_ROOM = 256, 1 << 18

_SCAN_SHARE = 0.95

Digester = Callable[[Snapshot], Iterator[tuple[int, list[Digest]]]]
"""Gives each run's length and digests, in order, in place of this process's threads."""


def compute_statistics(
    snapshot: Snapshot,
    siblings: Sequence[Snapshot],
    on_progress: Callable[[float], None],
    digester: Digester | None = None,
) -> Statistics:
    """`on_progress` may raise to stop the work."""
    features, records = list(snapshot.schema.values()), snapshot.records
    room = max(_MIN_ROOM, min(_MAX_ROOM, _ROOM_IN_ALL // max(len(features), 1)))
    summaries = [FeatureSummary(feature, room) for feature in features]

    def digest_run(columns: list[Stored]) -> list[Digest]:
        return list(map(digest, features, columns))

    done = 0
    runs = digester(snapshot) if digester else scan(snapshot, features, digest_run)
    for length, digests in runs:
        for summary, run in zip(summaries, digests, strict=True):
            summary.add(run)
        done += length
        on_progress(_SCAN_SHARE * done / records)

    repeats = find_repeats(snapshot, siblings, lambda: on_progress(_SCAN_SHARE))
    statistics = Statistics(
        duplicates=repeats.duplicates,
        shared=repeats.shared,
        approximate=[] if repeats.is_exact else ["duplicates", "shared"],
        warnings=list(repeat_findings(repeats, records)),
    )
    for summary in summaries:
        stats = statistics.features[summary.feature.name] = summary.finish(records)
        statistics.warnings += feature_findings(summary, stats, records)
    return statistics
