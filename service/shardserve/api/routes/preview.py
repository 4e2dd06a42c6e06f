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
from shardserve.pipeline.views import Where
from shardserve.pipeline.views.ops import ViewOp
from shardserve.pipeline.views.resolve import resolve
from shardserve_client.core.rows import fit_specs
from shardserve_client.core.schema import Schema
from shardserve_client.core.views import MAX_OPS
from shardserve_client.errors import RequestError
from shardserve_client.specs import bind, spec_from_json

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
    ops: list[ViewOp] = Field(
        [],
        max_length=MAX_OPS - 1,
        fail_fast=True,
        description="A view's operations, such as windows or chunks, done after `where`.",
    )
    batch_size: int = Field(16, ge=1, le=4096)
    shuffle: bool = True
    seed: int = Field(0, ge=-(2**63), lt=2**64)
    epoch: int = Field(0, ge=0, lt=2**62)
    step: int = Field(0, ge=0, description="Within the epoch.")
    row: int | None = Field(None, ge=0, description="Show only this row of the batch, and whole.")


@router.post("/{name}/preview")
async def preview_batch(request: Request, snapshot: TheSnapshot, asked: PreviewRequest) -> Preview:
    """The batch that `ds.batches` gives at a step, with its images as PNG."""
    return await tasks.run(
        request, partial(_preview, snapshot, asked, request.app.state.transforms)
    )


def _preview(snapshot: Snapshot, asked: PreviewRequest, transforms: Transforms) -> Preview:
    filters = [Where(expression=asked.where)] if asked.where else []
    view = View(dataset=snapshot.name, ops=[*filters, *asked.ops])
    rows = resolve(view, lambda name, fingerprint: snapshot)
    if not rows.count:
        cause = "No rows match" if view.ops else "The dataset has no records"
        raise RequestError(f"{cause}, so there is no batch.")
    steps = -(-rows.count // asked.batch_size)
    if asked.step >= steps:
        raise RequestError(f"There is no step {asked.step}: an epoch has {steps:,}, from 0.")
    plan = Plan(
        view=view,
        position=asked.step * asked.batch_size,
        **asked.model_dump(exclude={"where", "ops", "step", "row"}),
    )
    try:
        job = make_job(snapshot, plan, transforms)
    except RequestError as error:
        if isinstance(asked.features, dict):
            _name_the_output(error, asked.features, rows.table.schema)
        raise
    return preview(job, asked.row)


def _name_the_output(error: RequestError, specs: dict[str, dict[str, Any]], schema: Schema) -> None:
    """Raise the error again with the name of the spec that gives it alone, if it lacks that."""
    for name, spec in specs.items():
        try:
            bind(name, fit_specs({name: spec_from_json(spec)}, schema)[name], schema)
        except RequestError as own:
            if str(own) == str(error) and repr(name) not in str(error):
                raise RequestError(f"In the spec of {name!r}: {error}", error.code) from None
