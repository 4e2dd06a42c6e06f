"""The renderer, which decodes, crops, flips and resizes a batch's images, through the cache.

The kernel makes all that it can of a batch, without the GIL: raw uint8 pixels, the usual JPEG, and
whatever is cached. The Python here is its twin, and makes the rest.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, get_args

import numpy as np

from shardserve import native
from shardserve.execution.executor import executor
from shardserve.execution.memory import claim
from shardserve.execution.meter import meter
from shardserve.execution.parallel import for_each
from shardserve.formats.images import check_size, decode_image
from shardserve_client.core.columns import Array
from shardserve_client.specs.decoded import BadValueError
from shardserve_client.specs.images import MAX_PIXELS, Fit, Image, Interpolation, Pixels
from shardserve_client.specs.raw import Shape, resolve

from .augment import IDENTITY, NO_DRAWS, Draws, Transform, choose_geometry, draws_prefix
from .cache import WorkloadCache
from .protocol import allocate, decode_each
from .resize import render

_DECLINED, _RENDERED, _CACHE_HIT = range(3)
_EFFORT_FOR_A_THREAD = 128 << 10
"""About a millisecond's work."""


class Requests(NamedTuple):
    """The images to make. All but `data` and `batch` have an element for each."""

    data: Array
    starts: Array
    stops: Array
    """With `starts`, where in `data` its stored value lies."""
    cursors: Array
    stored_shapes: Sequence[Shape | None] | None
    """Only if features give them."""
    batch: Array | None
    """Room for images, along its first axis, if the spec gives their shape."""
    slots: Array
    """Its place in `batch`."""


class Rendered(NamedTuple):
    """The results of a batch's requests, in their order. A failed image is zeros."""

    images: list[Array]
    """Only if there was no `batch` to make them in."""
    transforms: Array
    faults: dict[int, str]


