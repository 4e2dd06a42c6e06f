"""From the paths that a user gives to named lists of shards."""

import contextlib
import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from natsort import natsorted

from shardserve_client.errors import NotFoundError, RequestError, ShardserveError

from . import naming
from .files import ShardFile, Skipped, choose_shards, named_file, walk
from .objects import split_url
from .trees import DISK, BucketTree, Tree, Version

_NAMED = re.compile(r"(?P<name>[^=/*?\[]+)=(?P<path>.+)", re.S)
_ABBREVIATED = re.compile(r"(?P<stem>.+)@(?P<total>\d+)(?P<suffix>(\.[^/]*)?)", re.S)
_SPLIT_SIDECARS = ("dataset_info.json", "shardserve.json")
_SIDECARS = re.compile(r"(features|dataset_info|(.+\.)?shardserve)\.json|.+\.labels\.txt", re.S)


@dataclass(frozen=True)
class Found:
    """A dataset's files."""

    name: str
    family: str
    """Sibling splits have the same one, and share a schema."""
    shards: list[ShardFile]
    warnings: list[str]
    sidecars: list[Version] = field(default_factory=list)
    failure: ShardserveError | None = field(default=None, compare=False)
    """Why its store could not be listed."""


@dataclass
class Discovery:
    datasets: list[Found] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


@dataclass(frozen=True)
class _Listing:
    """What one path leads to: shards by folder, and a name if the path itself implies one."""

    tree: Tree
    root: Path
    folders: dict[Path, list[ShardFile]]
    name: str | None = None


def discover(sources: Iterable[str]) -> Discovery:
    """Each source is `PATH` or `NAME=PATH`. A name that is given again gains more shards.

    A store that cannot be listed gives a dataset that has failed, unless there is no other.
    """
    discovery = Discovery()
    named: dict[str, list[ShardFile]] = defaultdict(list)
    sidecars: dict[Path, list[Version]] = {}
    failed: dict[str, Found] = {}
    for source in sources:
        name, path = split_source(source)
        try:
            listing = _list(path, discovery.skipped)
            sidecars |= {
                f: _sidecars(listing.tree, f) for f, held in listing.folders.items() if held
            }
        except ShardserveError as error:
            if isinstance(error, RequestError) or not split_url(path):
                raise
            name = name or _likely_name(path)
            failed[name] = Found(name, name, [], [], failure=type(error)(str(error), error.code))
            continue
        if name := name or listing.name:
            shards = [shard for shards in listing.folders.values() for shard in shards]
            if name in named and not split_source(source)[0]:
                raise _name_clash(name)
            named[name] += _in_order(shards)
        else:
            discovery.datasets += _by_folder(listing, sidecars)
    discovery.datasets += [_joined(n, shards) for n, shards in named.items() if n not in failed]
    for found in failed.values():
        if found.failure and not discovery.datasets:
            raise found.failure
    discovery.datasets = [_with_sidecars(found, sidecars) for found in discovery.datasets]
    discovery.datasets += failed.values()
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


def _likely_name(url: str) -> str:
    name = next(part for part in reversed(Path(url).parts) if not glob.has_magic(part))
    return naming.printable(naming.bare_name(name.partition("@")[0]))


def _sidecars(tree: Tree, folder: Path) -> list[Version]:
    names = sorted(filter(_SIDECARS.fullmatch, tree.names(folder)))
    return [found for name in names if (found := tree.version(folder / name))]


def _with_sidecars(found: Found, sidecars: dict[Path, list[Version]]) -> Found:
    folders = dict.fromkeys(shard.path.parent for shard in found.shards)
    return replace(found, sidecars=[file for folder in folders for file in sidecars[folder]])


def _name_clash(name: str) -> RequestError:
    return RequestError(f"Two datasets would be called {name!r}; name them with NAME=PATH.")


def _list(given: str, skipped: list[Skipped]) -> _Listing:
    if not given:
        raise RequestError("A dataset's path is empty.")
    tree, path = _locate(given)
    before = len(skipped)
    if tree.is_dir(path):
        walked = walk(path, skipped, tree)
        folders = {here: choose_shards(tree, files, path, skipped) for here, files in walked}
        listing = _Listing(tree, path, folders)
    elif tree.exists(path):
        name, shard = naming.bare_name(path.name), named_file(tree, path, path.parent)
        listing = _Listing(tree, path.parent, {path.parent: [shard]}, naming.printable(name))
    elif match := _ABBREVIATED.fullmatch(path.name):
        listing = _list_abbreviated(
            tree, path.parent, match["stem"], int(match["total"]), match["suffix"]
        )
    elif glob.has_magic(given):
        listing = _list_glob(tree, path, skipped)
    else:
        raise NotFoundError(f"{given} does not exist.", "no_shards")
    if not any(listing.folders.values()):
        first = skipped[before] if len(skipped) > before else None
        example = f" ({first.file} is {first.reason})" if first else ""
        raise NotFoundError(f"There are no TFRecord shards in {given}{example}.", "no_shards")
    return listing


