"""Helpers that the framework adapters share."""

import contextlib
import inspect
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np

from .core.arguments import one_of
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


def choose_extras(extras: Sequence[str]) -> list[str]:
    """The checked names of the attributes that are to be put among a batch's keys."""
    names = [extras] if isinstance(extras, str) else extras
    return [one_of("Each extra", name, *PER_ROW, *PER_FEATURE, "epoch", "state") for name in names]


def extras_of(batch: Batch, extras: Sequence[str]) -> dict[str, Any]:
    require_unused(extras, batch)
    for extra in extras:
        if getattr(batch, extra) is None:
            owner = "windows and chunks have" if extra == "steps" else "a mix has"
            raise RequestError(f"Only {owner} {extra!r}; take it out of extras.")
    return {extra: getattr(batch, extra) for extra in extras}


def require_unused(extras: Sequence[str], features: Container[str]) -> None:
    for extra in extras:
        if extra in features:
            raise RequestError(
                f"A feature is called {extra!r}, as is one of the extras. Give it another name "
                "with dataset.rename, or take it out of extras."
            )


def find_caller(*modules: str) -> Any:
    """The `self` of the nearest calling method in a module whose name ends so, or None.

    Lightning and Accelerate pass a loader nothing that identifies them, so only the stack can tell.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").endswith(modules) and "self" in frame.f_locals:
            return frame.f_locals["self"]
    return None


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
