"""The base of the specs for encoded values, and the arranging of decoded items in rows."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..core.arguments import one_of
from ..core.columns import Array, Column, Layout, object_array
from ..core.ragged import Ragged
from ..core.schema import Feature
from ..errors import RowError
from . import rows
from .base import Output
from .numbers import Numeric

Faults = Mapping[int, str]
"""What is wrong, by the number of the value (or row) that it is wrong with."""


class BadValueError(Exception):
    """A value cannot be decoded. The message follows the feature's name in a sentence."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Decodable(Numeric, abstract=True):
    """A spec for encoded values. `on_error="mask"` masks a row that fails, which holds zeros."""

    on_error: Literal["error", "mask"] = "error"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("on_error", self.on_error, "error", "mask")

    @property
    def _tolerates_absence(self) -> bool:
        return self.default is not None or self.on_error == "mask"

    def _finish(self, output: Output, axes_after_channel: int = 0) -> Output:
        """Raise or mask the output's errors, then cast and normalise."""
        if output.errors and self.on_error == "error":
            raise output.errors[0]
        if not self._converts:
            return output

        def convert(items: Array) -> Array:
            if items.dtype != object:
                return self._convert(items, axes_after_channel)
            for index in np.ndindex(items.shape):
                try:
                    items[index] = self._convert(items[index][None], axes_after_channel)[0, ...]
                except RowError as error:
                    raise RowError(index[0], error.problem) from None
            return items

        value = output.value
        converted = rows.map_items(value, convert) if isinstance(value, Ragged) else convert(value)
        return output._replace(value=converted)


def values_layout(feature: Feature, optional: bool, ragged: bool = False) -> Layout:
    """A row for each record as the schema shapes it: one value, n values, or any number."""
    if feature.feature_list:
        return Layout(feature.name, "bytes", 1 if feature.length == 1 else None, keep_steps=True)
    width = None if ragged else 1 if feature.max_length <= 1 else feature.length
    return Layout(feature.name, "bytes", width, required=not optional)


def owners(layout: Layout, column: Column, count: int) -> Array:
    """The row of each of a column's `count` values."""
    if not layout.is_ragged:
        return np.arange(count) // (layout.width or 1)
    ragged = rows.ragged_rows(np.empty(count, bool), column, 1)
    found = np.repeat(np.arange(len(ragged)), ragged.lengths)
    return np.repeat(found, ragged.values.lengths) if isinstance(ragged.values, Ragged) else found


def arrange(
    layout: Layout, column: Column, items: Array, faults: Faults, default: Array | None
) -> Output:
    """Lay out in rows an item for each of the column's values, holes included.

    `default` is one item. The output's errors are the faults, and rows missing without a default.
    """
    present = column.present
    errors = {}
    if faults:
        row_of = owners(layout, column, len(items))
        errors = {int(row_of[index]): faults[index] for index in sorted(faults, reverse=True)}
    value: Array | Ragged
    if layout.is_ragged:
        value = rows.ragged_rows(items, column, 1)
        if default is not None:
            value, present = rows.fill_empty_rows(value, default[None]), value.lengths > 0
    else:
        width = layout.width or 1
        value = items.reshape(len(items) // width, width, *items.shape[1:]) if width > 1 else items
        for row in () if present is None else np.flatnonzero(~present).tolist():
            errors.pop(row, None)
            if default is None:
                errors[row] = "is missing, and has no default"
            else:
                value[row, ...] = default
    if default is not None and default.dtype == object:
        _unshare(value, default.item())
    found = [RowError(row, errors[row]) for row in sorted(errors)]
    return Output(value, present=None if default is None else present, errors=found)


def _unshare(value: Array | Ragged, default: Any) -> None:
    """Rows may be written to, so each needs its own copy of a default array."""
    while isinstance(value, Ragged):
        value = value.values
    for index, item in enumerate(value.flat if isinstance(default, np.ndarray) else ()):
        if item is default:
            value.flat[index : index + 1] = object_array([default.copy()], 1)


def default_item(
    default: Any, dtype: np.dtype[Any], shape: Sequence[int] | None, key: str
) -> Array | None:
    """Numbers that fill `shape`; or where shapes vary, an object that holds them as they are."""
    if default is None:
        return None
    blank = isinstance(default, bytes) and not default
    if shape is None:
        return object_array([rows.default_array(() if blank else default, dtype, key)], 1).reshape(
            ()
        )
    numbers = rows.default_array(0 if blank else default, dtype, key)
    return np.broadcast_to(rows.default_row(numbers, tuple(shape), key), shape)


def padded_output(
    items: Array,
    faults: Faults,
    notes: Mapping[str, Any],
    default: Array | None,
    may_start_later: bool,
) -> Output:
    """One item to a row, each a padded sequence. A row without one is all `default`."""
    counts, present = np.array(notes["lengths"], np.int64), None
    starts = None  # An older server does not say.
    if "starts" in notes or not may_start_later:
        starts = np.array(notes.get("starts", [0] * len(counts)), np.int64)
    if default is not None:
        present = (counts > 0) | np.isin(np.arange(len(counts)), list(faults))
        for row in np.flatnonzero(~present):
            items[row][...] = default
    errors = [RowError(row, faults[row]) for row in sorted(faults)]
    return Output(items, counts, present, errors=errors, starts=starts)


def clear_padding(output: Output, spec: Decodable) -> Output:
    """Padding is zero after normalising too."""
    assert output.lengths is not None
    for row, length in enumerate(output.lengths.tolist() if spec._normalises else ()):
        if output.present is None or output.present[row]:
            output.value[row][length:] = 0
    return output


# The server's decoders replace a stored column by two. The first keeps its rows (counts, steps,
# present) and holds the items: as one array if they have one shape, or else as bytes, end to
# end. The second holds JSON notes: "faults", and for items of many shapes, their "forms".


def read_decoded(columns: Sequence[Column]) -> tuple[Array, Faults, dict[str, Any]]:
    """The items, their faults, and the rest of the notes."""
    notes = json.loads(columns[1].values.tobytes())
    items, faults = columns[0].values, dict(notes["faults"])
    if "forms" in notes:
        items = object_array(_unpack(items, notes["forms"]), len(notes["forms"]))
        items = items[0] if notes.get("whole") else items
    return items, faults, notes


def _unpack(data: Array, forms: Sequence[Any]) -> Any:
    """Each form is a type and a shape; that of an array of bytes has their sizes for a type."""
    at = 0
    for kind, shape in forms:
        if isinstance(kind, str):
            item = np.ndarray(shape, np.dtype(kind), data, at).copy()
            at += item.nbytes
        else:
            item = np.empty(shape, object)
            for index, size in enumerate(kind):
                item.flat[index], at = data[at : at + size].tobytes(), at + size
        yield item
