"""Statistics of each place of a vector: the request for them, and the result."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import RequestError
from ..specs import Fixed, Padded, Raw, Spec, Tensor, VarLen, bind, spec_to_json
from ..specs.base import as_shape
from .plan import WireView
from .schema import Schema, find_feature

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Statistics:
    """Statistics of a feature's finite numbers. Each is an array of the item's shape."""

    count: NDArray[np.int64]
    mean: Floats
    std: Floats
    """The population's, as `np.std` gives."""
    min: Floats
    max: Floats
    _quantiles: list[Floats] = field(repr=False)
    """For each place, its quantiles at even steps from 0 to 1."""

    def quantile(self, q: ArrayLike) -> Floats:
        """As `np.quantile` gives: `q` is from 0 to 1, and a list of them adds a first axis."""
        wanted = np.asarray(q)
        if wanted.dtype.kind not in "iuf" or not ((wanted >= 0) & (wanted <= 1)).all():
            raise RequestError(f"q must be from 0 to 1, not {q!r:.80}.")
        found = np.full((*wanted.shape, self.count.size), np.nan)
        for place, known in enumerate(self._quantiles):
            if len(known):
                ranks = wanted.astype(float) * (len(known) - 1)
                found[..., place] = np.interp(ranks, np.arange(len(known)), known)
        return found.reshape(wanted.shape + self.count.shape)

    @classmethod
    def _from_json(cls, document: Mapping[str, Any]) -> Self:
        types = {"count": np.int64, "mean": float, "std": float, "min": float, "max": float}
        arrays = {n: np.array(document[n], t).reshape(document["shape"]) for n, t in types.items()}
        return cls(**arrays, _quantiles=[np.array(q, float) for q in document["quantiles"]])


def encode_request(
    view: WireView, schemas: list[Schema], schema: Schema, name: str, spec: Spec, shape: Any
) -> bytes:
    """The body of `POST /v1/statistics`. It pins what the schema decides, as a plan does."""
    keys = [layout.key for layout in bind(name, spec, schema).layouts]
    fields = {
        "feature": name,
        "spec": spec_to_json(stored_spec(name, spec, schema)),
        "shape": item_shape(name, spec, schema) if shape is None else as_shape(shape),
    }
    others = json.dumps(fields).encode().removeprefix(b"{")
    return b'{"view": %b, %b' % (view.pinned(schemas, keys).encode(), others)


def stored_spec(name: str, spec: Spec, schema: Schema) -> Spec:
    """A spec for the numbers that `spec` reads, with no default, padding or normalising."""
    feature = find_feature(schema, spec.key or name)
    if isinstance(spec, Raw | Tensor):
        # Ragged rows may be empty, but several values would divide the named sizes among them.
        shares_sizes = feature.max_length > 1 and str in map(type, spec.shape or ())
        plain: dict[str, Any] = dict.fromkeys(["default", "dtype", "scale", "mean", "std"])
        return replace(spec, ragged=spec.ragged or not shares_sizes, **plain)
    if isinstance(spec, Fixed | VarLen | Padded) and feature.type != "bytes":
        return VarLen(key=spec.key, flatten=True)
    raise RequestError(
        f"Statistics need numbers, but {name!r} holds bytes, read as {spec!r}. For bytes that hold "
        "an array, give the dataset a Raw or Tensor spec in the server's configuration."
    )


def item_shape(name: str, spec: Spec, schema: Schema) -> tuple[int, ...]:
    """The spec's shape, from after the last size that may vary."""
    shape = getattr(spec, "shape", None)
    if shape is None:
        raise RequestError(f"The spec of {name!r}, {spec!r}, has no shape, so give one.")
    if isinstance(spec, Raw):
        if shape == (-1,):
            shape = spec._fixed_shape(schema[spec.key or name]) or shape
        if spec.transpose and len(spec.transpose) == len(shape):
            shape = [shape[axis] for axis in spec.transpose]
    varying = [axis for axis, size in enumerate(shape) if isinstance(size, str) or size < 1]
    return tuple(shape[max(varying, default=-1) + 1 :])
