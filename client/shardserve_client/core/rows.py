"""Views whose rows are not records: their operations, and their schemas and specs.

A row of `windows` is a step of a record. A row of `chunks` is a run of values, in segments that
each come from one record. Client and server must agree on all that is here.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from ..errors import RequestError
from ..specs import Fixed, Padded, Raw, Spec, VarLen
from ..specs.base import as_tuple
from ..specs.numbers import Numeric
from .arguments import MAX_INT64, one_of, whole_number
from .packing import MAX_ROW_LENGTH
from .raw_items import as_items, declared_items, item_spec
from .schema import Feature, Schema, find_feature
from .views import text

STEPS = ":steps"
RECORD_STEPS = ":record_steps"

MAX_OFFSET = 1 << 20


class Span(NamedTuple):
    """The steps that a row has of one feature."""

    start: int
    stop: int
    step_size: int | None = None
    """The stored values, or steps of a feature list, in each. Only the server knows."""

    def __str__(self) -> str:
        size = "" if self.step_size is None else f" with {self.step_size:,} a step"
        return f"({self.start}, {self.stop}){size}"


@dataclass(frozen=True)
class RowKind:
    """What a view's rows are, and the features that were cut to make them."""

    name: Literal["windows", "chunks"]
    spans: Mapping[str, Span]
    has_zeros: bool = False
    raw: Mapping[str, str] = field(default_factory=dict)
    """The type of an item of each feature that is stored as one raw array."""

    def __str__(self) -> str:
        if self.name == "chunks" and self.spans:
            return f"chunks of {next(iter(self.spans.values())).stop:,}"
        return self.name + ' with edges="zeros"' * self.has_zeros


class RowSchema(Schema):
    """The schema of windows or chunks."""

    def __init__(self, schema: Schema, rows: RowKind) -> None:
        super().__init__(schema.kind, schema.values(), schema.truncated)
        self._conflicts, self.rows = schema._conflicts, rows


def rows_of(schema: Schema) -> RowKind | None:
    """None if the rows are records."""
    return schema.rows if isinstance(schema, RowSchema) else None


def windows_op(ranges: Any, stride: Any, edges: Any, preset: Mapping[str, Spec]) -> dict[str, Any]:
    if not isinstance(ranges, Mapping) or not ranges:
        raise RequestError(
            f'windows takes a dict of features and ranges, such as {{"action": (0, 8)}}, not '
            f"{ranges!r:.80}."
        )
    features = {text("A feature's name", name): _range(name, ranges[name]) for name in ranges}
    return {
        "op": "windows",
        "features": features,
        "stride": whole_number("stride", stride, 1, MAX_OFFSET),
        "edges": one_of("edges", edges, "repeat", "zeros", "drop"),
        "step_size": declared_step_size(next(iter(features)), preset),
    }


def _range(name: str, given: Any) -> list[int]:
    if len(pair := as_tuple(given)) != 2:
        raise RequestError(f"The range of {name!r} must be (start, stop), not {given!r:.80}.")
    what = f"Each end of the range of {name!r}"
    start, stop = (whole_number(what, end, -MAX_OFFSET, MAX_OFFSET) for end in pair)
    if start >= stop:
        raise RequestError(
            f"The range of {name!r}, {(start, stop)}, is empty. Ranges are half open: "
            f"{(start, start + 1)} is one step."
        )
    return [start, stop]


def declared_step_size(key: str, preset: Mapping[str, Spec]) -> int:
    """The values in each of a feature's items, according to the dataset's own specs."""
    for name, spec in preset.items():
        if (spec.key or name) == key and isinstance(spec, Fixed | VarLen | Padded):
            return int(math.prod(spec.shape[1:] if isinstance(spec, Fixed) else spec.shape))
    return 1


def chunks_op(features: Any, length: Any, separator: Any, overlap: Any) -> dict[str, Any]:
    if not (names := [text("A feature's name", name) for name in as_tuple(features)]):
        raise RequestError("chunks needs the name of a feature.")
    length = whole_number("length", length, 1, MAX_ROW_LENGTH)
    op = {"op": "chunks", "features": names, "length": length}
    if isinstance(separator, Mapping):
        if separator.keys() != {*names}:
            raise RequestError(f"separator needs a value for each of {names}, and no others.")
        op["separators"] = [_separator(separator[name]) for name in names]
    elif separator is not None:
        op["separators"] = [_separator(separator)] * len(names)
    return {**op, "overlap": whole_number("overlap", overlap, 0, length - 1)}


def _separator(value: Any) -> float:
    if isinstance(value, float | np.floating) and math.isfinite(value):
        return float(value)
    if not isinstance(value, Real):
        raise RequestError(f"separator must be a number, such as a token's id, not {value!r:.80}.")
    return whole_number("separator", value, -MAX_INT64)


def with_raw_items(
    op: Mapping[str, Any], schema: Schema, preset: Mapping[str, Spec]
) -> Mapping[str, Any]:
    """The op, with the raw items that the dataset's specs declare unless it has its own."""
    if op.get("raw") is not None:
        return op
    raw = declared_items(op["op"], op["features"], schema, preset)
    return {**op, "raw": raw} if raw else op


