"""The choice of a view's fetch step."""

from shardserve.storage.fetcher import PAGE_BYTES
from shardserve_client.core.rows import rows_of
from shardserve_client.errors import RequestError

from .footprint import Footprint
from .prefetch import Prefetcher, prefetcher_of
from .shuffle import Shuffle
from .views.mix import Epochs


def fetch_step(view: Epochs, shuffle: Shuffle, reads_twice: bool) -> Prefetcher:
    """Windows and chunks fetch only their own ranges: into the cache, if their records fit it."""
    if not (rows := rows_of(view.table.schema)):
        return prefetcher_of(view, shuffle, reads_twice)
    step, snapshots = Prefetcher(view, shuffle), view.table.snapshots
    if not any(snapshot.reader.fetcher.size for snapshot in snapshots):
        return step
    footprint, cache = Footprint(view), snapshots[0].reader.fetcher.cache
    if shuffle.kind and (size := footprint.inflated) and size > cache.overdraw(size):
        raise RequestError(
            f"Shuffling the {rows.name} of compressed objects needs {size:,} bytes in the cache, "
            f"and {cache.describe_room()}. Raise --cache-size, or store the shards "
            "uncompressed.",
            "cache_too_small",
        )
    records = view.table.records_behind(view.count)
    needed = min(footprint.size, int(records * (footprint.record + PAGE_BYTES)))
    if footprint.size <= (room := cache.room(needed)):
        footprint.expect_whole(room)
    # The windows of a block overlap, and come in different steps, so the cache serves them better.
    step.is_direct = shuffle.kind != "blocks" and not reads_twice and needed > room
    return step
