"""One feature's statistics. Chunks of records are summarized on any thread, then added in order."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardserve_client.core.columns import Array, stored_values
from shardserve_client.core.schema import Feature

from .. import media
from ..stored import StoredColumn
from .distributions import NumberSummary, StringSummary, shortened
from .profile import FeatureSample
from .report import FeatureStatistics, ImageStatistics
from .sketches import Counts

_SMALLEST_IMAGE = 24
_SAMPLE_POINTS = 256


@dataclass
class ChunkSummary:
    """A feature's counts in one chunk of records."""

    measures: dict[str, Counts] = field(default_factory=dict)
    """By the name of the distribution that each belongs to."""
    tallies: Counter[str] = field(default_factory=Counter)
    formats: Counter[str] = field(default_factory=Counter)
    strings: list[bytes] = field(default_factory=list)
    ends: tuple[Any, Any] | None = None
    """The first and last value, of a feature that has one to a record."""

    def measure(self, name: str, values: Array) -> None:
        self.measures[name] = Counts.of_sorted(np.sort(values))


def summarize(feature: Feature, stored: StoredColumn) -> ChunkSummary:
    result, column = ChunkSummary(), stored.column
    per_record = stored.counts if column.steps is None else column.steps
    result.tallies["blank"] = blank = len(per_record) - int(np.count_nonzero(per_record))
    result.tallies["mistyped"] = stored.mistyped
    if blank == len(per_record):  # As it mostly is, where there are thousands of keys.
        return result
    result.tallies["values"] = int(stored.counts.sum())
    in_records = stored.counts if column.steps is None else np.diff(stored.row_ends(), prepend=0)
    result.tallies["squares"] = int(np.square(in_records, dtype=np.int64).sum())
    # The records that are empty are put back at the end, once told from those that are missing.
    result.measure("lengths" if column.steps is None else "steps", per_record[per_record > 0])
    if column.steps is not None:
        result.measure("lengths", stored.counts)
    if column.sizes is None:
        values = column.values
        _summarize_numbers(result, values)
    else:
        values = stored_values(column, "bytes")
        _summarize_bytes(result, values.tolist(), column.sizes)
    if len(values) and feature.max_length == 1 and not feature.feature_list:
        result.ends = values[0], values[-1]
        result.tallies["changes"] = int(np.count_nonzero(values[1:] != values[:-1]))
    return result


def _summarize_numbers(result: ChunkSummary, values: Array) -> None:
    values = np.sort(values)
    if values.dtype.kind == "f":  # NaN sorts last.
        infinities = np.array([-np.inf, np.inf], values.dtype)
        start, nan = np.searchsorted(values, infinities, "right").tolist()
        end = int(np.searchsorted(values, infinities[1]))
        result.tallies.update(
            negative_infinity=start, positive_infinity=nan - end, nan=len(values) - nan
        )
        values = values[start:end]
    result.measures["numbers"] = Counts.of_sorted(values)


def _summarize_bytes(result: ChunkSummary, values: list[bytes], sizes: Array) -> None:
    result.measure("sizes", sizes)
    large = np.flatnonzero(sizes >= _SMALLEST_IMAGE).tolist()
    result.strings = shortened(values) if large else values
    shapes = []
    for value in map(values.__getitem__, large):
        family, _, format = (media.media_type(value) or "").partition("/")
        if family == "image":
            result.formats[format] += 1
            if shape := media.image_size(value):
                shapes.append(shape)
    for name, sides in zip(("images.width", "images.height"), np.array(shapes).T, strict=False):
        result.measure(name, sides)


class FeatureSummary:
    """A feature's counts in all chunks so far."""

    def __init__(self, feature: Feature, room: int) -> None:
        self.feature = feature
        self._measures: dict[str, NumberSummary] = defaultdict(lambda: NumberSummary(room))
        self._tallies: Counter[str] = Counter()
        self._formats: Counter[str] = Counter()
        self._strings = StringSummary(room // 2)
        self._last: Any = None

    @property
    def values(self) -> NumberSummary | StringSummary:
        return self._strings if self.feature.type == "bytes" else self._measures["numbers"]

    @property
    def changes(self) -> int | None:
        """How often a record's value is not the one before it, if each has one."""
        return None if self._last is None else self._tallies["changes"]

    def add(self, chunk: ChunkSummary) -> None:
        for name, counts in chunk.measures.items():
            self._measures[name].add(counts)
        self._tallies.update(chunk.tallies)
        self._formats.update(chunk.formats)
        self._strings.add(chunk.strings)
        if chunk.ends:
            self._tallies["changes"] += bool(self._last is not None and self._last != chunk.ends[0])
            self._last = chunk.ends[1]

    def finish(self, records: int) -> FeatureStatistics:
        tallies, measures = self._tallies, self._measures
        missing = records - self.feature.present
        if empty := tallies["blank"] - missing - tallies["mistyped"]:
            zeros = Counts(np.array([0]), np.array([empty]))
            measures["steps" if self.feature.feature_list else "lengths"].add(zeros)
        approximate = [f"{name}.quantiles" for name, m in measures.items() if not m.is_exact]
        return FeatureStatistics(
            type=self.feature.type,
            missing=missing,
            empty=empty,
            mistyped=tallies["mistyped"],
            values=tallies["values"],
            nan=tallies["nan"],
            positive_infinity=tallies["positive_infinity"],
            negative_infinity=tallies["negative_infinity"],
            numbers=measures["numbers"].distribution(),
            distinct=min(self.values.distinct(), tallies["values"]),
            top=self.values.top(),
            lengths=measures["lengths"].distribution(),
            steps=measures["steps"].distribution(),
            sizes=measures["sizes"].distribution(),
            images=self._images(),
            approximate=approximate + ([] if self.values.is_exact else ["distinct", "top"]),
        )

    def sample(self) -> FeatureSample:
        """The weight is Kish's effective sample size, with each record as one cluster."""
        measures = {name: found for name, found in self._measures.items() if found.count}
        points = {n: found.points(_SAMPLE_POINTS) for n, found in measures.items() if n != "sizes"}
        if "numbers" in measures and (sizes := measures["numbers"].magnitudes(_SAMPLE_POINTS)):
            points["magnitudes"] = sizes
        return FeatureSample(
            weight=self._tallies["values"] ** 2 / max(self._tallies["squares"], 1),
            points=points,
            strings=self._strings.commonest(_SAMPLE_POINTS),
            is_partition_key=bool(self.feature.partition),
        )

    def _images(self) -> ImageStatistics | None:
        if not self._formats:
            return None
        width, height = self._measures["images.width"], self._measures["images.height"]
        return ImageStatistics(
            formats=dict(self._formats.most_common()),
            unreadable=self._formats.total() - width.count,
            width=width.distribution(),
            height=height.distribution(),
        )
