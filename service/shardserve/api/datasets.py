"""Routes that describe datasets."""

from fastapi import APIRouter

from .dependencies import TheCatalog, TheSnapshot
from .models import DatasetInfo, DatasetList, SchemaInfo, ShardList

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])


@router.get("")
def list_datasets(catalog: TheCatalog) -> DatasetList:
    return DatasetList.of(catalog)


@router.get("/{name}")
def get_dataset(catalog: TheCatalog, name: str) -> DatasetInfo:
    return DatasetInfo.of(catalog.entry(name))


@router.get("/{name}/schema")
def get_schema(snapshot: TheSnapshot) -> SchemaInfo:
    return SchemaInfo.of(snapshot)


@router.get("/{name}/shards")
def list_shards(snapshot: TheSnapshot) -> ShardList:
    return ShardList.of(snapshot)
