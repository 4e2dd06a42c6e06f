"""From the paths that a user gives to named lists of shards."""

import contextlib
import functools
import glob
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from natsort import natsorted

from shardserve.formats import label_map
from shardserve.storage.local import DISK
from shardserve.storage.object_store import ObjectStore, split_url
from shardserve.storage.protocol import File, ObjectError, Storage, Unlisted, read_sidecar
from shardserve_client.errors import NotFoundError, RequestError, ShardserveError

from . import files, former, lint, naming, trees
from .collector import paused_collector
from .files import ShardFile, Skipped, choose_shards, named_file
from .grouping import group_files
from .partitions import partition_of
from .splits import is_training, words_in

_NAMED = re.compile(r"(?P<name>[^=/*?\[]+)=(?P<path>.+)", re.S)
_ABBREVIATED = re.compile(r"(?P<stem>.+)@(?P<total>\d+)(?P<suffix>(\.[^/]*)?)", re.S)
_TREE_WARNINGS = 10
_SPLIT_SIDECARS = ("dataset_info.json", "shardserve.json")
_SIDECARS = re.compile(
    rf"(features|dataset_info|(.+\.)?shardserve)\.json|.+\.labels\.txt|{label_map.NAMES}", re.S
)


@dataclass(frozen=True)
class Found:
    """A dataset's files."""

    name: str
    family: str
    """Sibling splits have the same one, and share a schema."""
    shards: list[ShardFile]
    warnings: list[str]
    sidecars: list[File] = field(default_factory=list)
    failure: ShardserveError | None = field(default=None, compare=False)
    """Why its store or its folder could not be listed."""
    former_names: tuple[str, ...] = ()
    """Other names that a release gave to these same files. No other dataset has them."""
    formerly_in: tuple[str, ...] = ()
    """If no release gave its name, the datasets that its files were in."""
    leaves: tuple["Found", ...] = field(default=(), compare=False, repr=False)
    """For a tree of partitions, the datasets that it joins. Its shards are theirs."""

    def is_in_scope(self, patterns: Sequence[str] | None) -> bool:
        """Whether a token with these patterns may read it.

        A pattern is matched against the names that it may have been written for, so that
        renaming takes nothing from a token and gives it nothing.
        """
        if patterns is None or self.name in patterns:
            return True
        if self.leaves:
            return all(leaf.is_in_scope(patterns) for leaf in self.leaves)
        return all(
            any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
            for name in self.formerly_in or [self.name]
        )


@dataclass
class Discovery:
    """The datasets that some paths hold, and the files that were skipped."""

    datasets: list[Found] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


@dataclass(frozen=True)
class _Listing:
    """What one path leads to: shards by folder, and a name if the path itself implies one."""

    storage: Storage
    root: Path
    folders: dict[Path, list[ShardFile]]
    name: str | None = None
    former_name: str | None = None
    unlisted: Unlisted = field(default_factory=dict)

    def parts(self, folder: Path) -> list[str]:
        return [self.root.name or "root", *folder.relative_to(self.root).parts]


