"""What the array and Parquet converters share: encoding typed columns, and checking time units."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardserve_client import Ragged
from shardserve_client.errors import DataError, RowError
from shardserve_client.specs.numbers import checked_cast

from ..encoder import Sparse, UnstorableError
from ..reading import Reading


def encode_rows(
    path: Path,
    start: int,
    count: int,
    columns: Mapping[str, Any],
    lists: Mapping[str, Any],
    narrows: bool,
    reading: Reading,
) -> list[bytes]:
    def encode(count: int, *groups: Mapping[str, Any]) -> list[bytes]:
        features, steps = (
            {name: _narrowed(name, c) if narrows else c for name, c in group.items()}
            for group in groups
        )
        return reading.encoder.batch(count, features, steps or None)

    for name, column in columns.items():
        values = column.values if isinstance(column, Sparse) else column
        if not narrows and getattr(values, "dtype", None) == np.dtype(np.float64):
            reading.note(f"{name!r} is float64, so it is kept as raw bytes; --float32 rounds it.")
    try:
        return encode(count, columns, lists)
    except UnstorableError:
        records = []
        for row in range(count):
            try:
                records += encode(1, _one_row(columns, row), _one_row(lists, row))
            except UnstorableError as error:
                reading.fault(f"{path}, row {start + row}", str(error).rstrip("."))
        return records


def _one_row(columns: Mapping[str, Any], row: int) -> dict[str, Any]:
    def of(column: Any) -> Any:
        if not isinstance(column, Sparse):
            return column[row : row + 1]
        place = int(np.count_nonzero(column.present[:row]))
        return column.values[place : place + 1] if column.present[row] else [None]

    return {name: of(column) for name, column in columns.items()}


def _narrowed(name: str, column: Any) -> Any:
    if isinstance(column, Sparse):
        return column._replace(values=_narrowed(name, column.values))
    if isinstance(column, Ragged):
        return Ragged(_narrowed(name, column.values), column.offsets)
    if isinstance(column, list) or (isinstance(column, np.ndarray) and column.dtype.kind == "O"):
        return [_narrowed(name, row) for row in column]
    if not isinstance(column, np.ndarray) or column.dtype.name != "float64":
        return column
    try:
        return checked_cast(column, np.dtype(np.float32))
    except RowError as error:
        raise UnstorableError(f"{name!r} {error.problem}.") from None


class Time(NamedTuple):
    """A column of dates or times in one file."""

    path: Path
    name: str
    type: str
    unit: str


def require_one_unit(times: Iterable[Time]) -> None:
    """Times are stored as bare integers, so a feature's must all count the same unit."""
    firsts: dict[str, Time] = {}
    for time in times:
        if (first := firsts.setdefault(time.name, time)).unit != time.unit:
            raise DataError(
                f"{time.name!r} is {first.type} in {first.path}, but {time.type} in {time.path}. "
                "Save them in one unit, or leave it out with --select."
            )
