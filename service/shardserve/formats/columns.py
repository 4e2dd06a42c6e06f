"""Records to columns with protobuf: the reference for native/batch.c, and its explainer."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardserve_client.core.columns import Column, Layout
from shardserve_client.errors import RowError

from . import example
from .example import VALUE_TYPES, Entry, MalformedError, Values
from .framing import MAX_RECORD_SIZE
from .tally import FeatureTally

Tallies = Mapping[tuple[bytes, bool], FeatureTally]

_UNKNOWN = FeatureTally(b"", False, 0, 0, [], [], *[(0, MAX_RECORD_SIZE)] * 3)


class Request(NamedTuple):
    """A layout, and where its feature is stored. Without a key, it is the whole record."""

    layout: Layout
    key: bytes | None
    is_list: bool

    def for_kernel(self) -> tuple[bytes, int, int, int, bool, bool]:
        layout = self.layout
        source = 2 if self.key is None else int(self.is_list)
        kind = VALUE_TYPES.index(layout.type) + 1
        width = -1 if layout.width is None else layout.width
        return self.key or b"", source, kind, width, layout.keep_steps, layout.required


class ColumnSizes:
    """An upper bound on the bytes of a batch's columns, from what the index knows.

    A buffer of variable size has two bounds: the most that any record of the dataset puts in it,
    and a multiple of the batch's stored bytes, since an integer of one byte becomes eight.
    """

    def __init__(self, requests: Sequence[Request], tallies: Tallies, largest_record: int) -> None:
        self._fixed = 0
        buffers: list[tuple[int, int]] = []  # The most bytes for a row, and for a stored byte.
        for layout, key, is_list in requests:
            self._fixed += 8 if layout.width is None else 1
            if key is None:
                buffers += [(largest_record, 1), (8, 1)]
                continue
            tally = tallies.get((key, is_list), _UNKNOWN)
            steps = tally.steps[1] if is_list else 1
            count, item = steps * tally.length[1], 4 if layout.type == "float32" else 8
            if is_list and layout.keep_steps:
                buffers.append((8 * steps + 8, 4))
            if layout.width is None or (is_list and layout.keep_steps):
                buffers.append((item * count, {"int64": 8, "bytes": 4}.get(layout.type, 1)))
            else:
                self._fixed += item * layout.width
            if layout.type == "bytes":
                buffers.append((count * tally.size[1], 1))
        self._by_row, self._by_byte = np.array(buffers, float).reshape(-1, 2).T
        self.most_in_a_row = self._fixed + sum(size for size, _ in buffers)
        uses = Counter((request.key, request.is_list) for request in requests)
        self._growth = uses.pop((None, False), 0) + 8 * max(uses.values(), default=0)

    def most(self, rows: int, stored_bytes: int) -> int:
        variable = np.minimum(rows * self._by_row, stored_bytes * self._by_byte).sum()
        return rows * self._fixed + min(int(variable), stored_bytes * self._growth)


def parse_columns(records: Iterable[bytes], requests: Sequence[Request]) -> list[Column]:
    """Raises RowError at the first record that does not fit."""
    builders = [_ColumnBuilder(request) for request in requests]
    needs_entries = any(request.key is not None for request in requests)
    for row, record in enumerate(records):
        found: dict[tuple[bytes | None, bool], list[Entry]] = {}
        try:
            for entry in example.outline(record).entries if needs_entries else ():
                found.setdefault((entry.key, entry.is_list), []).append(entry)
        except MalformedError:
            raise RowError(row, "the record is not an Example") from None
        for builder in builders:
            request = builder.request
            try:
                builder.add(record, found.get((request.key, request.is_list), []))
            except MalformedError:
                raise RowError(row, f"{request.layout.key!r} is not a valid Feature") from None
            except _Misfit as misfit:
                raise RowError(row, f"{request.layout.key!r} {misfit}") from None
    return [builder.finish() for builder in builders]


class _Misfit(Exception):
    """A feature that does not fit its layout."""


class _ColumnBuilder:
    """A column that grows a record at a time."""

    def __init__(self, request: Request) -> None:
        self.request, self._layout = request, request.layout
        self._keeps_steps = request.is_list and request.layout.keep_steps
        self._values: list[Any] = []
        self._counts: list[int] = []
        self._steps: list[int] = []
        self._present: list[bool] = []

    def add(self, record: bytes, entries: list[Entry]) -> None:
        steps = self._read(record, entries)
        for values in steps:
            if values.items and values.type != self._layout.type:
                raise _Misfit(f"should be {self._layout.type}, but is {values.type}")
            self._values.extend(values.items)
        if self._keeps_steps:
            self._end_steps([len(values.items) for values in steps])
        else:
            self._end_row(sum(len(values.items) for values in steps), any(s.type for s in steps))

    def _read(self, record: bytes, entries: list[Entry]) -> list[Values]:
        if self.request.key is None:
            return [Values("bytes", [record])]
        if not self.request.is_list and self._layout.width is not None:
            # As in TensorFlow, a blank repeat does not hide a value from a fixed feature.
            entries = [e for e in entries if any(e.parts) or len(e.parts) > 1]
        if not entries:
            return []
        parts = entries[-1].parts
        return example.read_steps(parts) if self.request.is_list else [example.read_feature(parts)]

    def _end_steps(self, counts: list[int]) -> None:
        width = self._layout.width
        for step, count in enumerate(counts):
            if width is not None and count != width:
                raise _Misfit(f"should have {_amount(width)} a step, but step {step} has {count}")
        self._counts += counts
        self._steps.append(len(counts))

    def _end_row(self, count: int, has_kind: bool) -> None:
        width = self._layout.width
        self._counts.append(count)
        self._present.append(count > 0)
        if width is None or count == width:
            return
        if count:
            raise _Misfit(f"should have {_amount(width)}, but has {count}")
        if self._layout.required:
            state = "empty" if has_kind else "missing"
            raise _Misfit(f"should have {_amount(width)}, but is {state}, and has no default")
        self._values += [b"" if self._layout.type == "bytes" else 0] * width

    def _finish_values(self) -> Column:
        if self._layout.type != "bytes":
            return Column(np.array(self._values, self._layout.type))
        data = np.frombuffer(bytearray().join(self._values), np.uint8)
        return Column(data, np.array([len(value) for value in self._values], np.int64))

    def finish(self) -> Column:
        is_fixed = self._layout.width is not None
        has_holes = is_fixed and not self._layout.required and not self._keeps_steps
        return self._finish_values()._replace(
            counts=None if is_fixed else np.array(self._counts, np.int64),
            steps=np.array(self._steps, np.int64) if self._keeps_steps else None,
            present=np.array(self._present, bool) if has_holes else None,
        )


def _amount(count: int) -> str:
    return "1 value" if count == 1 else f"{count} values"
