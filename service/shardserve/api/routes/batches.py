"""Routes that stream batches."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from shardserve.pipeline.job import Job
from shardserve.pipeline.plan import Order, Plan, View
from shardserve.pipeline.transforms.job import make_job
from shardserve.pipeline.views import Op, Where
from shardserve.pipeline.views.resolve import resolve
from shardserve_client.core import wire

from .. import tasks
from ..encoders.choice import ARROW, JSON_LINES, choose_encoder
from ..parsing import HOLD_MEMORY, BodyRoute
from ..scoping import VisibleCatalog
from ..stream import BatchResponse
from .dependencies import TheCatalog

router = APIRouter(
    prefix="/v1", tags=["batches"], route_class=BodyRoute, dependencies=[HOLD_MEMORY]
)

_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The batches, in the format that `Accept` chose.",
        "content": {wire.MEDIA_TYPE: {}, ARROW: {}, JSON_LINES[0]: {}},
    }
}
_FORMATS = f"""
`Accept` chooses the format:

- `{wire.MEDIA_TYPE}`, the default: a checksummed frame for each batch, then a last one. The Python client reads these, and can resume them. Add `+zstd` to compress them.
- `{JSON_LINES[0]}`: JSON Lines, with a line for each record.
- `{ARROW}`: Arrow IPC, with a row for each record, for pandas and Polars. The server needs its `arrow` extra.

The server keeps no cursor, so the same request always gives the same batches. A stream runs to the end of its epochs unless `steps` stops it sooner.
"""  # noqa: E501


class BatchQuery(Order):
    """A plan for one dataset, as a query string."""

    features: list[str] | None = Field(None, description="Names, repeated or joined by commas.")
    fingerprint: str | None = None
    where: str | None = Field(None, description="Keep the records that match this expression.")


class Count(BaseModel):
    """A number of records or steps."""

    count: int


@router.post("/count/records")
async def count_records(request: Request, catalog: TheCatalog, view: View) -> Count:
    """The number of rows in a view, after its filters, splits and slices."""
    work = partial(resolve, view, await catalog.lookup(view))
    return Count(count=(await tasks.run(request, work, tasks.preferred_wait(request))).count)


@router.post("/count/steps")
async def count_steps(request: Request, catalog: TheCatalog, plan: Plan) -> Count:
    """The number of batches that a plan gives."""
    lookup = await catalog.lookup(plan.view)

    def count() -> Count:
        return Count(count=Job(lookup, plan).count_steps())

    return await tasks.run(request, count, tasks.preferred_wait(request))


@router.post(
    "/batches",
    response_class=Response,
    responses=_RESPONSES,
    description=f"Stream the batches of a plan: any view, with specs and transforms.\n{_FORMATS}",
)
async def stream_plan(request: Request, catalog: TheCatalog, plan: Plan) -> Response:
    digest = await request.body()  # See `BodyRoute`. It begins with `wire.plan_id` of the body.
    return await _respond(request, catalog, plan, digest.hex()[:16])


@router.get(
    "/datasets/{name}/batches",
    response_class=Response,
    responses=_RESPONSES,
    description=f"Stream one dataset's batches, read by its default specs.\n{_FORMATS}",
)
async def stream_dataset(
    request: Request, catalog: TheCatalog, name: str, query: Annotated[BatchQuery, Query()]
) -> Response:
    snapshot = await catalog.pinned(name, query.fingerprint)
    features = query.features and [
        feature
        for given in query.features
        for feature in ([given] if given in snapshot.schema else given.split(","))
    ]
    ops: list[Op] = [] if query.where is None else [Where(expression=query.where)]
    plan = Plan(
        view=View(dataset=name, fingerprint=snapshot.fingerprint, ops=[*ops]),
        features=features,
        **query.model_dump(include=set(Order.model_fields)),
    )
    return await _respond(request, catalog, plan, wire.plan_id(request.url.query.encode()))


async def _respond(request: Request, catalog: VisibleCatalog, plan: Plan, plan_id: str) -> Response:
    request.app.state.streams.require_room()
    work = partial(make_job, await catalog.lookup(plan.view), plan, request.app.state.transforms)
    job = await tasks.run(request, work, tasks.preferred_wait(request))
    encoder = choose_encoder(request.headers.get("Accept"), job, plan_id)
    return BatchResponse(job, encoder, request.app.state.streams)
