"""The schemas and presets of renamed and mixed views, on which client and server must agree."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import RequestError, unknown_name
from ..specs import Boxes, Fixed, Mask, Spec, VarLen, bind, infer_spec
from .rows import merged_rows, renamed_rows
from .schema import Feature, Schema, disagreement, stored_names

_NAMING_OPTIONS = ("key", "shape", "stored_shape", "row_lengths", "image")


@dataclass(frozen=True, kw_only=True, repr=False)
class _Disputed(Spec, abstract=True):
    """The default spec of an output that a mix's sources read differently. Using it is an error."""

    fault: str

    def _check_among(self, specs: Mapping[str, Spec]) -> None:
        raise disagreement(self.fault, "give it a spec that fits every source")


def rename_features(
    schema: Schema, preset: Mapping[str, Spec], names: Mapping[str, str | None]
) -> tuple[Schema, dict[str, Spec]]:
    """Names may be of stored features, or of the preset's outputs. None drops one."""
    for old in names:
        if old not in schema and old not in preset:
            known = dict.fromkeys([*schema, *preset])
            raise RequestError(unknown_name("feature", old, known), "unknown_feature")
    # A partition key gives way to a new name.
    taken = (new for new in names.values() if new and new in schema and schema[new].partition)
    names = {**dict.fromkeys(taken), **names}
    pairs = [(names.get(name, name), feature) for name, feature in schema.items()]
    features = [replace(feature, name=new) for new, feature in pairs if new is not None]
    _require_distinct(feature.name for feature in features)
    renamed = renamed_rows(schema, Schema(schema.kind, features, schema.truncated), names)

    conflicts = {names.get(name, name): fault for name, fault in schema._conflicts.items()}
    schema = Schema(schema.kind, schema.values())  # Following a spec does not read its feature.
    specs: list[tuple[str, Spec]] = []
    gone = {old for old, new in names.items() if new is None}
    for name, spec in sorted(preset.items(), key=lambda item: isinstance(item[1], Boxes | Mask)):
        keys = _keys(name, spec, schema)
        if gone & {name, *keys, getattr(spec, "image", None)}:
            gone.add(name)
        elif isinstance(spec, _Disputed):
            specs.append((str(names.get(name, name)), spec))
        else:
            new = str(names.get(name, name))
            specs.append((new, _follow(new, spec, names, [names.get(k, k) for k in keys], renamed)))
    _require_distinct(name for name, _ in specs)
    renamed._conflicts = {name: fault for name, fault in conflicts.items() if name is not None}
    return renamed, dict(specs)


def _keys(name: str, spec: Spec, schema: Schema) -> list[str]:
    if isinstance(spec, _Disputed):
        return []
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
    """The schema of a mix: shapes that hold every source's records.

    The sources need not agree on a feature until `find_feature` is asked for it.
    """
    features, conflicts = [], {}
    for name in dict.fromkeys(name for schema in schemas for name in schema):
        found = [schema[name] for schema in schemas if name in schema]
        if conflict := _conflict(name, schemas):
            conflicts[name] = conflict
        found.sort(key=lambda feature: bool(feature.partition))  # A key only if it is in all.
        features.append(replace(found[0], class_names=None) if conflict else _merge(found))
    kind = max(schema.kind for schema in schemas)
    merged = Schema(kind, features, any(schema.truncated for schema in schemas))
    merged._conflicts = conflicts
    return merged_rows(schemas, merged)


def merge_presets(
    sources: Sequence[tuple[Schema, Mapping[str, Spec]]], schema: Schema
) -> Mapping[str, Spec]:
    """The default specs of a mix, from each source's schema and preset."""
    first_schema, first = sources[0]
    presets = [preset for _, preset in sources]
    agreed = {n: spec for n, spec in first.items() if all(p.get(n) == spec for p in presets)}
    agreed = {
        n: s for n, s in agreed.items() if not isinstance(s, Boxes | Mask) or s.image in agreed
    }
    names = dict.fromkeys([*stored_names(schema), *(name for preset in presets for name in preset)])
    faults = {n: _dispute(n, sources) for n in names if n not in agreed}
    disputed = {name: _Disputed(fault=fault) for name, fault in faults.items() if fault}
    if agreed and all(preset == first for preset in presets):
        return first
    if not agreed and not disputed:
        return {}
    bindable = Schema(first_schema.kind, first_schema.values())
    read = {key for name, spec in agreed.items() for key in _keys(name, spec, bindable)}
    rest = {name: infer_spec(schema[name]) for name in stored_names(schema) if name not in read}
    declared = {name for preset in presets for name in preset}
    disputed = {name: spec for name, spec in disputed.items() if name in rest or name in declared}
    return {**rest, **disputed, **agreed}


def _conflict(name: str, schemas: Sequence[Schema]) -> str | None:
    """Why no spec can read the feature from all the sources."""
    holders = [number for number, schema in enumerate(schemas) if name in schema]
    if len(holders) < len(schemas):
        which = f"sources {holders} have" if holders[1:] else f"source {holders[0]} has"
        return f"only {which:.80} {name!r}"
    features = [schema[name] for schema in schemas]
    kinds = ["a feature list" if f.feature_list else "a plain feature" for f in features]
    return (
        next((s._conflicts[name] for s in schemas if name in s._conflicts), None)
        or _difference("type", name, [f.type for f in features])
        or _difference("kind", name, kinds)
        or _difference("class names", name, [f.class_names for f in features])
    )


def _dispute(name: str, sources: Sequence[tuple[Schema, Mapping[str, Spec]]]) -> str | None:
    """Why the mix's schema cannot choose a spec that stands for each source's own."""
    specs = [preset.get(name) for _, preset in sources]
    features = [schema.get(name) for schema, _ in sources]
    for spec in specs:
        if isinstance(spec, _Disputed):
            return spec.fault
    if all(map(_is_plain, specs, features)):
        return _difference("length", name, [feature and feature.length for feature in features])
    own = [s or (f and infer_spec(f)) or "missing" for s, f in zip(specs, features, strict=True)]
    return _difference("spec", name, own) or f"the image of {name!r} is read in different ways"


def _is_plain(spec: Spec | None, feature: Feature | None) -> bool:
    """Whether a spec gives the stored values in the shape that the schema would."""
    if spec is None or feature is None or not isinstance(spec, Fixed | VarLen):
        return spec is None
    is_bare = spec._options().keys() <= {"shape", "dtype", "nested"}
    return is_bare and spec.shape in ((), (1,), infer_spec(feature).shape)


def _difference(what: str, name: str, values: Sequence[Any]) -> str | None:
    known = [(number, value) for number, value in enumerate(values) if value is not None]
    for number, value in known:
        if value != known[0][1]:
            one = f"{known[0][1]!s:.80} in source {known[0][0]}"
            return f"the {what} of {name!r} is {one}, but {value!s:.80} in source {number}"
    return None


def _merge(features: Sequence[Feature]) -> Feature:
    def over(choose: Callable[[Iterable[Any]], Any], field: str) -> Any:
        known = [value for f in features if (value := getattr(f, field)) is not None]
        return choose(known) if known else None

    lows = {field: over(min, field) for field in ("min_length", "min_steps", "min_bytes")}
    highs = ("max_length", "max_steps", "max_bytes", "type", "class_names", "optional")
    rest = {field: over(max, field) for field in highs}
    is_agreed = len({feature.stored_dtype for feature in features}) == 1
    rest["stored_dtype"] = features[0].stored_dtype if is_agreed else None
    return replace(features[0], present=over(sum, "present"), **lows, **rest)
