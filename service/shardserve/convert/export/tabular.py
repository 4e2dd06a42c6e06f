"""Writing one file of JSON Lines, Parquet or NumPy arrays from runs of columns."""

import contextlib
import gzip
import json
import shutil
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from shardserve_client import Ragged
from shardserve_client.core.columns import Array
from shardserve_client.core.lossless import to_json
from shardserve_client.errors import DataError, RequestError

from ..reading import extra
from .columns import Plain

Runs = Iterable[dict[str, Plain]]

_ROW_GROUP_BYTES = 32 << 20
_LONGEST_NAME = 0xFFFF - len(".npy")
_WIDEST_TEXT = 256
"""NumPy pads text to one width, so longer text is stored as bytes are."""


def write_jsonl(path: Path, runs: Runs, compresses: bool) -> None:
    with gzip.GzipFile(path, "wb", 6, mtime=0) if compresses else path.open("wb") as file:
        for run in runs:
            columns = [_json_values(plain) for plain in run.values()]
            for row in zip(*columns, strict=True):
                held = {n: value for n, value in zip(run, row, strict=True) if value is not None}
                file.write(json.dumps(held, ensure_ascii=False).encode() + b"\n")


def _json_values(plain: Plain) -> list[Any]:
    leaf = plain.value
    while isinstance(leaf, Ragged):
        leaf = leaf.values
    values: list[Any] = plain.value.tolist()
    if leaf.dtype.kind == "O" or not np.isfinite(leaf).all():
        values = to_json(values)
    if plain.present is None:
        return values
    return [value if is_set else None for value, is_set in zip(values, plain.present, strict=True)]


def write_parquet(path: Path, runs: Runs, compresses: bool) -> None:
    pa, pq = extra("pyarrow", "parquet"), extra("pyarrow.parquet", "parquet")
    from shardserve.formats.arrow import to_arrow

    def column(plain: Plain) -> Any:
        array = to_arrow(plain.value, plain.text_width is not None, is_large=False)
        if plain.present is None:
            return array
        if pa.types.is_fixed_size_list(array.type):  # Parquet cannot read back a null one.
            array = array.cast(pa.list_(array.type.value_type))
        return array.take(pa.array(np.arange(len(array)), mask=~plain.present))

    def groups() -> Iterator[Any]:
        held = []
        for run in runs:
            held.append(pa.table({name: column(plain) for name, plain in run.items()}))
            if sum(table.nbytes for table in held) >= _ROW_GROUP_BYTES:
                yield pa.concat_tables(held)
                held = []
        if held:
            yield pa.concat_tables(held)

    with contextlib.ExitStack() as stack:
        writer = None
        for group in groups():
            codec = "gzip" if compresses else "snappy"
            writer = writer or stack.enter_context(
                pq.ParquetWriter(path, group.schema, compression=codec)
            )
            writer.write_table(group)


class _GrowingArray:
    """An array that is kept on disk until its length, which begins a .npy file, is known."""

    def __init__(self, file: IO[bytes], like: Array) -> None:
        self._file, self._dtype, self._inner = file, like.dtype, like.shape[1:]
        self.rows = self._total = 0

    def add(self, rows: Array) -> None:
        self._file.write(rows.astype(self._dtype, casting="safe").tobytes())
        self.rows += len(rows)

    def add_lengths(self, lengths: Array) -> None:
        """Add them as offsets."""
        offsets = self._total + np.cumsum(lengths if self.rows else np.append(0, lengths))
        self._total += int(lengths.sum())
        self.add(offsets)

    def copy_to(self, member: IO[bytes]) -> None:
        header = {"descr": npy.dtype_to_descr(self._dtype), "fortran_order": False}
        npy.write_array_header_1_0(member, {**header, "shape": (self.rows, *self._inner)})
        self._file.seek(0)
        shutil.copyfileobj(self._file, member)


def write_npz(path: Path, runs: Runs, compresses: bool) -> None:
    arrays: dict[str, _GrowingArray] = {}
    with contextlib.ExitStack() as stack:
        for run in runs:
            parts = [part for name, plain in run.items() for part in _npz_parts(name, plain)]
            if not arrays:
                _check_npz_names([name for name, _, _ in parts])
            for name, rows, is_lengths in parts:
                if name not in arrays:
                    file = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
                    arrays[name] = _GrowingArray(file, rows)
                (arrays[name].add_lengths if is_lengths else arrays[name].add)(rows)
        method = zipfile.ZIP_DEFLATED if compresses else zipfile.ZIP_STORED
        with zipfile.ZipFile(path, "w", method) as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    array.copy_to(member)


def _check_npz_names(names: list[str]) -> None:
    """Refuses names that np.load would confuse, or that would unzip outside their folder."""
    counts = Counter(names)
    for name in names:
        member = PureWindowsPath(f"{name}.npy")  # It knows both kinds of slash.
        if counts[name] > 1:
            problem = "two features would give an array of that name"
        elif f"{name}.npy" in counts:
            problem = f"NumPy would load it for {name + '.npy'!r} too"
        elif "\0" in name or len(name.encode()) > _LONGEST_NAME:
            problem = "a ZIP archive would cut its name short"
        elif member.root or ".." in member.parts:
            problem = "its name is a path that leads out of the archive"
        else:
            continue
        raise RequestError(
            f"A .npz cannot hold {name[:80]!r}: {problem}. Leave it out with --features, or use "
            "--format parquet or jsonl."
        )


def _npz_parts(name: str, plain: Plain) -> Iterator[tuple[str, Array, bool]]:
    """Each array's name, its rows, and whether they are lengths. None needs pickling."""
    value, levels = plain.value, []
    while isinstance(value, Ragged):
        levels.append(value.lengths)
        value = value.values
    if plain.text_width is not None and plain.text_width <= _WIDEST_TEXT:
        if any(text.endswith("\0") for text in value.flat):
            raise DataError(f"{name!r} has text that ends in NUL, which a .npz would drop.")
        value = value.astype(f"U{plain.text_width}")
    elif value.dtype == object:
        for axis in range(1, value.ndim):
            levels.append(np.full(np.prod(value.shape[:axis]), value.shape[axis], np.int64))
        items = [item.encode() if isinstance(item, str) else item for item in value.flat]
        levels.append(np.fromiter(map(len, items), np.int64, len(items)))
        value = np.frombuffer(b"".join(items), np.uint8)
    yield f"{name}/values" if levels else name, value, False
    for depth, lengths in enumerate(levels):
        yield f"{name}/offsets{f'_{depth}' if depth else ''}", lengths, True
    if plain.present is not None:
        yield f"{name}/present", plain.present, False


WRITERS = {"jsonl": write_jsonl, "parquet": write_parquet, "npz": write_npz}
