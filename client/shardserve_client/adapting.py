"""What the framework adapters share."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .core.batch import PER_FEATURE, PER_ROW, Batch
from .core.columns import Array
from .errors import DataError, RequestError

_INT32 = {"i": np.iinfo(np.int32), "u": np.iinfo(np.uint32)}


@contextlib.contextmanager
def needing(package: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This adapter needs {package}, which cannot be imported: {error}.", name=error.name
        ) from error


def convert_batch(batch: Batch, convert: Callable[[str, Any], Any], kind: type[Batch]) -> Any:
    """A batch of that kind, with `convert(name, value)` for each feature, the mask and the rest."""
    result = kind({name: convert(name, value) for name, value in batch.items()})
    extras = result.__dict__ = batch.__dict__.copy()
    for extra in PER_ROW:
        if extras.get(extra) is not None:  # A batch that a framework has rebuilt has none.
            extras[extra] = convert(extra, extras[extra])
    for extra in PER_FEATURE:
        if extras.get(extra):
            extras[extra] = {name: convert(extra, value) for name, value in extras[extra].items()}
    return result


def is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def narrowed(name: str, array: Array) -> Array:
    """64-bit integers as the 32-bit ones that JAX would make of them, if that changes no value."""
    if array.dtype.kind not in "iu" or array.itemsize < 8:
        return array
    limits = _INT32[array.dtype.kind]
    for extreme in (array.min(initial=0), array.max(initial=0)):
        if not limits.min <= int(extreme) <= limits.max:
            raise DataError(
                f"{name!r} holds {extreme}, which JAX would change to fit {limits.dtype}. Set "
                "jax_enable_x64, leave the feature out, or reduce it first with map.",
                "overflow",
            )
    return array.astype(limits.dtype)


def require_dense(name: str, value: Any, framework: str) -> Array:
    if not is_numeric(value):
        raise RequestError(
            f"{framework} needs arrays of numbers, and {name!r} is not one. Give it a spec such "
            "as Padded(), Raw(...) or Image(size=...)."
        )
    dense: Array = value
    return dense
