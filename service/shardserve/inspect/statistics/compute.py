"""The pass over a dataset that gives its profile."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from shardserve.catalog.snapshot import Snapshot
from shardserve.pipeline.permutation import mix_bits
from shardserve.pipeline.scan import Scan
from shardserve.pipeline.views.selection import Numbers
from shardserve.pipeline.views.tables import StoredTable
from shardserve_client.core.columns import Array

from ..stored import read_columns
from .features import ChunkSummary, FeatureSummary, summarize
from .findings import duplicate_findings, feature_findings
from .hashes import RecordHashes, hash_feature, hash_unlisted, sampled, stride_for
from .profile import Profile
from .report import Statistics

_ROOM_IN_ALL = 4 << 20
"""Distinct values that are counted exactly, shared among the features within these bounds."""
_MIN_ROOM, _MAX_ROOM = 256, 1 << 18


class Chunk(NamedTuple):
    """Consecutive records: a summary of each feature, and a hash of each record."""

    summaries: list[ChunkSummary]
    hashes: Array


Summarizer = Callable[[Snapshot], Iterator[Chunk]]
"""Gives a dataset's chunks in order, in place of this process's threads."""


def summarize_chunk(snapshot: Snapshot, indices: Numbers) -> Chunk:
    features = list(snapshot.schema.values())
    summaries, hashes = [], np.zeros(len(indices), np.uint64)
    for feature, stored in zip(features, read_columns(snapshot, features, indices), strict=True):
        summaries.append(summary := summarize(feature, stored))
        has_values = summary.tallies["blank"] < len(indices) or stored.left_out
        if has_values and not feature.partition:  # A folder's key would hide a copy in another.
            hashes += hash_feature(feature, stored, summary.strings)
    if snapshot.schema.truncated:
        hashes += hash_unlisted(snapshot, indices)
    return Chunk(
        summaries, mix_bits(hashes + np.uint64(1))
    )  # Or empty records were always sampled.


def compute_profile(
    snapshot: Snapshot, on_progress: Callable[[float], None], summarizer: Summarizer | None = None
) -> Profile:
    """`on_progress` may raise to stop the work."""
    features, records = list(snapshot.schema.values()), snapshot.records
    room = max(_MIN_ROOM, min(_MAX_ROOM, _ROOM_IN_ALL // max(len(features), 1)))
    summaries = [FeatureSummary(feature, room) for feature in features]
    stride, kept, done = stride_for(records), bytearray(), 0
    for chunk in (summarizer or _summarize_here)(snapshot):
        for summary, found in zip(summaries, chunk.summaries, strict=True):
            summary.add(found)
        kept += sampled(chunk.hashes, stride).tobytes()
        done += len(chunk.hashes)
        on_progress(done / records)

    hashes = RecordHashes(np.frombuffer(kept, np.uint64), stride)
    hashes.values.sort()
    duplicates = min(hashes.duplicates, max(records - 1, 0))
    statistics = Statistics(
        duplicates=duplicates,
        approximate=["duplicates"] if stride > 1 else [],
        warnings=list(duplicate_findings(duplicates, records, stride == 1)),
    )
    for summary in summaries:
        stats = statistics.features[summary.feature.name] = summary.finish(records)
        statistics.warnings += feature_findings(summary, stats, records)
    samples = {summary.feature.name: summary.sample() for summary in summaries}
    return Profile(records, statistics, samples, hashes)


def _summarize_here(snapshot: Snapshot) -> Iterator[Chunk]:
    scan = Scan(StoredTable(snapshot), len(snapshot.schema))
    return scan.map(partial(summarize_chunk, snapshot), snapshot.records, np.asarray)
