"""The route for a dataset's statistics."""

import asyncio
import time
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import ConfigDict, Field

from shardserve.pipeline.statistics.report import Statistics
from shardserve.pipeline.statistics.store import StatisticsStore

from .dependencies import TheSnapshot

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])

_POLL_SECONDS = 0.01


class StatisticsInfo(Statistics):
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


@router.get(
    "/{name}/stats", responses={202: {"model": StatisticsInfo, "description": "Ask again."}}
)
async def get_statistics(
    request: Request,
    response: Response,
    snapshot: TheSnapshot,
    wait: Annotated[float, Query(ge=0, le=60, description="Seconds to wait for the result.")] = 10,
) -> StatisticsInfo:
    """Statistics of every record. The first request starts computing them."""
    store: StatisticsStore = request.state.statistics
    computation, deadline = store.request(snapshot), time.monotonic() + wait
    while not computation.result.done() and time.monotonic() < deadline:
        if request.app.state.workshop.is_closing:
            break
        await asyncio.sleep(_POLL_SECONDS)
    is_ready = computation.result.done()
    if not is_ready:
        response.status_code, response.headers["Retry-After"] = 202, "1"
    return StatisticsInfo(
        name=snapshot.name,
        fingerprint=snapshot.fingerprint,
        records=snapshot.records,
        status="ready" if is_ready else "computing",
        progress=1 if is_ready else computation.progress,
        **(dict(store.collect(computation)) if is_ready else {}),
    )
