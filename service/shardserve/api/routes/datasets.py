"""Routes that describe datasets."""

from fastapi import APIRouter

from ..redaction import redacted_once
from .dependencies import TheCatalog, TheSnapshot
from .models import DatasetInfo, DatasetList, SchemaInfo, ShardList

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])


@router.get("")
def list_datasets(catalog: TheCatalog) -> DatasetList:
    listed = DatasetList.of(catalog)
    listed.datasets = list(map(_redacted, listed.datasets))
    return listed


@router.get("/{name}")
def get_dataset(catalog: TheCatalog, name: str) -> DatasetInfo:
    return _redacted(DatasetInfo.of(catalog.entry(name)))


@router.get("/{name}/schema")
def get_schema(snapshot: TheSnapshot) -> SchemaInfo:
    return SchemaInfo.of(snapshot)


@router.get("/{name}/shards")
def list_shards(snapshot: TheSnapshot) -> ShardList:
    return ShardList.of(snapshot)


def _redacted(info: DatasetInfo) -> DatasetInfo:
    info.error = info.error and redacted_once(info.error)
    info.warnings = list(map(redacted_once, info.warnings))
    return info
