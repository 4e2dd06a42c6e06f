"""`shardserve head`, which prints the first records."""

import shutil
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from typer import Option

from shardserve.inspect.proto_tree import ProtoField
from shardserve.inspect.records import Presentation, RecordInfo, choose_features, show_record
from shardserve.inspect.search import Search, choose_records
from shardserve_client.core.expressions import mentions

from . import console, options
from .console import short_bytes
from .datasets import conclude, indexed_catalog, print_title, snapshots_of

_SHOWN_VALUES = 6
_SHOWN_CHARACTERS = 60
_SHOWN_FIELDS = 40


def head(
    sources: options.Sources,
    limit: Annotated[
        int, Option("--limit", "-n", min=0, metavar="N", help="Records of each dataset.")
    ] = 5,
    features: Annotated[
        list[str] | None, Option(metavar="NAMES", help="Repeated, or joined by commas.")
    ] = None,
    where: Annotated[str | None, Option(metavar="EXPR", help="Only records that match.")] = None,
    search: Annotated[str | None, Option(metavar="TEXT", help="Only records with it.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every value whole.")] = False,
) -> None:
    """Show the first records."""
    catalog = indexed_catalog(sources)
    documents = []
    snapshots = snapshots_of(catalog, is_whole=as_json)
    asked = {*mentions(where or "").names, *(n for text in features or () for n in text.split(","))}
    lacking = {  # A leaf does not have its tree's keys.
        leaf.name
        for tree in snapshots
        if any(name in tree.partition_keys for name in asked)
        for leaf in catalog.entries[tree.name].found.leaves
    }
    for place, snapshot in enumerate(s for s in snapshots if s.name not in lacking):
        names = choose_features(features, snapshot.schema)
        shown = _SHOWN_FIELDS if snapshot.schema.kind == "bytes" else _SHOWN_VALUES
        how = Presentation(names, shown, whole=as_json)
        total, indices = choose_records(snapshot, Search(where, search), range(limit))
        records = [show_record(snapshot, index, how) for index in indices]
        if as_json:
            dumped = [record.model_dump() for record in records]
            documents.append({"name": snapshot.name, "total": total, "records": dumped})
            continue
        note = f"{total:,} matching" if where or search else snapshot.schema.kind
        print_title(snapshot, note, is_first=not place)
        _print_records(records, names or list(snapshot.schema))
    if as_json:
        console.print_json({"datasets": documents})
    conclude(catalog)


def _print_records(records: Sequence[RecordInfo], names: Sequence[str]) -> None:
    """A row for each record if that fits the terminal, or else a row for each feature."""
    rows = [[_cell(record, name) for name in names] for record in records]
    width = sum(max(map(len, column)) + 2 for column in zip(names, *rows, strict=True))
    fits = width + len("index") <= shutil.get_terminal_size((120, 0)).columns
    if records and fits and not any(record.proto for record in records):
        numbered = [(record.index, *row) for record, row in zip(records, rows, strict=True)]
        console.print_table(("index", *names), numbered)
        return
    for record, row in zip(records, rows, strict=True):
        lines = list(_proto_lines(record.proto) if record.proto else zip(names, row, strict=True))
        if record.proto and record.cut:
            lines.append(("…", ""))
        print()
        place = f"{record.shard}, byte offset {record.offset}"
        console.print_table((f"record {record.index}", place), lines)


def _proto_lines(fields: Sequence[ProtoField], depth: int = 0) -> Iterator[tuple[str, str]]:
    for field in fields:
        label = f"{'  ' * depth}{field.number}"
        if field.fields is not None:
            yield label, ""
            yield from _proto_lines(field.fields, depth + 1)
        elif field.as_float is not None:
            number = _number(field.as_float) if field.type == "fixed32" else field.as_float
            yield label, f"{number} ({field.type})"
        else:
            yield label, _value(field.value, field.type == "bytes")


def _cell(record: RecordInfo, name: str) -> str:
    if name not in record.features:
        return "(malformed)" if name in record.malformed else "(absent)"
    values, is_bytes = record.features[name], record.types[name] == "bytes"
    cut = record.cut.get(name)
    if len(values) == 1 and not isinstance(values[0], list):
        return _value(values[0], is_bytes)
    text = _value(values, is_bytes)
    if cut and cut.steps:
        return f"{text.rstrip(']')} … ({cut.steps:,} steps, {cut.values:,} values)"
    return f"{text[:-1]}, …] ({cut.values:,})" if cut and cut.values > len(values) else text


def _value(value: Any, is_bytes: bool) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_value(item, is_bytes) for item in value)}]"
    return short_bytes(value, _SHOWN_CHARACTERS) if is_bytes else _number(value)


def _number(value: int | float | str) -> str:
    """A float in the fewest digits that give the stored float32."""
    return str(np.float32(value) if isinstance(value, float) else value)
