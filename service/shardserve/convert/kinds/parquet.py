"""Parquet and Arrow files.

A struct gives a feature for each field, and a list of lists gives a feature list.
"""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from shardserve.catalog import key_runs
from shardserve.catalog.partitions import Values, is_partition, partition_of, values_of
from shardserve.catalog.trees import folders_of
from shardserve_client import Ragged
from shardserve_client.core.columns import object_array, offsets_of
from shardserve_client.errors import DataError

from ..encoder import Sparse
from ..options import Parquet, parse_select, require_known
from ..reading import Reading, extra, readable, rows_in_a_chunk
from .columnar import Time, encode_rows, require_one_unit

pa = extra("pyarrow", "parquet")
pq = extra("pyarrow.parquet", "parquet")
pc = extra("pyarrow.compute", "parquet")


def read(paths: Sequence[Path], options: Parquet, reading: Reading) -> Iterator[list[bytes]]:
    reading.expect_bytes(paths)
    chosen = parse_select(options.select)
    selected = list(dict.fromkeys(chosen.values()))
    folders = _partition_folders(paths)
    keys = _partition_columns(folders)
    stores_all = reading.stores_keys and not selected
    schemas = dict(_schemas(keys, selected)) if len(paths) > 1 else {}
    require_one_unit(
        time
        for path, schema in schemas.items()
        for field in schema
        if field.name in selected or not selected
        for time in _times(path, field.name, field.type)
    )

    def records(path: Path) -> Iterator[list[bytes]]:
        before, size, start = reading.report.done, path.stat().st_size, 0
        with readable(path, pa.ArrowException):
            for batch, share in _batches(path, selected, keys[path]):
                for name, value in keys[path].items():
                    if name not in batch.schema.names and (stores_all or name in selected):
                        reading.note(f"{name!r} is taken from the names of folders.")
                        batch = batch.append_column(name, pa.repeat(value, len(batch)))
                named = chosen or {name: name for name in batch.schema.names}
                if not chosen and len(named) < batch.num_columns:
                    raise DataError(f"{path} has two columns of one name.")
                leaves = [leaf for new, old in named.items() for leaf in _leaves(new, batch[old])]
                columns: dict[str, Any] = {}
                lists: dict[str, Any] = {}
                for name, array in leaves:
                    if name in columns or name in lists:
                        raise DataError(f"{path} has two columns that would be called {name!r}.")
                    if _is_varied(array.type) and _is_varied(array.type.value_type):
                        rows = iter(_values(name, array.drop_null(), reading))
                        lists[name] = [next(rows) if is_set else None for is_set in _valid(array)]
                    else:
                        values = _values(name, array.drop_null(), reading)
                        columns[name] = Sparse(values, _valid(array))
                yield encode_rows(path, start, len(batch), columns, lists, options.float32, reading)
                start += len(batch)
                reading.report.done = before + int(size * share)

    if reading.stores_keys or not any(folders.values()):
        yield from reading.each(records, paths)
        return
    counts = [0] * len(paths)
    for number, path in enumerate(paths):
        for chunk in records(path):
            counts[number] += len(chunk)
            yield chunk
    runs = zip(counts, map(folders.__getitem__, paths), strict=True)
    reading.sidecars[key_runs.NAME] = key_runs.serialize(runs)


def _schemas(keys: Mapping[Path, Collection[str]], names: list[str]) -> Iterator[tuple[Path, Any]]:
    """Those of the files that have rows."""
    for path, own in keys.items():
        with readable(path, pa.ArrowException):
            yield from [(path, batch.schema) for batch, _ in islice(_batches(path, names, own), 1)]


def _times(path: Path, name: str, type: Any) -> Iterator[Time]:
    if pa.types.is_temporal(type):
        yield Time(path, name, str(type), getattr(type, "unit", str(type)))
    elif pa.types.is_dictionary(type):
        yield from _times(path, name, type.value_type)
    for field in map(type.field, range(type.num_fields)):
        inner = f"{name}/{field.name}" if pa.types.is_struct(type) else name
        yield from _times(path, inner, field.type)


def _partition_folders(paths: Sequence[Path]) -> dict[Path, list[str]]:
    """Those below the folder that holds all the files, and those that it ends in."""
    whole = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100
    root = Path(os.path.commonpath([path.parent for path in whole]))
    return {
        path: list(filter(is_partition, folders_of(absolute, root, with_root=True)))
        for path, absolute in zip(paths, whole, strict=True)
    }


def _partition_columns(folders: Mapping[Path, list[str]]) -> dict[Path, dict[str, Any]]:
    """Each file's keys. Spark and Arrow write `year=2020/part.parquet` with no `year` in it."""
    partitions = list(map(partition_of, folders.values()))
    columns = {name: _as_arrow(values) for name, values in values_of(partitions).items()}
    return {
        path: {name: column[number] for name, column in columns.items()}
        for number, path in enumerate(folders)
    }


