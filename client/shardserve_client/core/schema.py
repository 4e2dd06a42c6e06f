"""Schemas: what a dataset's records hold, as seen in every one of them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from ..errors import RequestError, unknown_name
from .display import Table, counted, span

ValueType = Literal["bytes", "float32", "int64"]
RecordKind = Literal["example", "sequence_example", "bytes"]

RECORD = "record"
"""The one feature of records that are not Examples."""
HEADINGS = ("feature", "type", "length", "steps", "bytes", "present")

_KINDS = {"example": "Example", "sequence_example": "SequenceExample", "bytes": "not Examples"}


@dataclass(frozen=True, kw_only=True)
class Feature:
    """One stored feature. All but `present` also covers the dataset's sibling splits."""

    name: str
    type: ValueType | None
    """None if no record gives it a kind."""
    feature_list: bool = False
    present: int
    """How many records have it, even as an empty list."""
    optional: bool
    """Whether any record lacks it."""
    min_length: int
    """Values in a record that has it; for a feature list, in a step."""
    max_length: int
    min_steps: int | None = None
    max_steps: int | None = None
    min_bytes: int | None = None
    """The size of one bytes value."""
    max_bytes: int | None = None
    class_names: list[str] | None = None
    """What its numbers stand for, if a sidecar says."""
    stored_dtype: str | None = None
    """The type of the numbers that its bytes hold, if a sidecar says."""
    partition: str | None = None
    """For a key of `key=value` folders, which no record stores: a digest of its values."""

    @property
    def length(self) -> int | None:
        """The number of values, if every record (or step) has the same and it is not zero."""
        regular = self.min_length == self.max_length and (self.feature_list or not self.optional)
        return self.max_length if regular and self.max_length else None


class Schema(Mapping[str, Feature]):
    """Features by name. `truncated` means that the records have more keys than a schema holds."""

    def __init__(
        self, kind: RecordKind, features: Iterable[Feature], truncated: bool = False
    ) -> None:
        self._conflicts: dict[str, str] = {}
        """In a mix, why its sources disagree on each feature that therefore cannot be read."""
        self.kind = kind
        self.truncated = truncated
        self._features = {feature.name: feature for feature in features}

    def __getitem__(self, name: str) -> Feature:
        return self._features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __repr__(self) -> str:
        return schema_table(self).text()

    def _repr_html_(self) -> str:
        return schema_table(self).html()


def schema_table(schema: Schema, opening: str = "Schema:") -> Table:
    title = f"{opening} {counted(len(schema), 'feature')} ({_KINDS[schema.kind]})"
    return Table(title, HEADINGS, map(feature_cells, schema.values()), len(schema))


def feature_cells(feature: Feature) -> tuple[str, str, str, str, str, int]:
    """A cell for each of HEADINGS."""
    return (
        feature.name,
        (feature.type or "none") + (" key" if feature.partition else ""),
        span(feature.min_length, feature.max_length),
        span(feature.min_steps, feature.max_steps),
        span(feature.min_bytes, feature.max_bytes),
        feature.present,
    )


def stored_names(schema: Schema) -> list[str]:
    """All features but the partition keys, which are read only when they are named."""
    return [name for name, feature in schema.items() if not feature.partition]


def find_feature(schema: Schema, name: str) -> Feature:
    if name not in schema:
        raise RequestError(unknown_name("feature", name, schema), "unknown_feature")
    if name in schema._conflicts:
        raise disagreement(schema._conflicts[name])
    return schema[name]


def disagreement(fault: str, advice: str = "rename() can change a name") -> RequestError:
    return RequestError(
        f"The features of the sources disagree: {fault}. Leave it out of features; or {advice}.",
        "features_disagree",
    )


def schema_from_json(document: Mapping[str, Any]) -> Schema:
    known = [field.name for field in fields(Feature)]  # A newer server may send more.
    listed = {**document["features"], **document.get("partition_keys", {})}
    features = (
        Feature(**{name: feature[name] for name in known if name in feature})
        for feature in listed.values()
    )
    return Schema(document["kind"], features, document["truncated"])
