"""Making images of stored values, through the cache."""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shardserve.formats.images import check_size, decode_image
from shardserve_client.columns import Array
from shardserve_client.specs.images import Pixels
from shardserve_client.specs.raw import Misfit, Shape, resolve, shapes_by_value

from . import shared
from .geometry import Luck, choose_geometry
from .items import (
    PARALLEL_BYTES,
    Allowance,
    Task,
)
from .resample import render
from .shared import Cached

Made = tuple[Array, tuple[float, ...]]
"""Pixels, and their geometry's summary."""
Key = tuple[bytes, str]

# A run's decoded images are all held at once, so large ones come in short runs.
_RUN_IMAGES = 8
_RUN_BYTES = 1 << 18


class Order(NamedTuple):
    """A value to make an image of; in `out`, if its shape is known."""

    value: int
    luck: Luck
    out: Array | None


class Painter:
    """Makes the images of one spec, from a batch's values."""

    def __init__(self, spec: Pixels, task: Task, values: list[memoryview], row_of: Array) -> None:
        self._spec, self._task, self._values = spec, task, values
        self._cache = shared.cache()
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
        self._is_cropping = spec.fit == "random_resized_crop"
        self._cached_form = repr((self._decoding, self._is_random or (resizing, spec.layout)))
        self._allowance = Allowance()

    def luck(self, row: int) -> Luck:
        epoch, position = self._task.places[row].tolist()
        return Luck.of(self._task.seed, self._spec.seed, epoch, position)

    def blank(self) -> Array:
        return np.zeros(self._shape_of(0, 0), self.dtype)

    def paint(self, orders: Sequence[Order], effort: int) -> tuple[dict[int, Made], dict[int, str]]:
        """What was made, and what went wrong, each by its order's number."""
        made: dict[int, Made] = {}
        faults: dict[int, str] = {}

        def work(run: int) -> None:
            # A stage at a time: Python that runs straight after a codec is several times slower.
            numbers = range(run * length, min(len(orders), (run + 1) * length))
            keys = {number: self._key(orders[number].value) for number in numbers}
            cached = {number: self._cache.get(key) for number, key in keys.items()}
            self._task.cache_hits.extend(bool(cached[n]) for n in numbers if keys[n])
            sources = {}
            for number in numbers:
                if self._is_cropping and self._cache.is_full:
                    keys[number] = None  # So only the crop need be decoded.
                try:
                    hit = cached[number]
                    sources[number] = (
                        hit.pixels if hit else self._source(orders[number], keys[number])
                    )
                except Misfit as misfit:
                    faults[number] = str(misfit)
            for number, source in sources.items():
                made[number] = self._finish(orders[number], source, keys[number], cached[number])

        length = min(max(1, _RUN_BYTES * len(orders) // max(effort, 1)), _RUN_IMAGES)
        shared.for_each(work, -(-len(orders) // length), effort >= len(orders) * PARALLEL_BYTES)
        return made, faults

    def _key(self, value: int) -> Key | None:
        """Keyed by content, a hit is right for any dataset, view or replica."""
        if self._shapes or not self._cache.budget:
            return None
        return hashlib.sha256(self._values[value]).digest(), self._cached_form

    def _source(self, order: Order, key: Key | None) -> Array:
        data = self._values[order.value]
        if self._shapes:
            return self._raw(data, self._shapes[order.value])
        if key or not self._is_cropping:
            return decode_image(data, *self._decoding)
        return decode_image(data, *self._decoding, partial(self._region, order.luck))

    def _region(self, luck: Luck, height: int, width: int) -> tuple[slice, slice]:
        return choose_geometry(self._spec, height, width, luck).region

    def _finish(self, order: Order, source: Array, key: Key | None, cached: Cached | None) -> Made:
        if cached and not self._is_random:
            if order.out is None:
                return self._allowance.admit(source), cached.summary
            order.out[...] = source
            return order.out, cached.summary
        pixels, summary = self._make(source, order.luck, order.out)
        if key and not cached:
            self._cache.put(key, source if self._is_random else pixels, summary)
        return pixels, summary

    def _shape_of(self, height: int, width: int) -> Shape:
        channels = self._spec.channels
        return (
            (height, width, channels) if self._spec.layout == "HWC" else (channels, height, width)
        )

    def _make(self, source: Array, luck: Luck, out: Array | None) -> Made:
        spec, (height, width, _) = self._spec, source.shape
        geometry = choose_geometry(spec, height, width, luck)
        if out is None:
            out = self._allowance.admit(np.empty(self._shape_of(height, width), self.dtype))
        target = out if spec.layout == "HWC" else out.transpose(1, 2, 0)
        render(source, geometry, spec.interpolation, spec.antialias, target)
        return out, geometry.summary(height, width)

    def _raw(self, data: memoryview, shape: Shape | None) -> Array:
        try:
            shape = resolve(shape, self._stored_dtype, data.nbytes)
        except Misfit:
            if not self._is_listed or shape is None:
                raise
            raise Misfit(f"should fill shape {shape}, but has {len(data):,} values") from None
        if len(shape) != len(self._spec.stored_shape):
            raise Misfit(f"has shape {shape}, which is not an image's")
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
