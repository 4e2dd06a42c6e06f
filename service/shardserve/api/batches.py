"""Routes that stream batches."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from shardserve.catalog.catalog import Catalog
from shardserve.pipeline.job import Job
from shardserve.pipeline.plan import Order, Plan, View
from shardserve_client import wire

from .dependencies import TheCatalog
from .encoders import choose_encoder
from .streaming import BatchResponse

router = APIRouter(prefix="/v1", tags=["batches"])

_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "A frame for each batch, then a last one.",
        "content": {wire.MEDIA_TYPE: {}},
    }
}


class BatchQuery(Order):
    features: list[str] | None = Field(None, description="Names, repeated or joined by commas.")
    fingerprint: str | None = None


@router.post("/batches", response_class=Response, responses=_RESPONSES)
async def stream_plan(request: Request, catalog: TheCatalog, plan: Plan) -> Response:
    return await _respond(request, catalog, plan, await request.body())


@router.get("/datasets/{name}/batches", response_class=Response, responses=_RESPONSES)
async def stream_dataset(
    request: Request, catalog: TheCatalog, name: str, query: Annotated[BatchQuery, Query()]
) -> Response:
    snapshot = catalog.snapshot(name, query.fingerprint)
    features = query.features and [
        feature
        for given in query.features
        for feature in ([given] if given in snapshot.schema else given.split(","))
    ]
    plan = Plan(
        view=View(dataset=name, fingerprint=snapshot.fingerprint),
        features=features,
        **query.model_dump(include=set(Order.model_fields)),
    )
    return await _respond(request, catalog, plan, request.url.query.encode())


async def _respond(request: Request, catalog: Catalog, plan: Plan, asked: bytes) -> Response:
    snapshot = catalog.snapshot(plan.view.dataset, plan.view.fingerprint)
    job = await run_in_threadpool(Job, snapshot, plan)
    encoder = choose_encoder(request.headers.get("Accept"), job, wire.plan_id(asked))
    return BatchResponse(job, encoder, request.app.state.workshop)
