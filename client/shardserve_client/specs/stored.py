"""Specs that give the stored values themselves."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from ..core.arguments import one_of, whole_number
from ..core.columns import Array, Column, Layout, offsets_of, stored_values
from ..core.ragged import Ragged, pad
from ..core.schema import Feature, Schema, ValueType, find_feature
from ..errors import RequestError, RowError
from . import rows
from .base import Binding, Output, Spec, as_shape, as_tuple, frozen, memory_claim, require_possible
from .numbers import Numeric


@dataclass(frozen=True, repr=False)
class Record(Spec):
    """The serialized record, as `bytes`."""

    def _bind(self, key: str, schema: Schema) -> Binding:
        layout = Layout(None, "bytes", width=1)
        return Binding((layout,), lambda columns: Output(stored_values(columns[0], "bytes")))


@dataclass(frozen=True, repr=False)
class Fixed(Numeric):
    """Exactly the values that fill `shape`: `[B, *shape]`. A feature list's steps are joined."""

    shape: Any = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(shape=as_shape(self.shape))

    def _bind(self, key: str, schema: Schema) -> Binding:
        type = _value_type(self, find_feature(schema, key))
        layout = Layout(key, type, math.prod(self.shape), required=self.default is None)
        default = None
        if self.default is not None:
            default = rows.default_row(_default(self, type, key), self.shape, key)
            if default.ndim == 0 and repr(default.item()) in ("0", "0.0", "b''"):
                default = None  # The server leaves just that in a row without values.
        shape, converts = (-1, *self.shape), self._converts

        def build(columns: Sequence[Column]) -> Output:
            column = columns[0]
            values = stored_values(column, type)
            values = values.reshape(shape) if self.shape else values
            if default is not None and column.present is not None:
                values[~column.present] = default
            return Output(self._convert(values) if converts else values, None, column.present)

        return Binding((layout,), build)


@dataclass(frozen=True, repr=False)
class VarLen(Numeric):
    """Any number of items of `shape`, as Ragged.

    A feature list gives an item for each step, or nested rows of items if its steps differ in
    length; `nested` fixes that choice, and `flatten` joins the steps instead. `row_lengths`
    names features, outermost first, that divide a record's items into nested rows.
    """

    shape: Any = ()
    _: KW_ONLY
    flatten: bool = False
    nested: bool | None = None
    row_lengths: Any = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("flatten", self.flatten, False, True)
        one_of("nested", self.nested, None, False, True)
        self._set(row_lengths=as_tuple(self.row_lengths))
        if not all(isinstance(name, str) for name in self.row_lengths):
            raise RequestError(f"row_lengths must name features, not {self.row_lengths!r}.")
        self._set(shape=as_shape(self.shape))

    def _bind(self, key: str, schema: Schema) -> Binding:
        feature = find_feature(schema, key)
        size = math.prod(self.shape)
        nested = feature.length != size if self.nested is None else self.nested
        keep_steps = feature.feature_list and not self.flatten and not self.row_lengths
        type = _value_type(self, feature)
        layout = Layout(key, type, size if keep_steps and not nested else None, keep_steps)
        default = _default_items(self, type, key)

        def build(columns: Sequence[Column]) -> Output:
            ragged, present = _read_rows(columns[0], type, self.shape, default)
            for lengths in reversed(columns[1:]):
                ragged = rows.divide(ragged, lengths)
            converted = rows.map_items(ragged, self._convert) if self._converts else ragged
            return Output(converted, None, present)

        dividers = [Layout(find_feature(schema, name).name, "int64") for name in self.row_lengths]
        return Binding((layout, *dividers), build)


