"""The decoders of images and video, which choose the images that a batch needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import TypeVar

import numpy as np

from shardserve.execution.executor import executor
from shardserve_client.core.columns import Array, Column, Layout, offsets_of
from shardserve_client.specs import Image, Video
from shardserve_client.specs.decoded import owners
from shardserve_client.specs.images import Pixels
from shardserve_client.specs.raw import Shape, shapes_by_value
from shardserve_client.specs.split_bytes import join_bytes

from .augment import IDENTITY, Draws
from .protocol import Decoded, Decoder, allocate, packed_values
from .renderer import Renderer, Requests

P = TypeVar("P", bound=Pixels)

_STORED_SIZE = slice(4, 6)
"""The fields of a `Transform` that give it."""
_NOT_BYTES = "has numbers that are not bytes, from 0 to 255"
_ADVICE = "if its numbers are pixels, give stored_shape"


@dataclass
class _PixelDecoder(Decoder[P]):
    """The part that images and video share."""

    def __post_init__(self) -> None:
        value_type = self.layout.type if self.spec.stored_shape else "bytes"
        self._renderer = Renderer(self.spec, value_type, self.seed, self.view_key, self.is_shared)
        self._has_named_sizes = any(isinstance(n, str) for n in self.spec.stored_shape or ())
        self._is_flat = self.layout.width is None and not self.layout.keep_steps

    def accepts(self, other_layouts: Sequence[Layout]) -> bool:
        named = [size for size in self.spec.stored_shape or () if isinstance(size, str)]
        found = [(layout.type, layout.width, layout.keep_steps) for layout in other_layouts]
        return found == [("int64", None, False)] * len(named)

    def row_bytes(self) -> int:
        return math.prod(self.spec._frame_shape or [0]) * self._renderer.dtype.itemsize

    def _allocate(self, *counts: int) -> Array | None:
        """Room for the batch's images, if the spec gives their shape."""
        shape = self.spec._frame_shape
        return None if shape is None else allocate((*counts, *shape), self._renderer.dtype)

    def _stored_shapes(self, columns: Sequence[Column], row_of: Array) -> list[Shape | None]:
        return shapes_by_value(self.spec.stored_shape, columns[1:], row_of, self.layout.is_ragged)


class ImageDecoder(_PixelDecoder[Image]):
    """Gives an item for each bytes value, or for each row's list of numbers or single bytes."""

    def accepts(self, other_layouts: Sequence[Layout]) -> bool:
        return (self.layout.type == "bytes" or self._is_flat) and super().accepts(other_layouts)

    def row_bytes(self) -> int:
        is_ragged = self.layout.type == "bytes" and self.layout.is_ragged
        return 0 if is_ragged else (self.layout.width or 1) * super().row_bytes()

    def decode(self, columns: Sequence[Column], cursors: Array) -> Decoded:
        stored, not_bytes = columns[0], dict[int, str]()
        if self.layout.type == "bytes":
            if self._is_flat and self.spec._joins_bytes:
                stored = join_bytes(stored)
            data, offsets = packed_values(stored)
        else:
            assert stored.counts is not None
            data = stored.values.astype(self.layout.type, copy=False)
            offsets, stored = offsets_of(stored.counts), Column(data, present=stored.counts > 0)
            if not self.spec.stored_shape:
                data, not_bytes = _as_bytes(data, offsets)
        batch = self._allocate(count := len(offsets) - 1)
        row_of = slots = np.arange(count)
        is_grouped = self.layout.type == "bytes" and (
            self.layout.is_ragged or self.layout.width != 1
        )
        if is_grouped:
            row_of = owners(self.layout, stored, count)
        shapes = self._stored_shapes(columns, row_of) if self._has_named_sizes else None
        own_cursors = cursors[row_of] if is_grouped else cursors
        images, transforms, faults = self._renderer.render(
            Requests(data, offsets[:-1], offsets[1:], own_cursors, shapes, batch, slots)
        )
        if self.layout.type != "bytes" and not self.spec.stored_shape:
            faults = {row: f"{fault}; {_ADVICE}" for row, fault in (faults | not_bytes).items()}
        if is_grouped:
            filled, firsts = np.unique(row_of, return_index=True)  # A row has its first image's.
            by_image, transforms = transforms, np.tile(IDENTITY, (len(cursors), 1))
            transforms[filled] = by_image[firsts]
        return Decoded(images if batch is None else batch, faults, stored, transforms=transforms)


