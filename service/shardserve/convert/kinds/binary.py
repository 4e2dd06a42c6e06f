"""Records of a fixed length, such as CIFAR's."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardserve_client.core.arguments import whole_number
from shardserve_client.errors import RequestError
from shardserve_client.specs import Raw

from ..options import Binary
from ..reading import Reading, readable, rows_in_a_chunk

_PRESETS = {
    "cifar10": "label:uint8,image:uint8[3,32,32]",
    "cifar100": "coarse_label:uint8,label:uint8,image:uint8[3,32,32]",
}
_CLASSES = {
    "cifar10": {"label": (10, "batches.meta.txt")},
    "cifar100": {
        "coarse_label": (20, "coarse_label_names.txt"),
        "label": (100, "fine_label_names.txt"),
    },
}
_FIELD = re.compile(r"\s*([^:,\s][^:,]*?)\s*:\s*([<>]?)(\w+)\s*(?:\[([\d\s,]+)\])?\s*(?:,|$)")


def read(paths: Sequence[Path], options: Binary, reading: Reading) -> Iterator[list[bytes]]:
    if (options.layout is None) == (options.preset is None):
        raise RequestError("Describe the records with either --layout or --preset.")
    layout = _parse_layout(_PRESETS[options.preset] if options.preset else options.layout or "")
    names = [name for name in layout.names or () if not name.startswith("_")]
    for name in names:
        if layout[name].shape:
            transpose = (1, 2, 0) if options.preset else None
            reading.encoder.given_specs[name] = Raw(
                layout[name].base, layout[name].shape, transpose
            )
    classes = _CLASSES.get(options.preset or "", {})
    for name, (count, file_name) in classes.items():
        if (file := paths[0].with_name(file_name)).is_file():
            with readable(file, UnicodeError):
                if len(labels := file.read_text("utf-8-sig").split()) == count:
                    reading.encoder.class_names[name] = labels

    reading.expect_bytes(paths)

    def records(path: Path) -> Iterator[list[bytes]]:
        for offset, rows in _rows(path, layout, options, reading):
            valid = np.ones(len(rows), bool)
            for name, (count, _) in classes.items():
                for row in np.flatnonzero(valid & (rows[name] >= count)).tolist():
                    place = f"{path}, byte {offset + row * layout.itemsize}"
                    reading.fault(place, f"{options.preset} has no {name} {rows[name][row]}")
                    valid[row] = False
            rows = rows[valid]
            yield reading.encoder.batch(len(rows), {name: _widened(rows[name]) for name in names})

    yield from reading.each(records, paths)


def _parse_layout(text: str) -> np.dtype[Any]:
    fields: list[tuple[str, np.dtype[Any], tuple[int, ...]]] = []
    at = 0
    try:
        while at < len(text) or not fields:
            if not (match := _FIELD.match(text, at)):
                raise ValueError
            dtype = np.dtype(match[3]).newbyteorder(">" if match[2] == ">" else "<")
            shape = tuple(map(int, match[4].split(","))) if match[4] else ()
            if dtype.kind not in "biuf" or 0 in shape or match[3] in ("int", "float"):
                raise ValueError
            fields.append((match[1], dtype, shape))
            at = match.end()
        return np.dtype(fields)
    except (TypeError, ValueError):
        raise RequestError(
            '--layout is like "label:uint8,size:>int32,image:uint8[3,32,32]", with each name '
            f"once, so {text[at:] or text!r} will not do."
        ) from None


def _rows(
    path: Path, layout: np.dtype[Any], options: Binary, reading: Reading
) -> Iterator[tuple[int, Any]]:
    """Runs of records, and the offset of each run."""
    offset = whole_number("--header-bytes", options.header_bytes)
    footer, size = whole_number("--footer-bytes", options.footer_bytes), layout.itemsize
    with reading.open(path) as file:
        has_header = len(file.read(offset)) == offset
        held = b""
        while data := file.read(size * rows_in_a_chunk(size)):
            held += data
            if (count := (len(held) - footer) // size) > 0:
                yield offset, np.frombuffer(held, layout, count)
                held, offset = held[count * size :], offset + count * size
    if not has_header or len(held) < footer:
        reading.fault(path, "it is shorter than its header and footer")
    elif cut := len(held) - footer:
        reading.fault(f"{path}, byte {offset}", f"the record has {cut:,} of its {size:,} bytes")


def _widened(column: Any) -> Any:
    is_small = column.ndim == 1 and np.can_cast(column.dtype, np.int64)
    if column.ndim == 1 and column.dtype.name == "float16":
        return column.astype(np.float32)
    return column.astype(np.int64) if is_small else column
