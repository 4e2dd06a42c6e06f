"""Arrays in .npy, .npz, HDF5, idx and pickle files, with a record for each row.

Arrays of different names go side by side, and those of one name follow one another.
"""

import contextlib
import math
import os
import pickle
import re
import struct
import zipfile
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from shardserve_client.errors import DataError, RequestError

from ..options import Arrays, parse_select, require_known
from ..reading import Reading, extra, readable, rows_in_a_chunk
from .columnar import Time, encode_rows, require_one_unit

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_OBJECT_BYTES = 4096
"""A guess at the size of a row that is a Python object."""

_Opener = Callable[[], AbstractContextManager[IO[bytes]]]


class _Array(NamedTuple):
    """An array in a file, which is read a run of rows at a time."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    runs: Callable[[int], Generator[Any, None, None]]
    """Takes the number of rows in a run."""

    @property
    def row_bytes(self) -> int:
        size = _OBJECT_BYTES if self.dtype.hasobject else self.dtype.itemsize
        return size * math.prod(self.shape[1:])


def read(paths: Sequence[Path], options: Arrays, reading: Reading) -> Iterator[list[bytes]]:
    parts: dict[str, list[_Array]] = defaultdict(list)
    for path in paths:
        for stored in _arrays_in(path, options.allow_pickle, reading):
            if stored.shape:
                parts[stored.name].append(stored)
            else:
                reading.note(f"Left out {stored.name!r}, which is one value and has no rows.")
    chosen = parse_select(options.select) or {name: name for name in parts}
    require_known("--select", "array", chosen.values(), parts)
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
    arrays: dict[str, _Array], options: Arrays, reading: Reading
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


def _arrays_in(path: Path, allow_pickle: bool, reading: Reading) -> list[_Array]:
    """The content decides the format."""
    opener = partial(reading.open, path, counts=False)
    with opener() as file:
        head = file.read(520)
    name = re.sub(r"(\.(npy|idx|pkl|pickle|gz|zstd?|bz2))+$", "", path.name, flags=re.I)
    with readable(path, ValueError, struct.error, pickle.UnpicklingError):
        if head.startswith(npy.MAGIC_PREFIX):
            return _npy(path, name, opener, allow_pickle)
        if head.startswith(b"PK"):
            return _npz(path, allow_pickle)
        if b"\x89HDF" in (head[:4], head[512:516]):
            return _hdf5(path, reading)
        if len(head) > 4 and head[:2] == b"\0\0" and head[2] in _IDX_TYPES and head[3]:
            return [_idx(path, head, opener)]
        if head.startswith(b"\x80"):
            _require_pickle(path, allow_pickle)
            with opener() as file:
                loaded = pickle.load(file, encoding="latin1")
                _require_no_more(path, file, b"\x80")
            return _in_memory(path, name, loaded)
    raise DataError(f"{path} is not a .npy, .npz, HDF5 or idx file.")


def _require_pickle(path: Path, is_allowed: bool) -> None:
    if not is_allowed:
        raise RequestError(
            f"{path} holds a pickle, which can run any code; pass --allow-pickle if you trust it."
        )


def _require_no_more(path: Path, file: IO[bytes], opening: bytes = npy.MAGIC_PREFIX) -> None:
    """Reading to the end also has a compressed file's checksum checked."""
    if file.read(len(opening)) == opening:
        raise DataError(f"{path} holds several arrays, one after another; save them as a .npz.")


def _npy(path: Path, name: str, opener: _Opener, allow_pickle: bool) -> list[_Array]:
    with opener() as file:
        version = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        # Only NumPy's own readers decode the field names of version 3.
        if not dtype.hasobject and not is_fortran and version < (3, 0):
            runs = partial(_stream, path, opener, file.tell(), shape, dtype)
            return [_Array(path, name, shape, dtype, runs)]
        if dtype.hasobject:
            _require_pickle(path, allow_pickle)
        elif path.suffix == ".npy":
            mapped = np.load(path, mmap_mode="r")
            file.seek(mapped.nbytes, os.SEEK_CUR)
            _require_no_more(path, file)
            return _in_memory(path, name, mapped)
    with opener() as file:
        loaded = npy.read_array(file, allow_pickle)
        _require_no_more(path, file)
    return _in_memory(path, name, loaded)


def _npz(path: Path, allow_pickle: bool) -> list[_Array]:
    @contextlib.contextmanager
    def opened(member: str) -> Iterator[IO[bytes]]:
        with readable(path), zipfile.ZipFile(path) as archive, archive.open(member) as file:
            yield file

    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
    found = (_npy(path, name[:-4], partial(opened, name), allow_pickle) for name in members)
    return [stored for arrays in found for stored in arrays]


def _idx(path: Path, head: bytes, opener: _Opener) -> _Array:
    """MNIST's format. Its labels become int64, as losses want them."""
    dtype, shape = np.dtype(_IDX_TYPES[head[2]]), struct.unpack_from(f">{head[3]}I", head, 4)
    is_label = len(shape) == 1 and dtype.kind in "iu"

    def runs(step: int) -> Generator[Any, None, None]:
        for rows in _stream(path, opener, 4 + 4 * len(shape), shape, dtype, step):
            yield rows.astype(np.int64) if is_label else rows

    return _Array(path, "label" if is_label else "image", shape, dtype, runs)


def _stream(
    path: Path, opener: _Opener, start: int, shape: tuple[int, ...], dtype: np.dtype[Any], step: int
) -> Generator[Any, None, None]:
    size = dtype.itemsize * math.prod(shape[1:])
    with opener() as file:
        file.read(start)
        for row in range(0, shape[0], step):
            count = min(step, shape[0] - row)
            if len(data := file.read(count * size)) < count * size:
                raise DataError(
                    f"{path}, byte {start + row * size + len(data)}: the array is cut short, in "
                    f"row {row + len(data) // size:,} of {shape[0]:,}."
                )
            yield np.frombuffer(data, dtype).reshape(count, *shape[1:])
        _require_no_more(path, file)


def _in_memory(path: Path, name: str, loaded: Any) -> list[_Array]:
    if isinstance(loaded, np.ndarray) and loaded.dtype.hasobject and not loaded.shape:
        loaded = loaded.item()
    if isinstance(loaded, dict):
        return [s for key, value in loaded.items() for s in _in_memory(path, str(key), value)]
    if isinstance(loaded, list | tuple):
        loaded = np.fromiter(loaded, object, len(loaded))
    array = np.asarray(loaded)

    def runs(step: int) -> Generator[Any, None, None]:
        return (array[row : row + step] for row in range(0, len(array), step))

    return [_Array(path, name, array.shape, array.dtype, runs)]


def _hdf5(path: Path, reading: Reading) -> list[_Array]:
    h5py = extra("h5py", "hdf5")
    found = []

    def runs(name: str, step: int) -> Generator[Any, None, None]:
        with readable(path, UnicodeError), h5py.File(path, "r") as file:
            dataset = file[name]
            strings = h5py.check_string_dtype(dataset.dtype)
            source = dataset.asstr() if strings and strings.encoding == "utf-8" else dataset
            for row in range(0, len(dataset), step):
                yield source[row : row + step]

    def visit(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset):
            found.append(_Array(path, name, node.shape or (), node.dtype, partial(runs, name)))

    def visit_link(name: str, link: Any) -> None:
        if isinstance(link, h5py.ExternalLink):
            reading.note(f"Left out {name!r}, which is a link to {link.filename}.")

    with h5py.File(path, "r") as file:
        file.visititems(visit)
        file.visititems_links(visit_link)
    return found