def _as_bytes(numbers: Array, offsets: Array) -> tuple[Array, dict[int, str]]:
    """Numbers that are each a byte of an encoded image, and the faults of rows that are not."""
    with np.errstate(invalid="ignore"):
        data = numbers.astype(np.uint8)
    wrong = np.flatnonzero(data != numbers)
    rows = np.flatnonzero(np.diff(np.searchsorted(wrong, offsets))).tolist()
    for row in rows:
        data[offsets[row] : offsets[row + 1]] = 0  # So that it is not decoded.
    return data, dict.fromkeys(rows, _NOT_BYTES)


class VideoDecoder(_PixelDecoder[Video]):
    """Gives a clip for each row. Its frames share one crop, and so must share their size."""

    def accepts(self, other_layouts: Sequence[Layout]) -> bool:
        return self.layout.type == "bytes" and self._is_flat and super().accepts(other_layouts)

    def row_bytes(self) -> int:
        return (self.spec.frames or 0) * super().row_bytes()

    def decode(self, columns: Sequence[Column], cursors: Array) -> Decoded:
        counts = columns[0].counts
        assert counts is not None
        chosen = list(map(self._choose_frames, counts.tolist(), cursors.tolist()))
        lengths = list(map(len, chosen))
        batch = self._allocate(len(chosen), self.spec.frames or max(lengths))
        rendered = self._renderer.render(self._requests(columns, cursors, chosen, batch))
        faults, transforms, clips = {}, np.tile(IDENTITY, (len(chosen), 1)), []
        needs_one_size = batch is None or self.spec.fit != "stretch"
        for row, (start, stop) in enumerate(pairwise(accumulate(lengths.copy(), initial=0))):
            sizes = rendered.transforms[start:stop, _STORED_SIZE]
            if rendered.faults and (failed := rendered.faults.keys() & range(start, stop)):
                frame, fault = chosen[row][min(failed) - start], rendered.faults[min(failed)]
                faults[row] = f"has a frame, number {frame}, that {fault}"
            elif needs_one_size and (sizes != sizes[:1]).any():
                faults[row] = "has frames of different sizes"
            lengths[row] = length = 0 if row in faults else stop - start
            if length:
                transforms[row] = rendered.transforms[start]
            if batch is None:
                clips.append(self._stack(rendered.images[start : start + length]))
            elif length < batch.shape[1]:
                batch[row, length:] = 0
        items = clips if batch is None else batch
        starts = None
        if self.spec._may_start_later:
            starts = [frames[0] if n else 0 for frames, n in zip(chosen, lengths, strict=True)]
        return Decoded(items, faults, lengths=lengths, transforms=transforms, starts=starts)

    def _requests(
        self,
        columns: Sequence[Column],
        cursors: Array,
        chosen: list[Sequence[int]],
        batch: Array | None,
    ) -> Requests:
        stored, lengths = columns[0], np.array(list(map(len, chosen)))
        assert stored.counts is not None
        data, offsets = packed_values(stored)
        rows = np.repeat(np.arange(len(chosen)), lengths)
        values = offsets_of(stored.counts)[rows] + np.fromiter(chain(*chosen), np.int64)
        slots, shapes = np.arange(len(rows)) - offsets_of(lengths)[rows], None
        if self._has_named_sizes:
            every = self._stored_shapes(columns, owners(self.layout, stored, len(offsets) - 1))
            shapes = [every[value] for value in values.tolist()]
        if batch is not None:
            slots += rows * batch.shape[1]
            batch = batch.reshape(-1, *batch.shape[2:])
        starts, stops = offsets[values], offsets[values + 1]
        return Requests(data, starts, stops, cursors.take(rows, axis=0), shapes, batch, slots)

    def _stack(self, frames: list[Array]) -> Array:
        first = frames[0] if frames else self._renderer.blank
        clip = allocate((self.spec.frames or len(frames), *first.shape), first.dtype)
        clip[len(frames) :] = 0
        for step, frame in enumerate(frames):
            clip[step] = frame
        return clip

    def _choose_frames(self, count: int, cursor: list[int]) -> Sequence[int]:
        wanted, sampling, stride = self.spec.frames, self.spec.sampling, self.spec.stride
        if wanted is None or (sampling == "even" and count <= wanted):
            return range(0, count, stride)
        if sampling == "even":  # The first, the last, and equal steps between; or the middle.
            if not (gaps := wanted - 1):
                return [count // 2]
            return [(2 * n * (count - 1) + gaps) // (2 * gaps) for n in range(wanted)]
        spare = max(0, count - 1 - (wanted - 1) * stride)
        start = 0
        if sampling == "random":
            executor.checkpoint()
            start = int(Draws.of(self.seed, self.spec.seed, *cursor).time * (spare + 1))
        return range(start, count, stride)[:wanted]
