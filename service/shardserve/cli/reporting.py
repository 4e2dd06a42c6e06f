"""What the commands that report on datasets share."""

from typing import Any

import typer
from rich.filesize import decimal

from shardserve.catalog.catalog import Catalog
from shardserve.catalog.naming import printable
from shardserve.catalog.snapshot import Snapshot

from . import console
from .troubles import say_left_out, say_troubles


def snapshots_of(catalog: Catalog) -> list[Snapshot]:
    return [e.outcome for e in catalog.entries.values() if isinstance(e.outcome, Snapshot)]


def print_title(snapshot: Snapshot, note: str, is_first: bool) -> None:
    if not is_first:
        print()
    print(printable(f"{snapshot.name}: {console.counted(snapshot.records, 'record')}, {note}"))


def conclude(
    catalog: Catalog, fails_on_damage: bool = False, has_listed_damage: bool = False
) -> None:
    """Say what is wrong with each dataset, and exit with 1 if one is unfit."""
    say_left_out(catalog)
    for entry in catalog.entries.values():
        say_troubles(entry, has_listed_damage)
    unfit = {"failed", "damaged"} if fails_on_damage else {"failed"}
    if any(entry.status in unfit for entry in catalog.entries.values()):
        raise typer.Exit(1)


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
