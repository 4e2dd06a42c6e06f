"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from shardserve import __version__, decode
from shardserve.catalog.catalog import Catalog
from shardserve.catalog.following import Follower
from shardserve.catalog.reloading import kept_up
from shardserve.execution.executor import executor
from shardserve.inspect.statistics.store import StatisticsStore

from . import auth, errors, metrics, redaction
from .checksums import SealedAnswers
from .headers import SafetyHeaders
from .logs import RequestLog
from .routes import batches, datasets, health, pages, preview, records, statistics, values
from .scoping import Scoping
from .stream import OpenStreams


def create_app(catalog: Catalog | Follower) -> FastAPI:
    """The app of a catalog, which it starts and closes."""
    redaction.hide(catalog.cache.folder)
    executor.configure(catalog.settings)
    decode.preload()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with kept_up(catalog) if isinstance(catalog, Catalog) else catalog.following():
            yield

    app = FastAPI(
        title="Shardserve",
        summary="TFRecord shards as shuffled, decoded batches.",
        version=__version__,
        lifespan=lifespan,
        redirect_slashes=False,  # A redirect would not know of a proxy's prefix.
        docs_url=None,
        redoc_url=None,
        responses=errors.RESPONSES,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.streams = OpenStreams(catalog.settings)
    # The last added is the outermost. This first is for bodies that declare no length.
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=auth.MAX_REQUEST_BYTES)
    app.add_middleware(Scoping, catalog, StatisticsStore(catalog))
    app.add_middleware(SealedAnswers)
    app.add_middleware(auth.Guard, catalog.settings)
    app.add_middleware(SafetyHeaders)
    app.add_middleware(RequestLog)
    errors.install(app)
    data = (datasets, statistics, records, values, batches, preview)
    for routes in (health, metrics, auth, *data, pages):
        app.include_router(routes.router)
    return app