def kind_of(op: Mapping[str, Any]) -> RowKind:
    raw = {name: item for name, item in (op.get("raw") or {}).items() if name in op["features"]}
    if op["op"] == "chunks":
        return RowKind("chunks", dict.fromkeys(op["features"], Span(0, op["length"])), raw=raw)
    spans = {name: Span(*ends) for name, ends in op["features"].items()}
    return RowKind("windows", spans, op["edges"] == "zeros", raw)


def cut_features(
    schema: Schema, preset: Mapping[str, Spec], rows: RowKind
) -> tuple[RowSchema, dict[str, Spec]]:
    """The schema and the preset of a view's windows or chunks."""
    if before := rows_of(schema):
        raise RequestError(f"These rows are already {before}; only records make {rows.name}.")
    features = dict(schema)
    for name in rows.spans:
        feature = find_feature(schema, name)
        if name in rows.raw:
            feature = as_items(rows.name, feature, rows.raw[name])
        if rows.name == "chunks":
            _require_tokens(feature)
        if not feature.feature_list:  # So that specs take any number of values.
            features[name] = replace(feature, min_length=0, max_length=max(2, feature.max_length))
    cut = RowSchema(Schema(schema.kind, features.values(), schema.truncated), rows)
    cut._conflicts = schema._conflicts
    return cut, fit_specs(preset, cut)


def _require_tokens(feature: Feature) -> None:
    if feature.type == "bytes":
        raise RequestError(f"chunks cuts lists of numbers, but {feature.name!r} holds bytes.")
    if feature.feature_list and not feature.length:
        raise RequestError(
            f"The steps of {feature.name!r} vary in length, so chunks cannot cut it."
        )


def fit_specs(specs: Mapping[str, Spec], schema: Schema) -> dict[str, Spec]:
    """The specs, without what they say of the length of a whole record's feature that is cut."""
    fitted, rows = dict(specs), rows_of(schema)
    for name, spec in specs.items():
        if not rows or (spec.key or name) not in rows.spans:
            continue
        if isinstance(spec, Padded) and rows.name == "chunks":  # Its fill pads the last row.
            fitted[name] = replace(spec, length=None)
        elif isinstance(spec, Raw) and (spec.key or name) in rows.raw:
            fitted[name] = item_spec(spec, schema[spec.key or name])
        elif isinstance(spec, Fixed | Padded):
            fitted[name] = as_var_len(spec, schema[spec.key or name])
    return fitted


def as_var_len(spec: Fixed | Padded, feature: Feature) -> VarLen:
    """The spec that gives the same items, in any number."""
    options = {option.name: getattr(spec, option.name) for option in fields(Numeric)}
    options["default"] = None
    if isinstance(spec, Padded):
        nested = False if feature.feature_list else None
        return VarLen(spec.shape, flatten=spec.flatten, nested=nested, **options)
    # The first axis counts steps, unless the spec normalises along it.
    operands = (np.shape(operand) for operand in (spec.scale, spec.mean, spec.std))
    shape = spec.shape if spec.shape in operands else spec.shape[1:]
    return VarLen(shape, flatten=feature.feature_list, **options)


def renamed_rows(schema: Schema, renamed: Schema, names: Mapping[str, str | None]) -> Schema:
    if not (rows := rows_of(schema)):
        return renamed

    def rename(by_name: Mapping[str, Any]) -> dict[str, Any]:
        pairs = ((names.get(name, name), value) for name, value in by_name.items())
        return {name: value for name, value in pairs if name is not None}

    return RowSchema(renamed, replace(rows, spans=rename(rows.spans), raw=rename(rows.raw)))


def merged_rows(schemas: Sequence[Schema], merged: Schema) -> Schema:
    """The schema of a mix. Its sources must have rows of one kind."""
    kinds = [rows_of(schema) for schema in schemas]
    for number, kind in enumerate(kinds):
        if str(kind) != str(kinds[0]):
            raise RequestError(
                f"The sources of a mix must have rows of one kind, but source 0 has "
                f"{kinds[0] or 'records'}, and source {number} has {kind or 'records'}."
            )
    if not (known := [kind for kind in kinds if kind]):
        return merged
    listed = [item for kind in known for item in kind.spans.items()]
    spans = dict(sorted(listed, key=lambda item: item[1].step_size is not None))
    for name, (_, _, size) in spans.items():
        found = (kind.spans.get(name) for kind in known)
        # A source without steps has no size of its own.
        own = [s._replace(step_size=s.step_size or size) if s else "the whole" for s in found]
        if other := next((n for n, span in enumerate(own) if span != own[0]), None):
            fault = (
                f"a row has {own[0]} of {name!r} in source 0, but {own[other]} in source {other}"
            )
            merged._conflicts.setdefault(name, fault)
    raw = {name: item for kind in known for name, item in kind.raw.items()}
    return RowSchema(merged, replace(known[0], spans=spans, raw=raw))
