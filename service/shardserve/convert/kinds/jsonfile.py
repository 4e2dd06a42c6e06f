"""The objects in a JSON file: one to a line, or in one array, or simply one after another."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from shardserve_client.errors import DataError

from .numbers import read_decimal
from .textfile import TextFile, is_garbled

_PIECE = 1 << 16
_MAX_OBJECT = 1 << 28
_SPACE = re.compile(r"\s*")

Fault = Callable[[str, str], None]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"it has the key {key!r} twice")
    return found


def _finite_decimal(text: str) -> int | float:
    if math.isinf(number := read_decimal(text)):
        raise ValueError(f"{text[:40]} is beyond float64")
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_finite_decimal)


def is_by_line(file: TextFile) -> bool:
    """Otherwise it is an array, or its first object is laid out over several lines."""
    lines = (line.strip() for line in file.lines(counts=False, limit=_PIECE))
    first = next(islice(filter(None, lines), 1), "")
    return not first.startswith("[") and first != "{"


def values_by_line(file: TextFile, fault: Fault) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), 1):
        if is_garbled(line):
            fault(file.place(number), file.garbled)
        elif not line.isspace():
            try:
                value = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                fault(file.place(number), _explain(error))
            else:
                yield number, value


def values_in_a_row(file: TextFile, fault: Fault) -> Iterator[tuple[int, Any]]:
    """With no lines to go by, nothing can be found after bad syntax, so that always stops."""
    text = _Text(file)
    is_array = text.take("[")
    is_closed = is_array and text.take("]")
    while not is_closed and (text.peek() or is_array):
        line = text.line
        value, source = text.value()
        if is_garbled(source):
            fault(file.place(line), file.garbled)
        else:
            yield line, value
        if is_array and not text.take(","):
            if not (is_closed := text.take("]")):
                raise DataError(f"{file.place(text.line)}: the array needs a comma or a ] here.")
        elif is_array:
            is_closed = text.take("]")
    if text.peek():
        raise DataError(f"{file.place(text.line)}: there is more after the array's end.")


class _Text:
    """A window on the file, which grows only until it holds a whole value."""

    def __init__(self, file: TextFile) -> None:
        self._file, self._pieces = file, file.lines(limit=_PIECE)
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def value(self) -> tuple[Any, str]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                at = getattr(error, "pos", self._at)
                line = self.line + self._text.count("\n", self._at, at)
                is_cut = at > len(self._text) - 16 or "Unterminated" in str(error)
                if not (is_cut and len(self._text) < _MAX_OBJECT and self._grow()):
                    raise DataError(f"{self._file.place(line)}: {_explain(error)}.") from None
            else:
                if end < len(self._text) or not self._grow():
                    source = self._text[self._at : end]
                    self._advance(end)
                    return value, source

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _grow(self) -> bool:
        kept, more, size = self._text[self._at :], [], 0
        for piece in self._pieces:
            more.append(piece)
            if (size := size + len(piece)) > max(len(kept), _PIECE):
                break
        if more:
            self._text, self._at = "".join([kept, *more]), 0
        return bool(more)


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not JSON ({error.msg.removesuffix(' at').removesuffix(' starting')})"
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
