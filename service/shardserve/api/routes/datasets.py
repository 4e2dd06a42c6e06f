"""The routes that describe datasets, and their responses."""

from itertools import islice
from typing import Annotated, Any, Self

from fastapi import APIRouter, Depends, Query
from pydantic import BaseModel, ConfigDict, Field

from shardserve.catalog.catalog import Entry, Status
from shardserve.catalog.files import Skipped
from shardserve.catalog.snapshot import Snapshot
from shardserve.formats.compression import Compression
from shardserve_client.core.schema import Feature, RecordKind
from shardserve_client.specs import choose_specs, spec_to_json

from ..redaction import redacted_once
from ..scoping import VisibleCatalog
from .dependencies import TheCatalog, TheSnapshot

_LISTED_DAMAGE = 100
_LISTED_SKIPPED = 1000

_DATASET_EXAMPLE: dict[str, Any] = {
    "name": "mnist.train",
    "status": "ready",
    "progress": 1.0,
    "shards": 4,
    "bytes": 20_160_000,
    "records": 60_000,
    "kind": "example",
    "fingerprint": "5e0c41d7a2b94f38816c07de93ab52f1",
}


class DamageInfo(BaseModel):
    """A corrupt place in a shard."""

    shard: str
    record: int = Field(description="Its number in the shard, from 0.")
    offset: int = Field(description="In a compressed shard, this counts inflated bytes.")
    size: int = Field(description="The bytes that cannot be served.")
    problem: str


class DatasetInfo(BaseModel):
    """A dataset and its status."""

    model_config = ConfigDict(json_schema_extra={"examples": [_DATASET_EXAMPLE]})

    name: str
    status: Status
    progress: float = Field(description="Of indexing, from 0 to 1.")
    shards: int
    bytes: int
    records: int | None = None
    kind: RecordKind | None = None
    fingerprint: str | None = None
    error: str | None = Field(None, description="Why batches are refused, if they are.")
    warnings: list[str] = []
    damage_count: int = 0
    damage: list[DamageInfo] = Field([], description="The first of it.")
    leaves: list[str] = Field([], description="For a tree of partitions, the datasets it joins.")

    @classmethod
    def of(cls, entry: Entry, listed_damage: int | None = _LISTED_DAMAGE) -> Self:
        outcome = entry.outcome
        info = cls(
            name=entry.name,
            status=entry.status if outcome else "indexing",
            progress=entry.progress,
            shards=len(entry.found.shards),
            bytes=entry.size,
            warnings=entry.found.warnings,
            leaves=[leaf.name for leaf in entry.found.leaves],
        )
        if not isinstance(outcome, Snapshot):
            info.error = str(outcome) if outcome else None
            return info
        info.records, info.kind = outcome.records, outcome.schema.kind
        info.fingerprint, info.warnings = outcome.fingerprint, list(outcome.warnings)
        info.error = str(refusal) if (refusal := outcome.refusal()) else None
        info.damage_count = outcome.damage_count
        info.damage = [
            DamageInfo(shard=shard.file.label, **vars(damage))
            for shard, damage in islice(outcome.damage(), listed_damage)
        ]
        return info


class DatasetList(BaseModel):
    """The datasets that a token may see."""

    datasets: list[DatasetInfo]
    skipped: list[Skipped] = Field(description="The first of the files that are not shards.")
    skipped_count: int

    @classmethod
    def of(cls, catalog: VisibleCatalog) -> Self:
        return cls(
            datasets=[DatasetInfo.of(entry) for entry in catalog.entries.values()],
            skipped=catalog.skipped[:_LISTED_SKIPPED],
            skipped_count=len(catalog.skipped),
        )


class SchemaInfo(BaseModel):
    """A dataset's features, and the specs that read them."""

    name: str
    fingerprint: str
    records: int
    kind: RecordKind
    features: dict[str, Feature]
    partition_keys: dict[str, Feature] = Field(
        {}, description="Features from `key=value` folders, which a batch has only if named."
    )
    label_names: dict[str, dict[int, str]] = Field(
        {}, description="By feature, the name that a `label_map.pbtxt` gives each class id."
    )
    truncated: bool = Field(description="Whether the records have more keys than are listed.")
    preset: dict[str, dict[str, Any]] = Field(description="Specs that outrank the schema's own.")
    specs: dict[str, dict[str, Any]] = Field(description="What a plan without features gets.")
    takes_pins: bool = Field(True, description="Whether plans may have `pins` and `bucket_unit`.")
    roster: str = Field(description="From this, any replica can pick out these shards later.")

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self:
        schema, preset = snapshot.schema, snapshot.preset
        specs = {} if schema.truncated and not preset else choose_specs(None, schema, preset)
        return cls(
            name=snapshot.name,
            fingerprint=snapshot.fingerprint,
            records=snapshot.records,
            kind=schema.kind,
            features={name: f for name, f in schema.items() if not f.partition},
            partition_keys={name: f for name, f in schema.items() if f.partition},
            label_names=snapshot.label_names,
            truncated=schema.truncated,
            preset={name: spec_to_json(spec) for name, spec in preset.items()},
            specs={name: spec_to_json(spec) for name, spec in specs.items()},
            roster=snapshot.roster,
        )


class ShardInfo(BaseModel):
    """A shard of a dataset."""

    name: str = Field(examples=["mnist-train.tfrecord-00000-of-00004"])
    records: int
    first_index: int = Field(description="The dataset's number for this shard's first record.")
    bytes: int
    compression: Compression
    damage_count: int


class ShardList(BaseModel):
    """A dataset's shards, in order."""

    shards: list[ShardInfo]

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self:
        shards, first = [], 0
        for shard in snapshot.shards:
            summary = shard.summary
            shards.append(
                ShardInfo(
                    name=shard.file.label,
                    records=summary.records,
                    first_index=first,
                    bytes=shard.file.size,
                    compression=summary.compression,
                    damage_count=summary.damage_count,
                )
            )
            first += summary.records
        return cls(shards=shards)


router = APIRouter(prefix="/v1/datasets", tags=["datasets"])


@router.get("")
def list_datasets(catalog: TheCatalog) -> DatasetList:
    listed = DatasetList.of(catalog)
    listed.datasets = list(map(_redacted, listed.datasets))
    return listed


@router.get("/{name}")
def get_dataset(catalog: TheCatalog, name: str) -> DatasetInfo:
    return _redacted(DatasetInfo.of(catalog.entry(name)))


async def _pinned(
    catalog: TheCatalog,
    name: str,
    fingerprint: Annotated[str | None, Query(description="Refuse any other snapshot.")] = None,
    roster: Annotated[str | None, Query(description="That snapshot's, to restore it.")] = None,
) -> Snapshot:
    return await catalog.pinned(name, fingerprint, roster)


@router.get("/{name}/schema")
def get_schema(snapshot: Annotated[Snapshot, Depends(_pinned)]) -> SchemaInfo:
    return SchemaInfo.of(snapshot)


@router.get("/{name}/shards")
def list_shards(snapshot: TheSnapshot) -> ShardList:
    return ShardList.of(snapshot)


def _redacted(info: DatasetInfo) -> DatasetInfo:
    info.error = info.error and redacted_once(info.error)
    info.warnings = list(map(redacted_once, info.warnings))
    return info
