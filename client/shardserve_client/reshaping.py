"""What renaming and mixing do to a schema. The client and the server must agree on it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .errors import RequestError, unknown_name
from .schema import Feature, Schema
from .specs import Boxes, Spec, bind, infer_spec

_NAMING_OPTIONS = ("key", "shape", "stored_shape", "row_lengths", "image")


def rename_features(
    schema: Schema, preset: Mapping[str, Spec], names: Mapping[str, str | None]
) -> tuple[Schema, dict[str, Spec]]:
    """Names may be of stored features, or of the preset's outputs. None drops one."""
    for old in names:
        if old not in schema and old not in preset:
            known = dict.fromkeys([*schema, *preset])
            raise RequestError(unknown_name("feature", old, known), "unknown_feature")
    pairs = [(names.get(name, name), feature) for name, feature in schema.items()]
    features = [replace(feature, name=new) for new, feature in pairs if new is not None]
    _require_distinct(feature.name for feature in features)
    renamed = Schema(schema.kind, features, schema.truncated)

    specs: list[tuple[str, Spec]] = []
    gone = {old for old, new in names.items() if new is None}
    for name, spec in sorted(preset.items(), key=lambda item: isinstance(item[1], Boxes)):
        keys = _keys(name, spec, schema)
        if gone & {name, *keys, getattr(spec, "image", None)}:
            gone.add(name)
        else:
            new = str(names.get(name, name))
            specs.append((new, _follow(new, spec, names, [names.get(k, k) for k in keys], renamed)))
    _require_distinct(name for name, _ in specs)
    return renamed, dict(specs)


def _keys(name: str, spec: Spec, schema: Schema) -> list[str]:
    return [layout.key for layout in bind(name, spec, schema).layouts if layout.key is not None]


def _follow(
    name: str, spec: Spec, names: Mapping[str, str | None], keys: list[Any], schema: Schema
) -> Spec:
    """The spec that reads `keys`, the new names of the features that it read before."""

    def rename(value: Any) -> Any:
        return tuple(map(rename, value)) if isinstance(value, tuple) else names.get(value, value)

    options = {n: rename(getattr(spec, n)) for n in _NAMING_OPTIONS if hasattr(spec, n)}
    # Boxes name their four features by a prefix.
    for key in (options["key"], *[key.rpartition("/")[0] for key in keys[:1]]):
        with contextlib.suppress(RequestError):
            if _keys(name, moved := replace(spec, **{**options, "key": key}), schema) == keys:
                return moved
    raise RequestError(f"After renaming, the spec of {name!r} could not find {keys}.")


def _require_distinct(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise RequestError(f"After renaming, {count} features would be called {name!r}.")


def merge_schemas(schemas: Sequence[Schema]) -> Schema:
    """The schema of a mix: shapes that hold every source's records."""
    first = schemas[0]
    for number, schema in enumerate(schemas):
        faults = [f"only source 0 has {name!r}" for name in first if name not in schema]
        faults += [f"only source {number} has {name!r}" for name in schema if name not in first]
        if faults:
            raise _disagreement(faults)
    features = [_merge([schema[name] for schema in schemas]) for name in first]
    kind = max(schema.kind for schema in schemas)
    return Schema(kind, features, any(schema.truncated for schema in schemas))


def merge_presets(presets: Sequence[Mapping[str, Spec]], schema: Schema) -> Mapping[str, Spec]:
    """Where the sources would read a feature in different ways, the mix's schema decides."""
    if all(preset == presets[0] for preset in presets):
        return presets[0]
    agreed = {n: spec for n, spec in presets[0].items() if all(p.get(n) == spec for p in presets)}
    agreed = {n: s for n, s in agreed.items() if not isinstance(s, Boxes) or s.image in agreed}
    read = {key for name, spec in agreed.items() for key in _keys(name, spec, schema)}
    rest = {name: infer_spec(feature) for name, feature in schema.items() if name not in read}
    return {**rest, **agreed} if agreed else {}


def _merge(features: Sequence[Feature]) -> Feature:
    name = features[0].name
    traits: dict[str, list[Any]] = {
        "type": [f.type for f in features],
        "kind": ["a feature list" if f.feature_list else "a plain feature" for f in features],
        "length": [f.length for f in features],
        "class names": [f.class_names for f in features],
    }
    for what, values in traits.items():
        known = [(number, value) for number, value in enumerate(values) if value is not None]
        for number, value in known:
            if value != known[0][1]:
                one = f"{known[0][1]!s:.80} in source {known[0][0]}"
                other = f"{value!s:.80} in source {number}"
                raise _disagreement([f"the {what} of {name!r} is {one}, but {other}"])

    def over(choose: Callable[[Iterable[Any]], Any], field: str) -> Any:
        known = [value for f in features if (value := getattr(f, field)) is not None]
        return choose(known) if known else None

    lows = {field: over(min, field) for field in ("min_length", "min_steps", "min_bytes")}
    highs = ("max_length", "max_steps", "max_bytes", "type", "class_names", "optional")
    rest = {field: over(max, field) for field in highs}
    return replace(features[0], present=over(sum, "present"), **lows, **rest)


def _disagreement(faults: Sequence[str]) -> RequestError:
    more = f"; and {len(faults) - 10:,} more" if len(faults) > 10 else ""
    return RequestError(
        f"The features of the sources disagree: {'; '.join(faults[:10])}{more}. "
        "rename() can change a name, or drop a feature by giving it None.",
        "features_disagree",
    )
