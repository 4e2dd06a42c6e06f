"""A call: one transform applied to some rows, as a worker process runs it."""

import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardserve_client import Ragged
from shardserve_client.core.columns import Array

from .definition import Definition
from .forms import Form, Kind, Value, as_value, dtype_of, kind_of, shape_of


class Failure(NamedTuple):
    """What went wrong with a row. A fatal failure ends the request; any other masks the row."""

    row: int
    problem: str
    is_fatal: bool = True
    traceback: str = ""


@dataclass
class Result:
    """The outputs of a call. It has none if a failure was fatal, or if no row gave their forms."""

    forms: dict[str, Form]
    columns: dict[str, Value] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    seconds: float = 0


class _Misfit(Exception):
    """A result that no batch can hold: its row, and the problem."""


@dataclass
class Call:
    """The arguments of a transform. Each array has an entry for each row."""

    definition: Definition
    options: Mapping[str, Any]
    columns: Mapping[str, Value]
    varying: Mapping[str, Kind]
    """The kinds of the columns that are not dense."""
    forms: dict[str, Form]
    """Those of the outputs, where they are known."""
    keys: Array
    """The seeds of the generators."""
    skipped: Array
    tolerated: Array
    """Rows for which an exception is not fatal."""

    def run(self, function: Callable[..., Any], begin_row: Callable[[], object]) -> Result:
        began, result = time.perf_counter(), Result(self.forms)
        try:
            if self.definition["batched"]:
                self._run_batch(function, result)
            else:
                self._run_rows(function, begin_row, result)
        except _Misfit as misfit:
            result.failures.append(Failure(*misfit.args))
        result.seconds = time.perf_counter() - began
        return result

    def _run_rows(
        self, function: Callable[..., Any], begin_row: Callable[[], object], result: Result
    ) -> None:
        outputs: dict[int, dict[str, Value]] = {}
        for row, values in enumerate(zip(*self.columns.values(), strict=True)):
            begin_row()
            if self.skipped[row]:
                continue
            given = dict(zip(self.columns, values, strict=True))
            try:
                output = function(given, np.random.default_rng(self.keys[row]), **self.options)
            except Exception as error:
                result.failures.append(_failure(row, error, not self.tolerated[row]))
                if not self.tolerated[row]:
                    return
            else:
                outputs[row] = {n: _value(row, n, v) for n, v in _as_dict(row, output).items()}
        names: Mapping[str, Any] = self.forms or next(iter(outputs.values()), dict[str, Any]())
        for row, output in outputs.items():
            _require_keys(row, output, names)
        result.columns = {
            name: self._stack(name, {row: output[name] for row, output in outputs.items()})
            for name in list(names)
        }

    def _run_batch(self, function: Callable[..., Any], result: Result) -> None:
        given = self.columns
        self.columns = dict(given)  # The function may change the batch.
        try:
            output = function(given, np.random.default_rng(self.keys[0]), **self.options)
        except Exception as error:
            failure = _failure(0, error, not self.tolerated.all())
            result.failures = [failure._replace(row=row) for row in range(len(self.keys))]
            result.columns = {name: self._stack(name, {}) for name in self.forms}
            return
        output = _as_dict(0, output)
        _require_keys(0, output, self.forms or output)
        result.columns = {n: self._column(n, output[n]) for n in list(self.forms or output)}

    def _column(self, name: str, given: Any) -> Value:
        """An output of a batched function: an array, a Ragged, or a list of rows."""
        column = given if isinstance(given, list | tuple) else _value(0, name, given)
        count = len(column) if isinstance(column, list | tuple) or shape_of(column) else 0
        if count != len(self.keys):
            raise _Misfit(0, f"returned {name!r} with {count} rows, for {len(self.keys)}")
        if isinstance(column, list | tuple) or kind_of(column) == "arrays":
            rows = {row: _value(row, name, value) for row, value in enumerate(column)}
            return self._stack(name, rows, "arrays" if isinstance(column, np.ndarray) else None)
        shape, kind = shape_of(column)[1:], kind_of(column)
        is_kept = self.varying.get(name) == "padded" and shape == shape_of(self.columns[name])[1:]
        is_padded = kind == "dense" and (is_kept or name in self.definition["varying"])
        form = self._form(name, "padded" if is_padded else kind, column, shape)
        if form.kind == "arrays" or (form.kind == "ragged") != isinstance(column, Ragged):
            raise _Misfit(0, f"returned {name!r} as {kind}, but as {form.kind} for other batches")
        _check(0, name, form, column, shape)
        return column

    def _stack(self, name: str, rows: Mapping[int, Value], kind: Kind | None = None) -> Value:
        if rows and not (name in self.forms and self.forms[name].dtype):
            first = next(filter(dtype_of, rows.values()), next(iter(rows.values())))
            self._form(name, kind or self._kind(name, rows), first, shape_of(first))
        form = self.forms[name]
        for row, value in rows.items():
            _check(row, name, form, value, shape_of(value))
        return form.stack([rows.get(row) for row in range(len(self.keys))])

    def _kind(self, name: str, rows: Mapping[int, Value]) -> Kind:
        """An output varies if declared to, or if it keeps the name and shape of a varying input."""
        is_declared = name in self.definition["varying"]
        if name in self.varying:
            given = self.columns[name]
            if is_declared or all(shape_of(v) == shape_of(given[r]) for r, v in rows.items()):
                return self.varying[name]
        is_ragged = is_declared or any(isinstance(value, Ragged) for value in rows.values())
        return "ragged" if is_ragged else "dense"

    def _form(self, name: str, kind: Kind, value: Value, shape: tuple[int | None, ...]) -> Form:
        """The output's form, which that value completes if it is the first to have a type."""
        known = self.forms.get(name)
        if not known or (not known.dtype and dtype_of(value)):
            self.forms[name] = Form.of(known.kind if known else kind, value, shape)
        return self.forms[name]


def _failure(row: int, error: Exception, is_fatal: bool) -> Failure:
    problem = f"raised {type(error).__name__}: {error!s:.1000}".rstrip(".: ")
    return Failure(row, problem, is_fatal, traceback.format_exc())


def _as_dict(row: int, output: Any) -> dict[str, Any]:
    if not (isinstance(output, Mapping) and output and all(type(key) is str for key in output)):
        raise _Misfit(row, f"returned {output!r:.80}, rather than a dict of outputs by name")
    return dict(output)


def _require_keys(row: int, output: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    if output.keys() != expected.keys():
        raise _Misfit(row, f"returned the keys {[*output]}, but {[*expected]} for other rows")


def _value(row: int, name: str, given: Any) -> Value:
    try:
        return as_value(given)
    except ValueError as error:
        raise _Misfit(row, f"returned {name!r} {error}") from None


def _check(row: int, name: str, form: Form, value: Value, shape: tuple[int | None, ...]) -> None:
    try:
        form.check(value, shape)
    except ValueError as error:
        raise _Misfit(row, f"returned {name!r} {error}") from None
