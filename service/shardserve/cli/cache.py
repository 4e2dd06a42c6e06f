"""The `shardserve cache` command."""

from pathlib import Path
from typing import Annotated, Literal

from rich.filesize import decimal
from typer import Argument, Option

from shardserve.settings import load_settings
from shardserve.storage import usage
from shardserve.storage.cache import Cache
from shardserve_client.errors import RequestError

from . import console, options

_DEFAULT_DAYS = 30


def cache(
    action: Annotated[Literal["show", "prune"], Argument(help="What to do.")] = "show",
    older_than: Annotated[
        float | None, Option(metavar="DAYS", help="Prune what has been unused for so long [30].")
    ] = None,
    everything: Annotated[bool, Option("--all", help="Prune whatever no server is using.")] = False,
    as_json: options.AsJson = False,
    config: options.Config = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Show what the cache folder holds, or prune it. All of it can be made again."""
    if action == "show" and (everything or older_than is not None):
        raise RequestError("--all and --older-than belong to `shardserve cache prune`.")
    if older_than is not None and (everything or not older_than >= 0):
        raise RequestError("Give --all, or --older-than with 0 days or more.")
    settings = load_settings(config, cache_dir=cache_dir)
    folder, freed = settings.cache_dir, {}
    parts = {part: usage.Usage() for part in usage.PARTS}
    if folder.exists():
        opened = Cache(folder, settings.cache_size)
        parts = usage.measure(opened)
        if action == "prune":
            days = 0 if everything else _DEFAULT_DAYS if older_than is None else older_than
            usage.prune(opened, days * 86400)
            before, parts = _total(parts), usage.measure(opened)
            freed = {"freed": max(0, before - _total(parts))}
    if as_json:
        listed = {name: vars(part) for name, part in parts.items()}
        sizes = {"budget": settings.cache_size, "bytes": _total(parts)}
        pruned = {"freed": 0, **freed} if action == "prune" else {}
        console.print_json({"folder": str(folder), **sizes, "parts": listed, **pruned})
    else:
        _show(folder, parts, freed.get("freed"))


def _total(parts: dict[str, usage.Usage]) -> int:
    return sum(part.bytes for part in parts.values())


def _show(folder: Path, parts: dict[str, usage.Usage], freed: int | None) -> None:
    rows = [(name, p.files, decimal(p.bytes), decimal(p.in_use)) for name, p in parts.items()]
    console.print_table(("part", "files", "size", "in use"), rows)
    pruned = "" if freed is None else f"Freed {decimal(freed)}. "
    console.say(f"{pruned}{folder} holds {decimal(_total(parts))}.")
