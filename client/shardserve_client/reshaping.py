"""What renaming and mixing do to a schema. The client and the server must agree on it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .errors import RequestError
from .schema import Feature, Schema, find_feature
from .specs import Raw, Spec


def rename_schema(schema: Schema, names: Mapping[str, str | None]) -> Schema:
    """A feature renamed to None is dropped."""
    for old in names:
        find_feature(schema, old)
    pairs = [(names.get(name, name), feature) for name, feature in schema.items()]
    features = [replace(feature, name=new) for new, feature in pairs if new is not None]
    _require_distinct(feature.name for feature in features)
    return Schema(schema.kind, features, schema.truncated)


def rename_preset(preset: Mapping[str, Spec], names: Mapping[str, str | None]) -> dict[str, Spec]:
    renamed = []
    for name, spec in preset.items():
        sizes = spec.shape if isinstance(spec, Raw) else ()
        new = names.get(name, name)
        if new is None or any(names.get(used, used) is None for used in (spec.key or name, *sizes)):
            continue
        if spec.key is not None:
            spec = replace(spec, key=names.get(spec.key, spec.key))
        if isinstance(spec, Raw):
            spec = replace(spec, shape=tuple(names.get(size, size) for size in sizes))
        renamed.append((new, spec))
    _require_distinct(name for name, _ in renamed)
    return dict(renamed)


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


def merge_presets(presets: Sequence[Mapping[str, Spec]]) -> Mapping[str, Spec]:
    """Sources that would be read in different ways leave the choice to the schema."""
    return presets[0] if all(preset == presets[0] for preset in presets) else {}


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
