"""Image and Video: from stored values to their place in the batch."""

import hashlib

import numpy as np

from shardserve.formats.images import check_size, decode_image
from shardserve_client.columns import Array, Column, offsets_of
from shardserve_client.specs import Image, Video
from shardserve_client.specs.decoded import owners
from shardserve_client.specs.images import Pixels
from shardserve_client.specs.raw import Misfit, Shape, resolve, shapes_by_value

from . import shared
from .geometry import IDENTITY, NO_LUCK, Luck, choose_geometry
from .items import Allowance, Task, allocate, attempt_each, decoded_columns, split_values
from .resample import render

Summary = tuple[float, ...]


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
        self._making = (self._decoding, resizing, spec.layout)
        self._allowance = Allowance()

    def luck(self, row: int) -> Luck:
        epoch, position = self._task.places[row].tolist()
        return Luck.of(self._task.seed, self._spec.seed, epoch, position)

    def blank(self) -> Array:
        return np.zeros(self._shape_of(0, 0), self.dtype)

    def paint(self, number: int, luck: Luck, out: Array | None) -> tuple[Array, Summary]:
        """Make value `number`, in `out` if its shape is known."""
        spec, data = self._spec, self._values[number]
        if self._shapes:
            return self._make(self._raw(data, self._shapes[number]), luck, out)
        if not self._cache.budget:
            return self._make(decode_image(data, *self._decoding), luck, out)

        # Keyed by content, a hit is right for any dataset, view or replica.
        digest = hashlib.sha256(data).digest()
        key = (digest, self._decoding if spec._is_random else self._making)
        cached = self._cache.get(key)
        self._task.cache_hits.append(cached is not None)
        if cached and not spec._is_random:
            if out is None:
                return self._allowance.admit(cached.pixels), cached.summary
            out[...] = cached.pixels
            return out, cached.summary
        source = cached.pixels if cached else decode_image(data, *self._decoding)
        made, summary = self._make(source, luck, out)
        if not cached:
            self._cache.put(key, source if spec._is_random else made, summary)
        return made, summary

    def _shape_of(self, height: int, width: int) -> Shape:
        channels = self._spec.channels
        return (
            (height, width, channels) if self._spec.layout == "HWC" else (channels, height, width)
        )

    def _make(self, source: Array, luck: Luck, out: Array | None) -> tuple[Array, Summary]:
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


def decode_images(spec: Image, task: Task) -> list[Column]:
    rows = task.columns[0]
    if task.layout.type == "bytes":
        values = split_values(rows)
        row_of = owners(task.layout, rows, len(values))
    else:  # Each row's list of numbers is one image.
        assert rows.counts is not None
        numbers = rows.values.astype(task.layout.type, copy=False)
        values = [part.data for part in np.split(numbers, offsets_of(rows.counts)[1:-1])]
        row_of, rows = np.arange(len(values)), Column(numbers, present=rows.counts > 0)
    painter, shape = Painter(spec, task, values, row_of), spec._frame_shape
    batch = None if shape is None else allocate((len(values), *shape), painter.dtype)
    separate = [painter.blank()] * len(values)
    summaries = [IDENTITY] * len(values)

    def work(number: int) -> None:
        luck = painter.luck(row_of[number]) if spec._is_random else NO_LUCK
        out = None if batch is None else batch[number]
        separate[number], summaries[number] = painter.paint(number, luck, out)

    faults = attempt_each(work, len(values), _effort(values, batch))
    if batch is not None and faults:
        batch[list(faults)] = 0
    geometry = np.tile(IDENTITY, (len(task.places), 1))
    if values:  # Where a row has many images, its first speaks for it.
        filled, firsts = np.unique(row_of, return_index=True)
        geometry[filled] = np.array(summaries)[firsts]
    return [*decoded_columns(rows, separate if batch is None else batch, faults), Column(geometry)]


def decode_videos(spec: Video, task: Task) -> list[Column]:
    rows, values = task.columns[0], split_values(task.columns[0])
    assert rows.counts is not None
    # One crop for a whole clip: its frames share their luck, and must share their size.
    painter = Painter(spec, task, values, owners(task.layout, rows, len(values)))
    lucks = [painter.luck(row) for row in range(len(rows.counts))]
    starts = offsets_of(rows.counts).tolist()
    chosen = [
        _choose_frames(spec, n, luck) for n, luck in zip(rows.counts.tolist(), lucks, strict=True)
    ]
    slots = [(row, step) for row, frames in enumerate(chosen) for step in range(len(frames))]
    lengths = [len(frames) for frames in chosen]
    shape, steps = spec._frame_shape, spec.frames or max(lengths)
    batch = None if shape is None else allocate((len(chosen), steps, *shape), painter.dtype)
    made: dict[tuple[int, int], tuple[Array, Summary]] = {}

    def work(number: int) -> None:
        row, step = slots[number]
        out = None if batch is None else batch[row, step]
        made[row, step] = painter.paint(starts[row] + chosen[row][step], lucks[row], out)

    faults: dict[int, str] = {}
    for number, fault in sorted(attempt_each(work, len(slots), _effort(values, batch)).items()):
        row, step = slots[number]
        faults.setdefault(row, f"has a frame, number {chosen[row][step]}, that {fault}")
    needs_one_size = batch is None or spec.fit != "stretch"
    for row, step in slots:
        if needs_one_size and row not in faults and made[row, step][1][4:6] != made[row, 0][1][4:6]:
            faults[row] = "has frames of different sizes"

    geometry, clips = np.tile(IDENTITY, (len(chosen), 1)), []
    for row in range(len(chosen)):
        lengths[row] = length = 0 if row in faults else lengths[row]
        if length:
            geometry[row] = made[row, 0][1]
        if batch is not None:
            batch[row, length:] = 0
            continue
        first = made[row, 0][0] if length else painter.blank()
        clips.append(allocate((spec.frames or length, *first.shape), painter.dtype))
        clips[row][length:] = 0
        for step in range(length):
            clips[row][step] = made[row, step][0]
    items = clips if batch is None else batch
    return [*decoded_columns(Column(rows.values), items, faults, lengths=lengths), Column(geometry)]


def _choose_frames(spec: Video, count: int, luck: Luck) -> range | list[int]:
    wanted = spec.frames
    if wanted is None or (spec.sampling == "even" and count <= wanted):
        return range(0, count, spec.stride)
    if spec.sampling == "even":  # The first, the last, and equal steps between; or the middle.
        gaps = wanted - 1
        return (
            [(2 * n * (count - 1) + gaps) // (2 * gaps) for n in range(wanted)]
            if gaps
            else [count // 2]
        )
    spare = max(0, count - 1 - (wanted - 1) * spec.stride)
    start = int(luck.time * (spare + 1)) if spec.sampling == "random" else 0
    return range(start, count, spec.stride)[:wanted]


def _effort(values: list[memoryview], batch: Array | None) -> int:
    return sum(value.nbytes for value in values) + (0 if batch is None else batch.nbytes // 16)
