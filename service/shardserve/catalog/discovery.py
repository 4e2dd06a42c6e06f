"""From the paths that a user gives to named lists of shards."""

import contextlib
import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from natsort import natsorted

from shardserve_client.errors import NotFoundError, RequestError

from . import naming
from .files import ShardFile, Skipped, choose_shards, named_file, walk

_NAMED = re.compile(r"(?P<name>[^=/*?\[]+)=(?P<path>.+)", re.S)
_ABBREVIATED = re.compile(r"(?P<stem>.+)@(?P<total>\d+)(?P<suffix>(\.[^/]*)?)", re.S)


@dataclass(frozen=True)
class Found:
    """A dataset's files."""

    name: str
    family: str
    """Sibling splits have the same one, and share a schema."""
    shards: list[ShardFile]
    warnings: list[str]


@dataclass
class Discovery:
    datasets: list[Found] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


@dataclass(frozen=True)
class _Listing:
    """What one path leads to: shards by folder, and a name if the path itself implies one."""

    root: Path
    folders: dict[Path, list[ShardFile]]
    name: str | None = None


def discover(sources: Iterable[str]) -> Discovery:
    """Each source is `PATH` or `NAME=PATH`. A name that is given again gains more shards."""
    discovery = Discovery()
    named: dict[str, list[ShardFile]] = defaultdict(list)
    for source in sources:
        name, path = split_source(source)
        listing = _list(path, discovery.skipped)
        if name := name or listing.name:
            shards = [shard for shards in listing.folders.values() for shard in shards]
            if name in named and not split_source(source)[0]:
                raise _name_clash(name)
            named[name] += _in_order(shards)
        else:
            discovery.datasets += _by_folder(listing)
    discovery.datasets += [_joined(name, shards) for name, shards in named.items()]
    for name in naming.repeated(found.name for found in discovery.datasets):
        raise _name_clash(name)
    discovery.datasets = natsorted(discovery.datasets, key=lambda found: found.name)
    return discovery


def split_source(source: str) -> tuple[str | None, str]:
    """A folder such as `date=2024-01-01` is a path, not a name and a path."""
    match = None if os.path.lexists(source) else _NAMED.fullmatch(source)
    if match and not (glob.has_magic(source) and next(glob.iglob(source), None)):  # noqa: PTH207
        if not match["name"].strip(".") or not match["name"].isprintable():
            raise RequestError(f"{match['name']!r} cannot be a dataset's name.")
        return match["name"], match["path"]
    return None, source


def _name_clash(name: str) -> RequestError:
    return RequestError(f"Two datasets would be called {name!r}; name them with NAME=PATH.")


def _list(given: str, skipped: list[Skipped]) -> _Listing:
    if not given:
        raise RequestError("A dataset's path is empty.")
    # Not resolved: a link's own name is the one that its user knows.
    path = Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100
    before = len(skipped)
    if path.is_dir():
        folders = {here: choose_shards(files, path, skipped) for here, files in walk(path, skipped)}
        listing = _Listing(path, folders)
    elif path.exists():
        name = naming.printable(naming.bare_name(path.name))
        listing = _Listing(path.parent, {path.parent: [named_file(path, path.parent)]}, name)
    elif match := _ABBREVIATED.fullmatch(path.name):
        listing = _list_abbreviated(
            path.parent, match["stem"], int(match["total"]), match["suffix"]
        )
    elif glob.has_magic(given):
        listing = _list_glob(path, skipped)
    else:
        raise NotFoundError(f"{given} does not exist.", "no_shards")
    if not any(listing.folders.values()):
        first = skipped[before] if len(skipped) > before else None
        example = f" ({first.file} is {first.reason})" if first else ""
        raise NotFoundError(f"There are no TFRecord shards in {given}{example}.", "no_shards")
    return listing


def _list_abbreviated(folder: Path, stem: str, total: int, suffix: str) -> _Listing:
    shards = [
        named_file(path, folder)
        for path in folder.glob(f"{glob.escape(stem)}*-of-*")
        if (member := naming.numbered(path.name))
        and member[0][:2] == (stem, total)
        and (member[0].suffix == suffix or (not suffix and _is_shard_suffix(member[0].suffix)))
    ]
    return _Listing(folder, {folder: shards}, naming.printable(naming.bare_name(stem)))


def _is_shard_suffix(suffix: str) -> bool:
    return naming.bare_name(f"x{suffix}") == "x"


def _list_glob(pattern: Path, skipped: list[Skipped]) -> _Listing:
    root = next(folder for folder in pattern.parents if not glob.has_magic(str(folder)))
    files: dict[Path, set[Path]] = defaultdict(set)
    for path in map(Path, sorted(glob.iglob(str(pattern), recursive=True))):  # noqa: PTH207
        inner = path.relative_to(root).parts
        if not path.is_dir():
            if not any(part.startswith("_") for part in inner[:-1]):
                files[path.parent].add(path)
        elif not any(part.startswith("_") for part in inner):
            for folder, paths in walk(path, []):
                files[folder].update(paths)
    return _Listing(root, {f: choose_shards(paths, root, skipped) for f, paths in files.items()})


def _in_order(shards: Iterable[ShardFile]) -> list[ShardFile]:
    by_path = sorted(shards, key=lambda shard: shard.path)  # Settles ties, as between 1 and 01.
    return natsorted(by_path, key=lambda shard: shard.path.parts)


def _by_folder(listing: _Listing) -> list[Found]:
    datasets = []
    for folder, shards in listing.folders.items():
        declared = _declared_splits(folder) if shards else []
        groups: dict[naming.Group, list[ShardFile]] = defaultdict(list)
        for shard in _in_order(shards):
            groups[naming.group_of(shard.path.name, declared)].append(shard)
        parts = [listing.root.name or "root", *folder.relative_to(listing.root).parts]
        for group, named in naming.name_groups(parts, groups).items():
            warnings = naming.gaps(shard.path.name for shard in groups[group])
            family = f"{listing.root}:{named.family}"
            datasets.append(Found(named.name, family, groups[group], warnings))
    return datasets


def _joined(name: str, shards: list[ShardFile]) -> Found:
    warnings = naming.gaps(shard.label for shard in shards)
    splits = sorted(set(filter(None, (naming.split_of(shard.label) for shard in shards))))
    if len(splits) > 1:
        warnings.append(f"This dataset joins the splits {', '.join(splits)}.")
    return Found(name, name, shards, warnings)


def _declared_splits(folder: Path) -> list[str]:
    """Those that a TFDS folder or our own writer lists, which may have any names."""
    names = []
    for sidecar in ("dataset_info.json", "shardserve.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            splits = json.loads((folder / sidecar).read_bytes())["splits"]
            names += [str(split["name"]) for split in splits if split["name"]]
    return names
