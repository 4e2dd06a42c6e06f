"""What commands print. Results go to standard output, and everything else to standard error."""

import contextlib
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from shardserve.catalog.catalog import Catalog
from shardserve.catalog.naming import printable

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


def wait_with_progress(catalog: Catalog) -> None:
    entries = list(catalog.entries.values())
    if catalog.wait(0.1):
        return
    columns = "Indexing", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=_errors, transient=True, disable=not _errors.is_terminal
    ) as bar:
        task = bar.add_task("", total=sum(entry.size for entry in entries))
        while not catalog.wait(0.1):
            bar.update(task, completed=sum(entry.progress * entry.size for entry in entries))


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the share done."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
    is_hidden = not _errors.is_terminal
    with Progress(*columns, console=_errors, transient=True, disable=is_hidden) as bar:
        task = bar.add_task(printable(label), total=1)
        yield lambda done: bar.update(task, completed=done)