def _as_arrow(values: Values) -> Any:
    array = pa.array(values.items, mask=~values.present)
    with contextlib.suppress(pa.ArrowInvalid):  # Unless it is not UTF-8.
        return array.cast(pa.string()) if values.type == "bytes" else array
    return array


def _batches(path: Path, names: list[str], keys: Collection[str]) -> Iterator[tuple[Any, float]]:
    """Each with the share of the file that has then been read. It need not store the `keys`."""
    with path.open("rb") as file:
        head = file.read(6)
    if head.startswith(b"PAR1"):
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table:
            require_known("--select", "column", names, [*table.schema_arrow.names, *keys])
            stored = [name for name in names if name in table.schema_arrow.names]
            about, done = table.metadata, 0
            size = sum(about.row_group(n).total_byte_size for n in range(about.num_row_groups))
            step = rows_in_a_chunk(size // max(about.num_rows, 1))
            for batch in table.iter_batches(step, columns=stored if names else None):
                done += len(batch)
                yield batch, done / about.num_rows
        return
    if head != b"ARROW1" and not head.startswith(b"\xff\xff\xff\xff"):
        raise DataError(f"{path} is not a Parquet or Arrow file.")
    with pa.memory_map(str(path)) as source:
        if head == b"ARROW1":
            reader = pa.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(source)
        require_known("--select", "column", names, [*reader.schema.names, *keys])
        done = 0
        for batch in batches:
            batch.validate(full=True)
            size = batch.get_total_buffer_size()  # In older PyArrow, `nbytes` refuses list views.
            done += size
            step = rows_in_a_chunk(size // max(len(batch), 1))
            for row in range(0, len(batch), step):
                yield batch.slice(row, step), min(1, done / source.size())


def _is_varied(type: Any) -> bool:
    lists = pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType
    return isinstance(type, lists) and not pa.types.is_map(type)


def _valid(array: Any) -> Any:
    return array.is_valid().to_numpy(zero_copy_only=False).tolist()


def _offsets(array: Any) -> Any:
    return offsets_of(pc.list_value_length(array).fill_null(0).to_numpy())


def _leaves(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    """Arrays with no struct in them. A list of structs gives a list for each field."""
    type = array.type
    if pa.types.is_dictionary(type):
        yield from _leaves(name, array.dictionary_decode())
    elif isinstance(type, pa.BaseExtensionType) and not isinstance(type, pa.FixedShapeTensorType):
        yield from _leaves(name, array.storage)
    elif pa.types.is_struct(type):
        for field, child in zip(type, array.flatten(), strict=True):
            yield from _leaves(f"{name}/{field.name}", child)
    elif pa.types.is_map(type):
        entry = pa.struct([type.key_field, type.item_field])
        yield from _leaves(name, array.cast(pa.list_(entry)))
    elif _is_varied(type):
        offsets = pa.array(_offsets(array))
        for inner, items in _leaves(name, array.flatten()):
            yield inner, pa.LargeListArray.from_arrays(offsets, items, mask=array.is_null())
    elif not pa.types.is_null(type):
        yield name, array


def _values(name: str, array: Any, reading: Reading) -> Any:
    """A null left in the array is inside a list, and stays as None for the encoder to refuse."""
    type, kinds = array.type, pa.types
    if array.null_count:
        rows = iter(_values(name, array.drop_null(), reading))
        if kinds.is_floating(type):
            reading.note(f"Nulls inside the lists of {name!r} become NaN.")
            return array.to_numpy(zero_copy_only=False)
        return object_array((next(rows) if v else None for v in _valid(array)), len(array))
    if isinstance(type, pa.FixedShapeTensorType):
        return array.to_numpy_ndarray() if len(array) else []
    if kinds.is_fixed_size_list(type):
        items = _values(name, array.flatten(), reading)
        if isinstance(items, np.ndarray):
            return items.reshape(len(array), type.list_size, *items.shape[1:])
        return Ragged(items, _offsets(array))
    if _is_varied(type):
        return Ragged(_values(name, array.flatten(), reading), _offsets(array))
    if kinds.is_temporal(type):
        reading.note(f"{name!r} is {type}, and is stored as the integer that Arrow holds.")
        return (
            array.view(pa.int32() if type.bit_width == 32 else pa.int64()).to_numpy().astype("i8")
        )
    if kinds.is_decimal(type):
        array = array.cast(pa.string())
    elif kinds.is_integer(type) or kinds.is_floating(type) or kinds.is_boolean(type):
        return array.to_numpy(zero_copy_only=False)
    return object_array(array.to_pylist(), len(array))
