"""What routes are handed."""

from typing import Annotated

from fastapi import Depends, Query, Request

from shardserve.catalog.snapshot import Snapshot

from ..scoping import VisibleCatalog


async def _catalog(request: Request) -> VisibleCatalog:
    catalog: VisibleCatalog = request.state.catalog
    return catalog


TheCatalog = Annotated[VisibleCatalog, Depends(_catalog)]


async def _snapshot(
    catalog: TheCatalog,
    name: str,
    fingerprint: Annotated[str | None, Query(description="Refuse any other snapshot.")] = None,
) -> Snapshot:
    return await catalog.pinned(name, fingerprint)


TheSnapshot = Annotated[Snapshot, Depends(_snapshot)]
