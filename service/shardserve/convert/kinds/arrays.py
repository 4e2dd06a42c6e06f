"""Arrays, with a record for each row.

Arrays of different names go side by side, and those of one name follow one another.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardserve_client.errors import DataError, RequestError, unknown_name

from .. import arguments
from ..options import Arrays
from ..reading import Reading
from .arrayfiles import Stored, arrays_in
from .chunks import rows_in_a_chunk
from .columnar import encode_rows
from .times import Time, require_one_unit


def read(paths: Sequence[Path], options: Arrays, reading: Reading) -> Iterator[list[bytes]]:
    parts: dict[str, list[Stored]] = defaultdict(list)
    for path in paths:
        for stored in arrays_in(path, options.allow_pickle, reading):
            if stored.shape:
                parts[stored.name].append(stored)
            else:
                reading.note(f"Left out {stored.name!r}, which is one value and has no rows.")
    chosen = arguments.renamings(options.select) or {name: name for name in parts}
    for old in set(chosen.values()) - parts.keys():
        raise RequestError(f"In --select: {unknown_name('array', old, parts)}")
    lengths = {old: [part.shape[0] for part in parts[old]] for old in chosen.values()}
    if len(set(map(tuple, lengths.values()))) > 1:
        found = ", ".join(f"{n} has {' + '.join(map(str, rows))}" for n, rows in lengths.items())
        raise DataError(f"The arrays differ in rows: {found}. Choose some with --select.")

    require_one_unit(
        Time(stored.path, name, rows.dtype.name, str(np.datetime_data(rows.dtype)))
        for old in chosen.values()
        for stored in parts[old]
        for name, rows in _fields(old, np.empty(0, stored.dtype))
        if rows.dtype.kind in "mM"
    )

    reading.report.total = sum(next(iter(lengths.values()), []))
    groups = zip(*(parts[old] for old in chosen.values()), strict=True)
    named = [dict(zip(chosen, group, strict=True)) for group in groups]
    yield from reading.each(lambda arrays: _side_by_side(arrays, options, reading), named)


def _side_by_side(
    arrays: dict[str, Stored], options: Arrays, reading: Reading
) -> Iterator[list[bytes]]:
    first = next(iter(arrays.values()))
    step = rows_in_a_chunk(sum(stored.row_bytes for stored in arrays.values()))
    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(contextlib.closing(s.runs(step))) for s in arrays.values()]
        for number, run in enumerate(zip(*runs, strict=True)):
            fields = (pair for named in zip(arrays, run, strict=True) for pair in _fields(*named))
            columns = {name: _storable(rows) for name, rows in fields}
            count = len(run[0])
            yield encode_rows(
                first.path, number * step, count, columns, {}, options.float32, reading
            )
            reading.report.done += count


def _fields(name: str, rows: Any) -> Iterator[tuple[str, Any]]:
    if rows.dtype.names:
        for field in rows.dtype.names:
            yield from _fields(f"{name}/{field}", rows[field])
    else:
        yield name, rows


def _storable(rows: Any) -> Any:
    is_time = rows.dtype.kind in "mM"
    return np.ma.array(rows.astype(np.int64), mask=np.isnat(rows)) if is_time else rows
