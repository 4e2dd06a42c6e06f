"""A snapshot as a request's pins describe it, whatever its siblings and sidecars have become."""

from collections.abc import Mapping
from dataclasses import replace

from shardserve.catalog.snapshot import Snapshot
from shardserve_client.core.schema import Feature, Schema
from shardserve_client.errors import MismatchError

from .ops import Pin, Unit
from .values import is_single


def restore(snapshot: Snapshot, pins: Mapping[str, Pin]) -> Snapshot:
    """The snapshot itself if the pins still hold, so that cached filters are shared."""
    schema, changed, keys = snapshot.schema, {}, {}
    for name, pin in pins.items():
        feature = schema.get(name)
        if pin.absent and not (feature and feature.present):
            if not feature or (feature.type, feature.feature_list) != (pin.type, pin.feature_list):
                keys[name] = (name.encode(errors="backslashreplace"), pin.feature_list)
                feature = _absent(name, pin)
        elif not feature or feature.feature_list != pin.feature_list or pin.absent:
            raise MismatchError(
                f"In {snapshot.name!r}, {name!r} does not name the feature that it did: the "
                "features of a sibling split have changed. Open the dataset again."
            )
        if (feature := measured_in(feature, pin.unit)) is not schema.get(name):
            changed[name] = feature
    if not changed:
        return snapshot
    schema = Schema(schema.kind, {**schema, **changed}.values(), schema.truncated)
    return replace(snapshot, schema=schema, keys={**snapshot.keys, **keys})


def measured_in(feature: Feature, unit: Unit | None) -> Feature:
    """The feature, such that its length is in that unit."""
    if unit in (None, "steps") or feature.feature_list or is_single(feature) == (unit == "bytes"):
        return feature
    return replace(feature, min_length=0, max_length=1 if unit == "bytes" else 2)


def _absent(name: str, pin: Pin) -> Feature:
    return Feature(
        name=name,
        type=pin.type,
        feature_list=pin.feature_list,
        present=0,
        optional=True,
        min_length=0,
        max_length=0,
    )
