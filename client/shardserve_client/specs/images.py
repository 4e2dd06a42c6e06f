"""The specs for images and video. The server decodes; only casting and normalising are here."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from ..core.arguments import one_of, whole_number
from ..core.columns import Array, Column, Layout
from ..core.schema import Schema, find_feature
from ..errors import RequestError, unknown_name
from .base import Binding, Output, Spec, as_shape, as_tuple
from .decoded import (
    Decodable,
    Faults,
    arrange,
    clear_padding,
    default_item,
    padded_output,
    read_decoded,
    values_layout,
)
from .raw import as_named_shape, as_stored_dtype, size_layouts
from .split_bytes import is_split, may_be_one_byte

MAX_PIXELS = 1 << 26
"""In one image, stored or made."""

Interpolation = Literal["bilinear", "nearest", "bicubic", "area"]
Fit = Literal["stretch", "crop", "pad", "random_crop", "random_resized_crop"]
ChannelLayout = Literal["HWC", "CHW"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Pixels(Decodable, abstract=True):
    """The options of Image and Video; docs/specs.md explains each."""

    size: Any = None
    channels: int = 3
    interpolation: Interpolation = "bilinear"
    antialias: bool = False
    fit: Fit = "stretch"
    layout: ChannelLayout = "HWC"
    short_side: int | None = None
    padding: int = 0
    area: Any = (0.08, 1.0)
    aspect: Any = (3 / 4, 4 / 3)
    flip: bool = False
    seed: int = 0
    exif: bool = False
    stored_shape: Any = None
    stored_dtype: Any = "uint8"
    stored_layout: ChannelLayout = "HWC"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("interpolation", self.interpolation, "bilinear", "nearest", "bicubic", "area")
        one_of("fit", self.fit, "stretch", "crop", "pad", "random_crop", "random_resized_crop")
        for name in ("layout", "stored_layout"):
            one_of(name, getattr(self, name), "HWC", "CHW")
        for name in ("antialias", "flip", "exif"):
            self._set(**{name: one_of(name, getattr(self, name), False, True)})
        self._set(
            channels=one_of("channels", self.channels, 1, 3, 4),
            padding=whole_number("padding", self.padding, 0, 1 << 12),
            seed=whole_number("seed", self.seed),
            area=_interval("area", self.area, 1),
            aspect=_interval("aspect", self.aspect, 1000),
            stored_dtype=as_stored_dtype(self.stored_dtype),
        )
        self._check_size()
        self._check_storage()

    def _check_size(self) -> None:
        if self.size is not None:
            size = as_shape(self.size)
            size = size * 2 if len(size) == 1 else size
            if len(size) != 2 or size[0] * size[1] > MAX_PIXELS:
                raise RequestError(
                    f"size must be (height, width), of {MAX_PIXELS:,} pixels at most, not {size}."
                )
            self._set(size=size)
        elif self.fit not in ("stretch", "random_crop") or self.short_side is not None:
            raise RequestError(f"With fit={self.fit!r} or short_side, give a size.")
        if self.short_side is not None:
            self._set(short_side=whole_number("short_side", self.short_side, 1, 1 << 13))
        for name, fits in _ONLY_WITH.items():
            if name in self._options() and self.fit not in fits:
                raise RequestError(f"{name} needs fit to be {' or '.join(map(repr, fits))}.")

    def _check_storage(self) -> None:
        dtype = np.dtype(self.stored_dtype)
        one_of("stored_dtype", dtype.name, "uint8", "uint16", "float32")
        if self.stored_shape is None:
            if dtype.name == "float32" and self.channels != 1:
                raise RequestError("An encoded float32 image is a depth map: give channels=1.")
            return
        shape = as_named_shape(self.stored_shape)
        channels = shape[0 if self.stored_layout == "CHW" else -1] if shape else None
        if len(shape) == 2:
            channels = 1
        elif isinstance(channels, str):  # Each record says, and is held to `channels`.
            channels = self.channels
        elif len(shape) == 1:
            channels = None
        if len(shape) > 3 or channels not in (1, 3, 4):
            raise RequestError(
                f"stored_shape must be a height and a width, with 1, 3 or 4 channels placed as "
                f"in {self.stored_layout}, or name a feature that holds them, not {shape}."
            )
        if self.channels not in (3, channels):
            raise RequestError("Raw pixels keep the channels of their stored_shape.")
        self._set(stored_shape=shape, channels=channels)

    @property
    def _is_random(self) -> bool:
        return self.flip or self.fit.startswith("random")

    @property
    def _frame_size(self) -> tuple[int, ...] | None:
        """That of every image made, if they must all have the same."""
        size, stored = self.size, self.stored_shape
        if size is None and stored and all(isinstance(n, int) and n > 0 for n in stored):
            size = stored[-2:] if self.stored_layout == "CHW" else stored[:2]
        return None if size is None else tuple(size)

    @property
    def _frame_shape(self) -> tuple[int, ...] | None:
        return None if (size := self._frame_size) is None else self._shape_of(*size)

    def _shape_of(self, *size: int) -> tuple[int, ...]:
        return (*size, self.channels) if self.layout == "HWC" else (self.channels, *size)

    def _finish_pixels(self, output: Output, columns: Sequence[Column]) -> Output:
        """The third column has each row's scale and shift in x and y, then its two sizes."""
        geometry = columns[2].values
        transforms = np.zeros((len(geometry), 3, 3), np.float32)
        cells = transforms.reshape(-1, 9)
        cells[:, 0:3:2], cells[:, 4:6], cells[:, 8] = geometry[:, 0:2], geometry[:, 2:4], 1
        output = output._replace(transforms=transforms, geometry=geometry)
        return self._finish(output, axes_after_channel=2 if self.layout == "CHW" else 0)


