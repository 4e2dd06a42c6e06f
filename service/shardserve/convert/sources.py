"""The files that a converter's sources name."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from natsort import natsorted

from shardserve.catalog.files import walk
from shardserve_client.errors import NotFoundError, RequestError


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(suffixes)


def expand(sources: Iterable[str]) -> list[Path]:
    """The files and folders that exist under these names or globs."""
    paths: list[Path] = []
    for source in sources:
        path = Path(source).expanduser()
        matches = [str(path)] if source and os.path.lexists(path) else []
        if not matches and source:
            matches = natsorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
        if not matches:
            raise NotFoundError(f"{source} does not exist.")
        paths += map(Path, matches)
    for path in paths:
        if not path.is_file() and not path.is_dir():
            raise RequestError(f"{path} is not a regular file; save it as one first.")
    return paths


def files_in(paths: Iterable[Path], suffixes: tuple[str, ...]) -> list[Path]:
    """Files as they were given, and each folder's in natural order."""
    files = []
    for path in paths:
        found = [path]
        if path.is_dir():
            found = [file for file in _visible_files(path) if has_suffix(file, suffixes)]
        if not found:
            raise NotFoundError(f"{path} has no files that end in {', '.join(suffixes)}.")
        files += found
    return files


def _visible_files(folder: Path) -> list[Path]:
    files = (file for _, paths in walk(folder, []) for file in paths)
    visible = sorted(file for file in files if not file.name.startswith((".", "~$")))
    return natsorted(visible, key=lambda file: file.parts)