def _locate(given: str) -> tuple[Tree, Path]:
    if url := split_url(given):
        if glob.has_magic(url[0]) or ".." in Path(url[1]).parts:
            raise RequestError(f"{given} must spell out its bucket, and hold no '..'.")
        tree = BucketTree(url[0])
        return tree, tree.root / url[1]
    # Not resolved: a link's own name is the one that its user knows.
    return DISK, Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100


def _list_abbreviated(tree: Tree, folder: Path, stem: str, total: int, suffix: str) -> _Listing:
    paths = [
        folder / name
        for name in tree.names(folder)
        if (member := naming.numbered(name))
        and member[0][:2] == (stem, total)
        and (member[0].suffix == suffix or (not suffix and _is_shard_suffix(member[0].suffix)))
    ]
    shards = tree.map(lambda path: named_file(tree, path, folder), paths)
    return _Listing(tree, folder, {folder: shards}, naming.printable(naming.bare_name(stem)))


def _is_shard_suffix(suffix: str) -> bool:
    return naming.bare_name(f"x{suffix}") == "x"


def _list_glob(tree: Tree, pattern: Path, skipped: list[Skipped]) -> _Listing:
    root = next(folder for folder in pattern.parents if not glob.has_magic(str(folder)))
    files: dict[Path, set[Path]] = defaultdict(set)
    for path in sorted(tree.glob(pattern), key=str):
        inner = path.relative_to(root).parts
        if tree.version(path) or not tree.is_dir(path):
            if not any(part.startswith("_") for part in inner[:-1]):
                files[path.parent].add(path)
        elif not any(part.startswith("_") for part in inner):
            for folder, paths in walk(path, [], tree):
                files[folder].update(paths)
    folders = {f: choose_shards(tree, paths, root, skipped) for f, paths in files.items()}
    return _Listing(tree, root, folders)


def _in_order(shards: Iterable[ShardFile]) -> list[ShardFile]:
    by_path = sorted(shards, key=lambda shard: shard.path)  # Settles ties, as between 1 and 01.
    return natsorted(by_path, key=lambda shard: shard.path.parts)


def _by_folder(listing: _Listing, sidecars: dict[Path, list[Version]]) -> list[Found]:
    datasets = []
    for folder, shards in listing.folders.items():
        declared = _declared_splits(sidecars[folder]) if shards else []
        groups: dict[naming.Group, list[ShardFile]] = defaultdict(list)
        for shard in _in_order(shards):
            groups[naming.group_of(shard.path.name, declared)].append(shard)
        _join_partly_compressed(groups)
        parts = [listing.root.name or "root", *folder.relative_to(listing.root).parts]
        for group, named in naming.name_groups(parts, groups).items():
            warnings = naming.gaps(shard.path.name for shard in groups[group])
            warnings += naming.hidden_splits(shard.path.name for shard in groups[group])
            family = f"{listing.root}:{named.family}"
            datasets.append(Found(named.name, family, groups[group], warnings))
    return datasets


def _join_partly_compressed(groups: dict[naming.Group, list[ShardFile]]) -> None:
    """Sets that differ only in their suffix are one, unless they both have some shard."""

    def numbers(group: naming.Group) -> set[int]:
        return {member[1] for s in groups[group] if (member := naming.numbered(s.path.name))}

    first: dict[object, naming.Group] = {}
    for group in [group for group in groups if group.shard_set]:
        twin = first.setdefault((group.shard_set and group.shard_set[:2], group.split), group)
        if not numbers(twin) & numbers(group):
            groups[twin] = _in_order(groups[twin] + groups.pop(group))


def _joined(name: str, shards: list[ShardFile]) -> Found:
    warnings = naming.gaps(shard.label for shard in shards)
    splits = sorted(set(filter(None, (naming.split_of(shard.label) for shard in shards))))
    if len(splits) > 1:
        warnings.append(f"This dataset joins the splits {', '.join(splits)}.")
    return Found(name, name, shards, warnings)


def _declared_splits(sidecars: Iterable[Version]) -> list[str]:
    """Those that a TFDS folder or our own writer lists, which may have any names."""
    names = []
    for sidecar in (file for file in sidecars if file.path.name in _SPLIT_SIDECARS):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            splits = json.loads(sidecar.read())["splits"]
            names += [str(split["name"]) for split in splits if split["name"]]
    return names
