"""The spec for bytes that hold an array."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from ..core import buffers
from ..core.arguments import one_of, whole_number
from ..core.columns import Array, Column, Layout, offsets_of, packed_bytes
from ..core.schema import Feature, Schema, find_feature
from ..errors import RequestError
from .base import Binding, Output, as_tuple, memory_claim, require_possible
from .decoded import BadValueError, Decodable, Faults, arrange, default_item, owners, values_layout
from .numbers import numeric_dtype
from .split_bytes import is_split, may_be_one_byte, one_to_a_row

MAX_INFLATED_BYTES = 1 << 30
MAX_INFLATED_BATCH_BYTES = 2 << 30

Shape = tuple[int, ...]


def as_named_shape(value: Any) -> tuple[int | str, ...]:
    """Sizes, at most one -1, and names of features that hold sizes."""
    shape = tuple(
        size if isinstance(size, str) else whole_number("Each size in a shape", size, -1)
        for size in as_tuple(value)
    )
    if shape.count(-1) > 1 or 0 in shape:
        raise RequestError(f"A shape may have one -1 and no 0, so {shape} will not do.")
    require_possible(shape)
    return shape


def as_stored_dtype(value: Any) -> str:
    dtype = numeric_dtype("stored_dtype", value)
    return dtype.str if dtype.str[0] == ">" else dtype.name


def size_layouts(shape: Sequence[int | str], schema: Schema) -> list[Layout]:
    names = [size for size in shape if isinstance(size, str)]
    return [Layout(find_feature(schema, name).name, "int64") for name in names]


def shapes_by_value(
    shape: Sequence[int | str], size_columns: Sequence[Column], row_of: Array, is_ragged: bool
) -> list[Shape | None]:
    """Each value's shape, or None if a size is missing.

    A named feature gives one size or several. In ragged rows, each value takes an equal share of
    them, if they divide so; otherwise all of a row's values have the same.
    """
    named = []
    for column in size_columns:
        assert column.counts is not None
        sizes, offsets = column.values.tolist(), offsets_of(column.counts).tolist()
        named.append([sizes[start:stop] for start, stop in pairwise(offsets)])
    totals = np.bincount(row_of).tolist()
    firsts = offsets_of(np.array(totals, int)).tolist()
    shapes: list[Shape | None] = []
    for index, row in enumerate(row_of.tolist()):
        found: list[int] = []
        given = iter([by_row[row] for by_row in named])
        is_whole = all(by_row[row] and min(by_row[row]) >= 0 for by_row in named)
        for size in shape:
            sizes = next(given) if isinstance(size, str) else [size]
            share, uneven = divmod(len(sizes), totals[row])
            start = (index - firsts[row]) * share
            found += sizes if uneven or not is_ragged else sizes[start : start + share]
        shapes.append(tuple(found) if is_whole else None)
    return shapes


def resolve(shape: Shape | None, dtype: np.dtype[Any], size: int) -> Shape:
    """The shape, with any -1 worked out, that `size` bytes fill."""
    if shape is None:
        raise BadValueError("has a size that is missing or negative")
    step = abs(math.prod(shape)) * dtype.itemsize
    if -1 not in shape and size != step:
        raise BadValueError(
            f"should be {step:,} bytes, for shape {shape} of {dtype.name}, but is {size:,} bytes"
        )
    if size % max(step, 1) or (size and not step):
        raise BadValueError(f"should fill shape {shape} of {dtype.name}, but is {size:,} bytes")
    return tuple(size // max(step, 1) if length == -1 else length for length in shape)


@dataclass(frozen=True, repr=False)
class Raw(Decodable):
    """Bytes read as an array of `stored_dtype`, little-endian unless it says otherwise.

    A size in `shape` may be -1, or the name of an int64 feature. `transpose` then reorders the
    axes: `(1, 2, 0)` makes planar pixels HWC. `ragged` gives Ragged rows of arrays even where
    every record has as many values.
    """

    stored_dtype: Any
    shape: Any = (-1,)
    transpose: Any = None
    _: KW_ONLY
    compression: Literal["zlib"] | None = None
    ragged: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("compression", self.compression, None, "zlib")
        one_of("ragged", self.ragged, False, True)
        shape = as_named_shape(self.shape)
        self._set(stored_dtype=as_stored_dtype(self.stored_dtype), shape=shape)
        if self.transpose is not None:
            axes = tuple(whole_number("Each axis", axis) for axis in as_tuple(self.transpose))
            # A named feature may hold several sizes.
            rank = len(axes if any(isinstance(size, str) for size in shape) else shape)
            if sorted(axes) != list(range(rank)):
                raise RequestError(f"transpose must reorder {len(shape)} axes; {axes} does not.")
            self._set(transpose=axes)

    def _bind(self, key: str, schema: Schema) -> Binding:
        feature = find_feature(schema, key)
        stored = layout = values_layout(feature, self._tolerates_absence, self.ragged)
        if joins := self._joins(feature):
            stored, layout = Layout(key, "bytes"), Layout(key, "bytes", 1)
            feature = replace(feature, min_bytes=feature.length, max_bytes=feature.length)
        shape = self._fixed_shape(feature)
        default = self._default_item(key, shape)
        size = None if shape is None or self.compression else self._size(shape)

        def build(columns: Sequence[Column]) -> Output:
            if joins:
                columns = [one_to_a_row(columns[0]), *columns[1:]]
            data, sizes = packed_bytes(columns[0])
            if shape is not None and size is not None and not np.count_nonzero(sizes != size):
                return self._finish(
                    arrange(layout, columns[0], self._view(data, len(sizes), shape), {}, default)
                )
            row_of = owners(layout, columns[0], len(sizes))
            shapes = shapes_by_value(
                self.shape if shape is None else shape, columns[1:], row_of, layout.is_ragged
            )
            items, faults = self._view_each(data, sizes, shapes, shape)
            return self._finish(arrange(layout, columns[0], items, faults, default))

        return Binding((stored, *size_layouts(self.shape, schema)), build)

    def _joins(self, feature: Feature) -> bool:
        """Whether a record's values are the bytes of one array."""
        is_longer = self.compression or not may_be_one_byte(self.shape, self.stored_dtype)
        return bool(is_longer) and is_split(feature) and not self.ragged

    def _size(self, shape: Shape) -> int:
        return math.prod(shape) * int(np.dtype(self.stored_dtype).itemsize)

    def _fixed_shape(self, feature: Feature) -> Shape | None:
        if any(isinstance(size, str) for size in self.shape):
            return None
        if -1 not in self.shape:
            return tuple(self.shape)
        size, step = feature.max_bytes, -self._size(self.shape)
        if size and size == feature.min_bytes and not size % step and not self.compression:
            return resolve(self.shape, np.dtype(self.stored_dtype), size)
        return None

    def _view(self, data: Array, count: int, shape: Shape) -> Array:
        dtype = np.dtype(self.stored_dtype)
        items = (data != 0 if dtype.kind == "b" else data.view(dtype)).reshape(count, *shape)
        if self.transpose is not None:
            if len(shape) != len(self.transpose):
                raise BadValueError(f"has shape {shape}, which {self.transpose} cannot transpose")
            items = items.transpose(0, *(axis + 1 for axis in self.transpose))
        return items if dtype.isnative and items.flags.carray else _native_copy(items)

    def _view_one(self, data: Array, shape: Shape | None) -> Array:
        if self.compression:
            is_known = shape is not None and -1 not in shape
            data = _inflate(data, self._size(shape or ()) if is_known else MAX_INFLATED_BYTES)
        resolved = resolve(shape, np.dtype(self.stored_dtype), len(data))
        try:
            return self._view(data, 1, resolved)[0, ...]
        except ValueError:
            raise BadValueError(f"has shape {resolved}, which no array can have") from None

    def _view_each(
        self, data: Array, sizes: Array, shapes: Sequence[Shape | None], fixed: Shape | None
    ) -> tuple[Array, Faults]:
        blank_shape = (0,) * len(self.transpose or self.shape) if fixed is None else fixed
        if fixed is not None and self.transpose:
            blank_shape = tuple(fixed[axis] for axis in self.transpose)
        dtype = np.dtype(self.stored_dtype).newbyteorder("=")
        claim = memory_claim.get() or (lambda size: None)
        claim(len(sizes) * self._size(blank_shape))
        # Zeros take no memory until they are written to, which a vast, wrong shape never is.
        items = np.zeros((len(sizes), *blank_shape), dtype)
        if fixed is None:
            items = np.empty(len(sizes), object)
            items.fill(np.zeros(blank_shape, dtype))
        faults, total = {}, 0
        for index, (start, stop) in enumerate(pairwise(offsets_of(sizes).tolist())):
            try:
                item = self._view_one(data[start:stop], shapes[index])
            except BadValueError as error:
                faults[index] = str(error)
                continue
            if self.compression and (total := total + item.nbytes) > MAX_INFLATED_BATCH_BYTES:
                raise RequestError(
                    f"A batch inflates to over {MAX_INFLATED_BATCH_BYTES:,} bytes, the limit.",
                    "batch_too_large",
                )
            claim(item.nbytes if self.compression and fixed is None else 0)
            items[index] = item
        return items, faults

    def _default_item(self, key: str, shape: Shape | None) -> Array | None:
        """The default is bytes as they would be stored, or the numbers that they would give."""
        default = self.default
        if isinstance(default, bytes) and default:
            unnamed = (-1,) if any(isinstance(size, str) for size in self.shape) else self.shape
            try:
                default = self._view_one(np.frombuffer(default, np.uint8), shape or unnamed)
            except BadValueError as error:
                raise RequestError(f"The default of {key!r} {error}.") from None
        if shape is not None and self.transpose:
            shape = tuple(shape[axis] for axis in self.transpose)
        return default_item(default, np.dtype(self.stored_dtype).newbyteorder("="), shape, key)


def _native_copy(items: Array) -> Array:
    """A contiguous copy, in the machine's byte order."""
    copy = buffers.empty(items.shape, items.dtype.newbyteorder("="))
    if items.ndim > 2 and items.shape[-1] <= 4 and items.strides[-1] > items.itemsize:
        for channel in range(items.shape[-1]):  # Of planar pixels: the inner loop is then long.
            copy[..., channel] = items[..., channel]
    else:
        copy[...] = items
    return copy


def _inflate(data: Array, expected: int) -> Array:
    """Goes somewhat past what is expected, so that an error can mostly give the true size."""
    stream, most = zlib.decompressobj(), min(2 * expected + (1 << 20), MAX_INFLATED_BYTES)
    try:
        inflated = stream.decompress(data.data, most)
    except zlib.error as error:
        raise BadValueError(f"is not zlib data ({error})") from None
    if not stream.eof:
        raise BadValueError(f"is zlib data that is cut short, or exceeds {most:,} bytes")
    return np.frombuffer(inflated, np.uint8)
