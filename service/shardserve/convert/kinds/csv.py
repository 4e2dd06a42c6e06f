"""Delimited tables. One pass settles each column's type, and a second writes the records."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardserve_client.errors import DataError, RequestError

from ..encoder import Sparse
from ..options import Csv, parse_list, parse_pairs, require_known
from ..reading import Reading, chunked
from .delimited import Row, Table
from .inference import Numbers, Profile, describe_types, given_types, parser
from .text import TextFile

_Parsers = Mapping[str, Callable[[str], Any]]


def read(paths: Sequence[Path], options: Csv, reading: Reading) -> Iterator[list[bytes]]:
    reading.expect_bytes(paths, passes=2)
    given, defaults = given_types(options.types), parse_pairs("--defaults", options.defaults)
    missing = {"", *parse_list(options.missing)}
    tables = [Table(TextFile(path, options.encoding, reading), options) for path in paths]
    if not (tables := [table for table in tables if table.names]):
        return
    names = _common_names(tables)
    require_known("--types", "column", given, names)
    require_known("--defaults", "column", defaults, names)

    def profile(table: Table) -> Iterator[dict[str, Profile]]:
        yield _profile(table, given, missing, reading)

    profiles = list(reading.each(profile, tables))
    marks = [
        options.decimal or _decimal_mark(table, columns)
        for table, columns in zip(tables, profiles, strict=True)
    ]
    for table, mark in zip(tables, marks, strict=True):
        reading.note(f"Detected: {table.describe()}, decimal {mark}.")
    choices = {}
    for name in names:
        seen = [(columns[name], mark) for columns, mark in zip(profiles, marks, strict=True)]
        if name in given:
            choices[name] = given[name], ""
        else:
            choices[name] = _choose_type(name, seen, defaults.get(name), missing)
    reading.note(describe_types(choices))

    types = {name: type for name, (type, _) in choices.items() if type != "skip"}
    values = {name: _default(name, type, defaults.get(name)) for name, type in types.items()}

    def records(marked: tuple[Table, str]) -> Iterator[list[bytes]]:
        table, mark = marked
        parsers = {name: parser(type, mark, missing, values[name]) for name, type in types.items()}
        for rows in _chunks(table, reading.fault):
            yield _records(table, rows, types, parsers, reading)
        for omission in table.omissions():
            reading.note(omission)

    yield from reading.each(records, list(zip(tables, marks, strict=True)))


def _chunks(table: Table, fault: Callable[[str, str], None]) -> Iterator[list[Row]]:
    return chunked(table.rows(fault), lambda row: len("".join(row.cells)) + len(row.cells))


def _columns(table: Table, rows: Sequence[Row]) -> dict[str, Sequence[str]]:
    return dict(zip(table.names, zip(*(row.cells for row in rows), strict=True), strict=True))


def _common_names(tables: Sequence[Table]) -> list[str]:
    first = tables[0]
    for table in tables:
        if odd := sorted(set(table.names) ^ set(first.names)):
            raise DataError(
                f"{table.file.path} and {first.file.path} have different columns: only one has "
                f"{odd[0]!r}. Convert them separately."
            )
    return first.names


def _profile(
    table: Table, given: Mapping[str, str], missing: set[str], reading: Reading
) -> dict[str, Profile]:
    profiles = {name: Profile() for name in table.names}
    for rows in _chunks(table, (lambda *fault: None) if reading.skips_faults else reading.fault):
        lines = [row.line for row in rows]
        for name, cells in _columns(table, rows).items():
            if given.get(name) not in ("text", "skip"):
                profiles[name].add(cells, lines, missing, is_numeric=name in given)
    return profiles


def _decimal_mark(table: Table, profiles: Mapping[str, Profile]) -> str:
    """That which some column demands; else the one that goes with the delimiter, if it is used."""
    marked = {name: p for name, p in profiles.items() if p.marked and not p.text}
    demands = {next(iter(p.numbers)): name for name, p in marked.items() if len(p.numbers) == 1}
    if "point" in demands and (len(demands) == 1 or table.delimiter == ","):
        return "point"
    if len(demands) == 1:
        return "comma"
    for name, profile in marked.items():
        assert profile.marked
        line, cell = profile.marked
        where = f"{table.file.place(line)}: {cell!r} in the column {name!r}"
        if demands:
            raise DataError(
                f"{table.file.path} has decimal points in {demands['point']!r} and decimal commas "
                f"in {demands['comma']!r}; say which are numbers with --decimal."
            )
        if "," in cell or table.delimiter == ";":
            raise DataError(
                f"{where} may have a decimal mark or a thousands separator; say which mark is "
                "decimal with --decimal point or --decimal comma."
            )
    return "point"


def _choose_type(
    name: str, seen: list[tuple[Profile, str]], default: str | None, missing: set[str]
) -> tuple[str, str]:
    if default is not None:
        seen = [*seen, (Profile(), "point")]
        seen[-1][0].add([default], [0], missing)
    has_numbers = any(profile.has_numbers for profile, _ in seen)
    has_booleans = any(profile.has_booleans for profile, _ in seen)
    numbers = Numbers()
    for profile, mark in seen:
        if odd := profile.text or (None if mark in profile.numbers else profile.marked):
            where = f"line {odd[0]} has" if odd[0] else "its default is"
            return "text", f"{where} {odd[1][:40]!r}" if has_numbers else ""
        numbers.merge(profile.numbers[mark])
    if has_numbers == has_booleans:
        return "text", ""
    type, why = ("bool", "") if has_booleans else numbers.choose(name)
    markers = sorted({marker for profile, _ in seen for marker in profile.markers})
    absent = f"{', '.join(markers)} means no value" if markers and type != "text" else ""
    return type, "; ".join(filter(None, (why, absent)))


def _default(name: str, type: str, text: str | None) -> Any:
    if text is None or type == "text":
        return text
    try:
        return parser(type, "point", {""}, None)(text)
    except ValueError:
        raise RequestError(f"In --defaults: {name!r} is {type}, which {text!r} is not.") from None


def _records(
    table: Table, rows: list[Row], types: Mapping[str, str], parsers: _Parsers, reading: Reading
) -> list[bytes]:
    try:
        cells = _columns(table, rows) if rows else {}
        columns = {n: _column(c, types[n], parsers[n]) for n, c in cells.items() if n in types}
    except ValueError:
        valid = [row for row in rows if _is_valid(table, row, types, parsers, reading)]
        assert len(valid) < len(rows)
        return _records(table, valid, types, parsers, reading)
    return reading.encoder.batch(len(rows), columns)


def _column(cells: Sequence[str], type: str, parse: Callable[[str], Any]) -> Sparse:
    parsed = {cell: parse(cell) for cell in set(cells)}
    values = list(map(parsed.__getitem__, cells))
    held = [value for value in values if value is not None]
    present = [value is not None for value in values]
    return Sparse(held if type == "text" else np.array(held, type), present)


def _is_valid(
    table: Table, row: Row, types: Mapping[str, str], parsers: _Parsers, reading: Reading
) -> bool:
    for name, cell in zip(table.names, row.cells, strict=True):
        try:
            if name in parsers:
                parsers[name](cell)
        except ValueError:
            problem = f"{cell[:40]!r} in the column {name!r} is not {types[name]}"
            reading.fault(table.file.place(row.line), problem)
            return False
    return True
