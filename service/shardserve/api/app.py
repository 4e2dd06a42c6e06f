"""The FastAPI application: its routes, its middleware and its security headers."""

import ctypes
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardserve import __version__, decode
from shardserve.catalog.catalog import Catalog
from shardserve.catalog.following import Follower
from shardserve.catalog.reloading import maintained
from shardserve.execution.executor import executor
from shardserve.inspect.statistics.store import StatisticsStore
from shardserve.pipeline.transforms.pool import load_transforms

from . import auth, errors, metrics, redaction
from .checksums import ResponseChecksums
from .logs import RequestLog
from .routes import (
    batches,
    datasets,
    downloads,
    health,
    pages,
    preview,
    records,
    statistics,
    transforms,
)
from .scoping import Scoping
from .stream import OpenStreams

_DESCRIPTION = """
If the server wants a token, send `Authorization: Bearer TOKEN`. This page asks for one when a
request needs it.

Routes respond with JSON, but for those that give stored bytes and those that stream batches. There,
the `Accept` header chooses the format: frames for the Python client, JSON Lines or Arrow.

A request that starts a long scan can send `Prefer: wait=10`. After so many seconds it gets a 503
with the code `computing`, while the scan goes on: ask again.
"""
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "media-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
]


def create_app(catalog: Catalog | Follower) -> FastAPI:
    """The app of a catalog, which it starts and closes."""
    redaction.hide(catalog.cache.folder)
    executor.configure(catalog.settings)
    decode.load_decoders()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with maintained(catalog) if isinstance(catalog, Catalog) else catalog.following():
            yield

    app = FastAPI(
        title="Shardserve",
        summary="TFRecord shards as shuffled, decoded batches.",
        description=_DESCRIPTION,
        version=__version__,
        lifespan=lifespan,
        redirect_slashes=False,  # A redirect would not know of a proxy's prefix.
        docs_url=None,
        redoc_url=None,
        responses=errors.RESPONSES,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.transforms = load_transforms(catalog.settings.transforms)
    app.state.streams = OpenStreams(catalog.settings)
    app.state.was_ready = ctypes.c_bool()  # Workers share one.
    # The last added is the outermost. This first is for bodies that declare no length.
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=auth.MAX_REQUEST_BYTES)
    app.add_middleware(Scoping, catalog, StatisticsStore(catalog))
    app.add_middleware(ResponseChecksums)
    app.add_middleware(auth.Guard, catalog.settings)
    app.add_middleware(SecurityHeaders)
    app.add_middleware(RequestLog)
    errors.install(app)
    data = (datasets, statistics, records, downloads, batches, preview, transforms)
    for routes in (health, metrics, auth, *data, pages):
        app.include_router(routes.router)
    return app


class SecurityHeaders:
    """The middleware whose headers let a browser run nothing but the inspector's own files."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        await self._app(scope, receive, send_with_headers)
