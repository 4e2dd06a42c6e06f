"""Datasets and schemas as tables, for a terminal and for a notebook."""

from html import escape
from itertools import islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .core.schema import Feature, Schema
    from .dataset import Dataset

HEADINGS = ("feature", "type", "length", "steps", "bytes", "present")

_MAX_ROWS = 200
_KINDS = {"example": "Example", "sequence_example": "SequenceExample", "bytes": "not Examples"}


def describe(feature: "Feature") -> tuple[str, str, str, str, str, int]:
    """A cell for each of HEADINGS."""
    return (
        feature.name,
        feature.type or "none",
        _span(feature.min_length, feature.max_length),
        _span(feature.min_steps, feature.max_steps),
        _span(feature.min_bytes, feature.max_bytes),
        feature.present,
    )


def schema_text(schema: "Schema") -> str:
    return _text(f"Schema: {_summary(schema)}", schema)


def schema_html(schema: "Schema") -> str:
    return _html(f"Schema: {_summary(schema)}", schema)


def dataset_text(dataset: "Dataset") -> str:
    return _text(_title(dataset), dataset.schema)


def dataset_html(dataset: "Dataset") -> str:
    return _html(_title(dataset), dataset.schema)


def _span(least: int | None, greatest: int | None) -> str:
    if least is None:
        return ""
    return f"{least:,}" if least == greatest else f"{least:,}..{greatest:,}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _summary(schema: "Schema") -> str:
    return f"{_counted(len(schema), 'feature')} ({_KINDS[schema.kind]})"


def _title(dataset: "Dataset") -> str:
    records = _counted(len(dataset), "record")
    return f"Dataset {dataset.name!r}: {records}, {_summary(dataset.schema)}"


def _columns(schema: "Schema") -> list[list[str]]:
    """Each under its heading, but for those with nothing in them."""
    rows = map(describe, islice(schema.values(), _MAX_ROWS))
    columns = [list(map(_cell, column)) for column in zip(HEADINGS, *rows, strict=True)]
    return [column for column in columns if any(column[1:])]


def _cell(value: object) -> str:
    """A name may hold anything, such as a terminal's escape sequences."""
    text = f"{value:,}" if isinstance(value, int) else str(value)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _remainder(schema: "Schema") -> list[str]:
    return [f"and {len(schema) - _MAX_ROWS:,} more"] if len(schema) > _MAX_ROWS else []


def _text(title: str, schema: "Schema") -> str:
    columns = [[cell.ljust(max(map(len, cells))) for cell in cells] for cells in _columns(schema)]
    lines = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
    return "\n  ".join([title, *lines, *_remainder(schema)])


def _html(title: str, schema: "Schema") -> str:
    lines = []
    for place, row in enumerate(zip(*_columns(schema), strict=True)):
        tag = "td" if place else "th"
        cells = (f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in row)
        lines.append(f"<tr>{''.join(cells)}</tr>")
    table = f"<table>{''.join(lines)}</table>"
    return f"<div><b>{escape(title)}</b>{table}{''.join(_remainder(schema))}</div>"
