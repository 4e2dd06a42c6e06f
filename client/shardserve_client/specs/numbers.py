"""Casting and normalising, which happen in the client so that narrow types cross the wire."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core import buffers
from ..core.columns import Array
from ..errors import RequestError, RowError
from .arithmetic import Operation, apply_in_turn
from .base import Spec, frozen, memory_claim

_LOOKED_UP_VALUES = 1 << 15


@dataclass(frozen=True, kw_only=True, repr=False)
class Numeric(Spec, abstract=True):
    """A spec whose numbers can become `(x * scale - mean) / std`, of type `dtype`."""

    dtype: Any = None
    scale: Any = None
    mean: Any = None
    std: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype is not None:
            self._set(dtype=numeric_dtype("dtype", self.dtype).name)
        for name in ("scale", "mean", "std"):
            if (value := frozen(getattr(self, name))) is None:
                continue
            numbers = np.asarray(value)
            if numbers.dtype.kind not in "iuf" or not np.isfinite(numbers).all():
                raise RequestError(f"{name} must be finite numbers, not {value!r}.")
            if name == "std" and not numbers.all():
                raise RequestError("std must not be zero.")
            self._set(**{name: value})

    @property
    def _normalises(self) -> bool:
        return not (self.scale is None and self.mean is None and self.std is None)

    @property
    def _converts(self) -> bool:
        return self.dtype is not None or self._normalises

    def _for_server(self) -> Spec:
        """NumPy knows bfloat16 only where ml_dtypes is imported, and a server does not cast."""
        return replace(self, dtype="float32") if self.dtype == "bfloat16" else self

    def _convert(self, items: Array, axes_after_channel: int = 0) -> Array:
        """Raises RowError with the index, along the first axis, of a value that does not fit."""
        if (claim := memory_claim.get()) and self._converts:
            claim(items.size * np.dtype(self.dtype or np.float32).itemsize)
        if self._normalises:
            target = np.dtype(self.dtype or _default_float(items.dtype))
            return self._normalise(items, target, axes_after_channel)
        return items if self.dtype is None else checked_cast(items, np.dtype(self.dtype))

    def _normalise(self, items: Array, target: np.dtype[Any], axes_after_channel: int) -> Array:
        # Wide integers, such as timestamps, would lose digits before the mean is taken off.
        dtype = np.result_type(items.dtype, target, np.float32)
        operations: list[Operation] = []
        for name, operation in (("scale", np.multiply), ("mean", np.subtract), ("std", np.divide)):
            if (value := getattr(self, name)) is None:
                continue
            operand = np.asarray(value, dtype)
            if operand.ndim == 1:
                operand = operand.reshape(-1, *(1,) * axes_after_channel)
            try:
                np.broadcast_to(operand, items.shape[1:])
            except ValueError:
                raise RequestError(
                    f"{name} has shape {np.shape(value)}, which does not fit values of shape "
                    f"{items.shape[1:]}."
                ) from None
            operations.append((operation, operand))
        if items.dtype == np.uint8 and target.itemsize < 4 and items.size > _LOOKED_UP_VALUES:
            channels = np.broadcast_shapes(*(operand.shape for _, operand in operations))
            if math.prod(channels) <= 4:
                with contextlib.suppress(RowError):  # Perhaps for a value that is not there.
                    return _look_up(operations, items, target, channels)
        return _compute(operations, items, target)


def _compute(operations: Sequence[Operation], items: Array, target: np.dtype[Any]) -> Array:
    result = buffers.empty(items.shape, operations[0][1].dtype)
    overflows: list[bool] = []
    with np.errstate(over="call", call=lambda *_: overflows.append(True)):
        apply_in_turn(operations, items, result)
    if overflows:
        _refuse(np.isinf(result) & ~np.isinf(items), items, f"{result.dtype} once normalised")
    return checked_cast(result, target)


def _look_up(
    operations: Sequence[Operation], pixels: Array, target: np.dtype[Any], channels: tuple[int, ...]
) -> Array:
    """As `_compute`, from each channel's 256 results. NumPy is slow to make 16-bit floats."""
    count = math.prod(channels)
    levels = np.arange(256, dtype=np.uint8).repeat(count).reshape(256, *channels)
    table = _compute(operations, levels, target).reshape(256, count).T.ravel()
    firsts = np.arange(0, 256 * count, 256, dtype=np.uint16).reshape(channels)
    places = buffers.empty(pixels.shape, firsts.dtype)
    apply_in_turn([(np.add, firsts)], pixels, places)
    result: Array = table[places]
    return result


def _default_float(stored: np.dtype[Any]) -> np.dtype[Any]:
    return np.result_type(stored, np.float32) if stored.kind in "fc" else np.dtype(np.float32)


def numeric_dtype(name: str, value: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(value)
    except (TypeError, ValueError, SyntaxError, OverflowError):  # NumPy parses some as Python.
        dtype = np.dtype(object)
    if dtype.kind not in "biufc" and dtype.name != "bfloat16":
        raise RequestError(f"{name} must be a numeric NumPy type, not {value!r}.")
    return dtype


def checked_cast(items: Array, target: np.dtype[Any]) -> Array:
    """As `astype`, which drops fractions; but a value out of the target's range is a RowError."""
    if np.can_cast(items.dtype, target) or target.kind == "b" or not items.size:
        return buffers.cast(items, target)
    if items.dtype.kind == "c" and target.kind != "c":
        raise RequestError(f"Complex numbers cannot become {target}.")
    with np.errstate(all="ignore"):
        result = buffers.cast(items, target)
        if target.kind in "iu":
            limits = np.iinfo(target)
            least, greatest = items.min().item(), items.max().item()
            if limits.min - 1 < least and greatest < limits.max + 1:
                return result
            exact = items.astype(object)
            lost = ~((exact > limits.min - 1) & (exact < limits.max + 1))
        elif (lost := np.isinf(result)).any():
            lost &= ~np.isinf(items)
        else:
            return result
    _refuse(lost, items, str(target))
    return result


def _refuse(lost: Array, items: Array, target: str) -> None:
    if lost.any():
        index = tuple(np.argwhere(lost)[0])
        raise RowError(index[0], f"holds {items[index]}, which does not fit in {target}")
