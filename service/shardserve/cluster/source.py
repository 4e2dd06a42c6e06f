"""The Ray Data source behind `read_dataset`. Each task reads one stretch of the stored order."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import pyarrow as pa
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

from shardserve.api.encoders.arrow import record_batch
from shardserve_client import Dataset
from shardserve_client.specs import Features, choose_specs

_SAMPLED_ROWS = 32
_BATCH_BYTES = 8 << 20
_MAX_BATCH_ROWS = 8192


class Source(Datasource):  # type: ignore[misc]
    """A dataset as Arrow blocks."""

    def __init__(self, dataset: Dataset, features: Features) -> None:
        super().__init__()
        self._dataset = dataset
        self._specs = choose_specs(features, dataset.schema, dataset.specs())
        # The first rows settle the Arrow types, and find a bad spec before any task does.
        (sample,) = _blocks(dataset[:_SAMPLED_ROWS], self._specs, _SAMPLED_ROWS)
        self._schema = sample.schema
        self._row_bytes = max(1, sample.nbytes // sample.num_rows)

    def get_name(self) -> str:
        return "Shardserve"

    def estimate_inmemory_data_size(self) -> int:
        return int(self._row_bytes * len(self._dataset))

    def get_read_tasks(self, parallelism: int, *unused: Any, **also_unused: Any) -> list[Any]:
        records = len(self._dataset)
        count = min(parallelism, records)
        rows = max(1, min(_MAX_BATCH_ROWS, _BATCH_BYTES // self._row_bytes))
        return [
            ReadTask(
                partial(_read, self._dataset, slice(start, stop), self._specs, rows, self._schema),
                BlockMetadata(
                    num_rows=stop - start,
                    size_bytes=(stop - start) * self._row_bytes,
                    input_files=None,
                    exec_stats=None,
                ),
                schema=self._schema,
            )
            for start, stop in pairwise(records * task // count for task in range(count + 1))
        ]


def _read(dataset: Dataset, part: slice, specs: Any, rows: int, schema: Any) -> Iterator[Any]:
    return (block.cast(schema) for block in _blocks(dataset[part], specs, rows))


def _blocks(dataset: Dataset, specs: Any, rows: int) -> Iterator[Any]:
    with dataset.batches(rows, specs, shuffle=False, rank=0) as stream:
        for batch in stream:
            yield pa.Table.from_batches([record_batch(batch, specs)])
