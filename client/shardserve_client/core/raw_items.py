"""Raw items: the steps or tokens of an array that is stored as one bytes value.

An item is described by its NumPy type: `V16` for a step of 16 bytes, `<u2` for a token.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace

import numpy as np

from ..errors import RequestError
from ..specs import Raw, Spec, Tensor, VarLen, Video
from ..specs.numbers import Numeric
from .schema import Feature, Schema, find_feature


def declared_items(
    view: str, names: Iterable[str], schema: Schema, preset: Mapping[str, Spec]
) -> dict[str, str]:
    """The item of each named feature that is one raw array. Refuses those that cannot be cut."""
    items = {}
    for key in names:
        if not _is_one_value(find_feature(schema, key)):
            continue
        specs = [spec for name, spec in preset.items() if (spec.key or name) == key]
        spec = next((one for one in specs if isinstance(one, Raw)), specs[0] if specs else None)
        if view == "windows" and _is_one_step(spec):
            continue
        if cause := _obstacle(view, spec, schema):
            raise RequestError(
                f"{key!r} holds bytes, one value a record, which {view} cannot cut: {cause}."
            )
        assert isinstance(spec, Raw)
        step = f"V{spec._size(spec.shape[1:])}"
        items[key] = step if view == "windows" else np.dtype(spec.stored_dtype).str
    return items


def _is_one_value(feature: Feature) -> bool:
    return feature.type == "bytes" and feature.max_length == 1 and not feature.feature_list


def _is_one_step(spec: Spec | None) -> bool:
    """Whether the value is declared as a number, or as a list that happens to have one item."""
    is_list = isinstance(spec, Video) or getattr(spec, "ragged", False)
    return is_list or (isinstance(spec, Raw) and not spec.shape)


def _obstacle(view: str, spec: Spec | None, schema: Schema) -> str | None:
    rewrite = "Write the arrays again with shardserve.Writer"
    if isinstance(spec, Tensor):
        return f"a serialized Tensor must be decoded whole. {rewrite}"
    if not isinstance(spec, Raw):
        return (
            "nothing declares it as an array. If it is raw numbers, give it a Raw spec in the "
            f"server's configuration or a sidecar. If it is a serialized Tensor: {rewrite}"
        )
    if spec.compression:
        return f"a compressed value must be decoded whole. {rewrite}"
    if view == "chunks" and len(spec.shape) != 1:
        return f"its shape, {spec.shape}, is not that of a list. Declare its shape as (-1,)"
    first, *step = spec.shape
    has_one_size = not isinstance(first, str) or find_feature(schema, first).max_length <= 1
    if not has_one_size or any(isinstance(size, str) or size < 0 for size in step):
        return f"its shape, {spec.shape}, leaves a step's size open. Declare it, as in (-1, 7)"
    if spec.transpose and spec.transpose[0]:
        return f"its steps are not the first axis that is stored. {rewrite}"
    return None


def as_items(view: str, feature: Feature, item: str) -> Feature:
    """The feature as its rows have it: bytes with a value for each step, or numbers."""
    dtype = np.dtype(item)
    if feature.type != "bytes" or feature.feature_list or feature.max_length > 1:
        raise RequestError(f"{feature.name!r} is not one bytes value, so it has no raw items.")
    if view == "windows":
        return replace(feature, min_bytes=dtype.itemsize, max_bytes=dtype.itemsize)
    numbers = replace(feature, min_bytes=None, max_bytes=None, stored_dtype=None)
    if np.can_cast(dtype, np.int64):
        return replace(numbers, type="int64")
    if np.can_cast(dtype, np.float32):
        return replace(numbers, type="float32")
    raise RequestError(
        f"chunks cuts numbers that int64 or float32 can hold, but {feature.name!r} is {dtype}. "
        "Write it as one of those."
    )


def item_spec(spec: Raw, feature: Feature) -> Spec:
    """The spec of a whole array, fitted to a feature from `as_items`."""
    dtype = np.dtype(spec.stored_dtype)
    if feature.type != "bytes":
        options = {field.name: getattr(spec, field.name) for field in fields(Numeric)}
        cast = spec.dtype or (None if spec._normalises else dtype.name)
        return VarLen(**{**options, "default": None, "dtype": cast})
    step, axes = spec.shape[1:], spec.transpose
    if spec.ragged:  # It is a step's already.
        return spec
    if axes and axes[0]:
        raise RequestError(f"{spec} moves the steps of {feature.name!r} from the first axis.")
    if str in map(type, step) or math.prod(step) * dtype.itemsize != feature.max_bytes:
        return replace(spec, ragged=True, default=None)
    axes = tuple(axis - 1 for axis in axes[1:]) if axes else None
    return replace(spec, shape=step, transpose=axes or None, ragged=True, default=None)
