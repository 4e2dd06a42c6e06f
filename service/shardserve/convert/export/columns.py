"""A dataset's features as plain columns, for the formats that are not TFRecord.

Arrays and text are decoded as the sidecar says. Images and other media stay encoded.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardserve.catalog.snapshot import Snapshot
from shardserve_client import Ragged
from shardserve_client.core.columns import Array, offsets_of
from shardserve_client.core.schema import Feature
from shardserve_client.errors import DataError, RowError
from shardserve_client.specs import Fixed, Raw, Spec, Text, VarLen, bind, choose_specs
from shardserve_client.specs.rows import map_items
from shardserve_client.specs.stored import infer_spec


class Plain(NamedTuple):
    """Numbers, text or bytes, in arrays and Ragged alone."""

    value: Array | Ragged
    present: Array | None
    text_width: int | None
    """For text, the most bytes in any one value of the dataset."""


class Columns:
    """A reader of the chosen features, as plain columns."""

    def __init__(self, snapshot: Snapshot, features: Sequence[str]) -> None:
        self._snapshot = snapshot
        schema = snapshot.schema
        names = choose_specs(list(features) or None, schema, {})
        self._specs = {name: _plain_spec(schema[name], snapshot.preset.get(name)) for name in names}
        self._bindings = {name: bind(name, spec, schema) for name, spec in self._specs.items()}
        self._reader = snapshot.columns([c for b in self._bindings.values() for c in b.layouts])

    def read(self, numbers: Array) -> dict[str, Plain]:
        stored, columns = iter(self._reader.read(numbers)), {}
        for name, binding in self._bindings.items():
            try:
                output = binding.build([next(stored) for _ in binding.layouts])
            except RowError as error:
                place = self._snapshot.reader.place(int(numbers[error.row]))
                raise DataError(f"{place}: {name!r} {error.problem}.", "bad_feature") from None
            spec, value = self._specs[name], output.value
            if isinstance(spec, Raw):
                value = _without_objects(value, spec)
            width = self._snapshot.schema[name].max_bytes or 1
            columns[name] = Plain(value, output.present, width if isinstance(spec, Text) else None)
        return columns

    def none(self) -> dict[str, Plain]:
        """No rows, of the right types."""
        return {
            name: Plain(value[:0], None if present is None else present[:0], width)
            for name, (value, present, width) in self.read(np.zeros(1, np.int64)).items()
        }


def _plain_spec(feature: Feature, preset: Spec | None) -> Spec:
    """A single value that some records lack is read as one, rather than as a list."""
    spec = infer_spec(feature)
    if preset is not None and preset.key in (None, feature.name):
        if isinstance(preset, Raw) and np.dtype(preset.stored_dtype).kind in "biuf":
            return preset
        if isinstance(preset, Fixed | VarLen | Text):
            spec = preset  # type: ignore[assignment]
    is_single = feature.min_length == feature.max_length == 1 and not feature.feature_list
    if not (is_single and feature.optional):
        return spec
    if isinstance(preset, Text):
        return replace(preset, default="")
    return Fixed(default=b"" if feature.type == "bytes" else 0, dtype=spec.dtype)


def _without_objects(value: Array | Ragged, spec: Raw) -> Array | Ragged:
    """Arrays of differing shapes, as a level of Ragged for each axis."""
    rank = len(spec.shape)

    def nest(arrays: Any) -> Any:
        if arrays.ndim > 1:
            return Ragged(nest(arrays.ravel()), np.arange(len(arrays) + 1) * arrays.shape[1])
        empty = np.empty(0, spec.dtype or np.dtype(spec.stored_dtype).newbyteorder("="))
        nested: Any = np.concatenate([array.ravel() for array in arrays] or [empty])
        shapes = [array.shape if array.ndim == rank else (0,) * rank for array in arrays]
        for axis in reversed(range(rank)):
            repeats = np.array([math.prod(shape[:axis]) for shape in shapes], np.int64)
            lengths = np.array([shape[axis] for shape in shapes], np.int64)
            nested = Ragged(nested, offsets_of(np.repeat(lengths, repeats)))
        return nested

    if value.dtype != object:
        return value
    return map_items(value, nest) if isinstance(value, Ragged) else nest(value)
