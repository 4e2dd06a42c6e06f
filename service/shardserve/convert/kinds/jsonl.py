"""JSON objects: one to a line, in one array, or one after another.

One pass settles each key's type, and a second writes the records. Arrays are streamed through the
standard decoder, since ijson refuses the NaN and Infinity that Python's own `json.dump` writes.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from shardserve_client.errors import DataError, RequestError

from ..encoder import UnstorableError
from ..options import Jsonl, parse_pairs, require_known
from ..reading import Reading, chunked
from .inference import Numbers, check_range, describe_types, given_types, parser, read_decimal
from .text import TextFile, is_garbled

_MAX_KEYS = 10_000
_PENDING_NUMBERS = 512
_PIECE = 1 << 16
_MAX_OBJECT = 1 << 28
_NOT_SPACE = re.compile(r"\S")

Fault = Callable[[str, str], None]


@dataclass
class _Key:
    """What one key holds, across all the files."""

    types: dict[type, str] = field(default_factory=dict)
    """Where each type of value was first seen."""
    inner_shapes: set[tuple[int, ...]] = field(default_factory=set)
    irregular: str | None = None
    numbers: Numbers = field(default_factory=Numbers)
    pending: list[Any] = field(default_factory=list)

    def add(self, value: Any, place: str) -> None:
        items = [value]
        if isinstance(value, list):
            shape, items = _shape_and_items(value)
            if items:
                self.inner_shapes.add(shape[1:])
        else:
            self.inner_shapes.add(())
        types = set(map(type, items))
        if len(self.inner_shapes) > 1 or not types <= {int, float, bool, str}:
            self.irregular = self.irregular or place
            self.inner_shapes.clear()
            return
        for kind in types - self.types.keys():
            self.types[kind] = place
        if str not in self.types:
            self.pending += items
            if len(self.pending) > _PENDING_NUMBERS:
                self._tally()

    def choose(self, name: str) -> tuple[str, str]:
        self._tally()
        if self.irregular:
            return "json", f"as text, for its lists are uneven or have gaps: {self.irregular}"
        if str in self.types:
            return "text", f"{self.types[str]} has text" if len(self.types) > 1 else ""
        return ("bool", "") if set(self.types) == {bool} else self.numbers.choose(name)

    def _tally(self) -> None:
        fractions = [n for n in self.pending if isinstance(n, float)]
        self.numbers.add([n for n in self.pending if isinstance(n, int)], fractions)
        self.pending = []


def read(paths: Sequence[Path], options: Jsonl, reading: Reading) -> Iterator[list[bytes]]:
    reading.expect_bytes(paths, passes=2)
    given, defaults = given_types(options.types), parse_pairs("--defaults", options.defaults)
    files = [TextFile(path, options.encoding, reading) for path in paths]
    keys = _scan_keys(files, reading)
    require_known("--types", "column", given, keys)
    require_known("--defaults", "column", defaults, keys)
    choices = {n: (given[n], "") if n in given else key.choose(n) for n, key in keys.items()}
    if choices:
        reading.note(describe_types(choices))
    types = {name: type for name, (type, _) in choices.items() if type != "skip"}
    for name in types:
        if keys[name].irregular and types[name] == "text":
            types[name] = "json"
    try:
        filled = {n: _typed(n, text, types[n]) for n, text in defaults.items() if n in types}
    except ValueError as error:
        raise RequestError(f"In --defaults: {error}.") from None

    def records(file: TextFile) -> Iterator[bytes]:
        for place, flat in _objects([file], reading.fault):
            try:
                values = {n: _typed(n, v, types[n]) for n, v in flat.items() if n in types}
                held = {name: value for name, value in values.items() if value is not None}
                yield reading.encoder.record({**filled, **held})
            except (ValueError, UnstorableError) as error:
                reading.fault(place, str(error).rstrip("."))

    yield from reading.each(lambda file: chunked(records(file), len), files)


def _scan_keys(files: Sequence[TextFile], reading: Reading) -> dict[str, _Key]:
    keys: dict[str, _Key] = {}
    for file in files:
        layout = "an object on each line" if _is_by_line(file) else "one JSON document"
        reading.note(f"Detected: {file.encoding}, {layout}.")
    fault = (lambda *fault: None) if reading.skips_faults else reading.fault
    for place, flat in _objects(files, fault):
        for name, value in flat.items():
            if name not in keys:
                keys[name] = _Key()
            keys[name].add(value, place)
        if len(keys) > _MAX_KEYS:
            raise DataError(f"{place}: there are over {_MAX_KEYS:,} keys; are some of them data?")
    return keys


def _objects(files: Sequence[TextFile], fault: Fault) -> Iterator[tuple[str, dict[str, Any]]]:
    for file in files:
        values = _values_by_line if _is_by_line(file) else _values_in_sequence
        for line, value in values(file, fault):
            flat: dict[str, Any] = {}
            try:
                if not isinstance(value, dict):
                    raise ValueError("it is not a JSON object")
                _flatten(value, "", flat)
            except (ValueError, RecursionError) as error:
                fault(file.place(line), str(error))
            else:
                yield file.place(line), flat


def _flatten(nested: dict[str, Any], prefix: str, flat: dict[str, Any]) -> None:
    """A list of objects becomes a list for each of their keys. Nulls are left out."""
    for key, value in nested.items():
        name = prefix + key
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            inner = dict.fromkeys(key for item in value for key in item)
            value = {key: [item.get(key) for item in value] for key in inner}
        if isinstance(value, dict):
            _flatten(value, f"{name}/", flat)
        elif name in flat:
            raise ValueError(f"two of its keys would both be called {name!r}")
        elif value is not None:
            flat[name] = value


def _shape_and_items(value: list[Any]) -> tuple[tuple[int, ...], list[Any]]:
    """The shape of nested lists as far down as they are even, and the items at that depth."""
    shape = [len(value)]
    while value and all(isinstance(row, list) and len(row) == len(value[0]) > 0 for row in value):
        shape.append(len(value[0]))
        value = [item for row in value for item in row]
    return tuple(shape), value


def _typed(name: str, value: Any, type: str) -> Any:
    if type == "json":
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, list):
        item = _item(name, value, type)
        return item if item is None or type in ("text", "int64") else np.dtype(type).type(item)
    shape, items = _shape_and_items(value)
    items = [_item(name, item, type) for item in items]
    if None in items:
        raise ValueError(f"{name!r} has a gap in its list")
    if not items:
        return None if type == "float64" else []
    return np.array(items, object if type == "text" else type).reshape(shape)


def _item(name: str, value: Any, type: str) -> Any:
    if type == "text":
        return value if isinstance(value, str) else json.dumps(value)
    try:
        if isinstance(value, float if type.startswith("float") else int) and type != "bool":
            check_range(value, type)
            return value + 0 if isinstance(value, bool) else value
        return parser(type, "point", {""}, None)(value if isinstance(value, str) else repr(value))
    except ValueError:
        raise ValueError(f"{json.dumps(value)[:40]} in {name!r} is not {type}") from None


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


def _is_by_line(file: TextFile) -> bool:
    """Otherwise it is an array, or its first object is laid out over several lines."""
    lines = (line.strip() for line in file.lines(counts=False, limit=_PIECE))
    first = next(islice(filter(None, lines), 1), "")
    return not first.startswith("[") and first != "{"


def _values_by_line(file: TextFile, fault: Fault) -> Iterator[tuple[int, Any]]:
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


def _values_in_sequence(file: TextFile, fault: Fault) -> Iterator[tuple[int, Any]]:
    """With no lines to go by, nothing can be found after bad syntax, so that always stops."""
    text = _Window(file)
    is_array = text.take("[")
    while not text.take("]") if is_array else text.peek():
        line = text.line
        value, source = text.value()
        if is_garbled(source):
            fault(file.place(line), file.garbled)
        else:
            yield line, value
        if is_array and not text.take(",") and text.peek() != "]":
            raise DataError(f"{file.place(text.line)}: the array needs a comma or a ] here.")
    if text.peek():
        raise DataError(f"{file.place(text.line)}: there is more after the array's end.")


class _Window:
    """A window on the file, which grows only until it holds a whole value."""

    def __init__(self, file: TextFile) -> None:
        self._file, self._pieces = file, file.lines(limit=_PIECE)
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        while True:
            found = _NOT_SPACE.search(self._text, self._at)
            self._advance(found.start() if found else len(self._text))
            if found or not self._grow():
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
