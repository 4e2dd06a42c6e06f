"""Which files of a folder belong together, and what each dataset is called."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

SPLITS = ("train", "val", "valid", "validation", "eval", "dev", "test")

_NUMBERED = re.compile(r"(?P<stem>.*?)[-_.]?(?P<number>\d+)-of-(?P<total>\d+)(?P<suffix>.*)", re.S)
_HINT = re.compile(r"(?<![a-zA-Z])(?i:train|test|valid|eval)|Train|Test|Valid|Eval")
_SHARD_SUFFIX = r"\.(tfrecords?|tfrec|tfr|records?)"
_SUFFIXES = re.compile(rf"({_SHARD_SUFFIX}|\.(gz|gzip|zlib|zz|z))+$", re.I)
_LIKE_A_SHARD = re.compile(rf"{_SHARD_SUFFIX}($|[-._])|\d-of-\d|^part-([mr]-)?\d{{5}}", re.I)


class ShardSet(NamedTuple):
    """The files `stem-0000i-of-total`, each ending in `suffix`."""

    stem: str
    total: int
    suffix: str


class Group(NamedTuple):
    shard_set: ShardSet | None
    split: str | None


@dataclass(frozen=True)
class Named:
    name: str
    family: str
    """The name with its split taken out, which sibling splits have in common."""


def is_named_like_a_shard(name: str) -> bool:
    return bool(_LIKE_A_SHARD.search(name))


def bare_name(file_name: str) -> str:
    return _SUFFIXES.sub("", file_name) or file_name


def numbered(name: str) -> tuple[ShardSet, int] | None:
    if not (match := _NUMBERED.fullmatch(name)):
        return None
    return ShardSet(match["stem"], int(match["total"]), match["suffix"]), int(match["number"])


def _split_pattern(splits: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(splits, key=len, reverse=True)
    return re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, longest_first))})(?![a-z])", re.I)


def split_of(name: str, declared: Collection[str] = ()) -> str | None:
    """The last split that the name mentions. Those that a sidecar declares come first."""
    if declared and (found := _split_pattern(declared).findall(name)):
        return str(found[-1])
    found = _split_pattern(SPLITS).findall(name)
    return found[-1].lower() if found else None


def without_split(name: str, split: str | None) -> str:
    if split is None:
        return name
    pieces = _split_pattern([split]).split(name)[::2]
    return "-".join(filter(None, (piece.strip("-_.") for piece in pieces)))


def group_of(file_name: str, declared: Collection[str] = ()) -> Group:
    member = numbered(file_name)
    return Group(member[0] if member else None, split_of(file_name, declared))


def name_groups(folder: Sequence[str], groups: Collection[Group]) -> dict[Group, Named]:
    """Name a folder's groups by its path, their split, and as little else as tells them apart."""
    for detail in range(4):
        labels = {group: _label(group, detail) for group in groups}
        if len({(label, group.split) for group, label in labels.items()}) == len(groups):
            break
    folder_split = split_of(".".join(folder))
    # Beside other splits, a group needs its own, whatever words the folder's name has.
    is_alone = len({group.split for group in groups}) == 1
    names = {}
    for group, label in labels.items():
        repeats = (
            is_alone and group.split and _split_pattern([group.split]).search(".".join(folder))
        )
        parts = [*folder, label, None if repeats else group.split]
        family = [without_split(part, group.split or folder_split) for part in folder]
        names[group] = Named(_join(parts), _join([*family, label or _label(group, 1)]))
    return names


def _label(group: Group, detail: int) -> str:
    if group.shard_set is None or not detail:
        return ""
    stem, total, suffix = group.shard_set
    parts = [without_split(bare_name(stem), group.split), f"of-{total}", suffix.strip(".")]
    return _join(parts[:detail]) if detail < 3 else _join([stem, *parts[1:]])


def _join(parts: Iterable[str | None]) -> str:
    return printable(".".join(filter(None, parts)))


def printable(name: str) -> str:
    """A file's name may hold bytes that no JSON or terminal should be given."""
    if name.isprintable():
        return name
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def gaps(file_names: Iterable[str]) -> list[str]:
    """A warning for each `-of-N` set that lacks some of its files."""
    sets: dict[ShardSet, set[int]] = defaultdict(set)
    for member in filter(None, map(numbered, file_names)):
        sets[member[0]._replace(suffix="")].add(member[1])
    warnings = []
    for (stem, total, _), numbers in sets.items():
        if len(numbers) >= total:
            continue
        first = int(total in numbers and 0 not in numbers)  # Some writers count from one.
        candidates = range(first, min(total + first, len(numbers) + 6))
        missing = [f"{number:05}" for number in candidates if number not in numbers][:5]
        more = ", ..." if total - len(numbers) > len(missing) else ""
        warnings.append(
            printable(
                f"{stem}-?????-of-{total:05} has a gap: {total - len(numbers)} of its "
                f"{total} shards are missing ({', '.join(missing)}{more})."
            )
        )
    return warnings


def hidden_splits(file_names: Iterable[str]) -> list[str]:
    """A warning if names such as `training` and `testData` hint at splits that were joined."""
    hinted = {words[-1].lower(): name for name in file_names if (words := _HINT.findall(name))}
    if len(hinted) < 2:
        return []
    one, other = map(printable, sorted(hinted.values())[:2])
    return [f"{one} and {other} look like different splits, but are one dataset; see NAME=PATH."]


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]
