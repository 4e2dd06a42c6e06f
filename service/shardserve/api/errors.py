"""Every error, as one kind of document: RFC 9457's, with a stable `code`."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from shardserve_client.errors import RequestError, ShardserveError, to_problem

from . import metrics
from .redaction import redacted_error

MEDIA_TYPE = "application/problem+json"


class Problem(BaseModel):
    """The body of an error response."""

    type: str
    title: str
    status: int
    code: str = Field(description="Stable between releases.", examples=["unknown_dataset"])
    detail: str


_DOCUMENTED = {
    "description": "A problem document.",
    "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}},
}
RESPONSES: dict[int | str, dict[str, Any]] = {"4XX": _DOCUMENTED, "5XX": _DOCUMENTED}


def respond(error: ShardserveError, headers: Mapping[str, str] | None = None) -> JSONResponse:
    metrics.errors.labels(error.code).inc()
    problem = to_problem(redacted_error(error))
    retry = {"Retry-After": "1"} if error.status == HTTPStatus.SERVICE_UNAVAILABLE else {}
    return JSONResponse(problem, error.status, {**retry, **(headers or {})}, MEDIA_TYPE)


def describe(faults: Sequence[Mapping[str, Any]]) -> str:
    """The first of pydantic's errors, as a sentence."""
    places = (".".join(map(str, fault["loc"])) or "body" for fault in faults[:10])
    return (
        "; ".join(f"{at:.1000}: {f['msg']:.1000}" for at, f in zip(places, faults, strict=False))
        + "."
    )


def install(app: FastAPI) -> None:
    @app.exception_handler(ShardserveError)
    async def ours(request: Request, error: ShardserveError) -> JSONResponse:
        return respond(error)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        faults = [{**fault, "loc": fault["loc"][1:] or fault["loc"]} for fault in error.errors()]
        return respond(RequestError(describe(faults)))

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> JSONResponse:
        # Python renamed 413 in 3.13.
        code = (
            "request_too_large" if error.status_code == 413 else HTTPStatus(error.status_code).name
        )
        problem = ShardserveError(f"{error.detail}.", code.lower())
        problem.status = error.status_code
        return respond(problem, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def abandoned(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=499)  # For the log, as in nginx. Nobody is there to read it.

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> JSONResponse:
        return respond(ShardserveError("The server failed; its log says why."))
