"""Flags that several commands take, singly or as the fields of a dataclass.

None means not given, so that a setting can stand.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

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
    Option(help="Refuse a damaged dataset, or use its valid records [fail]."),
]
Threads = Annotated[
    int | None, Option(metavar="N", help="Threads that index and build batches [one a core].")
]
Host = Annotated[str | None, Option(metavar="ADDRESS", help="Where to listen [127.0.0.1].")]
Port = Annotated[int | None, Option(metavar="N", help="0 takes any free one [8000].")]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Spread the work over this Ray cluster, or auto.")
]
Transforms = Annotated[
    list[str] | None,
    Option(metavar="FILE", help="A Python file or module of transforms. May be repeated."),
]
Anonymous = Annotated[
    bool | None, Option("--anonymous", help="Read public buckets, without credentials.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class Indexing:
    """The settings of every command that reads shards."""

    cache_dir: CacheDir = None
    cache_size: CacheSize = None
    on_damage: OnDamage = None
    threads: Threads = None
    anonymous: Anonymous = None


@dataclass(frozen=True)
class Sources(Indexing):
    """The paths and settings of a command that reports on datasets."""

    paths: Paths = None
    config: Config = None


def with_groups(command: Callable[..., None], **kinds: type) -> Callable[..., None]:
    """For Typer: the command, with each dataclass parameter replaced by that class's fields.

    `kinds` names a subclass to use for a parameter, in place of its annotation.
    """
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(kind := kinds.get(name, parameter.annotation)):
            groups[name] = kind
            parameters += map(_parameter_of, dataclasses.fields(kind))
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def run(**flags: Any) -> None:
        given = {
            name: kind(**{field.name: flags.pop(field.name) for field in dataclasses.fields(kind)})
            for name, kind in groups.items()
        }
        command(**given, **flags)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {}
    return run


def _parameter_of(field: dataclasses.Field[Any]) -> inspect.Parameter:
    """The converters know nothing of Typer, so their fields have their help as metadata."""
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default,
        annotation=Annotated[field.type, Option(**field.metadata)]
        if field.metadata
        else field.type,
    )
