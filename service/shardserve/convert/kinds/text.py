"""Text files in any encoding, and the converter of their lines."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from charset_normalizer.utils import identify_sig_or_bom

from shardserve.formats.compression import compression_by_magic
from shardserve.formats.sniff import sniff
from shardserve.text_encoding import detect
from shardserve_client.core.arguments import whole_number
from shardserve_client.errors import DataError, RequestError

from ..options import Lines
from ..reading import Reading, chunked

_ENCODINGS = {
    "utf_8": "utf-8",
    "utf_16": "utf-16",
    "utf_32": "utf-32",
    "utf_16_le": "utf-16-le",
    "utf_16_be": "utf-16-be",
    "cp1252": "windows-1252",
}
_SAMPLE_BYTES = 1 << 20
_MID_CHARACTER = re.compile(rb"[\x80-\xbf]|.?[\xdc-\xdf]", re.S)
"""The later bytes of a UTF-8 character, or the second half of a UTF-16 pair."""
_GARBLE = "\udcff"
"""Stands for bytes that did not decode. No valid file can hold it."""
_ERRORS = "shardserve-garble"

codecs.register_error(_ERRORS, lambda error: (_GARBLE, error.end))


class TextFile:
    """A text file, whose encoding is given or detected."""

    def __init__(self, path: Path, encoding: str | None, reading: Reading) -> None:
        self.path, self._reading = path, reading
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise RequestError(f"There is no text encoding {encoding!r}.") from None
        self.encoding = encoding or self._detect()
        self.garbled = f"it is not {self.encoding} text (--encoding names another)"

    def lines(self, counts: bool = True, limit: int = -1) -> Iterator[str]:
        """With their endings, which may be of any system. Longer than `limit`, in pieces."""
        with self._reading.open(self.path, counts) as file:
            text = io.TextIOWrapper(file, self.encoding, _ERRORS, newline="")
            is_start = True
            while line := text.readline(limit):
                if is_start:  # Files that were joined have a byte order mark at each seam.
                    line = line.lstrip("\ufeff")
                if line not in ("", "\x1a"):
                    is_start = line[-1] in "\r\n"
                    yield line

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def _detect(self) -> str:
        start = self._start()
        if (marked := identify_sig_or_bom(start)[0]) in _ENCODINGS:
            return _ENCODINGS[marked]
        if (match := detect(start, _ENCODINGS)) is None:
            raise DataError(f"{self.path} is not UTF-8; name its encoding with --encoding.")
        encoding = _ENCODINGS[match.encoding]
        if encoding != "utf-8" or 0 in start:  # Much UTF-16 is also valid UTF-8.
            self._reading.note(
                f"Warning: {self.path} is read as {encoding}, which is a guess. If letters come "
                "out wrong, name its encoding with --encoding."
            )
        return encoding

    def _start(self) -> bytes:
        """The file's first bytes, cut between characters."""
        with self._reading.open(self.path, counts=False) as file:
            data = file.read(_SAMPLE_BYTES + 2)
        content = sniff(io.BytesIO(head := data[:4096]))
        if not content.is_shard and content.compression != "none" and compression_by_magic(head):
            raise DataError(
                f"{self.path} is compressed with {content.compression}. Decompress it, or end its "
                "name with the suffix that says so: .gz, .zst or .bz2."
            )
        if (head and content.is_shard) or (content.looks_like not in (None, "text") and 0 in head):
            what = content.looks_like or "a TFRecord file"
            raise DataError(f"{self.path} is not text: it looks like {what}.")
        end = _SAMPLE_BYTES
        while end and _MID_CHARACTER.match(data, end):
            end -= 4
        return data[:end]


def is_garbled(text: str) -> bool:
    return _GARBLE in text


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
