"""The encoder of records: Examples from values, and the specs that give those values back."""

import math
from collections.abc import Iterator, Mapping, Sequence
from operator import add
from typing import Any, NamedTuple

import numpy as np

from shardserve_client import Ragged
from shardserve_client.errors import RequestError
from shardserve_client.specs import Fixed, Raw, Spec, Text, VarLen

from . import protobuf
from .values import Form, Unstorable, encode_regular, encode_value, exact_array

_SLICE_BYTES = 1 << 20
_SLICE_ROWS = 4096


class UnstorableError(RequestError):
    """A value that no record can hold, or that clashes with earlier ones."""

    code = "unstorable"


class Sparse(NamedTuple):
    """A column with values only in the rows where `present` is true."""

    values: Any
    present: Sequence[bool]


class _Seen(NamedTuple):
    """The form of a feature so far, and how many records have had it."""

    form: Form
    is_list: bool
    records: int


class Encoder:
    """A serializer that holds each feature to one type. A refused value leaves no trace."""

    def __init__(self) -> None:
        self.given_specs: dict[str, Spec] = {}
        self.class_names: dict[str, list[str]] = {}
        self.records = 0
        self._seen: dict[str, _Seen] = {}

    def record(
        self, features: Mapping[str, Any], feature_lists: Mapping[str, Any] | None = None
    ) -> bytes:
        seen: dict[str, _Seen] = {}
        entries = []
        name = ""
        try:
            for name, value in features.items():
                if value is not None:
                    known = self._known(name, False)
                    form, body = encode_value(value, self.given_specs.get(name), known)
                    seen[name] = _Seen(self._merge(name, known, form), False, 1)
                    entries += [protobuf.entry_prefix(_key(name), form.type, len(body)), body]
            record = protobuf.delimited(1, b"".join(entries))
            if feature_lists is not None:
                entries = []
                for name, steps in feature_lists.items():
                    (listed,) = self._feature_lists(name, [steps], seen)
                    if listed is not None:
                        entries += [protobuf.entry_prefix(_key(name), None, len(listed)), listed]
                record += protobuf.delimited(2, b"".join(entries))
        except Unstorable as error:
            raise UnstorableError(f"{name!r} {error}.") from None
        self._remember(seen, 1)
        return record

    def batches(
        self, columns: Mapping[str, Any], feature_lists: Mapping[str, Any] | None = None
    ) -> Iterator[list[bytes]]:
        """The records of columns of any length, in slices that stay in the processor's cache."""
        columns = {name: _as_column(name, column) for name, column in columns.items()}
        lists = {name: _as_column(name, c) for name, c in (feature_lists or {}).items()}
        count = _common_length({**columns, **lists})
        size = sum(getattr(column, "nbytes", 0) for column in (*columns.values(), *lists.values()))
        step = max(1, min(_SLICE_ROWS, max(_SLICE_BYTES, len(columns) << 14) * count // (size + 1)))
        for start in range(0, count, step):
            rows = slice(start, start + step)
            yield self.batch(
                min(step, count - start),
                {name: column[rows] for name, column in columns.items()},
                None if feature_lists is None else {name: c[rows] for name, c in lists.items()},
            )

    def batch(
        self, count: int, columns: Mapping[str, Any], lists: Mapping[str, Any] | None = None
    ) -> list[bytes]:
        seen: dict[str, _Seen] = {}
        context, sequences, name = [], [], ""
        try:
            for name, column in columns.items():
                form, bodies = self._column(name, column, self._known(name, False))
                if form is not None:
                    seen[name] = _Seen(form, False, count - bodies.count(None))
                    context.append((_key(name), form.type, bodies))
            for name, column in (lists or {}).items():
                sequences.append((_key(name), None, self._feature_lists(name, column, seen)))
        except Unstorable as error:
            raise UnstorableError(f"{name!r} {error}.") from None
        records = protobuf.join_features(1, count, context)
        if lists is not None:
            records = list(map(add, records, protobuf.join_features(2, count, sequences)))
        self._remember(seen, count)
        return records

    def absorb(self, later: "Encoder") -> None:
        """Take in what another has encoded, as if it had been encoded here."""
        seen, name = {}, ""
        try:
            for name, theirs in later._seen.items():
                form = self._merge(name, self._known(name, theirs.is_list), theirs.form)
                seen[name] = theirs._replace(form=form)
        except Unstorable as error:
            raise UnstorableError(f"{name!r} {error}.") from None
        self._remember(seen, later.records)

    def specs(self) -> dict[str, Spec]:
        found = {name: _spec_of(seen, self.records) for name, seen in self._seen.items()}
        return {**found, **self.given_specs}

    def unwritten(self) -> set[str]:
        """Features that have specs or class names, but that no record has had."""
        keys = {spec.key or name for name, spec in self.given_specs.items()}
        return (keys | self.class_names.keys()) - self._seen.keys() if self._seen else set()

    def _column(
        self, name: str, column: Any, form: Form | None
    ) -> tuple[Form | None, Sequence[bytes | None]]:
        if isinstance(column, Sparse):
            form, some = self._column(name, column.values, form)
            given = iter(some)
            return form, [next(given) if present else None for present in column.present]
        spec = self.given_specs.get(name)
        if len(column) and (regular := encode_regular(column, spec, form)):
            return self._merge(name, form, regular[0]), regular[1]
        bodies: list[bytes | None] = []
        for value in column:
            if value is None or value is np.ma.masked:
                bodies.append(None)
            else:
                own, body = encode_value(value, spec, form)
                form = self._merge(name, form, own)
                bodies.append(body)
        return form, bodies

    def _feature_lists(self, name: str, column: Any, seen: dict[str, _Seen]) -> list[bytes | None]:
        if name in seen:
            raise Unstorable("cannot be both a feature and a feature list")
        form = self._known(name, True)
        lists: list[bytes | None] = []
        for steps in column:
            if steps is None:
                lists.append(None)
            else:
                form, bodies = self._column(name, _as_column(name, steps), form)
                lists.append(protobuf.feature_list(form.type if form else None, bodies))
        if form is not None:
            seen[name] = _Seen(form, True, len(lists) - lists.count(None))
        return lists

    def _known(self, name: str, is_list: bool) -> Form | None:
        seen = self._seen.get(name)
        if seen and seen.is_list != is_list:
            raise Unstorable("cannot be both a feature and a feature list")
        return seen.form if seen else None

    def _merge(self, name: str, old: Form | None, new: Form) -> Form:
        if old is None or old == new:
            return new
        if old.storage is None or new.storage is None:
            typed = new if old.storage is None else old
            if typed.type == "bytes" and typed.storage != "bytes":
                raise Unstorable(f"is an empty list beside {typed.dtype} arrays; give it a dtype")
            return typed._replace(shape=(-1, *typed.shape[1:]))
        if name in self.given_specs and old.type == new.type:
            return old
        if old.storage != new.storage or (old.storage == "raw" and old.dtype != new.dtype):
            raise Unstorable(f"is {_describe(new)} here, but was {_describe(old)} before")
        dtype = old.dtype
        if dtype != new.dtype:
            dtype = "bytes" if old.storage == "bytes" else np.promote_types(dtype, new.dtype).name
        return Form(old.storage, dtype, _merge_shapes(old, new))

    def _remember(self, seen: Mapping[str, _Seen], records: int) -> None:
        self.records += records
        for name, (form, is_list, count) in seen.items():
            before = self._seen.get(name)
            self._seen[name] = _Seen(form, is_list, count + (before.records if before else 0))


def _merge_shapes(old: Form, new: Form) -> tuple[int, ...]:
    """One size may vary, as the number of values then tells it. In a list, it is the first."""
    if old.storage != "raw" and {len(old.shape), len(new.shape)} == {0, 1}:
        return (-1,)
    if len(old.shape) == len(new.shape):
        shape = tuple(a if a == b else -1 for a, b in zip(old.shape, new.shape, strict=True))
        if shape.count(-1) <= 1 and (old.storage == "raw" or -1 not in shape[1:]):
            return shape
    raise Unstorable(
        f"has shape {new.shape} here, but had {old.shape} before; for shapes that vary freely, "
        "give it the spec Tensor()"
    )


def _spec_of(seen: _Seen, records: int) -> Spec:
    storage, dtype, shape = seen.form
    shape = tuple(size or -1 for size in shape)
    is_optional = seen.records < records and not seen.is_list
    if shape.count(-1) > 1 or (storage != "raw" and -1 in shape[1:]):
        shape = (-1,)  # It never had any values.
    if storage == "raw":
        blank = b"" if -1 in shape else math.nan if dtype.startswith("float") else 0
        return Raw(dtype, shape, default=blank if is_optional else None)
    if dtype == "text" and len(shape) < 2:
        return Text()
    cast = dtype if storage == "int64" and dtype != "int64" else None
    varies = -1 in shape
    if seen.is_list:
        return VarLen(shape[varies:], nested=varies, dtype=cast)
    if varies or is_optional:
        return VarLen(shape[1:], dtype=cast)
    return Fixed(shape, dtype=cast)


def _describe(form: Form) -> str:
    return f"{form.dtype}{list(form.shape) if form.shape else ''}"


def _key(name: str) -> bytes:
    try:
        return name.encode()
    except (AttributeError, UnicodeEncodeError):
        raise Unstorable("cannot name a feature: names are text") from None


def _as_column(name: str, column: Any) -> Any:
    if hasattr(column, "__array__") and not isinstance(column, np.ndarray):
        column = exact_array(column)
    if isinstance(column, list | tuple | range | Ragged) or getattr(column, "ndim", 0) > 0:
        return column
    raise UnstorableError(f"{name!r} must be a list or an array, not {type(column).__name__}.")


def _common_length(columns: Mapping[str, Any]) -> int:
    by_length = {len(column): name for name, column in columns.items()}
    if len(by_length) > 1:
        lengths = ", ".join(f"{name!r} has {length:,}" for length, name in by_length.items())
        raise UnstorableError(f"Every column needs the same number of rows, but {lengths}.")
    return next(iter(by_length), 0)
