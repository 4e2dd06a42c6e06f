"""Statistics on a cluster.

Nodes digest the same runs of records as one process would, and this process adds the digests up
in the same order, so even the estimates come out the same.
"""

import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, islice

import numpy as np

from shardserve.catalog.files import ShardFile
from shardserve.catalog.indexer import Indexer, Shard
from shardserve.catalog.reader import Reader
from shardserve.catalog.snapshot import Snapshot
from shardserve.inspect.scanning import Runs, read_run
from shardserve.inspect.statistics.features import Digest, digest
from shardserve.pipeline.views.selection import Everything
from shardserve.settings import load_settings
from shardserve.storage.cache import Cache
from shardserve_client.errors import DataError

from .tasks import Cluster

_MAX_RUNS_A_TASK = 16


@dataclass(frozen=True)
class _Part:
    """Consecutive runs, and only the shards that hold them."""

    hollow: Snapshot
    files: Sequence[ShardFile]
    digests: Sequence[str]
    runs: Sequence[range]
    """Counted from the first of these shards."""


def digest_runs(cluster: Cluster, snapshot: Snapshot) -> Iterator[tuple[int, list[Digest]]]:
    for runs in cluster.map(_digest_part, _parts(snapshot)):
        yield from runs


def _parts(snapshot: Snapshot) -> Iterator[_Part]:
    hollow = replace(snapshot, shards=(), reader=None)  # type: ignore[arg-type]
    starts = [0, *accumulate(shard.summary.records for shard in snapshot.shards)]
    cuts = Runs(snapshot, len(snapshot.schema)).of(Everything(snapshot.records))
    every = (range(indices[0], indices[-1] + 1) for indices in cuts)
    for first, beginning_here in groupby(every, lambda run: bisect_right(starts, run.start) - 1):
        while runs := list(islice(beginning_here, _MAX_RUNS_A_TASK)):
            shards = snapshot.shards[first : bisect_right(starts, runs[-1].stop - 1)]
            yield _Part(
                hollow,
                [shard.file for shard in shards],
                [shard.summary.digest for shard in shards],
                [range(run.start - starts[first], run.stop - starts[first]) for run in runs],
            )


def _digest_part(part: _Part) -> list[tuple[int, list[Digest]]]:
    settings = load_settings()
    cache = Cache(settings.cache_dir, settings.cache_size)
    shards = [Indexer(f, cache, threading.Event(), lambda done: None).run()[0] for f in part.files]
    for shard, expected in zip(shards, part.digests, strict=True):
        if shard.summary.digest != expected:
            raise DataError(f"{shard.file.label} holds other records on a Ray node.", "changed")
    snapshot = replace(part.hollow, shards=shards, reader=Reader(shards, _forget, cache))
    features = list(snapshot.schema.values())
    columns = (read_run(snapshot, features, np.arange(r.start, r.stop)) for r in part.runs)
    return [
        (len(run), list(map(digest, features, stored)))
        for run, stored in zip(part.runs, columns, strict=True)
    ]


def _forget(shard: Shard) -> None:
    shard.slot.index.unlink(missing_ok=True)