_ONLY_WITH = {
    "short_side": ("crop", "random_crop"),
    "padding": ("random_crop",),
    "area": ("random_resized_crop",),
    "aspect": ("random_resized_crop",),
}


def require_pixels(name: str, specs: Mapping[str, Spec]) -> None:
    images = [name for name, spec in specs.items() if isinstance(spec, Pixels)]
    if name not in images:
        raise RequestError(unknown_name("Image or Video output", name, images))


def _interval(name: str, value: Any, greatest: float) -> tuple[float, float]:
    pair = as_tuple(value)
    numeric = len(pair) == 2 and all(isinstance(end, int | float) for end in pair)
    if not (numeric and 0 < pair[0] <= pair[1] <= greatest):
        raise RequestError(f"{name} must be (low, high), above 0 and up to {greatest}, not {pair}.")
    return float(pair[0]), float(pair[1])


@dataclass(frozen=True, repr=False)
class Image(Pixels):
    """A JPEG, PNG, BMP, GIF or WebP image, or raw pixels, as `[B, H, W, C]`."""

    size: Any = None
    channels: int = 3
    interpolation: Interpolation = "bilinear"
    antialias: bool = False
    fit: Fit = "stretch"
    layout: ChannelLayout = "HWC"
    _: KW_ONLY
    ragged: bool = False
    palette: Literal["indices"] | None = None

    _decoder = "image"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("ragged", self.ragged, False, True)
        if one_of("palette", self.palette, None, "indices"):
            self._keep_indices()

    def _keep_indices(self) -> None:
        """Indices are labels: there is one to a pixel, and a blend of two would be a third."""
        if self.stored_shape or np.dtype(self.stored_dtype).kind == "f":
            raise RequestError("Raw pixels and float32 images have no palette.")
        if self.channels == 4 or self.antialias or self.interpolation in ("bicubic", "area"):
            raise RequestError(
                "palette='indices' gives one channel and takes the nearest pixel, so leave out "
                "channels, interpolation and antialias."
            )
        self._set(channels=1, interpolation="nearest")

    def _bind(self, key: str, schema: Schema) -> Binding:
        feature = find_feature(schema, key)
        stored = layout = values_layout(feature, self._tolerates_absence, self.ragged)
        dtype = np.dtype(self.stored_dtype).newbyteorder("=")
        joins = self._joins_bytes and is_split(feature) and not self.ragged
        is_list = self.stored_shape or (feature.max_length > 1 and not feature.feature_list)
        if feature.type and (joins or (is_list and feature.type != "bytes")):
            # A list of numbers or bytes is one image, so its rows are those of a single value.
            stored, layout = Layout(key, feature.type), Layout(key, "bytes", 1)
            if self.stored_shape and feature.type == "float32":
                dtype = np.dtype(np.float32)
        default = default_item(self.default, dtype, self._frame_shape, key)
        if default is not None and self._frame_shape is None:  # With no size to fill, one pixel.
            shape = self._shape_of(1, 1)
            default = default_item(default_item(self.default, dtype, shape, key), dtype, None, key)

        def build(columns: Sequence[Column]) -> Output:
            items, faults, _ = read_decoded(columns)
            grouping = columns[0]
            if joins:
                grouping, items, faults = self._one_to_a_row(grouping, items, faults, dtype)
            return self._finish_pixels(arrange(layout, grouping, items, faults, default), columns)

        return Binding((stored, *size_layouts(self.stored_shape or (), schema)), build, 3)

    @property
    def _joins_bytes(self) -> bool:
        """Whether a row of single bytes is one image. Raw pixels could be one byte each."""
        return not (self.stored_shape and may_be_one_byte(self.stored_shape, self.stored_dtype))

    def _one_to_a_row(
        self, column: Column, items: Array, faults: Faults, dtype: np.dtype[Any]
    ) -> tuple[Column, Array, Faults]:
        """The server sends an image for each row that has bytes; the others get a blank."""
        assert column.counts is not None
        rows = np.repeat(np.arange(count := len(column.counts)), column.counts)
        if (column.counts != 1).any():
            given, items = items, np.zeros((count, *items.shape[1:]), items.dtype)
            if items.dtype == object:
                items.fill(np.zeros(self._shape_of(0, 0), dtype))
            items[rows] = given
        by_row = {int(rows[item]): fault for item, fault in faults.items()}
        return Column(items, present=column.counts > 0), items, by_row


