"""Tables, for a terminal and for a notebook."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice

_MAX_ROWS = 200


class Table:
    """A titled table of `count` rows. It shows the first ones, and no column that is empty."""

    def __init__(
        self, title: str, headings: Sequence[str], rows: Iterable[Sequence[object]], count: int
    ) -> None:
        self._title = title
        columns = zip(headings, *islice(rows, _MAX_ROWS), strict=True)
        cells = [list(map(_cell, column)) for column in columns]
        self._columns = [column for column in cells if any(column[1:])]
        self._remainder = [f"and {count - _MAX_ROWS:,} more"] if count > _MAX_ROWS else []

    def text(self) -> str:
        columns = [[cell.ljust(max(map(len, cells))) for cell in cells] for cells in self._columns]
        lines = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
        return "\n  ".join([self._title, *lines, *self._remainder])

    def html(self) -> str:
        lines = []
        for number, row in enumerate(zip(*self._columns, strict=True)):
            tag = "td" if number else "th"
            cells = (f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in row)
            lines.append(f"<tr>{''.join(cells)}</tr>")
        table = f"<table>{''.join(lines)}</table>"
        return f"<div><b>{escape(self._title)}</b>{table}{''.join(self._remainder)}</div>"


def span(least: int | None, greatest: int | None) -> str:
    if least is None:
        return ""
    return f"{least:,}" if least == greatest else f"{least:,}..{greatest:,}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _cell(value: object) -> str:
    """The value as printable text. A name may hold a terminal's escape sequences."""
    text = f"{value:,}" if isinstance(value, int) else str(value)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
