"""An expression checked against a schema, as NumPy operations on whole columns."""

import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import reduce
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardserve.execution.executor import executor
from shardserve_client.core.arguments import MAX_INT64
from shardserve_client.core.columns import Array, Column, object_array
from shardserve_client.core.lossless import MAX_EXACT_INTEGER
from shardserve_client.core.schema import Feature, Schema, find_feature
from shardserve_client.errors import RequestError, unknown_name

from . import hints
from .feature_column import FeatureColumn, layout_of, number_type
from .syntax import COMPARISONS, Node, fault, parse
from .tables import Classes

Mask = NDArray[np.bool_]
_Columns = Mapping[str, FeatureColumn]
_Test = Callable[[_Columns], Mask]

_SIGNS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_COMPARE = dict(zip(COMPARISONS, _SIGNS, strict=True))
_FLOATS = ("float16", "float32", "float64")
_USAGE = {
    "len": "len(feature)",
    "has": "has(feature)",
    "any": "any(feature > 0)",
    "contains": "contains(feature, value)",
}


class _Values(NamedTuple):
    """A feature's values: as they are stored, or the raw numbers in its bytes."""

    name: str
    is_raw: bool

    def of(self, columns: _Columns) -> FeatureColumn:
        return columns[self.name].numbers if self.is_raw else columns[self.name]


class _Operand(NamedTuple):
    """One side of a comparison."""

    read: Callable[[_Columns], tuple[Array, Mask | bool]]
    """Values, and which of them are not missing."""
    type: str | None
    """A stored type, or the `number_type` of raw numbers."""
    class_names: Sequence[str] = ()
    pinned: Mapping[str, int] = {}


