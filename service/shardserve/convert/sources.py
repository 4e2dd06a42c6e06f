"""A converter's sources: the files that a path names, their kind, and their splits."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from natsort import natsorted

from shardserve.catalog import naming
from shardserve.catalog.files import walk
from shardserve.formats import sidecar
from shardserve.formats.sniff import sniff
from shardserve_client.errors import DataError, NotFoundError, RequestError

from .options import KINDS, Boxes, Media, Options
from .reading import readable, uncompressed_name

_GUESSED = {name: kind.suffixes for name, kind in KINDS.items() if name not in ("binary", "boxes")}
_ONLY_IF_NAMED = (".txt", ".json")
"""In a folder, these are likelier to be notes and sidecars than data."""
_SNIFFED_OF_A_KIND = 64
_ANNOTATIONS = (".json", ".csv", ".tsv")


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return uncompressed_name(path).lower().endswith(suffixes)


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
            found = sorted(file for file in _visible_files(path) if has_suffix(file, suffixes))
        if not found:
            raise NotFoundError(f"{path} has no files that end in {', '.join(suffixes)}.")
        files += natsorted(found, key=lambda file: file.parts)
    return files


def annotations_in(paths: Iterable[Path]) -> list[Path]:
    """Files as they were given; of a folder, its VOC XML, or else its only JSON file or table."""
    files = []
    for path in paths:
        held = list(_visible_files(path)) if path.is_dir() else []
        if not path.is_dir() or any(has_suffix(file, Boxes.suffixes) for file in held):
            files += files_in([path], Boxes.suffixes)
            continue
        found = sorted(f for f in held if has_suffix(f, _ANNOTATIONS) and f.name != sidecar.NAME)
        if not found:
            ends = ", ".join(Boxes.suffixes + _ANNOTATIONS)
            raise NotFoundError(f"{path} has no files that end in {ends}.")
        if len(found) > 1:  # They are likely to be splits, which must not be mixed unasked.
            raise RequestError(
                f"{path} has {len(found):,} files that may hold boxes, such as {found[0]} and "
                f"{found[1]}. Name those to convert."
            )
        files += found
    return files


def class_folders(folder: Path) -> list[str]:
    with readable(folder):
        return sorted(p.name for p in folder.iterdir() if p.is_dir() and p.name[0] != ".")


def _visible_files(folder: Path) -> Iterator[Path]:
    for _, files in walk(folder, []):
        yield from (file for file in files if not file.name.startswith((".", "~$")))


def name_of(path: str) -> str:
    place = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
    while glob.has_magic(place.name) and not place.exists():
        place = place.parent
    name = Path(uncompressed_name(place)).stem if place.is_file() else place.name
    return naming.printable(re.sub(r"[=*?\[]", "_", name)) or "root"


def recognise(path: str) -> tuple[str | None, list[Path]]:
    """Its kind and that kind's files; or None, if it has shards or nothing that is known."""
    found: dict[str, list[Path]] = defaultdict(list)
    for file, is_named in _files(path):
        kind = next((name for name, ends in _GUESSED.items() if has_suffix(file, ends)), None)
        if (kind is None or len(found[kind]) < _SNIFFED_OF_A_KIND) and _is_shard(file):
            return None, []
        if kind is None and naming.is_named_like_a_shard(file.name):
            return None, []
        if kind and (is_named or not has_suffix(file, _ONLY_IF_NAMED)):
            found[kind].append(file)
    kinds = sorted((kind for kind in found if found[kind]), key=lambda kind: -len(found[kind]))
    if not kinds:
        return None, []
    is_media = issubclass(KINDS[kinds[0]], Media)
    if len(kinds) > 1 and not (is_media and len(found[kinds[0]]) > len(found[kinds[1]])):
        raise RequestError(
            f"{path} has no shards, and has both {kinds[0]} and {kinds[1]} files. Name the files, "
            "or give its `kind` in the config file."
        )
    return kinds[0], natsorted(found[kinds[0]], key=lambda file: file.parts)


def by_split(paths: Sequence[Path], options: Options) -> dict[str | None, list[Path]]:
    """Splits are never mixed unasked, nor taken for classes."""
    if isinstance(options, Media):
        names = class_folders(paths[0]) if len(paths) == 1 and paths[0].is_dir() else []
        if names and all(name.lower() in naming.SPLITS for name in names):
            return {name: [paths[0] / name] for name in names}
        return {None: list(paths)}
    root = os.path.commonpath([path.absolute().parent for path in paths])
    groups: dict[str | None, list[Path]] = defaultdict(list)
    for path in paths:
        inner = path.absolute().relative_to(root).as_posix()
        groups[naming.split_of(inner.replace("t10k", "test"))].append(path)
    return groups


def _files(path: str) -> Iterator[tuple[Path, bool]]:
    """Each, and whether it was named rather than found in a folder."""
    given = Path(path).expanduser()
    matches = [str(given)] if given.exists() else glob.iglob(str(given), recursive=True)  # noqa: PTH207
    unlisted = []
    for match in map(Path, matches if path else ()):
        if not match.is_dir():
            yield match, True
            continue
        try:
            yield from ((file, False) for file in _visible_files(match))
        except DataError as error:  # No error if a later match has shards.
            unlisted.append(error)
    if unlisted:
        raise unlisted[0]


def _is_shard(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            content = sniff(file)
    except OSError:
        return False
    return content.is_shard and not content.is_empty
