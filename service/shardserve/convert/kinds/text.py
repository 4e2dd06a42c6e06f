"""Lines of text."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from shardserve_client.core.arguments import whole_number

from ..options import Lines
from ..reading import Reading
from .chunks import chunked
from .textfile import TextFile, is_garbled


def read(paths: Sequence[Path], options: Lines, reading: Reading) -> Iterator[list[bytes]]:
    reading.expect_bytes(paths)

    def records(path: Path) -> Iterator[list[bytes]]:
        file = TextFile(path, options.encoding, reading)
        reading.note(f"Detected: {file.encoding}.")
        for lines in chunked(_lines(file, options, reading), len):
            yield reading.encoder.batch(len(lines), {"text": lines})

    yield from reading.each(records, paths)


def _lines(file: TextFile, options: Lines, reading: Reading) -> Iterator[str]:
    skipped = whole_number("--skip-rows", options.skip_rows)
    for number, line in islice(enumerate(file.lines(), 1), skipped, None):
        if is_garbled(line):
            reading.fault(file.place(number), file.garbled)
        elif not (options.skip_blank and line.isspace()):
            yield line.rstrip("\r\n")
