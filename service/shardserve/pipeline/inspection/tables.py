"""A job's batches as the client would see them, for readers that have no client."""

from typing import Any

from shardserve_client.batch import Batch
from shardserve_client.errors import RequestError
from shardserve_client.schedule import Step

from ..job import Job


class Tables:
    def __init__(self, job: Job) -> None:
        if not job.plan.decode:
            raise RequestError("decode=false is only for readers of frames.")
        self._job = job
        self._builder = job.builder()

    def batch(self, step: Step) -> Batch:
        return self._builder.build(self._job.build(step))


def columns_of(batch: Batch) -> dict[str, Any]:
    """The features, then all else that the batch says of each row."""
    extras = {":index": batch.indices}
    if batch.sources is not None:
        extras[":source"] = batch.sources
    for part in ("lengths", "present", "transforms", "segment_ids", "positions"):
        extras |= {f"{name}:{part}": values for name, values in getattr(batch, part).items()}
    for name in extras.keys() & batch.keys():
        raise RequestError(f"The column {name!r} is taken; give that feature another name.")
    return {**batch, **extras}
