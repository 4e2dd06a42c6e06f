"""Arguments that several commands take. None means not given, so a setting can stand."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

Paths = Annotated[
    list[str] | None,
    Argument(metavar="[NAME=]PATH...", help="Files, folders, globs or name@N sets of shards."),
]
Config = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of settings.")]
CacheDir = Annotated[
    Path | None, Option(metavar="DIR", help="Where indexes and inflated copies are kept.")
]
CacheSize = Annotated[
    str | None, Option(metavar="BYTES", help="For inflated copies and fetched objects [100GiB].")
]
OnDamage = Annotated[
    Literal["fail", "skip"] | None,
    Option(help="Refuse a damaged dataset, or use its sound records [fail]."),
]
Threads = Annotated[
    int | None, Option(metavar="N", help="Threads that index and build batches [one a core].")
]
Host = Annotated[str | None, Option(metavar="ADDRESS", help="Where to listen [127.0.0.1].")]
Port = Annotated[int | None, Option(metavar="N", help="0 takes any free one [8000].")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class Indexing:
    """The settings of every command that reads shards."""

    cache_dir: CacheDir = None
    cache_size: CacheSize = None
    on_damage: OnDamage = None
    threads: Threads = None


@dataclass(frozen=True)
class Sources(Indexing):
    paths: Paths = None
    config: Config = None
