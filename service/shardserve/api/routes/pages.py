"""The inspector and the API's own page: static files of the package."""

from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException

router = APIRouter(include_in_schema=False)

_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}


@cache
def _files() -> dict[str, bytes]:
    folder = files("shardserve") / "web"
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@router.get("/static/{name}")
async def static_file(name: str) -> Response:
    media_type = _MEDIA_TYPES.get(name.rpartition(".")[2])
    if not media_type or name not in _files():
        raise HTTPException(404)
    return Response(_files()[name], media_type=media_type, headers={"Cache-Control": "no-cache"})


@router.get("/")
async def inspector() -> Response:
    return await static_file("index.html")


@router.get("/docs")
async def reference() -> Response:
    return await static_file("docs.html")
