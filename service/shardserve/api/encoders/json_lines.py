"""Batches as JSON Lines: a line for each record.

The format has no end marker. So a batch's last line is finished only by the next write, and a
stream that stops between batches does not parse.
"""

import json
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from shardserve.execution.executor import executor
from shardserve.inspect.shaping import Shaper, columns_of
from shardserve.pipeline.job import Job
from shardserve_client.core.lossless import MAX_EXACT_INTEGER, to_json
from shardserve_client.core.ragged import Ragged
from shardserve_client.core.schedule import Cursor, Step
from shardserve_client.core.wire import Piece
from shardserve_client.errors import ShardserveError, to_problem

from ..body import Fatal, Unfinished

_TIGHT = (",", ":")
_COPIES = 32
"""As lists and then as text, a batch takes many times its own size."""


class JsonLinesEncoder:
    """The encoder for readers of JSON Lines."""

    def __init__(self, job: Job, media_type: str) -> None:
        self.headers = {"content-type": media_type}
        self._shaper = Shaper(job, _COPIES)

    def batches(self, steps: Sequence[Step], previous: Cursor) -> tuple[list[Piece], int]:
        batch = self._shaper.batch(steps[0])
        columns = {name: _rows(values) for name, values in columns_of(batch).items()}
        lines = []
        for row in compress(zip(*columns.values(), strict=True), batch.mask):
            executor.checkpoint()
            lines.append(json.dumps(dict(zip(columns, row, strict=True)), separators=_TIGHT) + "\n")
        return [Unfinished("".join(lines).encode())], 1

    def last(self, error: ShardserveError | None, previous: Cursor) -> list[Piece]:
        if error is None:
            return []
        return [Fatal(f"error: {json.dumps(to_problem(error))}\n".encode())]


def _rows(column: Any) -> Any:
    """Most columns hold only plain numbers, and need no look at each."""
    executor.checkpoint()
    items = column
    while isinstance(items, Ragged):
        items = items.values
    is_plain = items.dtype != object and (np.abs(items.astype(float)) <= MAX_EXACT_INTEGER).all()
    return column.tolist() if is_plain else to_json(column.tolist())
