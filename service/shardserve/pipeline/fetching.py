"""The choice of a view's fetch step."""

from shardserve.storage.fetcher import PAGE_BYTES
from shardserve_client.core.rows import rows_of
from shardserve_client.errors import RequestError

from .prefetch import Prefetcher, prefetcher_of
from .shuffle import Shuffle
from .views.mix import Epochs


def fetch_step(view: Epochs, shuffle: Shuffle, reads_twice: bool) -> Prefetcher:
    """Windows and chunks fetch only their own ranges: into the cache, if their records fit it."""
    if not (rows := rows_of(view.table.schema)):
        return prefetcher_of(view, shuffle, reads_twice)
    fetchers = list({snapshot.reader.fetcher for snapshot in view.table.snapshots})
    size = sum(size for fetcher in fetchers for size in fetcher.inflated_sizes)
    if shuffle.kind and size and size > fetchers[0].cache.overdraw(size):
        raise RequestError(
            f"Shuffling the {rows.name} of compressed objects needs {size:,} bytes in the cache, "
            f"and {fetchers[0].cache.describe_room()}. Raise --cache-size, or store the shards "
            "uncompressed.",
            "cache_too_small",
        )
    step = Prefetcher(view, shuffle)
    # The windows of a block overlap, and come in different steps, so the cache serves them better.
    step.is_direct = shuffle.kind != "blocks" and not reads_twice and _exceeds_cache(view)
    return step


def _exceeds_cache(view: Epochs) -> bool:
    stored = {s.reader.fetcher: s.records for s in view.table.snapshots if s.reader.fetcher.size}
    if not (size := sum(fetcher.size for fetcher in stored)):
        return False
    record = size / sum(stored.values())
    needed = min(size, int(view.table.records_behind(view.count) * (record + PAGE_BYTES)))
    return needed > next(iter(stored)).cache.room(needed)