@dataclass(frozen=True, repr=False)
class Padded(Numeric):
    """Items of `shape`, padded with `fill` to `length` or to the batch's longest row.

    Each step of a feature list is one item, unless `flatten` joins them.
    """

    length: int | None = None
    shape: Any = ()
    fill: Any = 0
    overflow: Literal["error", "cut"] = "error"
    _: KW_ONLY
    flatten: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("overflow", self.overflow, "error", "cut")
        one_of("flatten", self.flatten, False, True)
        length = None if self.length is None else whole_number("length", self.length, 1)
        self._set(length=length, shape=as_shape(self.shape), fill=frozen(self.fill))
        require_possible((length, *self.shape))

    def _bind(self, key: str, schema: Schema) -> Binding:
        feature = find_feature(schema, key)
        keep_steps = feature.feature_list and not self.flatten
        type = _value_type(self, feature)
        layout = Layout(key, type, math.prod(self.shape) if keep_steps else None, keep_steps)
        default = _default_items(self, type, key)
        try:
            fill = self.fill.encode() if isinstance(self.fill, str) else self.fill
        except UnicodeEncodeError:
            raise RequestError(f"The fill {self.fill!r} is not valid text.") from None

        converts = self._converts
        # Plain integers, such as tokens, stay as narrow as they came until they are put in place.
        is_plain = (
            type == "int64" and not (keep_steps or self.shape or converts) and default is None
        )

        def build(columns: Sequence[Column]) -> Output:
            column, present = columns[0], None
            if is_plain:
                assert column.counts is not None
                items, lengths = self._fit(column.values, column.counts.astype(np.int64))
            else:
                ragged, present = _read_rows(column, type, self.shape, default)
                assert isinstance(ragged.values, np.ndarray)
                items, lengths = self._fit(ragged.values, ragged.lengths)
            if converts:
                ragged = rows.map_items(Ragged(items, offsets_of(lengths)), self._convert)
                assert isinstance(ragged.values, np.ndarray)
                items = ragged.values
            length = self.length or int(lengths.max(initial=0))
            dtype = np.dtype(np.int64) if is_plain else items.dtype
            if claim := memory_claim.get():
                claim(len(lengths) * length * math.prod(self.shape) * dtype.itemsize)
            return Output(pad(items, lengths, length, fill, dtype), lengths, present)

        return Binding((layout,), build)

    def _fit(self, items: Array, lengths: Array) -> tuple[Array, Array]:
        """The items that are kept, and their number in each row."""
        if self.length is None or lengths.max() <= self.length:
            return items, lengths
        if self.overflow == "error":
            row = int(np.argmax(lengths > self.length))
            raise RowError(
                row,
                f"should have at most {self.length} items, but has {lengths[row]}; "
                'overflow="cut" would keep the first ones',
            )
        kept = np.minimum(lengths, self.length)
        runs = np.stack([kept, lengths - kept], 1).ravel()
        return items[np.repeat(np.tile([True, False], len(kept)), runs)], kept


def infer_spec(feature: Feature) -> Fixed | VarLen:
    """The spec that holds every record of the dataset, in the plainest shape."""
    length = feature.length
    shape = (length,) if length and length > 1 else ()
    if feature.feature_list:
        return VarLen(shape, nested=length is None)
    return Fixed(shape) if length else VarLen()


def _value_type(spec: Numeric, feature: Feature) -> ValueType:
    """Where the spec contradicts the schema, its own type: the first record read says so."""
    if feature.type is not None:
        return "float32" if feature.type == "bytes" and spec._converts else feature.type
    kind = np.asarray(spec.default).dtype.kind
    return "bytes" if kind in "SU" else "int64" if kind in "biu" else "float32"


def _default(spec: Spec, type: ValueType, key: str) -> Array:
    return rows.default_array(spec.default, np.dtype(object if type == "bytes" else type), key)


def _default_items(spec: VarLen | Padded, type: ValueType, key: str) -> Array | None:
    if spec.default is None:
        return None
    return rows.default_items(_default(spec, type, key), spec.shape, key)


def _read_rows(
    column: Column, type: ValueType, shape: tuple[int, ...], default: Array | None
) -> tuple[Ragged, Array | None]:
    size = math.prod(shape)
    rows.require_whole_items(column, shape, size)
    ragged = rows.ragged_rows(stored_values(column, type).reshape(-1, *shape), column, size)
    if default is None:
        return ragged, None
    return rows.fill_empty_rows(ragged, default), ragged.lengths > 0
