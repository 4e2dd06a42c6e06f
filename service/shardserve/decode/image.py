"""The decoders of images and video, which choose the images that a batch needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import TypeVar

import numpy as np

from shardserve.execution.executor import executor
from shardserve_client.core.columns import Array, Column, Layout, offsets_of
from shardserve_client.specs import Image, Video
from shardserve_client.specs.decoded import owners
from shardserve_client.specs.images import Pixels
from shardserve_client.specs.raw import Shape, shapes_by_value

from .augment import IDENTITY, NO_DRAWS, Draws, Transform
from .protocol import Decoded, Decoder, allocate, split_values
from .renderer import ImageRequest, Renderer

P = TypeVar("P", bound=Pixels)


@dataclass
class _PixelDecoder(Decoder[P]):
    """The part that images and video share."""

    def __post_init__(self) -> None:
        self._renderer = Renderer(self.spec, self.layout.type, self.view_key)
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

    def _draws(self, cursors: Array, are_needed: bool) -> list[Draws]:
        if not are_needed:
            return [NO_DRAWS] * len(cursors)
        draws = []
        for epoch, position in cursors.tolist():
            executor.checkpoint()
            draws.append(Draws.of(self.seed, self.spec.seed, epoch, position))
        return draws

    def _stored_shapes(self, columns: Sequence[Column], row_of: Array) -> Sequence[Shape | None]:
        if not (shape := self.spec.stored_shape):
            return [None] * len(row_of)
        return shapes_by_value(shape, columns[1:], row_of, self.layout.is_ragged)


class ImageDecoder(_PixelDecoder[Image]):
    """Gives an item for each bytes value, or for each row's list of numbers."""

    def accepts(self, other_layouts: Sequence[Layout]) -> bool:
        is_list = bool(self.spec.stored_shape) and self._is_flat
        return (self.layout.type == "bytes" or is_list) and super().accepts(other_layouts)

    def row_bytes(self) -> int:
        is_ragged = self.layout.type == "bytes" and self.layout.is_ragged
        return 0 if is_ragged else (self.layout.width or 1) * super().row_bytes()

    def decode(self, columns: Sequence[Column], cursors: Array) -> Decoded:
        stored = columns[0]
        if self.layout.type == "bytes":
            values = split_values(stored)
            row_of = owners(self.layout, stored, len(values))
        else:
            assert stored.counts is not None
            numbers = stored.values.astype(self.layout.type, copy=False)
            values = [part.data for part in np.split(numbers, offsets_of(stored.counts)[1:-1])]
            row_of, stored = np.arange(len(values)), Column(numbers, present=stored.counts > 0)
        batch, shapes = self._allocate(len(values)), self._stored_shapes(columns, row_of)
        draws = self._draws(cursors, self.spec._is_random)
        rendered = self._renderer.render(
            [
                ImageRequest(values[n], shapes[n], draws[row], None if batch is None else batch[n])
                for n, row in enumerate(row_of.tolist())
            ]
        )
        transforms = np.tile(IDENTITY, (len(cursors), 1))
        filled, firsts = np.unique(row_of, return_index=True)  # A row has its first image's.
        transforms[filled] = _as_array(rendered.transforms)[firsts]
        items = rendered.images if batch is None else batch
        return Decoded(items, rendered.faults, stored, transforms=transforms)


class VideoDecoder(_PixelDecoder[Video]):
    """Gives a clip for each row. Its frames share one crop, and so must share their size."""

    def accepts(self, other_layouts: Sequence[Layout]) -> bool:
        return self.layout.type == "bytes" and self._is_flat and super().accepts(other_layouts)

    def row_bytes(self) -> int:
        return (self.spec.frames or 0) * super().row_bytes()

    def decode(self, columns: Sequence[Column], cursors: Array) -> Decoded:
        spec, stored, values = self.spec, columns[0], split_values(columns[0])
        assert stored.counts is not None
        shapes = self._stored_shapes(columns, owners(self.layout, stored, len(values)))
        draws = self._draws(cursors, spec._is_random or spec.sampling == "random")
        chosen = list(map(self._choose_frames, stored.counts.tolist(), draws))
        lengths, starts = list(map(len, chosen)), offsets_of(stored.counts).tolist()
        batch = self._allocate(len(chosen), spec.frames or max(lengths))
        rendered = self._renderer.render(
            [
                ImageRequest(
                    values[starts[row] + frame],
                    shapes[starts[row] + frame],
                    draws[row],
                    None if batch is None else batch[row, step],
                )
                for row, frames in enumerate(chosen)
                for step, frame in enumerate(frames)
            ]
        )
        faults, transforms, clips = {}, [], []
        needs_one_size = batch is None or spec.fit != "stretch"
        for row, (start, stop) in enumerate(pairwise(offsets_of(np.array(lengths)).tolist())):
            moves = rendered.transforms[start:stop]
            if failed := [number for number in range(start, stop) if number in rendered.faults]:
                frame, fault = chosen[row][failed[0] - start], rendered.faults[failed[0]]
                faults[row] = f"has a frame, number {frame}, that {fault}"
            elif needs_one_size and len({(m.stored_height, m.stored_width) for m in moves}) > 1:
                faults[row] = "has frames of different sizes"
            lengths[row] = length = 0 if row in faults else stop - start
            transforms.append(moves[0] if length else IDENTITY)
            if batch is None:
                clips.append(self._stack(rendered.images[start : start + length]))
            else:
                batch[row, length:] = 0
        items = clips if batch is None else batch
        return Decoded(items, faults, lengths=lengths, transforms=_as_array(transforms))

    def _stack(self, frames: list[Array]) -> Array:
        first = frames[0] if frames else self._renderer.blank
        clip = allocate((self.spec.frames or len(frames), *first.shape), first.dtype)
        clip[len(frames) :] = 0
        for step, frame in enumerate(frames):
            clip[step] = frame
        return clip

    def _choose_frames(self, count: int, draws: Draws) -> Sequence[int]:
        wanted, sampling, stride = self.spec.frames, self.spec.sampling, self.spec.stride
        if wanted is None or (sampling == "even" and count <= wanted):
            return range(0, count, stride)
        if sampling == "even":  # The first, the last, and equal steps between; or the middle.
            if not (gaps := wanted - 1):
                return [count // 2]
            return [(2 * n * (count - 1) + gaps) // (2 * gaps) for n in range(wanted)]
        spare = max(0, count - 1 - (wanted - 1) * stride)
        start = int(draws.time * (spare + 1)) if sampling == "random" else 0
        return range(start, count, stride)[:wanted]


def _as_array(transforms: list[Transform]) -> Array:
    return np.fromiter(chain.from_iterable(transforms), float).reshape(-1, len(IDENTITY))
