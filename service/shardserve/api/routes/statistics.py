"""The routes for statistics: of a whole dataset, and of one feature of a view."""

import contextlib
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import ConfigDict, Field

from shardserve.inspect.statistics.report import Statistics
from shardserve.inspect.statistics.store import StatisticsStore
from shardserve.pipeline.statistics import StatisticsRequest, compute_statistics
from shardserve.pipeline.summary import VectorStatistics

from .. import tasks
from ..parsing import HOLD_MEMORY, BodyRoute
from .dependencies import TheCatalog, TheSnapshot

router = APIRouter(prefix="/v1", tags=["datasets"], route_class=BodyRoute)

_GRACE_SECONDS = 15


class StatisticsInfo(Statistics):
    """A dataset's statistics, or how far they have come."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "name": "clicks",
                    "fingerprint": "5e0c41d7a2b94f38816c07de93ab52f1",
                    "records": 200_000,
                    "status": "computing",
                    "progress": 0.4,
                }
            ]
        }
    )

    name: str
    fingerprint: str
    records: int
    status: Literal["computing", "ready"]
    progress: float = Field(description="From 0 to 1.")
    siblings: dict[str, int] = Field({}, description="The bytes of each sibling split.")


@router.get(
    "/datasets/{name}/stats",
    responses={202: {"model": StatisticsInfo, "description": "Ask again."}},
)
async def get_statistics(
    request: Request,
    response: Response,
    snapshot: TheSnapshot,
    wait: Annotated[float, Query(ge=0, le=60, description="Seconds to wait for the result.")] = 10,
    compare: Annotated[
        bool, Query(description="Compare with the sibling splits, which reads them too.")
    ] = True,
) -> StatisticsInfo:
    """Statistics of every record. They are computed while somebody keeps asking."""
    store: StatisticsStore = request.state.statistics
    computation = store.request(snapshot, compare)
    if not computation.result:
        with contextlib.suppress(tasks.Computing):
            work = partial(store.compute, computation)
            await tasks.run(request, work, wait, computation, _GRACE_SECONDS)
    if not (result := computation.result):
        response.status_code, response.headers["Retry-After"] = 202, "1"
    return StatisticsInfo(
        name=snapshot.name,
        fingerprint=snapshot.fingerprint,
        records=snapshot.records,
        status="ready" if result else "computing",
        progress=1 if result else computation.progress,
        siblings={entry.name: entry.size for entry in store.siblings(snapshot)},
        **dict(result or {}),
    )


@router.post("/statistics", response_model=VectorStatistics, dependencies=[HOLD_MEMORY])
async def vector_statistics(
    request: Request, catalog: TheCatalog, body: StatisticsRequest
) -> Response:
    """Statistics of one feature of a view, for each place of its items."""
    work = partial(compute_statistics, body, await catalog.lookup(body.view))
    document = await tasks.run(request, work, tasks.preferred_wait(request))
    return Response(document, media_type="application/json")
