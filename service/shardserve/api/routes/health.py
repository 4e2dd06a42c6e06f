"""Routes for probes."""

from fastapi import APIRouter

from shardserve import __version__, native
from shardserve_client.errors import UnavailableError

from .dependencies import TheCatalog

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def health() -> dict[str, str]:
    parser = "native" if native.enabled else "protobuf"
    return {"status": "ok", "version": __version__, "parser": parser}


@router.get("/readyz")
async def readiness(catalog: TheCatalog) -> dict[str, str]:
    """Answers 200 once every dataset has been indexed, or has failed to be."""
    if not catalog.is_indexed:
        raise UnavailableError("Some datasets are still being indexed.", "indexing")
    return {"status": "ready"}
