"""Routes that show single records."""

from typing import Annotated, Any, Self

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from shardserve.catalog.snapshot import Snapshot
from shardserve.formats import example
from shardserve_client.lossless import to_json
from shardserve_client.schema import RECORD, ValueType

from .dependencies import TheSnapshot

router = APIRouter(prefix="/v1/datasets/{name}/records", tags=["records"])

_PAGE_BYTES = 32 << 20


class RecordPlace(BaseModel):
    index: int = Field(description="Its number in the dataset.")
    shard: str
    record: int = Field(description="Its number in the shard.")
    offset: int = Field(description="In a compressed shard, this counts inflated bytes.")
    size: int

    @classmethod
    def of(cls, snapshot: Snapshot, index: int) -> Self:
        place = snapshot.reader.place(index)
        label = place.shard.file.label
        return cls(
            index=index, shard=label, record=place.record, offset=place.offset, size=place.length
        )


class RecordInfo(RecordPlace):
    features: dict[str, list[Any]] = Field(
        {}, description="Values by name; for a feature list, a list of them for each step."
    )
    types: dict[str, ValueType | None] = {}
    malformed: list[str] = Field([], description="Features that cannot be parsed.")


class RecordPage(BaseModel):
    total: int
    records: list[RecordInfo] = Field(description="Fewer than asked for, if they are large.")


class PageQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    offset: int = Field(0, ge=0)
    limit: int = Field(20, ge=0, le=1000)
    fingerprint: str | None = None


def _show(snapshot: Snapshot, index: int) -> RecordInfo:
    info, record = RecordInfo.of(snapshot, index), snapshot.reader.record(index)
    if snapshot.schema.kind == "bytes":
        info.features, info.types = {RECORD: to_json([record])}, {RECORD: "bytes"}
        return info
    stored = {(entry.key, entry.is_list): entry.parts for entry in example.outline(record).entries}
    for name, key in snapshot.keys.items():
        if key not in stored:
            continue
        try:
            steps = (
                example.read_steps(stored[key]) if key[1] else [example.read_feature(stored[key])]
            )
        except example.MalformedError:
            info.malformed.append(name)
            continue
        values = [to_json(list(step.items)) for step in steps]
        info.features[name] = values if key[1] else values[0]
        info.types[name] = next((step.type for step in steps if step.type), None)
    return info


@router.get("")
def list_records(snapshot: TheSnapshot, query: Annotated[PageQuery, Query()]) -> RecordPage:
    records, size = [], 0
    for index in range(query.offset, min(query.offset + query.limit, snapshot.records)):
        records.append(_show(snapshot, index))
        if (size := size + records[-1].size) > _PAGE_BYTES:
            break
    return RecordPage(total=snapshot.records, records=records)


@router.get("/{index}")
def get_record(snapshot: TheSnapshot, index: int) -> RecordInfo:
    return _show(snapshot, index)


@router.get("/{index}/place")
def get_record_place(snapshot: TheSnapshot, index: int) -> RecordPlace:
    return RecordPlace.of(snapshot, index)


@router.get("/{index}/raw", response_class=Response)
def get_raw_record(snapshot: TheSnapshot, index: int) -> Response:
    return Response(
        snapshot.reader.record(index),
        media_type="application/octet-stream",
        headers={"X-Content-Type-Options": "nosniff"},
    )
