"""The geometry of an image: a region of it is resized, and a window on that is the result.

This is the reference for native/geometry.c, which must agree with it to the bit.
"""

import hashlib
import math
import struct
from typing import NamedTuple

import numpy as np

from shardserve_client.specs.images import Pixels

_TRIES = 10
_DRAWS = struct.Struct(f"<{4 + 2 * _TRIES}I")


class Axis(NamedTuple):
    """One axis of a geometry. `length` source pixels from `start` become `resized`, of which
    the result shows `size`, from `offset` on. Whatever it shows beyond them is padding."""

    start: int
    length: int
    resized: int
    offset: int
    size: int


class Transform(NamedTuple):
    """The affine map from a stored image to the result, and their sizes; in the wire's order."""

    x_scale: float = 1.0
    x_shift: float = 0.0
    y_scale: float = 1.0
    y_shift: float = 0.0
    stored_height: float = 0.0
    stored_width: float = 0.0
    height: float = 0.0
    width: float = 0.0


IDENTITY = Transform()
"""That of a row with no image."""


class Geometry(NamedTuple):
    """The crop, resize, padding and flip of one image."""

    down: Axis
    across: Axis
    flipped: bool

    def transform(self, height: int, width: int) -> Transform:
        y, x = self.down, self.across
        x_scale, x_shift = x.resized / x.length, -x.start * x.resized / x.length - x.offset
        y_scale, y_shift = y.resized / y.length, -y.start * y.resized / y.length - y.offset
        if self.flipped:
            x_scale, x_shift = -x_scale, x.size - x_shift
        return Transform(x_scale, x_shift, y_scale, y_shift, height, width, y.size, x.size)


class Draws(NamedTuple):
    """A row's random numbers, each from 0 up to 1. Like the shuffle, they may never change."""

    flip: float
    time: float
    down: float
    across: float
    tries: tuple[float, ...]

    @classmethod
    def of(cls, seed: int, spec_seed: int, epoch: int, position: int) -> "Draws":
        name = f"{draws_prefix(seed, spec_seed)} {epoch} {position}"
        words = _DRAWS.unpack(hashlib.shake_128(name.encode()).digest(_DRAWS.size))
        flip, time, down, across, *tries = [word / 2**32 for word in words]
        return cls(flip, time, down, across, tuple(tries))


NO_DRAWS = Draws(1, 0, 0, 0, ())


def draws_prefix(seed: int, spec_seed: int) -> str:
    """The start of the name that a row's draws are hashed from."""
    return f"shardserve augment 1 {seed} {spec_seed}"


def choose_geometry(
    spec: Pixels, height: int, width: int, draws: Draws
) -> tuple[Geometry, Transform]:
    stored = (height, width)
    size = spec.size or stored
    starts, lengths, resized, offsets = (0, 0), stored, size, (0, 0)
    if spec.fit == "random_resized_crop":
        lengths = _random_region(spec, height, width, draws.tries)
        starts = _pick(height - lengths[0], draws.down), _pick(width - lengths[1], draws.across)
    elif spec.fit == "pad":
        resized, offsets = _padded(stored, size)
    elif spec.fit == "crop":
        resized = _scaled(stored, size, spec.short_side)
        offsets = (resized[0] - size[0]) // 2, (resized[1] - size[1]) // 2
    elif spec.fit == "random_crop":
        resized = _scaled(stored, size, spec.short_side) if spec.short_side else stored
        spare = [resized[axis] + 2 * spec.padding - size[axis] for axis in (0, 1)]
        offsets = (
            _pick(spare[0], draws.down) - spec.padding,
            _pick(spare[1], draws.across) - spec.padding,
        )
    down, across = map(Axis, starts, lengths, resized, offsets, size)
    geometry = Geometry(down, across, spec.flip and draws.flip < 0.5)
    return geometry, geometry.transform(height, width)


def _pick(end: int, draw: float) -> int:
    """A whole number from 0 to `end`, which may be negative."""
    return min(end, 0) + int(draw * (abs(end) + 1))


def _scaled(
    stored: tuple[int, int], size: tuple[int, int], short_side: int | None
) -> tuple[int, int]:
    """With its shape kept: to that short side, or else just enough to cover `size`."""
    scale = (
        short_side / min(stored) if short_side else max(size[0] / stored[0], size[1] / stored[1])
    )
    return max(1, round(stored[0] * scale)), max(1, round(stored[1] * scale))


def _padded(
    stored: tuple[int, int], size: tuple[int, int]
) -> tuple[tuple[int, int], tuple[int, int]]:
    """In float32, as `tf.image.resize_with_pad` works it out."""
    have, want = np.array(stored, np.float32), np.array(size, np.float32)
    exact = have / (have / want).max()
    height, width = np.maximum(exact, 1).astype(int).tolist()
    top, left = np.maximum((want - exact) // 2, 0).astype(int).tolist()
    return (height, width), (-top, -left)


def _random_region(
    spec: Pixels, height: int, width: int, tries: tuple[float, ...]
) -> tuple[int, int]:
    """A share of the area at a log-uniform aspect, as in Inception's training."""
    (least, most), (narrowest, widest) = spec.area, spec.aspect
    for area_draw, aspect_draw in zip(tries[::2], tries[1::2], strict=True):
        area = height * width * (least + (most - least) * area_draw)
        aspect = narrowest * (widest / narrowest) ** aspect_draw
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return rows, columns
    aspect = min(max(width / height, narrowest), widest)
    return max(1, min(height, round(width / aspect))), max(1, min(width, round(height * aspect)))
