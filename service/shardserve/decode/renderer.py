"""The renderer, which decodes, crops, flips and resizes a batch's images, through the cache."""

import secrets
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from shardserve import native
from shardserve.execution.memory import claim
from shardserve.execution.meter import meter
from shardserve.formats.images import check_size, decode_image
from shardserve.formats.jpeg import usual_size
from shardserve_client.core.columns import Array
from shardserve_client.specs.decoded import BadValueError
from shardserve_client.specs.images import Pixels
from shardserve_client.specs.raw import Shape, resolve

from .augment import IDENTITY, Draws, Transform, choose_geometry
from .cache import Entry, cache
from .protocol import allocate, decode_each
from .resize import render, render_jpeg

_HASH_SEED = secrets.randbits(64)  # So that nobody can craft an image to pass for another.


class ImageRequest(NamedTuple):
    """One image to make of a stored value; in `out`, if the spec gives its shape."""

    data: memoryview
    stored_shape: Shape | None
    draws: Draws
    out: Array | None


class Rendered(NamedTuple):
    """The results of a batch's requests, in their order. A failed image is zeros."""

    images: list[Array]
    transforms: list[Transform]
    faults: dict[int, str]


class Renderer:
    """Makes the images of one spec, a whole batch in each call."""

    def __init__(self, spec: Pixels, value_type: str, view_key: Hashable) -> None:
        self._spec, self._view_key, self._is_random = spec, view_key, spec._is_random
        self._is_listed = value_type != "bytes"
        stored = np.dtype(spec.stored_dtype)
        self.dtype = np.dtype("f4" if value_type == "float32" else stored.newbyteorder("="))
        self.blank = np.zeros(spec._shape_of(0, 0), self.dtype)
        self._stored_dtype = np.dtype(value_type) if self._is_listed else stored
        self._decoding = (spec.channels, stored.name, spec.exif)
        resizing = (spec.size, spec.interpolation, spec.antialias, spec.fit, spec.short_side)
        # With augmentation the cache holds the whole image, and otherwise the finished one.
        self._cached_form = repr((self._decoding, self._is_random or (resizing, spec.layout)))
        is_plain_bilinear = spec.interpolation == "bilinear" and not spec.antialias
        is_plain_decoding = stored.name == "uint8" and not spec.stored_shape and not spec.exif
        self._is_plain = is_plain_bilinear and is_plain_decoding
        self._geometry = lru_cache(256)(partial(choose_geometry, spec))

    def render(self, requests: Sequence[ImageRequest]) -> Rendered:
        images = [self.blank if request.out is None else request.out for request in requests]
        rendered = Rendered(images, [IDENTITY] * len(requests), {})
        if cache().budget and not self._spec.stored_shape:
            faults = self._render_with_cache(requests, rendered)
        else:

            def work(number: int) -> None:
                images[number], rendered.transforms[number] = self._decode(requests[number])

            faults = decode_each(work, range(len(requests)), _effort(requests))
        for number in faults:
            images[number][...] = 0
        return rendered._replace(faults=faults)

    def _render_with_cache(
        self, requests: Sequence[ImageRequest], rendered: Rendered
    ) -> dict[int, str]:
        held, form = cache(), self._cached_form
        images, transforms = rendered.images, rendered.transforms
        workload = held.begin_batch((self._view_key, form), len(requests))
        # Keyed by content, a hit is right for any dataset, view or replica.
        keys = [(xxh3_128_digest(request.data, _HASH_SEED), form) for request in requests]
        left: Sequence[int] = range(len(requests))
        if not self._is_random:
            entries = {n: entry for n in left if (entry := held.get(keys[n], workload))}
            self._copy_finished(entries, rendered)
            left = [number for number in left if number not in entries]
        misses = []

        def work(number: int) -> None:
            request, key = requests[number], keys[number]
            if not (entry := held.get(key, workload)):
                misses.append(number)
            if entry and self._is_random:
                images[number], transforms[number] = self._resize(entry.pixels, request)
            elif entry:  # An earlier row of this batch had the same image.
                self._copy_finished({number: entry}, rendered)
            elif self._is_random and not held.is_full:
                held.put(key, workload, source := decode_image(request.data, *self._decoding))
                images[number], transforms[number] = self._resize(source, request)
            else:
                images[number], transforms[number] = self._decode(request)
                if not self._is_random:
                    held.put(key, workload, images[number], transforms[number])

        faults = decode_each(work, left, _effort([requests[number] for number in left]))
        meter.cache_hits.update({True: len(requests) - len(misses), False: len(misses)})
        return faults

    def _copy_finished(self, entries: dict[int, Entry], rendered: Rendered) -> None:
        """All at once: NumPy would give up Python's lock, and fight to win it back, for each."""
        sources, targets = [], []
        for number, entry in entries.items():
            rendered.transforms[number] = entry.transform
            sources.append(entry.pixels)
            if (out := rendered.images[number]) is self.blank:
                rendered.images[number] = entry.pixels
            else:
                targets.append(out)
        if not targets:  # So that a batch's limit does not depend on what is cached.
            claim(sum(source.nbytes for source in sources))
        elif native.enabled:
            native.kernels.copy_each(sources, targets)
        else:
            for source, target in zip(sources, targets, strict=True):
                target[...] = source

    def _decode(self, request: ImageRequest) -> tuple[Array, Transform]:
        data, out = request.data, request.out
        if self._spec.stored_shape:
            return self._resize(self._raw(data, request.stored_shape), request)
        if out is not None and self._is_plain and (size := usual_size(data, self._spec.channels)):
            geometry, transform = self._geometry(*size, request.draws)
            if render_jpeg(data, geometry, self._as_hwc(out)):  # The commonest case, in one pass.
                return out, transform
        return self._resize(decode_image(data, *self._decoding), request)

    def _resize(self, source: Array, request: ImageRequest) -> tuple[Array, Transform]:
        spec, (height, width, _), out = self._spec, source.shape, request.out
        if out is None:
            out = allocate(spec._shape_of(height, width), self.dtype)
        geometry, transform = self._geometry(height, width, request.draws)
        render(source, geometry, spec.interpolation, spec.antialias, self._as_hwc(out))
        return out, transform

    def _as_hwc(self, out: Array) -> Array:
        return out if self._spec.layout == "HWC" else out.transpose(1, 2, 0)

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


def _effort(requests: Sequence[ImageRequest]) -> int:
    """In bytes to decode; making a byte of output costs far less than decoding one."""
    made = sum(request.out.nbytes for request in requests if request.out is not None)
    return sum(request.data.nbytes for request in requests) + made // 16
