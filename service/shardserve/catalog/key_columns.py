"""A snapshot's partition keys, as features and as columns. No record is read for them."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from shardserve.execution.memory import claim
from shardserve_client.core.columns import Column, Layout, offsets_of
from shardserve_client.core.schema import Feature, Schema
from shardserve_client.errors import DataError, RecordIndexError

from .key_runs import Run
from .partitions import Values, values_of

_Numbers = NDArray[np.int64]

_ROW_BYTES = 32
_PREFIX = "partition/"


class KeyColumns:
    """The keys of some runs, by the names that they have beside the `schema`'s stored features."""

    def __init__(self, runs: Sequence[Run], schema: Schema) -> None:
        self._runs = runs
        self.starts = offsets_of(np.array([run.records for run in runs], np.int64))
        """The first record of each run, and the end of the last."""
        self.values: dict[str, Values] = {}
        self.warnings: list[str] = []
        for key, values in values_of([run.partition for run in runs]).items():
            name = key
            while name in self.values or (name in schema and not schema[name].partition):
                name = _PREFIX + name
            self.values[name] = values
            if name != key and key in schema and schema[key].optional:
                self.warnings.append(
                    f"{key!r} is the feature that only some records store; the folders' key is "
                    f"{name!r}."
                )

    def __contains__(self, name: object) -> bool:
        return name in self.values

    def features(self) -> list[Feature]:
        return [self._feature(name, values) for name, values in self.values.items()]

    def value(self, name: str, index: int) -> list[int | bytes]:
        """A record's value, or none for a null."""
        _, items, present = self.values[name]
        run = self._runs_of(np.array([index]))
        return list(items[run[present[run]]].tolist())

    def column(self, layout: Layout, indices: _Numbers) -> Column:
        type, items, present = self.values[str(layout.key)]
        runs = self._runs_of(indices)
        is_set, width = present[runs], layout.width
        if type != layout.type:
            self._refuse(layout, runs[is_set], f"should be {layout.type}, but is {type}")
        if width not in (None, 1):
            self._refuse(layout, runs[is_set], f"should have {width} values, but has 1")
        if width is not None and layout.required:
            self._refuse(layout, runs[~is_set], "is null, and has no default")
        claim(len(indices) * _ROW_BYTES * (width or 1))
        if width is None:
            chosen = items[runs[is_set]]
        elif is_set.any():
            chosen = items[runs]
        else:
            chosen = np.full(len(runs) * width, b"" if layout.type == "bytes" else 0, object)
        if layout.type == "bytes":
            sizes = np.fromiter(map(len, chosen), np.int64, len(chosen))
            claim(int(sizes.sum()))
            column = Column(np.frombuffer(bytearray().join(chosen), np.uint8), sizes)
        else:
            column = Column(chosen.astype(layout.type))
        has_holes = width is not None and not layout.required
        return column._replace(
            counts=is_set.astype(np.int64) if width is None else None,
            present=is_set if has_holes else None,
        )

    def _runs_of(self, indices: _Numbers) -> _Numbers:
        count = int(self.starts[-1])
        for index in indices[(indices < 0) | (indices >= count)][:1].tolist():
            raise RecordIndexError(f"There is no record {index}: the dataset has {count:,}.")
        return np.searchsorted(self.starts, indices, "right") - 1

    def _refuse(self, layout: Layout, runs: _Numbers, problem: str) -> None:
        for run in runs[:1].tolist():
            label = self._runs[run].label
            raise DataError(f"{label}: the key {layout.key!r} {problem}.", "bad_feature")

    def _feature(self, name: str, values: Values) -> Feature:
        sizes = list(map(len, values.items[values.present])) if values.type == "bytes" else []
        # A fingerprint covers the sizes of shards, but not those of other runs.
        counts = [run.records for run in self._runs if not run.is_shard]
        return Feature(
            name=name,
            type=values.type,
            present=int(np.diff(self.starts)[values.present].sum()),
            optional=not values.present.all(),
            min_length=int(values.present.any()),
            max_length=int(values.present.any()),
            min_bytes=min(sizes, default=None),
            max_bytes=max(sizes, default=None),
            partition=values.digest(counts),
        )


class KeyedReader:
    """A reader of columns of which some are keys. `read_stored` gives the others, in order."""

    def __init__(
        self,
        keys: KeyColumns,
        layouts: Sequence[Layout],
        read_stored: Callable[[_Numbers], list[Column]],
    ) -> None:
        self._keys, self._layouts, self._read_stored = keys, layouts, read_stored
        self._has_stored = any(layout.key not in keys for layout in layouts)

    def read(self, indices: _Numbers) -> list[Column]:
        stored = iter(self._read_stored(indices) if self._has_stored else ())
        return [
            self._keys.column(layout, indices) if layout.key in self._keys else next(stored)
            for layout in self._layouts
        ]

    __call__ = read