class Predicate:
    """A compiled expression: a function from the columns of its `layouts` to a mask."""

    def __init__(
        self, text: str, schema: Schema, classes: Classes | None = None, tree: Node | None = None
    ) -> None:
        self._text, self._schema, self._classes = text, schema, classes or {}
        self._features: dict[str, Feature] = {}
        self._inside_any: set[_Values] | None = None
        self._test = self._condition(parsed := tree or parse(text))
        self.layouts = [layout_of(feature) for feature in self._features.values()]
        keys = {name for name, feature in self._features.items() if feature.partition}
        part = _on_keys(parsed, keys) if 0 < len(keys) < len(self._features) else None
        self.on_keys = Predicate(text, schema, classes, part) if part else None
        """Of an expression on both keys and stored features, what it demands of the keys alone."""

    def __call__(self, columns: Sequence[Column]) -> Mask:
        pairs = zip(self._features.values(), columns, strict=True)
        return self._test(
            {feature.name: FeatureColumn(feature, column) for feature, column in pairs}
        )

    def _condition(self, node: Node) -> _Test:
        if node.kind in ("and", "or", "not"):
            tests = [self._condition(part) for part in node.parts]
            if node.kind == "not":
                return lambda columns: ~tests[0](columns)
            join = operator.and_ if node.kind == "and" else operator.or_
            return lambda columns: reduce(join, _each(tests, columns))
        if node.kind == "compare":
            return self._comparison(node) if node.value in _COMPARE else self._membership(node)
        if node.kind == "call" and node.value != "len":
            return self._call(node)
        if node.kind == "name":
            self._feature(node)
        if node.kind == "literal":
            raise self._fault(node, "this is not a condition; for several values write x in [1, 2]")
        raise self._fault(node, "this is not a condition; compare it with something, as in x > 0")

    def _call(self, node: Node) -> _Test:
        arguments = self._arguments(node)
        if node.value == "any":
            return self._any(node, lambda: self._condition(arguments[0]))
        if node.value == "has":
            name = self._whole_feature(node).name
            return lambda columns: columns[name].counts > 0
        subject, wanted = arguments
        if self._feature(subject).type != "bytes" or self._values(subject, wanted).is_raw:
            equal = Node("compare", "==", node.at, arguments)
            return self._any(node, lambda: self._comparison(equal))

        def has_substring() -> _Test:
            operand = self._operand(subject, wanted)
            parts = repeat(self._constant(wanted, operand))
            return lambda columns: np.fromiter(
                map(operator.contains, operand.read(columns)[0], parts), bool
            )

        return self._any(node, has_substring)

    def _any(self, node: Node, compile_test: Callable[[], _Test]) -> _Test:
        """Inside `any`, a feature stands for each of its values."""
        if self._inside_any is not None:
            return compile_test()
        self._inside_any = named = set[_Values]()
        test = compile_test()
        self._inside_any = None
        if len(named) != 1:
            raise self._fault(node, "this can test the values of only one feature")
        (values,) = named
        return lambda columns: values.of(columns).total(test(columns)) > 0

    def _comparison(self, node: Node) -> _Test:
        compare = _COMPARE[node.value]
        first, second = node.parts
        if first.kind == second.kind == "literal":
            raise self._fault(node, "one side must be a feature; a name takes no quotes")
        if first.kind == "literal":
            right = self._operand(second, first)
            left = self._literal(first, right)
        elif second.kind == "literal":
            left = self._operand(first, second)
            right = self._literal(second, left)
        else:
            left, right = self._operand(first, second), self._operand(second, first)
        if left.type and right.type and (left.type == "bytes") != (right.type == "bytes"):
            raise self._fault(node, f"{left.type} cannot be compared with {right.type}")

        def test(columns: _Columns) -> Mask:
            (one, has_one), (other, has_other) = left.read(columns), right.read(columns)
            if not (left.type and right.type):
                return np.zeros(np.broadcast(one, other).shape, bool)
            if left.type != right.type:
                one, other = _exact(one), _exact(other)
            with np.errstate(invalid="ignore"):
                result: Mask = compare(one, other) & has_one & has_other
            return result

        return test

    def _membership(self, node: Node) -> _Test:
        subject, choices = node.parts
        is_negated = node.value == "not in"
        if subject.kind == "literal" and choices.kind == "name":
            equal = Node("compare", "==", node.at, node.parts)
            found = self._any(node, lambda: self._comparison(equal))
            name = choices.value
            return (lambda c: ~found(c) & (c[name].counts > 0)) if is_negated else found
        if choices.kind not in ("list", "literal"):
            raise self._fault(choices, "expected a list, such as [1, 2]")
        operand = self._operand(subject, choices)
        items = choices.parts if choices.kind == "list" else [choices]
        wanted = [self._constant(item, operand) for item in items]
        ready = {"int64": int, "bytes": bytes}.get(str(operand.type))
        wanted += (
            value
            if type(value) is ready
            else self._constant(Node("literal", value, choices.at), operand)
            for value in (choices.value if choices.kind == "list" else ())
        )
        members = set(wanted) if operand.type in ("bytes", "uint64") else set()
        if operand.type == "int64":
            numbers = np.sort(np.fromiter(filter(_is_int64, wanted), np.int64))
        else:
            numbers = np.sort(np.array(wanted if operand.type in _FLOATS else [], np.float64))

        def test(columns: _Columns) -> Mask:
            values, present = operand.read(columns)
            if len(numbers):
                among = numbers.take(np.searchsorted(numbers, values), mode="clip") == values
            else:
                among = np.fromiter(map(members.__contains__, values.tolist()), bool, len(values))
            result: Mask = (among != is_negated) & present
            return result

        return test

    def _values(self, node: Node, other: Node) -> _Values:
        """Bytes that are declared as raw numbers are those numbers, but beside a string."""
        feature = self._feature(node)
        other = other.parts[0] if other.kind == "list" and other.parts else other
        if other.kind == "name":
            beside = self._feature(other)
            is_number = beside.type != "bytes" or bool(beside.stored_dtype)
        else:
            listed = other.value if other.kind == "list" else None
            is_number = not isinstance(listed[0] if listed else other.value, bytes)
        is_declared = feature.type == "bytes" and bool(feature.stored_dtype)
        return _Values(feature.name, is_declared and is_number)

    def _operand(self, node: Node, other: Node) -> _Operand:
        if node.kind == "call" and self._arguments(node) and node.value == "len":
            measured = self._whole_feature(node).name
            return _Operand(lambda columns: (columns[measured].lengths(), True), "int64")
        feature = self._feature(node)
        name, values = feature.name, self._values(node, other)
        type = number_type(str(feature.stored_dtype)) if values.is_raw else feature.type
        traits = type, feature.class_names or (), self._classes.get(name, {})
        if self._inside_any is not None:
            self._inside_any.add(values)
            return _Operand(lambda columns: (values.of(columns).flat, True), *traits)
        several = f"{name!r} can have several values; use any(...), contains(...) or len(...)"
        if feature.feature_list:
            raise self._fault(node, several)

        def read(columns: _Columns) -> tuple[Array, Mask]:
            # The records decide: the schema also counts values in sibling splits.
            if (values.of(columns).counts > 1).any():
                raise self._fault(node, several)
            return values.of(columns).single()

        return _Operand(read, *traits)

    def _literal(self, node: Node, other: _Operand) -> _Operand:
        value = self._constant(node, other)
        # NumPy would make bytes a fixed-width string, and drop its trailing zeros.
        held = object_array([value], 1) if isinstance(value, bytes) else value
        return _Operand(lambda _: (held, True), other.type)

    def _constant(self, node: Node, other: _Operand) -> Any:
        """A literal, as the values that it is compared with would hold it."""
        executor.checkpoint()
        value = node.value
        if node.kind != "literal":
            hint = node.kind == "name" and hints.for_name(self._text, node.at, value, self._schema)
            raise self._fault(node, hint or "expected a number or a quoted string")
        name = value.decode(errors="replace") if isinstance(value, bytes) else None
        if name is not None and other.type == "int64" and name in other.pinned:
            return other.pinned[name]
        if name is not None and other.type == "int64" and other.class_names:
            if name not in other.class_names:
                raise self._fault(node, unknown_name("class", name, other.class_names))
            if other.class_names.count(name) > 1:
                numbers = [n for n, known in enumerate(other.class_names) if known == name]
                raise self._fault(node, f"classes {numbers} all have this name; use their numbers")
            return other.class_names.index(name)
        if other.type and isinstance(value, bytes) != (other.type == "bytes"):
            needed = "a quoted string" if other.type == "bytes" else "a number, without quotes"
            raise self._fault(node, f"expected {needed}, to compare with {other.type} values")
        if other.type in _FLOATS:
            with np.errstate(over="ignore"):
                rounded = np.dtype(other.type).type(value)
            return rounded if math.isfinite(rounded) else np.float64(value)
        # Beside a float, integers would be rounded.
        return int(value) if other.type in ("int64", "uint64") and _is_whole(value) else value

    def _arguments(self, call: Node) -> tuple[Node, ...]:
        if call.value not in _USAGE:
            raise self._fault(call, unknown_name("function", call.value, _USAGE))
        if len(call.parts) != 1 + (call.value == "contains"):
            raise self._fault(call, f"write it as {_USAGE[call.value]}")
        return call.parts

    def _whole_feature(self, call: Node) -> Feature:
        if self._inside_any is not None:
            raise self._fault(
                call, f"{call.value}() describes a whole record; move it out of any()"
            )
        return self._feature(call.parts[0])

    def _feature(self, node: Node) -> Feature:
        if node.kind == "call" and node.value in _USAGE:
            raise self._fault(node, f"this cannot be used here; write it as {_USAGE[node.value]}")
        if node.kind != "name":
            advice = "; to test for several values, write 'in'" if node.kind == "list" else ""
            raise self._fault(node, f"expected a feature's name{advice}")
        if node.value not in self._schema:
            problem = unknown_name("feature", node.value, self._schema)
            if hint := hints.for_name(self._text, node.at, node.value, self._schema):
                problem = f"{hint}. {problem}"
            raise fault(self._text, node.at, problem, "unknown_feature")
        if node.value not in self._classes:
            find_feature(self._schema, node.value)  # The sources of a mix may disagree on it.
        return self._features.setdefault(node.value, self._schema[node.value])

    def _fault(self, node: Node, problem: str) -> RequestError:
        return fault(self._text, node.at, problem)


