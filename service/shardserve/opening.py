"""`shardserve.open`, which reads a dataset in this process, with no server."""

import os
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from types import ModuleType
from typing import Any, Literal

from shardserve_client import Dataset, RequestError

from .convert.direct import log, with_sources_converted
from .convert.reading import Report
from .pipeline.local import open_dataset
from .pipeline.transforms.pool import load_transforms
from .settings import load_settings

Target = str | os.PathLike[str] | ModuleType


def open(
    path: str | os.PathLike[str],
    name: str | None = None,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    on_damage: Literal["fail", "skip"] | None = None,
    threads: int | None = None,
    transforms: Target | Sequence[Target] | None = None,
    state: Any = None,
    anonymous: bool | None = None,
) -> Dataset:
    """Index `[NAME=]PATH`, as `shardserve serve` would, and read it in this process.

    Where the path holds several datasets, `name` chooses one: its full name, or its last
    part, such as "train". Whatever the commands would warn of, such as valid records that are left
    out or a doubtful split, is given to Python's `warnings`. `transforms` is a file or a module,
    or a list of them, whose functions `apply` may then name. `anonymous` reads a public
    bucket without credentials. `state` opens the data that it
    was saved on, as in `Client.dataset`.
    """
    given = transforms if isinstance(transforms, list | tuple) else [transforms]
    loaded = load_transforms([_name_of(target) for target in given if target is not None])
    settings = load_settings(
        paths=[os.fspath(path)],
        cache_dir=cache_dir,
        on_damage=on_damage,
        threads=threads,
        anonymous=anonymous,
    ).model_copy(update={"datasets": {}})
    settings = with_sources_converted(settings, lambda: nullcontext(Report(_say)))
    return open_dataset(settings, name, loaded, state)


def _name_of(target: object) -> str:
    if isinstance(target, ModuleType):
        is_in_package = bool(target.__package__) and target.__name__ != "__main__"
        target = target.__name__ if is_in_package else getattr(target, "__file__", target)
    if not isinstance(target, str | os.PathLike):
        raise RequestError(
            f"transforms takes a file or a module, which worker processes load; not {target!r:.80}."
        )
    return os.fspath(target)


def _say(message: str) -> None:
    """A conversion's messages are logged, but its warnings go to `warnings`."""
    if message.startswith("Warning: "):
        warnings.warn(message.removeprefix("Warning: "), stacklevel=1)
    else:
        log(message)
