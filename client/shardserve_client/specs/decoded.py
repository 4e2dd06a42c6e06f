"""Specs that turn each bytes value into something else."""

import codecs
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arguments import whole_number
from ..columns import Array, Column, Layout, object_array, offsets_of, packed_bytes, stored_values
from ..errors import RequestError, RowError
from ..ragged import Ragged
from ..schema import Feature, Schema, find_feature
from . import rows
from .base import Binding, Output, Spec, as_tuple
from .numbers import Numeric, numeric_dtype


def values_layout(feature: Feature, has_default: bool, ragged_if_optional: bool = False) -> Layout:
    """A row for each record as the schema shapes it: one value, n values, or any number."""
    if feature.feature_list:
        return Layout(feature.name, "bytes", 1 if feature.length == 1 else None, keep_steps=True)
    single = feature.max_length <= 1 and (has_default or not ragged_if_optional)
    width = 1 if single else feature.length
    return Layout(feature.name, "bytes", width, required=not has_default)


def arrange(
    layout: Layout,
    column: Column,
    count: int,
    decode: Callable[[Array | None], Array],
    default: Array | None,
) -> Output:
    """Decode a column's `count` values and lay them out in rows.

    `decode` gives an item for each value, or for each that a mask chooses, and raises RowError
    with the item's number. `default` is one item.
    """
    if layout.width is None or layout.keep_steps:
        ragged = rows.ragged_rows(np.empty(count, bool), column, 1)
        ragged = rows.map_items(ragged, lambda _: decode(None))
        if default is None:
            return Output(ragged)
        return Output(rows.fill_empty_rows(ragged, default[None]), None, ragged.lengths > 0)

    width, present = layout.width, column.present
    chosen = None if present is None or present.all() else np.repeat(present, width)
    try:
        items = decode(chosen)
    except RowError as error:
        place = error.row if chosen is None else np.flatnonzero(chosen)[error.row]
        raise RowError(place // width, error.problem) from None
    if chosen is not None:
        decoded, items = items, np.empty((count, *items.shape[1:]), items.dtype)
        items[chosen], items[~chosen] = decoded, default
    if width > 1:
        items = items.reshape(count // width, width, *items.shape[1:])
    return Output(items, None, present)


def convert_output(spec: Numeric, output: Output, axes_after_channel: int = 0) -> Output:
    """Apply the spec's cast and normalisation to decoded arrays, however they are held."""
    if not spec._converts:
        return output

    def convert(items: Array) -> Array:
        if items.dtype != object:
            return spec._convert(items, axes_after_channel)
        for place in np.ndindex(items.shape):
            try:
                items[place] = spec._convert(items[place][None], axes_after_channel)[0]
            except RowError as error:
                raise RowError(place[0], error.problem) from None
        return items

    value = output.value
    converted = rows.map_items(value, convert) if isinstance(value, Ragged) else convert(value)
    return output._replace(value=converted)


@dataclass(frozen=True, repr=False)
class Text(Spec):
    """Bytes values as `str`, in the shape that they would have as bytes."""

    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except (LookupError, TypeError):
            raise RequestError(f"There is no text encoding {self.encoding!r}.") from None

    def _bind(self, key: str, schema: Schema) -> Binding:
        default = None
        if self.default is not None:
            default = rows.default_array(self.default, np.dtype(object), key, text=True)
            default = rows.default_row(default, (), key)
        feature = find_feature(schema, key)
        layout = values_layout(feature, default is not None, ragged_if_optional=True)

        def build(columns: Sequence[Column]) -> Output:
            values = stored_values(columns[0], "bytes")

            def decode(chosen: Array | None) -> Array:
                return self._decode((values if chosen is None else values[chosen]).tolist())

            return arrange(layout, columns[0], len(values), decode, default)

        return Binding((layout,), build)

    def _decode(self, values: list[bytes]) -> Array:
        texts: list[str] = []
        try:
            for value in values:
                texts.append(value.decode(self.encoding))
        except UnicodeError as error:
            raise RowError(len(texts), f"is not {self.encoding} text ({error})") from None
        return object_array(texts, len(texts))


@dataclass(frozen=True, repr=False)
class Raw(Numeric):
    """Bytes read as an array of `stored_dtype`, little-endian unless it says otherwise.

    A size in `shape` may be -1, or the name of an int64 feature. `transpose` then reorders the
    axes: `(1, 2, 0)` makes planar pixels HWC.
    """

    stored_dtype: Any
    shape: Any = (-1,)
    transpose: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        dtype = numeric_dtype("stored_dtype", self.stored_dtype)
        shape = tuple(
            size if isinstance(size, str) else whole_number("Each size in shape", size, -1)
            for size in as_tuple(self.shape)
        )
        if shape.count(-1) > 1 or 0 in shape:
            raise RequestError(f"shape may have one -1 and no 0, so {shape} will not do.")
        self._set(stored_dtype=dtype.str if dtype.str[0] == ">" else dtype.name, shape=shape)
        if self.transpose is not None:
            axes = tuple(whole_number("Each axis", axis) for axis in as_tuple(self.transpose))
            if sorted(axes) != list(range(len(shape))):
                raise RequestError(f"transpose must reorder {len(shape)} axes; {axes} does not.")
            self._set(transpose=axes)

    def _bind(self, key: str, schema: Schema) -> Binding:
        feature = find_feature(schema, key)
        layout = values_layout(feature, self.default is not None)
        named = [size for size in self.shape if isinstance(size, str)]
        size_layouts = [
            Layout(find_feature(schema, name).name, "int64", 1, required=self.default is None)
            for name in named
        ]
        shape = None if named else self._fixed_shape(feature)
        default = self._default_item(key, shape)

        def build(columns: Sequence[Column]) -> Output:
            data, sizes = packed_bytes(columns[0])

            def decode(chosen: Array | None) -> Array:
                keep = slice(None) if chosen is None else chosen
                if shape is not None:
                    return self._view(data, sizes[keep], shape)
                owners = _row_of_each_value(layout, columns[0], len(sizes))[keep]
                named_sizes = [column.values[owners].tolist() for column in columns[1:]]
                return self._view_each(
                    data, sizes[keep], dict(zip(named, named_sizes, strict=True))
                )

            return convert_output(self, arrange(layout, columns[0], len(sizes), decode, default))

        return Binding((layout, *size_layouts), build)

    def _fixed_shape(self, feature: Feature) -> tuple[int, ...] | None:
        if -1 not in self.shape:
            return tuple(self.shape)
        if feature.max_bytes and feature.min_bytes == feature.max_bytes:
            return self._resolve(self.shape, feature.max_bytes)
        return None

    def _resolve(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        """Replace -1 by as much as fits in `size` bytes."""
        others = abs(math.prod(shape)) * np.dtype(self.stored_dtype).itemsize
        return tuple(size // max(others, 1) if length == -1 else length for length in shape)

    def _view(self, data: Array, sizes: Array, shape: tuple[int, ...]) -> Array:
        dtype = np.dtype(self.stored_dtype)
        expected = math.prod(shape) * dtype.itemsize
        for place in np.flatnonzero(sizes != expected)[:1]:
            wanted = f"whole items of shape {self.shape}" if -1 in self.shape else f"shape {shape}"
            amount = "" if -1 in self.shape else f"{expected:,} bytes, for "
            raise RowError(
                place, f"should be {amount}{wanted} of {dtype.name}, but is {sizes[place]:,} bytes"
            )
        items = (data != 0 if dtype.kind == "b" else data.view(dtype)).reshape(len(sizes), *shape)
        if self.transpose is not None:
            items = items.transpose(0, *(axis + 1 for axis in self.transpose))
        native: Array = np.require(items, dtype.newbyteorder("="), ["C", "A", "W"])
        return native

    def _view_each(self, data: Array, sizes: Array, named: dict[str, list[int]]) -> Array:
        items = np.empty(len(sizes), object)
        offsets = offsets_of(sizes).tolist()
        for place, size in enumerate(sizes.tolist()):
            for name, lengths in named.items():
                if lengths[place] < 0:
                    raise RowError(place, f"cannot take {lengths[place]} from {name!r} as a size")
            shape = tuple(named[axis][place] if axis in named else axis for axis in self.shape)
            value = data[offsets[place] : offsets[place + 1]]
            try:
                view = self._view(value, sizes[place : place + 1], self._resolve(shape, size))
            except RowError as error:
                raise RowError(place, error.problem) from None
            items[place] = view[0, ...]
        return items

    def _default_item(self, key: str, shape: tuple[int, ...] | None) -> Array | None:
        """The default is bytes as they would be stored, or the numbers that they would give."""
        if self.default is None:
            return None
        dtype = np.dtype(self.stored_dtype).newbyteorder("=")
        if isinstance(self.default, bytes) and self.default:
            data = np.frombuffer(self.default, np.uint8)
            wanted = shape or self._resolve(self._unnamed_shape(), len(data))
            try:
                item = self._view(data, np.array([len(data)]), wanted)[0, ...]
            except RowError as error:
                raise RequestError(f"The default of {key!r} {error.problem}.") from None
        elif shape is None:
            item = rows.default_array(self.default or (), dtype, key)
        else:
            final = tuple(shape[axis] for axis in self.transpose or range(len(shape)))
            numbers = rows.default_array(0 if self.default == b"" else self.default, dtype, key)
            item = np.broadcast_to(rows.default_row(numbers, final, key), final)
        return item if shape is not None else object_array([item], 1).reshape(())

    def _unnamed_shape(self) -> tuple[int, ...]:
        return (-1,) if any(isinstance(size, str) for size in self.shape) else tuple(self.shape)


def _row_of_each_value(layout: Layout, column: Column, count: int) -> Array:
    if layout.width is not None and not layout.keep_steps:
        return np.arange(count) // layout.width
    ragged = rows.ragged_rows(np.empty(count, bool), column, 1)
    owners = np.repeat(np.arange(len(ragged)), ragged.lengths)
    return np.repeat(owners, ragged.values.lengths) if isinstance(ragged.values, Ragged) else owners
