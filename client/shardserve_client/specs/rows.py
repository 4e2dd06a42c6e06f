"""Arranging a column's items into rows, with defaults where a row has none."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ..core.columns import Array, Column, offsets_of
from ..core.ragged import Ragged
from ..errors import RequestError, RowError
from .numbers import checked_cast

T = TypeVar("T")


def default_array(default: Any, dtype: np.dtype[Any], key: str, text: bool = False) -> Array:
    """The default as values of the feature's own type, which must hold it."""
    try:
        if dtype.kind == "O":
            convert = np.frompyfunc(_as_text if text else _as_bytes, 1, 1)
            return np.array(convert(np.array(default, object)), object)
        given = np.array(default)
        if given.dtype.kind not in "biufc" or (dtype.kind in "iu" and (given % 1).any()):
            raise TypeError
        return checked_cast(given[None], dtype)[0, ...]
    except (TypeError, ValueError, RowError):
        wanted = "text" if text else "bytes" if dtype.kind == "O" else dtype
        raise RequestError(f"The default of {key!r} must be {wanted}, not {default!r}.") from None


def _as_bytes(value: Any) -> bytes:
    return value.encode() if isinstance(value, str) else b"".join([value])


def _as_text(value: Any) -> str:
    return _as_bytes(value).decode()


def default_row(default: Array, shape: tuple[int, ...], key: str) -> Array:
    """One value for all elements, or a value each."""
    if default.size == 1:
        return default.reshape(())
    if default.size != np.prod(shape):
        raise RequestError(
            f"The default of {key!r} has {default.size} values, which do not fill shape {shape}."
        )
    return default.reshape(shape)


def default_items(default: Array, shape: tuple[int, ...], key: str) -> Array:
    """The items of a row of varying length."""
    if default.size % np.prod(shape):
        return np.broadcast_to(default_row(default, shape, key), (1, *shape))
    return default.reshape(-1, *shape)


def ragged_rows(items: Array, column: Column, item_size: int) -> Ragged:
    """Rows of `items`, each made of `item_size` values; nested if steps vary in length."""
    rows: Array | Ragged = items
    if column.counts is not None:
        offsets = offsets_of(column.counts)
        rows = Ragged(rows, offsets if item_size == 1 else offsets // item_size)
    if column.steps is not None:
        rows = Ragged(rows, offsets_of(column.steps))
    assert isinstance(rows, Ragged)
    return rows


def divide(rows: Ragged, lengths: Column) -> Ragged:
    """Nest each row's items in rows of the lengths that the column gives it."""
    assert lengths.counts is not None
    inner, outer = offsets_of(lengths.values), offsets_of(lengths.counts)
    wrong = [*np.flatnonzero(inner[outer[1:]] != rows.offsets[1:])[:1]]
    wrong += [_row_at(outer, index) for index in np.flatnonzero(lengths.values < 0)[:1]]
    if wrong:
        raise RowError(min(wrong), "has not as many items as its row lengths add up to")
    return Ragged(Ragged(rows.values, inner), outer)


def require_whole_items(column: Column, shape: tuple[int, ...], item_size: int) -> None:
    if item_size == 1 or column.counts is None:
        return
    for index in np.flatnonzero(column.counts.astype(np.int64) % item_size)[:1]:
        row = index if column.steps is None else _row_at(offsets_of(column.steps), index)
        found = column.counts[index]
        raise RowError(row, f"should have whole items of shape {shape}, but has {found} values")


def fill_empty_rows(rows: Ragged, default: Array) -> Ragged:
    """Give each empty row the default's items; in nested rows, as one step."""
    empty = rows.lengths == 0
    if not empty.any():
        return rows
    filled: Ragged = _append_row(rows, default)[np.where(empty, len(rows), np.arange(len(rows)))]
    return filled


def _append_row(rows: Ragged, items: Array) -> Ragged:
    values: Array | Ragged
    if isinstance(rows.values, Ragged):
        values = _append_row(rows.values, items)
    else:
        values = np.concatenate([rows.values, items])
    return Ragged(values, np.append(rows.offsets, len(values)))


def map_items(rows: Ragged, function: Callable[[Array], Array]) -> Ragged:
    """Apply `function` to the innermost items. Its RowErrors come out naming the row."""
    try:
        inner = rows.values
        values = map_items(inner, function) if isinstance(inner, Ragged) else function(inner)
    except RowError as error:
        raise RowError(_row_at(rows.offsets, error.row), error.problem) from None
    return Ragged(values, rows.offsets)


def _row_at(offsets: Array, item: int) -> int:
    return int(np.searchsorted(offsets, item, "right")) - 1
