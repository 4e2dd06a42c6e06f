"""Routes for probes."""

from fastapi import APIRouter, Request

from shardserve import __version__, native
from shardserve_client.errors import UnavailableError

from .dependencies import TheCatalog

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def health() -> dict[str, str]:
    parser = "native" if native.enabled else "protobuf"
    return {"status": "ok", "version": __version__, "parser": parser}


@router.get("/readyz")
async def readiness(request: Request, catalog: TheCatalog, strict: bool = False) -> dict[str, str]:
    """Responds with 200 once every dataset has been indexed, or has failed to be.

    With `strict`, only once every one is ready; and from then on, while any is.
    """
    if not catalog.is_indexed:
        raise UnavailableError("Some datasets are still being indexed.", "indexing")
    if strict:
        # A bad dataset that a reload finds is on every replica, and must not take them all out.
        was_ready, (ready, total) = request.app.state.was_ready, catalog.count_ready()
        if not ready or (ready < total and not was_ready.value):
            raise UnavailableError(
                f"{ready:,} of {total:,} datasets are ready; the log and /v1/datasets say why."
            )
        was_ready.value = True
    return {"status": "ready"}
