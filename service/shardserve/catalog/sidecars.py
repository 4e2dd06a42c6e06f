"""Refining a dataset's schema and default specs by the sidecars beside its shards."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardserve.formats import sidecar, tfds
from shardserve.formats.sidecar import Hints, SidecarError
from shardserve_client.core.schema import Schema
from shardserve_client.errors import RequestError
from shardserve_client.specs import Raw, Spec, bind, choose_specs

_READERS = (sidecar.read_hints, tfds.read_hints)
"""Each takes a shard's path and the inferred schema, and gives None if it finds no sidecar."""


def refine(shards: Sequence[Path], schema: Schema) -> tuple[Schema, dict[str, Spec], list[str]]:
    """The schema with class names and raw types; the sidecars' default specs; and warnings."""
    hints = _agreed_hints(shards, schema)
    dtypes = _stored_dtypes(hints, schema)
    features = (
        replace(f, class_names=hints.class_names.get(f.name), stored_dtype=dtypes.get(f.name))
        for f in schema.values()
    )
    schema = Schema(schema.kind, features, schema.truncated)
    specs, covered = {}, set(hints.hidden)
    for name, spec in hints.specs.items():
        try:
            covered |= {layout.key or name for layout in bind(name, spec, schema).layouts[:1]}
            specs[name] = spec
        except RequestError as error:
            hints.warnings.append(f"The sidecar's {name!r} does not fit the records: {error}")
    if specs and not schema.truncated:
        inferred = choose_specs(None, schema, {})
        rest = {name: spec for name, spec in inferred.items() if name not in covered}
        specs = dict(sorted({**rest, **specs}.items()))
    return schema, specs, hints.warnings


def _stored_dtypes(hints: Hints, schema: Schema) -> dict[str, str]:
    """For each feature that is declared as raw real numbers of one type, that type."""
    declared: dict[str, set[str]] = {}
    for name, spec in hints.specs.items():
        feature = schema.get(spec.key or name)
        if isinstance(spec, Raw) and not spec.compression and feature and feature.type == "bytes":
            dtype = np.dtype(spec.stored_dtype)
            if dtype.kind in "biuf" and dtype.itemsize <= 8:
                declared.setdefault(feature.name, set()).add(spec.stored_dtype)
    return {name: dtypes.pop() for name, dtypes in declared.items() if len(dtypes) == 1}


def _agreed_hints(shards: Sequence[Path], schema: Schema) -> Hints:
    """Shards joined from several folders get hints only if their sidecars say the same."""
    by_sidecar = {
        name if os.path.isfile(f"{name}.{sidecar.NAME}") else name.rpartition("/")[0]: shard  # noqa: PTH113
        for name, shard in zip(map(str, shards), shards, strict=True)
    }
    try:
        found = [_read(shard, schema) for shard in by_sidecar.values()]
    except SidecarError as error:
        return Hints(warnings=[f"{error} The stored values are served as they are."])
    if names := _disputed(found):
        shown = ", ".join(map(repr, names[:5])) + (" and others" if len(names) > 5 else "")
        warning = (
            f"The folders' sidecars disagree about {shown}, so every feature comes as it is "
            "stored, such as text as bytes. Give specs to read them otherwise."
        )
        return Hints(warnings=[warning])
    return found[0]


def _disputed(found: Sequence[Hints]) -> list[str]:
    """The features whose spec or class names are not the same in all."""
    first, names = found[0], set[str]()
    for hints in found[1:]:
        names |= _differing(first.specs, hints.specs)
        names |= _differing(first.class_names, hints.class_names)
    return sorted(names)


def _differing(a: Mapping[str, object], b: Mapping[str, object]) -> set[str]:
    return {name for name in {*a, *b} if a.get(name) != b.get(name)}


def _read(shard: Path, schema: Schema) -> Hints:
    return next(filter(None, (read(shard, schema) for read in _READERS)), Hints())
