"""Batches as an Arrow IPC stream: a record batch for each.

Arrow's readers take a stream that stops between messages for a whole one. So a batch is finished
only by the next write, and an error is sent as a message that cannot be read.
"""

import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from shardserve.formats.arrow import to_arrow
from shardserve.inspect.shaping import Shaper, columns_of
from shardserve.pipeline.job import Job
from shardserve_client.core.batch import Batch
from shardserve_client.core.schedule import Cursor, Step
from shardserve_client.core.wire import Piece
from shardserve_client.errors import DataError, ShardserveError, to_problem
from shardserve_client.specs import Spec, Text

from ..body import Fatal, Unfinished

_PREFIX = struct.Struct("<ii")
_CONTINUATION = -1
_COPIES = 4
"""A batch is held as columns, as NumPy arrays, as Arrow arrays and as a message."""


class ArrowEncoder:
    """The encoder for Arrow's readers. The first batch decides the schema."""

    def __init__(self, job: Job, media_type: str) -> None:
        self.headers = {"content-type": media_type}
        self._job = job
        self._shaper = Shaper(job, _COPIES)
        self._schema: Any = None

    def batches(self, steps: Sequence[Step], previous: Cursor) -> tuple[list[Piece], int]:
        batch = record_batch(self._shaper.batch(steps[0]), self._job.output_specs)
        if previous == self._job.start:  # No other is built until this one has been.
            self._schema = batch.schema
            return [batch.schema.serialize().to_pybytes(), Unfinished(batch.serialize())], 1
        try:
            return [Unfinished(batch.cast(self._schema).serialize())], 1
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
            arrays[label] = to_arrow(values, is_text, is_varying=name in batch.lengths)
        except (pa.ArrowException, UnicodeError) as error:
            raise DataError(f"Arrow cannot hold {name!r}: {error}") from None
    table = pa.record_batch(arrays)
    return table if batch.mask.all() else table.filter(batch.mask)