def _on_keys(node: Node, keys: Collection[str], is_negated: bool = False) -> Node | None:
    """A condition on the keys alone that holds wherever the node, or its negation, does."""
    if _names_only(node, keys):
        return Node("not", None, node.at, (node,)) if is_negated else node
    if node.kind == "not":
        return _on_keys(node.parts[0], keys, not is_negated)
    if node.kind not in ("and", "or"):
        return None
    parts = tuple(filter(None, (_on_keys(part, keys, is_negated) for part in node.parts)))
    if (node.kind == "and") != is_negated:
        return Node("and", None, node.at, parts) if parts else None
    return Node("or", None, node.at, parts) if len(parts) == len(node.parts) else None


def _names_only(node: Node, names: Collection[str]) -> bool:
    if node.kind == "name":
        return node.value in names
    return all(_names_only(part, names) for part in node.parts)


def _each(tests: Sequence[_Test], columns: _Columns) -> Iterator[Mask]:
    for test in tests:
        executor.checkpoint()
        yield test(columns)


def _is_whole(number: float) -> bool:
    return math.isfinite(number) and number == int(number)


def _is_int64(number: float) -> bool:
    return type(number) is int and -MAX_INT64 - 1 <= number <= MAX_INT64


def _exact(values: Array) -> Array:
    """NumPy compares integers with floats as doubles; Python rounds neither."""
    is_wide = values.dtype.kind in "iu" and (np.abs(values, dtype=float) > MAX_EXACT_INTEGER).any()
    return values.astype(object) if is_wide else values