def discover(sources: Iterable[str], anonymous: bool = False) -> Discovery:
    """Each source is `PATH` or `NAME=PATH`. A name that is given again gains more shards.

    A store or a folder that cannot be listed gives a dataset that has failed, unless there is
    no other.
    """
    discovery = Discovery()
    named: dict[str, list[ShardFile]] = defaultdict(list)
    sidecars: dict[Path, list[File]] = {}
    failed: dict[str, Found] = {}
    renamed: dict[str, str] = {}
    partitioned: list[tuple[_Listing, list[trees.Leaf]]] = []
    given = list(map(split_source, sources))
    repeated = naming.repeated(name for name, _ in given if name)
    for given_name, path in given:
        name = given_name
        try:
            listing = _list(path, discovery.skipped, anonymous)
            sidecars |= {
                f: _sidecars(listing.storage, f) for f, held in listing.folders.items() if held
            }
        except ShardserveError as error:
            if isinstance(error, RequestError) or not split_url(path):
                raise
            name = name or _likely_name(path)
            failed[name] = Found(name, name, [], [], failure=type(error)(str(error), error.code))
            continue
        for folder, failure in listing.unlisted.items():
            lost = name or naming.dotted(listing.parts(folder))
            failed[lost] = Found(lost, lost, [], [], failure=failure)
        if not name and listing.name and listing.former_name not in (None, listing.name):
            renamed[listing.name] = listing.former_name
        if name := name or listing.name:
            shards = [shard for shards in listing.folders.values() for shard in shards]
            if name in named and not given_name:
                raise _name_clash(name)
            named[name] += _with_keys(_in_order(shards), listing.root, name in repeated)
        else:
            datasets, leaves = _by_folder(listing, sidecars)
            discovery.datasets += datasets
            partitioned.append((listing, leaves))
    for name, shards in named.items():
        if name not in failed:
            before = (renamed[name],) if name in renamed else ()
            warnings = _warnings(shards) + _joined_splits(shards)
            discovery.datasets.append(Found(name, name, shards, warnings, [], None, before, before))
    for found in failed.values():
        if found.failure and not discovery.datasets:
            raise found.failure
    discovery.datasets = [_with_sidecars(found, sidecars) for found in discovery.datasets]
    listed = {found.name for found in discovery.datasets if not found.formerly_in}
    for name, found in failed.items():  # A folder `train` may lie beside `train.tfrecord`.
        is_taken = name in listed and found.failure and found.failure.code == "unreadable"
        discovery.datasets.append(replace(found, name=f"{name}.folder") if is_taken else found)
    first_names = [found.name for found in discovery.datasets]
    discovery.datasets = _without_clashes(discovery.datasets)
    for name in naming.repeated(found.name for found in discovery.datasets):
        raise _name_clash(name)
    discovery.datasets += _trees(partitioned, discovery.datasets, first_names)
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


def _sidecars(storage: Storage, folder: Path) -> list[File]:
    names = sorted(filter(_SIDECARS.fullmatch, storage.names(folder)))
    return [found for name in names if (found := storage.file(folder / name))]


def _with_sidecars(found: Found, sidecars: dict[Path, list[File]]) -> Found:
    folders = _folders_of(found.shards)
    return replace(found, sidecars=[file for folder in folders for file in sidecars[folder]])


def _folders_of(shards: Iterable[ShardFile]) -> list[Path]:
    one_in_each = {shard.path.parts[:-1]: shard for shard in shards}
    return [shard.path.parent for shard in one_in_each.values()]


def _without_clashes(datasets: list[Found]) -> list[Found]:
    """A name that a release gave keeps its meaning, so a newer one gives way to it."""
    taken = {name for found in datasets for name in found.formerly_in or [found.name]}
    twice = set(naming.repeated(name for found in datasets for name in found.former_names))
    datasets = [
        replace(found, name=f"{found.name}.files")
        if found.formerly_in and found.name in taken
        else found
        for found in datasets
    ]
    unusable = twice | {found.name for found in datasets}
    return [
        replace(found, former_names=tuple(n for n in found.former_names if n not in unusable))
        for found in datasets
    ]


def _trees(
    partitioned: list[tuple[_Listing, list[trees.Leaf]]],
    datasets: list[Found],
    first_names: list[str],
) -> list[Found]:
    """The datasets of whole trees. They take no name that another has, or that a release gave."""
    by_files = {
        (name, found.shards[0].path.parent): found
        for name, found in zip(first_names, datasets, strict=True)
        if found.shards
    }
    taken = {name for found in datasets for name in (found.name, *found.formerly_in)}
    joined = []
    for listing, leaves in partitioned:
        root = listing.root
        lost = {trees.top_of(listing.parts(f)): e for f, e in reversed(listing.unlisted.items())}
        for tree in trees.find_trees(leaves):
            name = tree.name
            while name in taken:
                name += ".partitions"
            taken.add(name)
            members = [
                by_files[leaf.name, root.joinpath(*leaf.folders[1:])] for leaf in tree.leaves
            ]
            shards = _in_order(shard for leaf in members for shard in leaf.shards)
            sidecars = {file.path: file for leaf in members for file in leaf.sidecars}
            warnings = list(dict.fromkeys(w for leaf in members for w in leaf.warnings))
            if more := len(warnings[_TREE_WARNINGS:]):
                warnings[_TREE_WARNINGS:] = [f"Its partitions have {more:,} more warnings."]
            # Without a partition that cannot be listed, it would be shorter in silence.
            failure = lost.get(tuple(tree.top))
            joined.append(
                Found(
                    name,
                    f"{root}:{tree.family}:partitions",
                    [] if failure else _with_keys(shards, root),
                    tree.warnings + warnings,
                    list(sidecars.values()),
                    failure,
                    leaves=tuple(members),
                )
            )
    return joined


