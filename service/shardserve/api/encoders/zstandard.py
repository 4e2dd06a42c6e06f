"""Frames compressed with Zstandard, for slow links."""

from collections.abc import Sequence

from shardserve.execution.executor import executor
from shardserve_client.core import compressed
from shardserve_client.core.schedule import Cursor, Step
from shardserve_client.core.wire import Piece
from shardserve_client.errors import ShardserveError

from .frames import Encoder


class ZstandardEncoder:
    """An encoder that compresses the frames of another."""

    def __init__(self, frames: Encoder) -> None:
        self.headers = {**frames.headers, "content-type": compressed.MEDIA_TYPE}
        self._frames = frames

    def batches(self, steps: Sequence[Step], previous: Cursor) -> tuple[list[Piece], int]:
        pieces, count = self._frames.batches(steps, previous)
        # The copy counts against the budget but not the limit, so a batch fits either way.
        executor.reserve(sum(map(len, pieces)))
        blocks: list[Piece] = []
        for block in compressed.compress(pieces):
            blocks.append(block)
            executor.checkpoint()
        return blocks, count

    def last(self, error: ShardserveError | None, previous: Cursor) -> list[Piece]:
        return list(compressed.compress(self._frames.last(error, previous)))
