"""What a view reads of object stores. A filter on partition keys leaves most objects out."""

import numpy as np
from numpy.typing import NDArray

from shardserve.catalog.reader import Reader

from .views.mix import Epochs


class Footprint:
    """The objects that a view may read, each counted once, and the room that they need."""

    def __init__(self, view: Epochs) -> None:
        self._used: dict[Reader, NDArray[np.bool_]] = {}
        rest = view.shards()
        for reader in (snapshot.reader for snapshot in view.table.snapshots):
            own, rest = np.split(rest, [len(reader.shard_sizes.records)])
            own = own & (reader.shard_sizes.in_cache > 0)
            self._used[reader] = own | self._used.get(reader, own)
        self.size = records = 0
        self.inflated = self.largest_inflated = 0
        """The bytes of the compressed ones, which can only be fetched whole."""
        for reader, used in self._used.items():
            sizes = reader.shard_sizes
            self.size += int(sizes.in_cache[used].sum())
            records += int(sizes.records[used].sum())
            inflated = sizes.in_cache[used & sizes.is_compressed]
            self.inflated += int(inflated.sum())
            self.largest_inflated = max(self.largest_inflated, int(inflated.max(initial=0)))
        self.record = self.size / max(records, 1)
        """The mean bytes of a record."""

    def expect_whole(self, room: int) -> None:
        """Say that they all fit, so that a miss brings its neighbours though the rest do not."""
        for reader, used in self._used.items():
            if reader.fetcher.size > room:
                reader.expect_whole(used)
