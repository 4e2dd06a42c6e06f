"""Statistics on a cluster.

Nodes summarize the same chunks of records as one process would, and this one adds up the results
in the same order, so even the estimates come out the same.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, islice

import numpy as np

from shardserve.catalog.files import ShardFile
from shardserve.catalog.indexer import Indexer, Shard
from shardserve.catalog.partitions import Values
from shardserve.catalog.reader import Reader
from shardserve.catalog.snapshot import Snapshot
from shardserve.inspect.statistics.compute import Chunk, summarize_chunk
from shardserve.pipeline.scan import Scan
from shardserve.pipeline.views.tables import StoredTable
from shardserve.settings import load_settings
from shardserve.storage.cache import Cache
from shardserve_client.errors import DataError

from .tasks import Cluster

_MAX_CHUNKS_A_TASK = 16


@dataclass(frozen=True)
class _Part:
    """Consecutive chunks, and only the shards that hold them."""

    hollow: Snapshot
    files: Sequence[ShardFile]
    digests: Sequence[str]
    chunks: Sequence[range]
    """Counted from the first of these shards."""
    keys: dict[str, Values]
    """The partition keys, with the types that they have in the whole dataset."""


def summarize_chunks(cluster: Cluster, snapshot: Snapshot) -> Iterator[Chunk]:
    for chunks in cluster.map(_summarize_part, _parts(snapshot)):
        yield from chunks


def _parts(snapshot: Snapshot) -> Iterator[_Part]:
    hollow = replace(snapshot, shards=(), reader=None)  # type: ignore[arg-type]
    starts = [0, *accumulate(shard.summary.records for shard in snapshot.shards)]
    cuts = Scan(StoredTable(snapshot), len(snapshot.schema)).chunks(snapshot.records, np.asarray)
    every = (range(indices[0], indices[-1] + 1) for indices in cuts)
    for first, beginning_here in groupby(
        every, lambda chunk: bisect_right(starts, chunk.start) - 1
    ):
        while chunks := list(islice(beginning_here, _MAX_CHUNKS_A_TASK)):
            shards = snapshot.shards[first : bisect_right(starts, chunks[-1].stop - 1)]
            yield _Part(
                hollow,
                [shard.file for shard in shards],
                [shard.summary.digest for shard in shards],
                [
                    range(chunk.start - starts[first], chunk.stop - starts[first])
                    for chunk in chunks
                ],
                _keys_of(snapshot, starts[first], starts[first + len(shards)]),
            )


def _keys_of(snapshot: Snapshot, start: int, stop: int) -> dict[str, Values]:
    """The partition keys of the shards from record `start` to record `stop`."""
    keys = snapshot.partition_keys
    span = slice(*np.searchsorted(keys.starts, [start, stop]))
    return {n: Values(v.type, v.items[span], v.present[span]) for n, v in keys.values.items()}


def _summarize_part(part: _Part) -> list[Chunk]:
    settings = load_settings()
    cache = Cache(settings.cache_dir, settings.cache_size)
    shards = [Indexer(f, cache).run()[0] for f in part.files]
    for shard, expected in zip(shards, part.digests, strict=True):
        if shard.summary.digest != expected:
            raise DataError(f"{shard.file.label} holds other records on a Ray node.", "changed")
    snapshot = replace(part.hollow, shards=shards, reader=Reader(shards, _forget, cache))
    snapshot.partition_keys.values = part.keys
    return [summarize_chunk(snapshot, np.arange(r.start, r.stop)) for r in part.chunks]


def _forget(shard: Shard) -> None:
    shard.slot.index.unlink(missing_ok=True)
