"""Text files, in whatever encoding they were saved."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

from shardserve.formats.sniff import sniff
from shardserve_client.errors import DataError, RequestError

from ..reading import Reading

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_GARBLE = "\udcff"
"""Stands for bytes that did not decode. No sound file can hold it."""
_ERRORS = "shardserve-garble"
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{5}")

codecs.register_error(_ERRORS, lambda error: (_GARBLE, error.end))


class TextFile:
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
        with self._reading.open(self.path, counts=False) as file:
            head = file.read(4096)
            if marked := next((name for m, name in _MARKS.items() if head.startswith(m)), None):
                return marked
            even, odd = head[::2].count(0), head[1::2].count(0)
            content = sniff(io.BytesIO(head))
            if (head and content.is_shard) or (content.looks_like not in (None, "text") and even):
                what = content.looks_like or "a TFRecord file"
                raise DataError(f"{self.path} is not text: it looks like {what}.")
            if max(even, odd) > max(len(head) // 32, 4 * min(even, odd)):
                return "utf-16-le" if odd > even else "utf-16-be"

            decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
            sound = unsound = 0
            is_western, data = True, head
            while data:
                if not (text := decoder.decode(data)).isascii():
                    valid = text.encode(errors="ignore").decode()
                    unsound += len(text) - len(valid)
                    sound += len(valid) - len(valid.encode("ascii", "ignore"))
                    is_western = is_western and not _NOT_WESTERN.search(data)
                data = file.read(1 << 20)
            unsound += len(decoder.decode(b"", final=True))
        if unsound <= 20 * sound:  # Other encodings are seldom sound UTF-8 by chance.
            return "utf-8"
        if not is_western:
            raise DataError(
                f"{self.path} is not UTF-8, and does not look like Windows-1252; "
                "name its encoding with --encoding."
            )
        return "windows-1252"


def is_garbled(text: str) -> bool:
    return _GARBLE in text
