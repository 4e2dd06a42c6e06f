"""Routes that give stored bytes: a record, one value, or a thumbnail of one."""

import hashlib
import re
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException

from shardserve import __version__
from shardserve.catalog.snapshot import Snapshot
from shardserve.inspect import media
from shardserve.inspect.stored import bytes_value
from shardserve_client.errors import DataError

from .. import tasks
from .dependencies import TheSnapshot

router = APIRouter(prefix="/v1/datasets/{name}/records/{index}", tags=["records"])

JOIN_BYTES = "Take an image that is stored as a value for each byte as one bytes value."

_BYTES = "application/octet-stream"
_RANGE = re.compile(r"bytes=(\d{0,18})-(\d{0,18})")


def _responses(*media_types: str) -> dict[int | str, dict[str, Any]]:
    return {
        200: {"content": {media_type: {} for media_type in media_types}},
        206: {"description": "The part that `Range` asked for."},
        304: {"description": "The ETag still holds."},
    }


class ValueQuery(BaseModel):
    """The place of one bytes value in a record."""

    model_config = ConfigDict(extra="forbid")

    feature: str = Field(examples=["image/encoded"])
    step: int = Field(0, ge=0, description="Of a feature list.")
    item: int = Field(0, ge=0, description="Of a feature, or a step, with several values.")
    join_bytes: bool = Field(False, description=JOIN_BYTES)
    fingerprint: str | None = Field(None, description="Refuse any other snapshot.")


class ThumbnailQuery(ValueQuery):
    """An image value, and the size to show it at."""

    size: int = Field(256, ge=8, le=2048, description="The most pixels on a side.")


@router.get("/raw", response_class=Response, responses=_responses(_BYTES))
async def get_raw_record(request: Request, snapshot: TheSnapshot, index: int) -> Response:
    """The serialized record."""
    return await _respond(request, snapshot, lambda: (snapshot.reader.record(index), _BYTES))


@router.get(
    "/value", response_class=Response, responses=_responses(_BYTES, "image/*", "audio/*", "video/*")
)
async def get_value(
    request: Request, snapshot: TheSnapshot, index: int, query: Annotated[ValueQuery, Query()]
) -> Response:
    """One bytes value, whole. Its content decides its media type."""

    def read() -> tuple[bytes, str]:
        value = bytes_value(
            snapshot, index, query.feature, query.step, query.item, query.join_bytes
        )
        return value, media.media_type(value) or _BYTES

    return await _respond(request, snapshot, read)


@router.get("/thumbnail", response_class=Response, responses=_responses("image/png", "image/jpeg"))
async def get_thumbnail(
    request: Request, snapshot: TheSnapshot, index: int, query: Annotated[ThumbnailQuery, Query()]
) -> Response:
    """An image, shrunk to fit a square."""

    def read() -> tuple[bytes, str]:
        value = bytes_value(
            snapshot, index, query.feature, query.step, query.item, query.join_bytes
        )
        try:
            return media.thumbnail(value, query.size)
        except DataError as error:
            place = snapshot.reader.place(index)
            raise DataError(f"{place}: {query.feature!r}: {error}.", error.code) from None

    return await _respond(request, snapshot, read)


async def _respond(
    request: Request, snapshot: Snapshot, read: Callable[[], tuple[bytes, str]]
) -> Response:
    """A snapshot never changes, so its fingerprint and the URL stand for the content."""
    asked = (
        __version__,
        snapshot.fingerprint,
        request.scope["path"],
        request.scope["query_string"],
    )
    etag = f'"{hashlib.sha256(ascii(asked).encode()).hexdigest()[:32]}"'
    is_pinned = "fingerprint" in request.query_params
    headers = {
        "ETag": etag,
        "Cache-Control": "private, max-age=86400" if is_pinned else "no-cache",
        "Accept-Ranges": "bytes",
    }
    if etag in request.headers.get("If-None-Match", ""):
        return Response(status_code=304, headers=headers)
    content, media_type = await tasks.run(request, read)
    wanted = _RANGE.fullmatch(request.headers.get("Range", ""))
    if not wanted or not any(wanted.groups()) or request.headers.get("If-Range", etag) != etag:
        return Response(content, 200, headers, media_type)
    (first, last), size = wanted.groups(), len(content)
    start = int(first) if first else max(size - int(last), 0)
    end = min(int(last) + 1, size) if first and last else size
    if start >= end:
        raise HTTPException(416, f"There are {size:,} bytes", {"Content-Range": f"bytes */{size}"})
    headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
    return Response(content[start:end], 206, headers, media_type)
