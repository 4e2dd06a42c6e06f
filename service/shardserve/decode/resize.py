"""Resizing as `tf.image.resize` does.

Every method is separable, so each comes down to taps: for each output row or column, the source
ones that it blends and their weights. Cropping slices the taps, and flipping reverses them.
native/taps.c and native/render.c do the same for whole batches.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardserve import native
from shardserve_client.core.columns import Array
from shardserve_client.specs.images import Interpolation

from .augment import Axis, Geometry

Taps = tuple[Array, Array]
"""Indices (int32) and weights (float32), both `[outputs, taps]`."""

_CUBIC_TABLE_SIZE = 1024


class _Resampling(NamedTuple):
    """The slices and taps of a geometry. Without taps, the window is copied as it is."""

    region: tuple[slice, slice]
    window: tuple[slice, slice]
    target: tuple[slice, slice]
    has_padding: bool
    taps: tuple[Taps, Taps] | None


def render(
    source: Array, geometry: Geometry, method: Interpolation, antialias: bool, out: Array
) -> None:
    """Write all of `out`. Both arrays are `[H, W, C]`, of one type, and may be any views."""
    resampling = _resampling(geometry, method, antialias)
    if resampling is None or resampling.has_padding:
        out[...] = 0
        if resampling is None:
            return
        out = out[resampling.target]
    source = source[resampling.region]
    if resampling.taps is None:
        out[...] = source[resampling.window][:, :: -1 if geometry.flipped else 1]
        return
    rows, columns = resampling.taps
    if source.dtype == np.uint8:
        _blend(source, rows, columns, out, in_fixed_point=method == "bilinear" and not antialias)
    elif method == "nearest":  # No arithmetic, which would spread NaN.
        out[...] = source[rows[0], columns[0].T]
    elif source.dtype == np.uint16:
        exact = np.empty(out.shape, np.float32)
        _blend(source.astype(np.float32), rows, columns, exact)
        out[...] = (exact + 0.5).clip(0, 65535)
    else:
        _blend(source, rows, columns, out)


@lru_cache(maxsize=256)
def _resampling(geometry: Geometry, method: Interpolation, antialias: bool) -> _Resampling | None:
    """None if only padding shows."""
    down, across, flipped = geometry
    (top, bottom), (left, right) = _visible(down), _visible(across)
    if top >= bottom or left >= right:
        return None
    taps = None
    if (down.length, across.length) != (down.resized, across.resized):
        order = -1 if flipped else 1
        rows = _taps(down.length, down.resized, top, bottom, 1, method, antialias)
        taps = rows, _taps(across.length, across.resized, left, right, order, method, antialias)
    first = across.size - (right - across.offset) if flipped else left - across.offset
    return _Resampling(
        (_span(down.start, down.length), _span(across.start, across.length)),
        (slice(top, bottom), slice(left, right)),
        (_span(top - down.offset, bottom - top), _span(first, right - left)),
        (bottom - top, right - left) != (down.size, across.size),
        taps,
    )


def _span(start: int, length: int) -> slice:
    return slice(start, start + length)


def _visible(axis: Axis) -> tuple[int, int]:
    return max(axis.offset, 0), min(axis.offset + axis.size, axis.resized)


def _blend(
    source: Array, rows: Taps, columns: Taps, out: Array, in_fixed_point: bool = False
) -> None:
    if native.enabled:
        target = _packed_target(out)
        kernel = native.kernels.bilinear if in_fixed_point else native.kernels.resample
        kernel(source if _has_packed_rows(source) else source.copy(), target, *rows, *columns)
        if target is not out:
            out[...] = target
    elif in_fixed_point:
        across = _blend_axis(source.swapaxes(0, 1), _in_fixed_point(columns)).swapaxes(0, 1)
        out[...] = (_blend_axis(across >> 7, _in_fixed_point(rows)) + (1 << 20)) >> 21
    else:
        blended = _blend_axis(_blend_axis(source, rows).swapaxes(0, 1), columns).swapaxes(0, 1)
        out[...] = (blended + 0.5).clip(0, 255) if out.dtype == np.uint8 else blended


def _in_fixed_point(taps: Taps) -> Taps:
    second = (taps[1][:, 1] * (1 << 14) + 0.5).astype(np.int32)
    return taps[0], np.stack([(1 << 14) - second, second], axis=1)


def _packed_target(out: Array) -> Array:
    """What a kernel can fill: `out` itself, or else an array to copy into it afterwards."""
    return out if _has_packed_rows(out) else np.empty(out.shape, out.dtype)


def _has_packed_rows(pixels: Array) -> bool:
    flags = pixels.flags
    is_packed = flags.c_contiguous or (pixels[0].flags.c_contiguous and pixels.strides[0] > 0)
    return bool(is_packed and flags.aligned)


def _blend_axis(pixels: Array, taps: Taps) -> Array:
    """In the kernel's order of operations, so that the two agree to the bit."""
    indices, weights = taps
    total: Array = pixels[indices[:, 0]] * weights[:, 0, None, None]
    for tap in range(1, indices.shape[1]):
        total += pixels[indices[:, tap]] * weights[:, tap, None, None]
    return total


@lru_cache(maxsize=4096)
def _taps(
    length: int,
    resized: int,
    first: int,
    end: int,
    order: int,
    method: Interpolation,
    antialias: bool,
) -> Taps:
    """Those of outputs `first` to `end`. Positions are in float32, as TensorFlow's are."""
    outputs = np.arange(first, end, dtype=np.float32)[::order, None]
    scale = np.float32(length) / np.float32(resized)
    centres = (outputs + np.float32(0.5)) * scale
    if method == "nearest":
        indices, weights = np.floor(centres), np.ones_like(centres)
    elif method == "area":
        starts, stops = outputs * scale, (outputs + 1) * scale
        indices = np.floor(starts) + np.arange(int(np.ceil(scale)) + 1)
        weights = (np.minimum(indices + 1, stops) - np.maximum(indices, starts)).clip(0) / scale
    else:
        indices, weights = _filter(
            centres, length, method, max(float(scale), 1) if antialias else None
        )
    return indices.clip(0, length - 1).astype(np.int32), np.ascontiguousarray(weights, np.float32)


def _filter(centres: Array, length: int, method: Interpolation, stretch: float | None) -> Taps:
    """A triangle or Keys' cubic around each centre, widened by `stretch` to antialias."""
    reach = int(np.ceil((2 if method == "bicubic" else 1) * (stretch or 1)))
    centres = centres - np.float32(0.5)
    below = np.floor(centres)
    fractions = centres - below
    if method == "bicubic" and stretch is None:  # TensorFlow looks these up in a table.
        fractions = np.rint(fractions * _CUBIC_TABLE_SIZE) / _CUBIC_TABLE_SIZE
    steps = np.arange(1 - reach, reach + 1)
    indices, x = below + steps, np.abs(steps - fractions) / (stretch or 1)
    if method == "bilinear":
        weights = (1 - x).clip(0)
    else:
        near, far = (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2
        weights = np.where(x < 1, near, np.where(x < 2, far, 0))
    weights = weights * ((indices >= 0) & (indices < length))
    return indices, weights / weights.sum(axis=1, keepdims=True)
