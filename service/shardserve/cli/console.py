"""What commands print. Results go to standard output, and everything else to standard error."""

import contextlib
import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.filesize import decimal
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    ProgressColumn,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)
from rich.table import Table

from shardserve.catalog.catalog import Catalog
from shardserve.catalog.naming import printable
from shardserve.convert.reading import Report

_LEVELS = {"Error": logging.ERROR, "Warning": logging.WARNING}

_logger: logging.Logger | None = None
_errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    if _logger is None:
        _errors.print(printable(message))
        return
    label, _, rest = message.partition(": ")
    _logger.log(_LEVELS.get(label, logging.INFO), "%s", rest if label in _LEVELS else message)


def say_through(logger: logging.Logger) -> None:
    """From now on, messages are log records."""
    global _logger
    _logger = logger


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Whole numbers are grouped and set to the right. In a pipe, nothing is wrapped or cut."""
    rows = list(rows)
    table = Table(box=None, pad_edge=False)
    for place, heading in enumerate(headings):
        is_number = any(isinstance(row[place], int) for row in rows)
        justify: Any = "right" if is_number else "left"
        table.add_column(printable(heading), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(f"{c:,}" if isinstance(c, int) else printable(str(c)) for c in row))
    width = None if sys.stdout.isatty() else 100_000
    Console(markup=False, highlight=False, emoji=False, width=width).print(table)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def short_number(value: int | float | str) -> str:
    """A string here is a large integer, NaN or an infinity."""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def short_bytes(value: Any, width: int) -> str:
    """A bytes value, from its JSON."""
    if isinstance(value, str):
        return repr(value) if len(value) <= width else f"{value[:width]!r}…"
    if "text" in value:
        return f"{value['text'][:width]!r}…"
    size = value.get("size") or len(value["base64"].rstrip("=")) * 3 // 4
    shape = f" {value['width']}x{value['height']}" if "width" in value else ""
    return f"<{value.get('media_type', 'binary')}{shape}, {decimal(size)}>"


class _Bar(Progress):
    """A progress bar that polls a report."""

    def __init__(self, report: Report, *columns: ProgressColumn) -> None:
        self._report = report
        super().__init__(*columns, console=_errors, transient=True)

    def get_renderables(self) -> Iterable[RenderableType]:
        for task in self.task_ids:
            self.update(task, completed=self._report.done, total=self._report.total)
        return super().get_renderables()


@contextlib.contextmanager
def progress(label: str, amount: type[ProgressColumn] = TaskProgressColumn) -> Iterator[Report]:
    """A report whose messages are printed, and whose progress is a bar on a terminal."""
    report = Report(lambda text: _errors.print("\n".join(map(printable, text.split("\n")))))
    title = TextColumn("{task.description}", markup=False)
    bar = _Bar(report, title, BarColumn(), amount(), TimeRemainingColumn())
    bar.add_task(printable(label), total=None)
    with bar if _errors.is_terminal else contextlib.nullcontext():
        yield report


def wait_with_progress(catalog: Catalog) -> None:
    entries = [entry for entry in catalog.entries.values() if not entry.found.leaves]
    if catalog.wait(0.1):
        return
    with progress("Indexing", DownloadColumn) as report:
        report.total = sum(entry.size for entry in entries)
        while not catalog.wait(0.1):
            report.done = sum(entry.progress * entry.size for entry in entries)