def _with_keys(shards: list[ShardFile], root: Path, with_root: bool = False) -> list[ShardFile]:
    keys_of = functools.cache(partition_of)
    keys = (keys_of(tuple(trees.folders_of(shard.path, root, with_root))) for shard in shards)
    return [replace(s, partition=own) if own else s for s, own in zip(shards, keys, strict=True)]


def _name_clash(name: str) -> RequestError:
    return RequestError(f"Two datasets would be called {name!r}; name them with NAME=PATH.")


def _list(given: str, skipped: list[Skipped], anonymous: bool) -> _Listing:
    if not given:
        raise RequestError("A dataset's path is empty.")
    storage, path = _locate(given, anonymous)
    before = len(skipped)
    if storage.is_dir(path):
        left: dict[Path, str] = {}
        listing = _Listing(storage, path, {})
        for here, paths in files.walk_folders(storage, path, left, listing.unlisted):
            listing.folders[here] = choose_shards(storage, paths, path, skipped)
        skipped += [files.skipped_folder(storage, f, path, why) for f, why in left.items()]
    elif storage.exists(path):
        folders = {path.parent: [named_file(storage, path, path.parent)]}
        listing = _Listing(storage, path.parent, folders, *_names_of(path.name))
    elif match := _ABBREVIATED.fullmatch(path.name):
        listing = _list_abbreviated(
            storage, path.parent, match["stem"], int(match["total"]), match["suffix"]
        )
    elif glob.has_magic(given):
        listing = _list_glob(storage, path, skipped)
    else:
        raise NotFoundError(f"{given} does not exist.", "no_shards")
    own = skipped[before:]
    skipped[before:] = files.restore_unreadable(storage, listing.folders, listing.root, own)
    if not any(listing.folders.values()) and not listing.unlisted:
        first = min(skipped[before:], key=lambda s: not isinstance(s, files.LeftOut), default=None)
        example = f" ({first.file} is {first.reason})" if first else ""
        raise NotFoundError(f"There are no TFRecord shards in {given}{example}.", "no_shards")
    return listing


def _locate(given: str, anonymous: bool) -> tuple[Storage, Path]:
    if url := split_url(given):
        if glob.has_magic(url[0]) or ".." in Path(url[1]).parts:
            raise RequestError(f"{given} must spell out its bucket, and hold no '..'.")
        storage = ObjectStore(url[0], anonymous)
        return storage, storage.root / url[1]
    # Not resolved: a link's own name is the one that its user knows.
    return DISK, Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100


def _list_abbreviated(
    storage: Storage, folder: Path, stem: str, total: int, suffix: str
) -> _Listing:
    paths = [
        folder / name
        for name in storage.names(folder)
        if (member := naming.numbered(name))
        and member[0][:2] == (stem, total)
        and (member[0].suffix == suffix or (not suffix and _is_shard_suffix(member[0].suffix)))
    ]
    shards = storage.map(lambda path: named_file(storage, path, folder), paths)
    return _Listing(storage, folder, {folder: shards}, *_names_of(stem))


def _names_of(file_name: str) -> tuple[str, str]:
    """The name of a file or a set that is given by itself, and its former name."""
    name, before = naming.bare_name(file_name), former.bare_name(file_name)
    return naming.printable(name), naming.printable(before)


def _is_shard_suffix(suffix: str) -> bool:
    return naming.bare_name(f"x{suffix}") == "x"


def _list_glob(storage: Storage, pattern: Path, skipped: list[Skipped]) -> _Listing:
    root = next(folder for folder in pattern.parents if not glob.has_magic(str(folder)))
    matched: dict[Path, set[Path]] = defaultdict(set)
    left: dict[Path, str] = {}
    unlisted: Unlisted = {}

    def is_entered(folder: Path) -> bool:
        """A pattern matches a folder that starts with a dot only where it spells that out."""
        for above in reversed([folder, *folder.parents][: len(folder.relative_to(root).parts)]):
            if not above.name.startswith(".") and (why := files.reason_for_folder(above.name)):
                left[above] = why
                return False
        return True

    for path in sorted(storage.glob(pattern, unlisted), key=str):
        if storage.file(path) or not storage.is_dir(path):
            if is_entered(path.parent):
                matched[path.parent].add(path)
        elif is_entered(path):
            for folder, paths in files.walk_folders(storage, path, left, unlisted):
                matched[folder].update(paths)
    unlisted = {folder: error for folder, error in unlisted.items() if is_entered(folder)}
    folders = {f: choose_shards(storage, paths, root, skipped) for f, paths in matched.items()}
    skipped += [files.skipped_folder(storage, f, root, why) for f, why in sorted(left.items())]
    return _Listing(storage, root, folders, unlisted=unlisted)


