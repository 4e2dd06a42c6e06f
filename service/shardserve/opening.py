"""`shardserve.open`, which reads a dataset in this process, with no server."""

import os
import warnings
from contextlib import nullcontext
from typing import Literal

from shardserve_client import Dataset

from .convert.direct import log, with_sources_converted
from .convert.reading import Report
from .pipeline.local import open_dataset
from .settings import load_settings


def open(
    path: str | os.PathLike[str],
    name: str | None = None,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    on_damage: Literal["fail", "skip"] | None = None,
    threads: int | None = None,
) -> Dataset:
    """Index `[NAME=]PATH`, as `shardserve serve` would, and read it in this process.

    Where the path holds several datasets, `name` chooses one: its full name, or its last
    part, such as "train". Whatever the commands would warn of, such as valid records that are left
    out or a doubtful split, is given to Python's `warnings`.
    """
    settings = load_settings(
        paths=[os.fspath(path)], cache_dir=cache_dir, on_damage=on_damage, threads=threads
    ).model_copy(update={"datasets": {}})
    return open_dataset(with_sources_converted(settings, lambda: nullcontext(Report(_say))), name)


def _say(message: str) -> None:
    """A conversion's messages are logged, but its warnings go to `warnings`."""
    if message.startswith("Warning: "):
        warnings.warn(message.removeprefix("Warning: "), stacklevel=1)
    else:
        log(message)
