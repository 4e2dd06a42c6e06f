"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from shardserve import __version__
from shardserve.catalog.catalog import Catalog

from . import batches, datasets, health, problems, records
from .streaming import Workshop


def create_app(catalog: Catalog) -> FastAPI:
    """The app starts the catalog's indexing, and stops it."""
    workshop = Workshop(catalog.settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with catalog:
            yield
        workshop.pool.shutdown(cancel_futures=True)

    app = FastAPI(
        title="Shardserve",
        summary="TFRecord shards as shuffled, decoded batches.",
        version=__version__,
        lifespan=lifespan,
        redoc_url=None,
        responses={"4XX": {"model": problems.Problem}, "5XX": {"model": problems.Problem}},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.catalog, app.state.workshop = catalog, workshop
    problems.install(app)
    for routes in (health, datasets, records, batches):
        app.include_router(routes.router)
    return app
