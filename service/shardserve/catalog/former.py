"""The names that releases up to 686d87b gave, which programs, configs and tokens still use.

Never change what this module returns.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from .naming import ShardSet, dotted, numbered, sets_of, split_of, word_pattern

_SUFFIXES = re.compile(r"(\.(tfrecords?|tfrec|tfr|records?|gz|gzip|zlib|zz|z))+$", re.I)


class Named(NamedTuple):
    """The dataset that an earlier release put a file in."""

    name: str
    family: str
    """The name with its split taken out, which sibling splits have in common."""


class _Group(NamedTuple):
    """What the files of one such dataset have in common."""

    shard_set: ShardSet | None
    split: str | None


def bare_name(file_name: str) -> str:
    return _SUFFIXES.sub("", file_name) or file_name


def name_files(
    folder: Sequence[str], file_names: Iterable[str], declared: Collection[str]
) -> dict[str, Named]:
    """The dataset that each of a folder's files was in. Those that were skipped are absent."""
    by_split: dict[str | None, list[str]] = defaultdict(list)
    for name in file_names:
        if not name.startswith("_"):
            by_split[split_of(name, declared)].append(name)
    groups = {
        _Group(shard_set, split): members
        for split, names in by_split.items()
        for shard_set, members in sets_of(names).items()
    }
    named = _name_groups(folder, groups)
    return {name: named[group] for group, members in groups.items() for name in members}


def family_of(folder: Sequence[str], file_name: str, declared: Collection[str]) -> str:
    member = numbered(file_name)
    group = _Group(member and member[0], split_of(file_name, declared))
    return _name_groups(folder, [group])[group].family


def _name_groups(folder: Sequence[str], groups: Collection[_Group]) -> dict[_Group, Named]:
    for detail in range(4):
        labels = {group: _label(group, detail) for group in groups}
        if len({(label, group.split) for group, label in labels.items()}) == len(groups):
            break
    folder_split = split_of(".".join(folder))
    is_alone = len({group.split for group in groups}) == 1
    names = {}
    for group, label in labels.items():
        repeats = is_alone and group.split and word_pattern([group.split]).search(".".join(folder))
        parts = [*folder, label, None if repeats else group.split]
        family = [_without_split(part, group.split or folder_split) for part in folder]
        names[group] = Named(dotted(parts), dotted([*family, label or _label(group, 1)]))
    return names


def _label(group: _Group, detail: int) -> str:
    if group.shard_set is None or not detail:
        return ""
    stem, total, suffix = group.shard_set
    parts = [_without_split(bare_name(stem), group.split), f"of-{total}", suffix.strip(".")]
    return dotted(parts[:detail]) if detail < 3 else dotted([stem, *parts[1:]])


def _without_split(name: str, split: str | None) -> str:
    if split is None:
        return name
    pieces = word_pattern([split]).split(name)[::2]
    return "-".join(filter(None, (piece.strip("-_.") for piece in pieces)))
