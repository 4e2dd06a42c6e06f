"""Which shards a selection touches, which decides how much room in the cache a view needs."""

import numpy as np
import pytest

from shardserve.pipeline.views.selection import (
    Everything,
    Filtered,
    Listed,
    Scrambled,
    Sliced,
    Spans,
)


@pytest.mark.parametrize("seed", range(4))
def test_no_shard_is_missed_and_ordered_selections_are_exact(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        sizes = rng.choice([0, 1, 7, 64, 128], 12)
        edges = np.r_[0, np.cumsum(sizes)]
        kept = (rng.random(12) < rng.random()) & (sizes > 0)
        selection = [
            Everything(int(edges[-1])),
            Spans(edges[:-1][kept], sizes[kept]),
            Listed(rng.integers(0, edges[-1], 5)),
        ][rng.integers(3)]
        is_exact = True
        for _ in range(4):
            records = selection.records(np.arange(selection.count))
            expected = np.isin(np.arange(12), np.searchsorted(edges, records, "right") - 1)
            found = selection.touches(edges)
            assert (found == expected).all() if is_exact else (found >= expected).all()
            if not selection.count:
                break
            is_exact &= not isinstance(selection, Listed)
            if (kind := rng.integers(5)) < 2:
                selection = Filtered(selection, [rng.random(selection.count) < rng.random() ** 3])
            elif kind < 4:
                start, stop = rng.integers(-selection.count, selection.count, 2).tolist()
                step = int(rng.choice([1, 1, 3, 70, -2]))
                selection = Sliced(selection, slice(start, stop, step))
                is_exact &= step > 0
            else:
                selection, is_exact = Scrambled(selection, seed, "test"), False