@dataclass(frozen=True, repr=False)
class Video(Pixels):
    """A list of frames as `[B, T, H, W, C]`, padded with zeros; `batch.lengths` has their number.

    `frames` are chosen evenly over the clip, from its start, or from a random frame; in
    the last two, `stride` apart. `batch.starts` has the number of the first.
    """

    size: Any = None
    frames: int | None = None
    _: KW_ONLY
    sampling: Literal["even", "start", "random"] = "even"
    stride: int = 1

    _decoder = "video"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("sampling", self.sampling, "even", "start", "random")
        self._set(stride=whole_number("stride", self.stride, 1))
        if self.frames is not None:
            self._set(frames=whole_number("frames", self.frames, 1, 1 << 20))
        if self.stride > 1 and self.sampling == "even" and self.frames:
            raise RequestError("stride needs sampling to be 'start' or 'random'.")

    @property
    def _may_start_later(self) -> bool:
        """Whether a clip can begin after its first frame. One even frame is the middle one."""
        return self.sampling == "random" or (self.sampling == "even" and self.frames == 1)

    def _bind(self, key: str, schema: Schema) -> Binding:
        layout = Layout(find_feature(schema, key).name, "bytes")
        dtype = np.dtype(self.stored_dtype).newbyteorder("=")
        default = default_item(self.default, dtype, (), key)

        def build(columns: Sequence[Column]) -> Output:
            clips, faults, notes = read_decoded(columns)
            output = padded_output(clips, faults, notes, default, self._may_start_later)
            return clear_padding(self._finish_pixels(output, columns), self)

        return Binding((layout, *size_layouts(self.stored_shape or (), schema)), build, 3)