def _in_order(shards: Iterable[ShardFile]) -> list[ShardFile]:
    key = functools.cache(naming.natural_key)
    # The parts themselves settle ties, as between 1 and 01.
    return sorted(shards, key=lambda shard: (tuple(map(key, p := shard.path.parts)), p))


@paused_collector()
def _by_folder(
    listing: _Listing, sidecars: dict[Path, list[File]]
) -> tuple[list[Found], list[trees.Leaf]]:
    datasets, leaves = [], []
    for folder, held in listing.folders.items():
        if not held:
            continue
        shards = {shard.path.name: shard for shard in _in_order(held)}
        rank = {name: number for number, name in enumerate(shards)}
        parts, declared = listing.parts(folder), _declared_splits(sidecars[folder])
        before = former.name_files(parts, shards, declared)
        sizes = Counter(named.name for named in before.values())
        for name, group in group_files(parts, list(shards), declared).items():
            members = [shards[file] for file in sorted(group.files, key=rank.__getitem__)]
            earlier = [before[file] for file in group.files if file in before]
            origins = Counter(named.name for named in earlier)
            is_whole = len(origins) == 1 and len(earlier) == sizes[earlier[0].name]
            was_in = () if name in origins else tuple(origins)
            # New siblings could change the shapes of a released dataset's batches.
            kin = min(earlier, key=lambda named: named.name != name, default=None)
            family = kin.family if kin else former.family_of(parts, group.files[0], declared)
            found = Found(
                name, f"{listing.root}:{family}", members, group.warnings + _warnings(members)
            )
            datasets.append(replace(found, former_names=was_in * is_whole, formerly_in=was_in))
            stem = group.stem if group.shard_set else ""
            leaves.append(trees.Leaf(name, parts, group.label, stem))
    return datasets, leaves


def _warnings(shards: list[ShardFile]) -> list[str]:
    folders = dict.fromkeys(folder.name for folder in _folders_of(shards))
    return [
        *lint.gaps(shard.label for shard in shards),
        *lint.resolutions({shard.label: shard.size for shard in shards}),
        *(
            f"{naming.printable(folder)} is an unfinished TFDS download, and may lack records."
            for folder in filter(files.is_unfinished, folders)
        ),
    ]


def _joined_splits(shards: list[ShardFile]) -> list[str]:
    """A warning if shards that were given one name would otherwise be several splits."""
    folders = defaultdict(list)
    for shard in shards:
        folders[shard.path.parent].append(shard)
    splits, warnings, has_others = set(), [], False
    for folder, held in folders.items():
        inner = str(Path(held[0].label).parent)
        of_folder = words_in(inner if inner != "." else folder.name)[-1:]
        names = list(dict.fromkeys(shard.path.name for shard in held))
        groups = group_files([], names).values()
        has_others |= not of_folder and len({bool(group.split) for group in groups}) > 1
        for group in groups:
            splits.update([group.split] if group.split else of_folder)
            warnings += [] if group.split else lint.hidden_splits(group.files)
    if len(splits) > 1:
        return [f"This dataset joins the splits {', '.join(sorted(splits))}."]
    if has_others and not warnings and not is_training(split := splits.pop()):
        return [f"This dataset joins the split {split} with other files."]
    return warnings[:1]


def _declared_splits(sidecars: Iterable[File]) -> list[str]:
    """Those that a TFDS folder or our own writer lists, which may have any names."""
    names = []
    for sidecar in (file for file in sidecars if file.path.name in _SPLIT_SIDECARS):
        with contextlib.suppress(
            OSError, ObjectError, ValueError, KeyError, TypeError, RecursionError
        ):
            splits = json.loads(read_sidecar(sidecar))["splits"]
            names += [str(split["name"]) for split in splits if split["name"]]
    return names
