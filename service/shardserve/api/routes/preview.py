"""The route that shows one batch."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field

from shardserve.catalog.snapshot import Snapshot
from shardserve.inspect.preview import Preview, preview
from shardserve.pipeline.plan import Applies, Plan, View
from shardserve.pipeline.transforms.job import make_job
from shardserve.pipeline.transforms.pool import Transforms
from shardserve.pipeline.views import Op, Where, select
from shardserve_client.errors import RequestError

from .. import tasks
from ..parsing import HOLD_MEMORY, BodyRoute
from .dependencies import TheSnapshot

router = APIRouter(
    prefix="/v1/datasets", tags=["batches"], route_class=BodyRoute, dependencies=[HOLD_MEMORY]
)


class PreviewRequest(BaseModel):
    """The batch to preview."""

    model_config = ConfigDict(extra="forbid")

    features: dict[str, dict[str, Any]] | list[str] | None = Field(
        None,
        description="Names, or specs by output name.",
        examples=[{"image": {"spec": "Image", "size": [224, 224]}}],
    )
    apply: Applies = []
    where: str | None = None
    batch_size: int = Field(16, ge=1, le=4096)
    shuffle: bool = True
    seed: int = Field(0, ge=-(2**63), lt=2**64)
    epoch: int = Field(0, ge=0, lt=2**62)
    step: int = Field(0, ge=0, description="Within the epoch.")


@router.post("/{name}/preview")
async def preview_batch(request: Request, snapshot: TheSnapshot, asked: PreviewRequest) -> Preview:
    """The batch that `ds.batches` gives at a step, with its images as PNG."""
    return await tasks.run(
        request, partial(_preview, snapshot, asked, request.app.state.transforms)
    )


def _preview(snapshot: Snapshot, asked: PreviewRequest, transforms: Transforms) -> Preview:
    ops: list[Op] = [Where(expression=asked.where)] if asked.where else []
    steps = -(-select(snapshot, ops).count // asked.batch_size)
    if asked.step >= steps:
        raise RequestError(f"There is no step {asked.step}: an epoch has {steps:,}, from 0.")
    plan = Plan(
        view=View(dataset=snapshot.name, ops=[*ops]),
        position=asked.step * asked.batch_size,
        **asked.model_dump(exclude={"where", "step"}),
    )
    return preview(make_job(snapshot, plan, transforms))
