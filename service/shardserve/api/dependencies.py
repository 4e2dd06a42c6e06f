"""What routes are handed."""

from typing import Annotated

from fastapi import Depends, Query, Request

from shardserve.catalog.catalog import Catalog
from shardserve.catalog.snapshot import Snapshot


async def _catalog(request: Request) -> Catalog:
    catalog: Catalog = request.app.state.catalog
    return catalog


TheCatalog = Annotated[Catalog, Depends(_catalog)]


async def _snapshot(
    catalog: TheCatalog,
    name: str,
    fingerprint: Annotated[str | None, Query(description="Refuse any other snapshot.")] = None,
) -> Snapshot:
    return catalog.snapshot(name, fingerprint)


TheSnapshot = Annotated[Snapshot, Depends(_snapshot)]
