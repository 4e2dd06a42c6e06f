"""Shaping a job's batches as the client would, for readers that have no client."""

import math
from typing import Any

from shardserve.execution.memory import BatchMemory, claim, require_within_limit
from shardserve.pipeline.job import Job
from shardserve_client.core.batch import PER_FEATURE, Batch
from shardserve_client.core.schedule import Step
from shardserve_client.errors import RequestError
from shardserve_client.specs.base import Spec, as_tuple, memory_claim

_PACKED_ITEM_BYTES = 24
"""A value, its segment id and its position."""


class Shaper:
    """Applies a job's specs on the server. A batch counts `copies` times against its limit."""

    def __init__(self, job: Job, copies: int) -> None:
        if not job.plan.decode or job.plan.layouts:
            raise RequestError("decode=false and layouts are only for readers of frames.")
        self._job, self._copies, self._builder = job, copies, job.builder()
        self._packed_bytes = _PACKED_ITEM_BYTES * sum(self._builder.pack.values())
        row_bytes = sum(map(_declared_values, job.specs.values())) + self._packed_bytes
        require_within_limit(copies * row_bytes * job.plan.batch_size, job.plan.batch_size)

    def batch(self, step: Step) -> Batch:
        columns = self._job.build(step)
        frame, sizes = columns.to_frame(), columns.rows.row_sizes
        rows = len(columns.indices if sizes is None else sizes)
        widening = 8 if self._job.plan.compact else 1  # Of narrow integers, to int64.
        token = memory_claim.set(lambda size: claim(self._copies * size))
        try:
            with BatchMemory(rows):
                claim(self._copies * (widening * frame.nbytes + rows * self._packed_bytes))
                return self._builder.build(frame)
        finally:
            memory_claim.reset(token)


def _declared_values(spec: Spec) -> int:
    """The values that the spec puts in a row, however few are stored."""
    options = (getattr(spec, name, None) for name in ("length", "frames", "shape", "size"))
    sizes = (size for option in options for size in as_tuple(option))
    return math.prod(size for size in sizes if isinstance(size, int) and size > 0)


def columns_of(batch: Batch) -> dict[str, Any]:
    """The features, then all else that the batch says of each row."""
    extras = {":index": batch.indices}
    if batch.sources is not None:
        extras[":source"] = batch.sources
    if batch.steps is not None:
        extras[":step"] = batch.steps
    for part in PER_FEATURE:
        extras |= {f"{name}:{part}": values for name, values in getattr(batch, part).items()}
    for name in extras.keys() & batch.keys():
        raise RequestError(f"The column {name!r} is taken; give that feature another name.")
    return {**batch, **extras}
