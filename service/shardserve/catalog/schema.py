"""From the tallies of shards to the schema of a dataset."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

from shardserve.formats.example import VALUE_TYPES
from shardserve.formats.tally import NO_RANGE, FeatureTally, Range, Tally, widen
from shardserve_client.core.schema import RECORD, Feature, RecordKind, Schema, ValueType
from shardserve_client.errors import DataError

from .files import ShardFile
from .indexer import Shard

StoredKey = tuple[bytes, bool]
"""A feature's key as stored, and whether it is among the feature lists."""

_COMPARED_SHARDS = 16
_KIND_NAMES = {
    "example": "Examples",
    "sequence_example": "SequenceExamples",
    "bytes": "records that are not Examples",
}


@dataclass
class Contents:
    """What the shards of one dataset hold, gathered as each is indexed."""

    shards: list[Shard] = field(default_factory=list)
    tallies: dict[RecordKind | None, Tally] = field(default_factory=dict)
    first_of_kind: dict[RecordKind | None, str] = field(default_factory=dict)
    first_with_keys: dict[frozenset[StoredKey], str] = field(default_factory=dict)

    def add(self, shard: Shard, tally: Tally) -> None:
        self.shards.append(shard)
        self.tallies.setdefault(tally.kind, Tally()).merge(tally)
        self.first_of_kind.setdefault(tally.kind, shard.file.label)
        if tally.features and len(self.first_with_keys) < _COMPARED_SHARDS:
            self.first_with_keys.setdefault(frozenset(tally.features), shard.file.label)

    @property
    def records(self) -> int:
        return sum(shard.summary.records for shard in self.shards)

    def total(self) -> Tally:
        """The tally of all records, of whatever kind."""
        total = Tally()
        for tally in self.tallies.values():
            total.merge(tally)
        return total

    def kind(self) -> RecordKind:
        kinds = sorted(kind for kind in self.tallies if kind)
        if kinds == ["example", "sequence_example"] and self._lists_are_only_absent():
            return "sequence_example"
        if len(kinds) > 1:
            one, other = (f"{self.first_of_kind[k]} holds {_KIND_NAMES[k]}" for k in kinds[:2])
            raise DataError(f"These shards cannot be one dataset: {one}, {other}.", "mixed_kinds")
        return kinds[0] if kinds else "bytes"

    def _lists_are_only_absent(self) -> bool:
        """A SequenceExample without feature lists looks just like an Example."""
        plain, sequences = self.tallies["example"], self.tallies["sequence_example"]
        usual = sequences.with_lists < sequences.examples or plain.examples < sequences.examples
        return usual and plain.features.keys() <= sequences.features.keys()


def join_contents(parts: Sequence[Contents], files: Sequence[ShardFile]) -> Contents:
    """What the parts hold together. `files` are all their shards, with their keys and in order."""
    joined, shards = Contents(), {s.file.path: s for part in parts for s in part.shards}
    for file in files:
        shard = shards[file.path]
        joined.shards.append(replace(shard, file=replace(shard.file, partition=file.partition)))
    for part in parts:
        for kind, tally in part.tallies.items():
            joined.tallies.setdefault(kind, Tally()).merge(tally)
            joined.first_of_kind.setdefault(kind, part.first_of_kind[kind])
        for keys, label in part.first_with_keys.items():
            if len(joined.first_with_keys) < _COMPARED_SHARDS:
                joined.first_with_keys.setdefault(keys, label)
    return joined


def infer_schema(
    own: Contents, family: Sequence[Contents]
) -> tuple[Schema, dict[str, StoredKey], list[str]]:
    """A dataset's schema, where each feature is stored, and warnings.

    Shapes are settled over the dataset's whole `family` of splits, itself included.
    """
    kind = own.kind()
    family = [member for member in family if (member.kind() == "bytes") == (kind == "bytes")]
    if kind == "bytes":
        return Schema(kind, [_whole_record(own, family)]), {}, []

    shared, alone = _merged(family), _merged([own])
    records = sum(member.records for member in family)
    features, keys, warnings = [], {}, []
    for key, tally in sorted(shared.features.items(), key=lambda item: item[0][::-1]):
        name = key[0].decode(errors="backslashreplace")
        while name in keys:
            name = f"feature_lists/{name}" if tally.is_list else f"{name}_"
        keys[name] = key
        mine = alone.features.get(key) or FeatureTally(*key)
        feature = _feature(name, tally, mine.present, records)
        # Splits may disagree on a type, and each must still be able to read its own values.
        features.append(replace(feature, type=_type_of(mine)) if any(mine.filled) else feature)
        warnings += _warnings(name, tally, mine)
    warnings += _unrelated(own)
    if shared.keys_overflowed:
        warnings.append(f"The schema holds only {len(keys):,} of the records' keys.")
    features.sort(key=lambda feature: feature.name)
    return Schema(kind, features, shared.keys_overflowed), keys, warnings


def _unrelated(contents: Contents) -> list[str]:
    """A warning if two shards, such as one of images and one of labels, share no feature."""
    for (keys, one), (others, other) in combinations(contents.first_with_keys.items(), 2):
        if keys.isdisjoint(others):
            return [f"{one} and {other} have no feature in common, but are one dataset."]
    return []


def _merged(datasets: Iterable[Contents]) -> Tally:
    merged = Tally()
    for dataset in datasets:
        for tally in dataset.tallies.values():
            merged.merge(tally)
    return merged


def _bounds(found: Range) -> tuple[int, int] | tuple[None, None]:
    return found if found[0] <= found[1] else (None, None)


def _type_of(tally: FeatureTally) -> ValueType | None:
    """The commonest type. An empty list's own type counts only where there are no others."""
    counts = tally.filled if any(tally.filled) else tally.empty
    return VALUE_TYPES[counts.index(max(counts))] if any(counts) else None


def _feature(name: str, tally: FeatureTally, present: int, records: int) -> Feature:
    length, steps, size = _bounds(tally.length), _bounds(tally.steps), _bounds(tally.size)
    return Feature(
        name=name,
        type=_type_of(tally),
        feature_list=tally.is_list,
        present=present,
        optional=tally.present < records,
        min_length=length[0] or 0,
        max_length=length[1] or 0,
        min_steps=steps[0],
        max_steps=steps[1],
        min_bytes=size[0],
        max_bytes=size[1],
    )


def _whole_record(own: Contents, family: Iterable[Contents]) -> Feature:
    sizes = NO_RANGE
    for member in family:
        for shard in member.shards:
            sizes = widen(sizes, shard.summary.record_sizes)
    tally = FeatureTally(b"", False, filled=[1, 0, 0], length=(1, 1), size=sizes)
    return _feature(RECORD, tally, own.records, 0)


def _warnings(name: str, shared: FeatureTally, mine: FeatureTally) -> list[str]:
    warnings = []
    types = [f"{type} in {n:,}" for type, n in zip(VALUE_TYPES, shared.filled, strict=True) if n]
    if len(types) > 1:
        warnings.append(f"The type of {name!r} varies: {', '.join(types)}.")
    if mine.malformed:
        warnings.append(f"{name!r} is not a valid Feature in {mine.malformed:,} of the records.")
    return warnings
