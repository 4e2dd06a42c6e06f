"""The inspector and the API's own page: static files of the package."""

from fastapi import APIRouter, Request, Response
from starlette.staticfiles import StaticFiles

router = APIRouter(include_in_schema=False)

_files = StaticFiles(packages=[("shardserve", "web")], follow_symlink=True)  # Installers may link.


@router.get("/static/{name}")
async def static_file(name: str, request: Request) -> Response:
    response = await _files.get_response(name, request.scope)
    response.headers["Cache-Control"] = "no-cache"  # Revalidated, so that an upgrade shows at once.
    return response


@router.get("/")
async def inspector(request: Request) -> Response:
    return await static_file("index.html", request)


@router.get("/docs")
async def reference(request: Request) -> Response:
    return await static_file("docs.html", request)
