"""A job's batches as the client would see them, for readers that have no client."""

import math
from typing import Any

from shardserve.pipeline.job import Job
from shardserve_client.core.batch import PER_FEATURE, Batch
from shardserve_client.core.schedule import Step
from shardserve_client.errors import RequestError
from shardserve_client.specs.base import Spec, as_tuple

MAX_VALUES = 1 << 26
"""In one batch. The client's work falls on the server here, and each value may become an object."""


class Tables:
    def __init__(self, job: Job, max_bytes: float = math.inf) -> None:
        if not job.plan.decode or job.plan.layouts:
            raise RequestError("decode=false and layouts are only for readers of frames.")
        row = sum(map(_declared_values, job.specs.values())) + sum(job.plan.pack.values())
        if row * job.plan.batch_size > MAX_VALUES:
            raise RequestError(
                f"A batch of {job.plan.batch_size:,} would hold {row * job.plan.batch_size:,} "
                f"values; in this format the limit is {MAX_VALUES:,}. Use a smaller batch_size.",
                "batch_too_large",
            )
        self._job, self._max_bytes = job, max_bytes
        self._builder = job.builder()

    def batch(self, step: Step) -> Batch:
        frame = self._job.build(step).to_frame()
        if frame.nbytes > self._max_bytes:
            raise RequestError(
                f"A batch takes {frame.nbytes:,} bytes; in this format the limit is "
                f"{self._max_bytes:,}. Use a smaller batch_size.",
                "batch_too_large",
            )
        return self._builder.build(frame)


def _declared_values(spec: Spec) -> int:
    """What a row holds by the spec's own say, however little is stored."""
    options = (getattr(spec, name, None) for name in ("length", "frames", "shape", "size"))
    sizes = (size for option in options for size in as_tuple(option))
    return math.prod(size for size in sizes if isinstance(size, int) and size > 0)


def columns_of(batch: Batch) -> dict[str, Any]:
    """The features, then all else that the batch says of each row."""
    extras = {":index": batch.indices}
    if batch.sources is not None:
        extras[":source"] = batch.sources
    for part in PER_FEATURE:
        extras |= {f"{name}:{part}": values for name, values in getattr(batch, part).items()}
    for name in extras.keys() & batch.keys():
        raise RequestError(f"The column {name!r} is taken; give that feature another name.")
    return {**batch, **extras}
