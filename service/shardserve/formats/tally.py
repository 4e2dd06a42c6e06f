"""Counts and ranges of what records hold, from which a schema is inferred."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shardserve_client.core.schema import RecordKind

from . import example
from .example import VALUE_TYPES, MalformedError, Values

MAX_KEYS = 20_000

Range = tuple[int, int]
NO_RANGE: Range = (2**64 - 1, 0)


def widen(first: Range, second: Range) -> Range:
    return min(first[0], second[0]), max(first[1], second[1])


@dataclass
class FeatureTally:
    """The counts and ranges of one feature."""

    key: bytes
    is_list: bool
    present: int = 0
    malformed: int = 0
    empty: list[int] = field(default_factory=lambda: [0, 0, 0])
    """Features without values, for each of VALUE_TYPES."""
    filled: list[int] = field(default_factory=lambda: [0, 0, 0])
    length: Range = NO_RANGE
    steps: Range = NO_RANGE
    size: Range = NO_RANGE

    def add(self, parts: Sequence[bytes]) -> None:
        try:
            steps = example.read_steps(parts) if self.is_list else [example.read_feature(parts)]
        except MalformedError:
            self.malformed += 1
            return
        if self.is_list:
            self.steps = widen(self.steps, (len(steps), len(steps)))
        elif steps[0].type is None:
            return
        self.present += 1
        for values in steps:
            self._add_values(values)

    def _add_values(self, values: Values) -> None:
        count = len(values.items)
        self.length = widen(self.length, (count, count))
        if values.type is not None:
            (self.filled if count else self.empty)[VALUE_TYPES.index(values.type)] += 1
        if values.type == "bytes" and count:
            self.size = widen(self.size, (min(map(len, values.items)), max(map(len, values.items))))

    def merge(self, other: "FeatureTally") -> None:
        self.present += other.present
        self.malformed += other.malformed
        self.empty = [a + b for a, b in zip(self.empty, other.empty, strict=True)]
        self.filled = [a + b for a, b in zip(self.filled, other.filled, strict=True)]
        self.length = widen(self.length, other.length)
        self.steps = widen(self.steps, other.steps)
        self.size = widen(self.size, other.size)


@dataclass
class Tally:
    """The tally of any number of records. Empty ones count as none of the first three."""

    examples: int = 0
    """Records with a key and its value."""
    unfamiliar: int = 0
    """Records that parse, but only into unknown fields or bare keys, as other protos do."""
    malformed: int = 0
    with_lists: int = 0
    keys_overflowed: bool = False
    features: dict[tuple[bytes, bool], FeatureTally] = field(default_factory=dict)

    @property
    def kind(self) -> RecordKind | None:
        """What most records are; None if all are empty."""
        features = self.features.values()
        garbage = any(f.malformed for f in features) and not any(f.present for f in features)
        if self.examples < self.unfamiliar + self.malformed or garbage:
            return "bytes"
        if not self.examples:
            return None
        return "sequence_example" if self.with_lists else "example"

    def add(self, record: bytes) -> None:
        """Raises MalformedError, and counts nothing, if the record does not parse."""
        outline = example.outline(record)
        self.with_lists += outline.has_lists
        if not any(entry.parts for entry in outline.entries):
            self.unfamiliar += bool(outline.entries) or outline.has_unknown
            return
        self.examples += 1
        latest: dict[tuple[bytes, bool], Sequence[bytes]] = {}
        for entry in reversed(outline.entries):  # As in C, so that the same keys overflow.
            latest.setdefault((entry.key, entry.is_list), entry.parts)
        for name, parts in latest.items():
            if feature := self._feature(name):
                feature.add(parts)

    def merge(self, other: "Tally") -> None:
        self.examples += other.examples
        self.unfamiliar += other.unfamiliar
        self.malformed += other.malformed
        self.with_lists += other.with_lists
        self.keys_overflowed |= other.keys_overflowed
        for name, theirs in other.features.items():
            if feature := self._feature(name):
                feature.merge(theirs)

    def _feature(self, name: tuple[bytes, bool]) -> FeatureTally | None:
        if name not in self.features:
            if len(self.features) >= MAX_KEYS:
                self.keys_overflowed = True
                return None
            self.features[name] = FeatureTally(*name)
        return self.features[name]

    def to_json(self) -> dict[str, Any]:
        features = [{**vars(f), "key": f.key.hex()} for f in self.features.values()]
        return {**vars(self), "features": features}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Tally":
        features = (
            FeatureTally(**{**f, "key": bytes.fromhex(f["key"])}) for f in document["features"]
        )
        return cls(**{**document, "features": {(f.key, f.is_list): f for f in features}})