class Renderer:
    """Makes the images of one spec, a whole batch in each call."""

    def __init__(
        self, spec: Pixels, value_type: str, seed: int, view_key: Hashable, is_shared: bool = False
    ) -> None:
        self._spec, self._seed, self._view_key, self._is_shared = spec, seed, view_key, is_shared
        self._is_random, self._is_listed = spec._is_random, value_type != "bytes"
        stored = np.dtype(spec.stored_dtype)
        self.dtype = np.dtype("f4" if value_type == "float32" else stored.newbyteorder("="))
        self.blank = np.zeros(spec._shape_of(0, 0), self.dtype)
        self._stored_dtype = np.dtype(value_type) if self._is_listed else stored
        self._decoding = (spec.channels, stored.name, spec.exif, _gives_indices(spec))
        resizing = (spec.size, spec.interpolation, spec.antialias, spec.fit, spec.short_side)
        # With augmentation the cache holds the whole image, and otherwise the finished one.
        self._cached_form = repr((self._decoding, self._is_random or (resizing, spec.layout)))
        self._geometry = lru_cache(256)(partial(choose_geometry, spec))
        self._recipe = _recipe(spec, seed) if self._stored_dtype == np.uint8 else None

    def render(self, requests: Requests) -> Rendered:
        count, batch, cache = len(requests.starts), requests.batch, None
        if not self._spec.stored_shape:
            cache = WorkloadCache.begin_batch(
                self._view_key, self._cached_form, count, self._is_shared
            )
        images = [self.blank] * count if batch is None else []
        transforms, outcomes = np.empty((count, len(IDENTITY))), bytearray(count)
        if native.enabled and self._recipe:
            self._render_natively(requests, cache, transforms, outcomes)

        def work(number: int) -> None:
            out = None if batch is None else batch[requests.slots[number]]
            image, transforms[number], outcomes[number] = self._make(requests, number, cache, out)
            if batch is None:
                images[number] = image

        faults = {}
        if _DECLINED in outcomes:
            left = [number for number, outcome in enumerate(outcomes) if outcome == _DECLINED]
            faults = decode_each(work, left, _effort(requests) * len(left) // count)
        for number in faults:
            transforms[number] = IDENTITY
            if batch is not None:
                batch[requests.slots[number]] = 0
        if cache:
            hits = outcomes.count(_CACHE_HIT)
            meter.cache_hits.update({True: hits, False: count - hits})
        return Rendered(images, transforms, faults)

    def _render_natively(
        self,
        requests: Requests,
        cache: WorkloadCache | None,
        transforms: Array,
        outcomes: bytearray,
    ) -> None:
        data, starts, stops, cursors, _, batch, slots = requests
        assert self._recipe and batch is not None
        cursors, following = np.require(cursors, np.int64, ["C", "A"]), np.zeros(1, np.int64)
        arrays = (data, starts, stops, cursors, slots, batch, transforms, outcomes, following)
        call = partial(native.kernels.render_images, self._recipe, cache, *arrays)
        effort = _effort(requests) // (8 if self._spec.stored_shape else 1)
        while (left := len(outcomes) - int(following[0])) > 0:
            threads = min(1 + executor.idle_threads, 1 + effort // _EFFORT_FOR_A_THREAD, left)
            for_each(lambda _: call(), threads)

    def _make(
        self, requests: Requests, number: int, cache: WorkloadCache | None, out: Array | None
    ) -> tuple[Array, Transform, int]:
        """An image, its transform, and the outcome."""
        spec, shapes, draws = self._spec, requests.stored_shapes, NO_DRAWS
        data = requests.data[requests.starts[number] : requests.stops[number]].data
        if self._is_random:
            draws = Draws.of(self._seed, spec.seed, *requests.cursors[number].tolist())
        if spec.stored_shape:
            source = self._raw(data, shapes[number] if shapes else spec.stored_shape)
            return *self._resize(source, draws, out), _RENDERED
        if cache and (found := cache.get(data, self.dtype)):
            return *self._from_cached(*found, draws, out), _CACHE_HIT
        source = decode_image(data, *self._decoding)
        out, transform = self._resize(source, draws, out)
        if cache:
            cache.offer(data, source if self._is_random else out, *source.shape[:2])
        return out, transform, _RENDERED

    def _from_cached(
        self, pixels: Array, height: int, width: int, draws: Draws, out: Array | None
    ) -> tuple[Array, Transform]:
        if self._is_random:
            return self._resize(pixels.reshape(height, width, -1), draws, out)
        if out is None:
            claim(pixels.nbytes)  # So that a batch's limit does not depend on what is cached.
            out = pixels.reshape(self._spec._shape_of(height, width))
        else:
            out[...] = pixels.reshape(out.shape)
        return out, self._geometry(height, width, draws)[1]

    def _resize(self, source: Array, draws: Draws, out: Array | None) -> tuple[Array, Transform]:
        spec, (height, width, _) = self._spec, source.shape
        if out is None:
            out = allocate(spec._shape_of(height, width), self.dtype)
        geometry, transform = self._geometry(height, width, draws)
        as_hwc = out if spec.layout == "HWC" else out.transpose(1, 2, 0)
        render(source, geometry, spec.interpolation, spec.antialias, as_hwc)
        return out, transform

    def _raw(self, data: memoryview, shape: Shape | None) -> Array:
        try:
            shape = resolve(shape, self._stored_dtype, data.nbytes)
        except BadValueError:
            if not self._is_listed or shape is None:
                raise
            raise BadValueError(
                f"should fill shape {shape}, but has {len(data):,} values"
            ) from None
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
            raise BadValueError(f"has values that {self.dtype} cannot hold; see stored_dtype")
        return converted

    def _check_channels(self, shape: Shape) -> None:
        """Where a feature gives the shape, the spec could not."""
        if len(shape) not in (2, 3):
            raise BadValueError(f"has shape {shape}, which is not an image's")
        layout, wanted = self._spec.stored_layout, self._spec.channels
        counts = {"HWC": shape[2], "CHW": shape[0]} if len(shape) == 3 else {layout: 1}
        if counts[layout] != wanted:
            fits = [f"stored_layout={name!r}" for name, n in counts.items() if n == wanted]
            fits += [f"channels={counts[layout]}"] if counts[layout] in (1, 3, 4) else []
            advice = f"; give {' or '.join(fits)}" if fits else ""
            raise BadValueError(
                f"has shape {shape}, which is not {layout} with channels={wanted}{advice}"
            )


def _recipe(spec: Pixels, seed: int) -> tuple[Any, ...] | None:
    """The kernel's `Recipe` for uint8 images; or None unless the spec gives every size."""
    stored, is_planar = spec.stored_shape or (), spec.stored_layout == "CHW"
    raw_size = (stored[-2:] if is_planar else stored[:2]) or (0, 0)
    is_fixed = all(isinstance(size, int) and size > 0 for size in stored)
    if not (is_fixed and (spec.size or stored)) or raw_size[0] * raw_size[1] > MAX_PIXELS:
        return None
    return (
        get_args(Fit).index(spec.fit),
        spec.flip,
        spec.size or raw_size,
        spec.short_side or 0,
        spec.padding,
        spec.area,
        spec.aspect,
        draws_prefix(seed, spec.seed).encode(),
        get_args(Interpolation).index(spec.interpolation),
        spec.antialias,
        spec.channels,
        spec.layout == "CHW",
        raw_size,
        is_planar,
        spec.channels != 4 and not spec.exif and not _gives_indices(spec),
    )


def _gives_indices(spec: Pixels) -> bool:
    return isinstance(spec, Image) and spec.palette == "indices"


def _effort(requests: Requests) -> int:
    """In bytes to decode; making a byte of output costs far less than decoding one."""
    return requests.data.nbytes + (0 if requests.batch is None else requests.batch.nbytes // 16)
