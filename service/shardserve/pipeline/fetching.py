"""The choice of a view's fetch step."""

from shardserve_client.core.rows import rows_of
from shardserve_client.errors import RequestError

from .prefetch import Prefetcher, prefetcher_of
from .shuffle import Shuffle
from .views.mix import Epochs


def fetch_step(view: Epochs, shuffle: Shuffle) -> Prefetcher:
    """Windows and chunks fetch only their own ranges, as they read them."""
    if not (rows := rows_of(view.table.schema)):
        return prefetcher_of(view, shuffle)
    fetchers = list({snapshot.reader.fetcher for snapshot in view.table.snapshots})
    size = sum(size for fetcher in fetchers for size in fetcher.inflated_sizes)
    if shuffle.kind and size and size > fetchers[0].cache.room(size):
        raise RequestError(
            f"Shuffling the {rows.name} of compressed objects needs {size:,} bytes in the cache, "
            f"and {fetchers[0].cache.describe_room()}. Raise --cache-size, or store the shards "
            "uncompressed.",
            "cache_too_small",
        )
    return Prefetcher(view, shuffle)
