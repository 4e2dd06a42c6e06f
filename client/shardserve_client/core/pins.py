"""Pins: what a request takes from a schema, written into the request.

A fingerprint covers a dataset's records, but sibling splits and sidecars shape its schema too.
Specs and layouts already say how to read the columns. Pins add the rest: what `len` and
`bucket_by` count, the numbers of the classes that a filter names, the type of the raw numbers that
it compares, which names are those of feature lists, and the features that only a sibling has.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from . import views
from .expressions import mentions
from .schema import Feature, Schema
from .views import View


class _Use(NamedTuple):
    """One use of a feature."""

    chooses: bool = False
    """Whether it decides which records a view has."""
    is_measured: bool = False
    strings: Collection[str] = ()
    is_compared: bool = False


_Uses = list[tuple[str, _Use]]


def pinned(view: View, schemas: Sequence[Schema], keys: Iterable[str | None]) -> View:
    """The view with pins for its own operations, and for reading the features `keys`.

    `schemas` are those of the view's stored datasets, in the order in which it names them.
    """
    return _pinned_view(view, [(key, _Use()) for key in keys if key is not None], iter(schemas))


def bucket_unit(view: View, schemas: Sequence[Schema], key: str) -> str | None:
    """What `bucket_by` counts in that feature, if it holds bytes."""
    stored = zip(schemas, views.stored_names(view, key), strict=True)
    units = {_unit(schema[name]) for schema, name in stored if name in schema}
    return max(units) if units & {"bytes", "strings"} else None


def summary(view: View) -> str:
    """The pins that decide a view's records. States hold it, so it may never change."""
    facts = []
    for stored in views.stored_views(view):
        for name, pin in sorted(stored.get("pins", {}).items()):
            facts += [f"len({name}) counts {pin['unit']}"] if "unit" in pin else []
            facts += [f"the key {name} has values {pin['partition']}"] if "partition" in pin else []
            facts += [f"{name} {n} is {c}" for c, n in sorted(pin.get("classes", {}).items())]
    return views.abridged(", ".join(facts).encode("ascii", "backslashreplace").decode())


def raw_numbers(view: View) -> str:
    """The types of the raw numbers that a view's filters compare. States hold it too."""
    pins = (
        item for one in views.stored_views(view) for item in sorted(one.get("pins", {}).items())
    )
    facts = [f"{name} is {pin['stored_dtype']}" for name, pin in pins if "stored_dtype" in pin]
    return views.abridged(", ".join(facts).encode("ascii", "backslashreplace").decode())


def _pinned_view(view: View, uses: _Uses, schemas: Iterator[Schema]) -> View:
    for op in reversed(view.get("ops", ())):
        uses = [(views.name_before(op, name), use) for name, use in uses] + _uses_of(op)
    if mix := view.get("mix"):
        sources = [{**s, "view": _pinned_view(s["view"], uses, schemas)} for s in mix["sources"]]
        return {**view, "mix": {**mix, "sources": sources}}
    schema = next(schemas)
    pins: dict[str, dict[str, Any]] = {}
    for name, use in uses:
        if name in schema:
            _add(pins.setdefault(name, {}), schema[name], use)
    pins = {name: pin for name, pin in pins.items() if pin}
    return {**view, "pins": pins} if pins else view


def _uses_of(op: Mapping[str, Any]) -> _Uses:
    if op["op"] == "rename":
        return [(old, _Use()) for old in op["names"]]
    if op["op"] in ("windows", "chunks"):
        return [(name, _Use(chooses=True)) for name in op["features"]]
    if "by" in op:
        return [(op["by"], _Use(chooses=True))]
    names, measured, strings, compared = mentions(op.get("expression") or op.get("among") or "")
    return [
        (name, _Use(True, name in measured, strings, name in compared)) for name in sorted(names)
    ]


def _add(pin: dict[str, Any], feature: Feature, use: _Use) -> None:
    if feature.feature_list:
        pin["feature_list"] = True
    if not feature.present:
        pin.update(absent=True, type=feature.type)
    if (use.chooses and feature.feature_list) or (use.is_measured and feature.type == "bytes"):
        pin["unit"] = _unit(feature)
    if use.chooses and feature.partition:
        pin["partition"] = feature.partition
    if use.is_compared and feature.stored_dtype:
        pin["stored_dtype"] = feature.stored_dtype
    classes = (feature.class_names or []) if use.strings else []
    counts = Counter(classes)
    for number, name in enumerate(classes):
        if name in use.strings and counts[name] == 1:
            pin.setdefault("classes", {})[name] = number


def _unit(feature: Feature) -> str:
    if feature.feature_list:
        return "steps"
    if feature.type != "bytes":
        return ""
    return "bytes" if feature.max_length <= 1 else "strings"
