"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from shardserve import __version__
from shardserve.catalog.catalog import Catalog
from shardserve.pipeline import decode
from shardserve.pipeline.statistics.store import StatisticsStore

from . import batches, datasets, health, pages, preview, problems, records, statistics, values
from .headers import SafetyHeaders
from .streaming import Workshop


def create_app(catalog: Catalog) -> FastAPI:
    """The app starts the catalog's indexing, and stops it."""
    decode.configure(catalog.settings)
    workshop, store = Workshop(catalog.settings), StatisticsStore(catalog)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with catalog:
            yield
        store.close()
        workshop.pool.shutdown(cancel_futures=True)

    app = FastAPI(
        title="Shardserve",
        summary="TFRecord shards as shuffled, decoded batches.",
        version=__version__,
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        responses=problems.RESPONSES,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.catalog, app.state.workshop, app.state.statistics = catalog, workshop, store
    app.add_middleware(SafetyHeaders)
    problems.install(app)
    for routes in (health, datasets, statistics, records, values, batches, preview, pages):
        app.include_router(routes.router)
    return app
