"""Routes that show records."""

from functools import partial
from typing import Annotated
from urllib.parse import quote, urlencode

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, ConfigDict, Field

from shardserve.catalog.snapshot import Snapshot
from shardserve.execution.executor import executor
from shardserve.inspect.records import (
    Presentation,
    RecordInfo,
    RecordPlace,
    choose_features,
    show_record,
)
from shardserve.inspect.search import Search, choose_records
from shardserve_client.core.arguments import MAX_INT64

from .. import tasks
from .dependencies import TheSnapshot
from .downloads import JOIN_BYTES

router = APIRouter(prefix="/v1/datasets/{name}/records", tags=["records"])

_PAGE_BYTES = 32 << 20
_WAIT_SECONDS = 25
"""Less than proxies allow. A longer scan responds with 503, and goes on."""


class RecordPage(BaseModel):
    """A page of records."""

    total: int = Field(description="The records that match, in the whole dataset.")
    records: list[RecordInfo] = Field(description="Fewer than asked for, if they are large.")


class RecordQuery(BaseModel):
    """What to show of a record."""

    model_config = ConfigDict(extra="forbid")

    features: list[str] | None = Field(None, description="Names, repeated or joined by commas.")
    max_values: int = Field(
        Presentation.max_values, ge=1, le=MAX_INT64, description="Shown of each feature."
    )
    max_bytes: int = Field(
        Presentation.max_bytes, ge=0, le=MAX_INT64, description="Shown of each bytes value."
    )
    whole: bool = Field(False, description="Cut nothing, and give media as base64, not as links.")
    join_bytes: bool = Field(False, description=JOIN_BYTES)
    fingerprint: str | None = Field(None, description="Refuse any other snapshot.")

    def presentation(self, snapshot: Snapshot, request: Request) -> Presentation:
        root = request.scope.get("root_path", "")
        records = f"{root}/v1/datasets/{quote(snapshot.name, safe='')}/records"

        def link(route: str, index: int, feature: str, step: int, item: int) -> str:
            place = {"step": step, "item": item}
            query = {"feature": feature, **{name: at for name, at in place.items() if at}}
            query |= {"join_bytes": "true"} if self.join_bytes else {}
            return (
                f"{records}/{index}/{route}?{urlencode(query)}&fingerprint={snapshot.fingerprint}"
            )

        features = choose_features(self.features, snapshot.schema)
        return Presentation(
            features, self.max_values, self.max_bytes, self.whole, link, self.join_bytes
        )


class PageQuery(RecordQuery):
    """Which records to show, and what of each."""

    offset: int = Field(0, ge=0, le=MAX_INT64)
    limit: int = Field(20, ge=0, le=1000)
    where: str | None = Field(None, description="A filter.", examples=["label == 1"])
    search: str | None = Field(
        None, max_length=1000, description="Text to find in any bytes feature, in any case."
    )
    shuffle: bool = Field(False, description="Make the first page a random sample.")
    seed: int = Field(0, ge=-(2**63), lt=2**64)


@router.get("")
async def list_records(
    request: Request, snapshot: TheSnapshot, query: Annotated[PageQuery, Query()]
) -> RecordPage:
    """A page of the records that match, in stored order or shuffled."""
    work = partial(_page, snapshot, query, query.presentation(snapshot, request))
    return await tasks.run(request, work, _WAIT_SECONDS)


@router.get("/{index}")
async def get_record(
    request: Request, snapshot: TheSnapshot, index: int, query: Annotated[RecordQuery, Query()]
) -> RecordInfo:
    how = query.presentation(snapshot, request)
    return await tasks.run(request, partial(show_record, snapshot, index, how))


@router.get("/{index}/place")
async def get_record_place(request: Request, snapshot: TheSnapshot, index: int) -> RecordPlace:
    """Where a record is stored."""
    return await tasks.run(request, partial(RecordPlace.of, snapshot, index))


def _page(snapshot: Snapshot, query: PageQuery, how: Presentation) -> RecordPage:
    search = Search(query.where, query.search, query.seed if query.shuffle else None)
    page = range(query.offset, query.offset + query.limit)
    total, indices = choose_records(snapshot, search, page)
    records, size = [], 0
    for index in indices:
        executor.checkpoint()
        records.append(show_record(snapshot, index, how))
        size += records[-1].size if how.whole else len(records[-1].model_dump_json())
        if size > _PAGE_BYTES:
            break
    return RecordPage(total=total, records=records)
