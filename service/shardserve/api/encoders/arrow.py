"""Batches as an Arrow IPC stream: a record batch for each.

Arrow's readers take a stream that stops between messages for a whole one. So a batch is finished
only by the next write, and an error is sent as a message that cannot be read.
"""

import json
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from shardserve.inspect.tables import Tables, columns_of
from shardserve.pipeline.job import Job
from shardserve_client.core.batch import Batch
from shardserve_client.core.columns import offsets_of
from shardserve_client.core.ragged import Ragged
from shardserve_client.core.schedule import Cursor, Step
from shardserve_client.core.wire import Piece
from shardserve_client.errors import DataError, ShardserveError, to_problem
from shardserve_client.specs import Spec, Text

from ..body import Fatal, Unfinished

_PREFIX = struct.Struct("<ii")
_CONTINUATION = -1


class ArrowEncoder:
    def __init__(self, job: Job, media_type: str) -> None:
        self.media_type = media_type
        self._job = job
        self._tables = Tables(job)
        self._schema: Any = None

    def batch(self, step: Step, previous: Cursor) -> list[Piece]:
        batch = record_batch(self._tables.batch(step), self._job.specs)
        if previous == self._job.start:  # No other is built until this one has been.
            self._schema = batch.schema
            return [batch.schema.serialize().to_pybytes(), Unfinished(batch.serialize())]
        try:
            return [Unfinished(batch.cast(self._schema).serialize())]
        except pa.ArrowException as error:
            raise DataError(f"A batch has other Arrow types than the first: {error}") from None

    def last(self, error: ShardserveError | None, previous: Cursor) -> list[Piece]:
        if error is not None:
            text = f"\nerror: {json.dumps(to_problem(error))}\n".encode()
            return [Fatal(_PREFIX.pack(_CONTINUATION, len(text)) + text)]
        has_schema = previous != self._job.start
        schema = b"" if has_schema else pa.schema([]).serialize().to_pybytes()
        return [schema + _PREFIX.pack(_CONTINUATION, 0)]


def record_batch(batch: Batch, specs: Mapping[str, Spec]) -> Any:
    arrays = {}
    for name, values in columns_of(batch).items():
        is_text = isinstance(specs.get(name), Text)
        label = name.encode(errors="backslashreplace").decode()
        try:
            arrays[label] = _to_arrow(values, name in batch.lengths, is_text)
        except (pa.ArrowException, UnicodeError) as error:
            raise DataError(f"Arrow cannot hold {name!r}: {error}") from None
    table = pa.record_batch(arrays)
    return table if batch.mask.all() else table.filter(batch.mask)


def _to_arrow(values: Any, is_varying: bool, is_text: bool) -> Any:
    """Each axis is a list: of fixed size, unless the shape may vary from batch to batch."""
    if isinstance(values, Ragged):
        items = _to_arrow(values.values, is_varying, is_text)
        return pa.LargeListArray.from_arrays(values.offsets, items)
    if values.ndim > 1:
        rows, width, *rest = values.shape
        items = _to_arrow(values.reshape(rows * width, *rest), is_varying, is_text)
        if is_varying or not width:
            return pa.LargeListArray.from_arrays(np.arange(rows + 1) * width, items)
        return pa.FixedSizeListArray.from_arrays(items, width)
    if values.dtype != object:
        return pa.array(values)
    if not len(values) or not isinstance(values[0], np.ndarray):
        return pa.array(values, pa.large_string() if is_text else pa.large_binary())
    return _shaped_rows(values, is_text)


def _shaped_rows(arrays: Any, is_text: bool) -> Any:
    """Arrays of differing shapes, as nested lists."""
    ranks = {array.ndim for array in arrays}
    if len(ranks) > 1:
        raise DataError(f"Arrow cannot hold arrays of ranks {sorted(ranks)} in one column.")
    nested = _to_arrow(np.concatenate([array.ravel() for array in arrays]), True, is_text)
    shapes = np.array([array.shape for array in arrays], np.int64)
    for axis in reversed(range(ranks.pop())):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        nested = pa.LargeListArray.from_arrays(offsets_of(lengths), nested)
    return nested
