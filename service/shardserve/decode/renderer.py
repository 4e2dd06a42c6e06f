"""Making images of stored values, through the cache."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from shardserve import native
from shardserve.formats.images import check_size, decode_image
from shardserve.formats.jpeg import usual_size
from shardserve_client.core.columns import Array
from shardserve_client.specs.images import Pixels
from shardserve_client.specs.raw import Misfit, Shape, resolve, shapes_by_value

from . import cache
from .augment import Geometry, Luck, choose_geometry
from .items import Allowance, Task, attempt_each
from .resize import render, render_jpeg

Made = tuple[Array, tuple[float, ...]]
"""Pixels, and their geometry's summary."""
Key = tuple[bytes, str]
Placing = tuple[Geometry, tuple[float, ...]]

_HASH_SEED = secrets.randbits(64)  # So that nobody can craft an image to pass for another.


class Order(NamedTuple):
    """A value to make an image of; in `out`, if its shape is known."""

    value: int
    luck: Luck
    out: Array | None


class Painter:
    """Makes the images of one spec, from a batch's values."""

    def __init__(self, spec: Pixels, task: Task, values: list[memoryview], row_of: Array) -> None:
        self._spec, self._task, self._values = spec, task, values
        self._cache = cache.cache()
        self._is_listed = task.layout.type != "bytes"
        stored = np.dtype(spec.stored_dtype)
        self.dtype = np.dtype("f4" if task.layout.type == "float32" else stored.newbyteorder("="))
        self._stored_dtype = np.dtype(task.layout.type) if self._is_listed else stored
        self._shapes = spec.stored_shape and shapes_by_value(
            spec.stored_shape, task.columns[1:], row_of, task.layout.is_ragged
        )
        self._decoding = (spec.channels, stored.name, spec.exif)
        resizing = (spec.size, spec.interpolation, spec.antialias, spec.fit, spec.short_side)
        # With augmentation the cache holds the whole image, and otherwise the finished one.
        self._is_random = spec._is_random
        self._cached_form = repr((self._decoding, self._is_random or (resizing, spec.layout)))
        is_plain_bilinear = spec.interpolation == "bilinear" and not spec.antialias
        is_plain_decoding = stored.name == "uint8" and not self._shapes and not spec.exif
        self._is_plain = is_plain_bilinear and is_plain_decoding
        self._placings: dict[tuple[int, int, Luck], Placing] = {}
        self._allowance = Allowance()

    def luck(self, row: int) -> Luck:
        epoch, position = self._task.places[row].tolist()
        return Luck.of(self._task.seed, self._spec.seed, epoch, position)

    def blank(self) -> Array:
        return np.zeros(self._shape_of(0, 0), self.dtype)

    def paint(self, orders: Sequence[Order], effort: int) -> tuple[dict[int, Made], dict[int, str]]:
        """What was made, and what went wrong, each by its order's number."""
        keys = [self._key(order.value) for order in orders]
        made = {} if self._is_random else self._copy_finished(orders, keys)
        left = [number for number in range(len(orders)) if number not in made]

        def work(place: int) -> None:
            number = left[place]
            made[number] = self._make(orders[number], keys[number])

        faults = attempt_each(work, len(left), effort * len(left) // max(len(orders), 1))
        return made, {left[place]: fault for place, fault in faults.items()}

    def _copy_finished(self, orders: Sequence[Order], keys: list[Key | None]) -> dict[int, Made]:
        """Those that the cache holds, all at once."""
        made, sources, targets = {}, [], []
        for number, cached in enumerate(map(self._cache.get, keys)):
            if not cached:
                continue
            if (out := orders[number].out) is None:
                made[number] = self._allowance.admit(cached.pixels), cached.summary
            else:
                made[number] = out, cached.summary
                sources.append(cached.pixels)
                targets.append(out)
        _copy_each(sources, targets)
        self._task.cache_hits.extend([True] * len(made))
        return made

    def _make(self, order: Order, key: Key | None) -> Made:
        cached = self._cache.get(key)
        if cached and not self._is_random:  # An earlier row of this batch had the same image.
            return self._copy_finished([order], [key])[0]
        if key:
            self._task.cache_hits.append(bool(cached))
        if cached:
            return self._render(cached.pixels, order)
        if key and self._is_random and not self._cache.is_full:
            self._cache.put(key, source := self._source(order.value))
            return self._render(source, order)
        made = self._render_jpeg(order) or self._render(self._source(order.value), order)
        if key and not self._is_random:
            self._cache.put(key, *made)
        return made

    def _key(self, value: int) -> Key | None:
        """Keyed by content, a hit is right for any dataset, view or replica."""
        if self._shapes or not self._cache.budget:
            return None
        return xxh3_128_digest(self._values[value], _HASH_SEED), self._cached_form

    def _source(self, value: int) -> Array:
        if self._shapes:
            return self._raw(self._values[value], self._shapes[value])
        return decode_image(self._values[value], *self._decoding)

    def _shape_of(self, height: int, width: int) -> Shape:
        channels = self._spec.channels
        return (
            (height, width, channels) if self._spec.layout == "HWC" else (channels, height, width)
        )

    def _as_hwc(self, out: Array) -> Array:
        return out if self._spec.layout == "HWC" else out.transpose(1, 2, 0)

    def _render(self, source: Array, order: Order) -> Made:
        spec, (height, width, _), out = self._spec, source.shape, order.out
        geometry, summary = self._place(height, width, order.luck)
        if out is None:
            out = self._allowance.admit(np.empty(self._shape_of(height, width), self.dtype))
        render(source, geometry, spec.interpolation, spec.antialias, self._as_hwc(out))
        return out, summary

    def _render_jpeg(self, order: Order) -> Made | None:
        """The commonest case, in one pass; or None if this is another."""
        data, out = self._values[order.value], order.out
        if out is None or not self._is_plain or not (size := usual_size(data, self._spec.channels)):
            return None
        geometry, summary = self._place(*size, order.luck)
        return (out, summary) if render_jpeg(data, geometry, self._as_hwc(out)) else None

    def _place(self, height: int, width: int, luck: Luck) -> Placing:
        if not (placing := self._placings.get(key := (height, width, luck))):
            geometry = choose_geometry(self._spec, height, width, luck)
            placing = self._placings[key] = geometry, geometry.summary(height, width)
        return placing

    def _raw(self, data: memoryview, shape: Shape | None) -> Array:
        try:
            shape = resolve(shape, self._stored_dtype, data.nbytes)
        except Misfit:
            if not self._is_listed or shape is None:
                raise
            raise Misfit(f"should fill shape {shape}, but has {len(data):,} values") from None
        self._check_channels(shape)
        is_planar = self._spec.stored_layout == "CHW"
        check_size(*(shape[-2:] if is_planar else shape[:2]))
        pixels: Array = np.frombuffer(data, self._stored_dtype).reshape(shape)
        if pixels.ndim == 2:
            pixels = pixels[..., None]
        elif is_planar:
            pixels = pixels.transpose(1, 2, 0)
        converted = pixels.astype(self.dtype, copy=False)
        if pixels.dtype == np.int64 and (converted != pixels).any():
            raise Misfit(f"has values that {self.dtype} cannot hold; see stored_dtype")
        return converted

    def _check_channels(self, shape: Shape) -> None:
        """Where a feature gives the shape, the spec could not."""
        if len(shape) not in (2, 3):
            raise Misfit(f"has shape {shape}, which is not an image's")
        layout, wanted = self._spec.stored_layout, self._spec.channels
        counts = {"HWC": shape[2], "CHW": shape[0]} if len(shape) == 3 else {layout: 1}
        if counts[layout] != wanted:
            fits = [f"stored_layout={name!r}" for name, n in counts.items() if n == wanted]
            fits += [f"channels={counts[layout]}"] if counts[layout] in (1, 3, 4) else []
            advice = f"; give {' or '.join(fits)}" if fits else ""
            raise Misfit(f"has shape {shape}, which is not {layout} with channels={wanted}{advice}")


def _copy_each(sources: list[Array], targets: list[Array]) -> None:
    """NumPy would give up Python's lock, and fight to win it back, for each one."""
    if native.enabled:
        native.kernels.copy_each(sources, targets)
    else:
        for source, target in zip(sources, targets, strict=True):
            target[...] = source
