"""The parts of a shard's name: its stem, its number in a set, and its suffixes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from natsort import natsort_key

SPLITS = ("train", "val", "valid", "validation", "eval", "dev", "test")
SEPARATORS = "-_. "

_REMEMBERED_NAMES = 1 << 15
"""Discovery parses each name many times."""
_DIGITS = re.compile(r"(\d+)")
_NUMBERED = re.compile(r"(?P<stem>.*?)[-_.]?(?P<number>\d+)-of-(?P<total>\d+)(?P<suffix>.*)", re.S)
_SHARD_SUFFIX = r"\.(tfrecords?|tfrec|tfr|records?)"
_COMPRESSION_SUFFIX = r"\.(gz|gzip|zlib|zz|z|deflate|snappy|lz4|bz2|zst|zstd)"
_SUFFIXES = re.compile(rf"({_SHARD_SUFFIX}|{_COMPRESSION_SUFFIX})+$", re.I)
_SUFFIX_ANYWHERE = re.compile(rf"({_SHARD_SUFFIX}|{_COMPRESSION_SUFFIX})(?=$|[-._])", re.I)
_LIKE_A_SHARD = re.compile(rf"{_SHARD_SUFFIX}($|[-._])|\d-of-\d|^part-([mr]-)?\d{{5}}", re.I)


class ShardSet(NamedTuple):
    """The files `stem-0000i-of-total`, each ending in `suffix`."""

    stem: str
    total: int
    suffix: str


def natural_key(name: str) -> Any:
    """natsort's key, in a tenth of the time for the usual name."""
    if not name.isascii():
        return natsort_key(name)
    parts: list[Any] = _DIGITS.split(name)
    parts[1::2] = map(int, parts[1::2])
    return tuple(parts if parts[-1] else parts[:-1])


def is_named_like_a_shard(name: str) -> bool:
    return bool(_LIKE_A_SHARD.search(name))


def bare_name(file_name: str) -> str:
    return _SUFFIXES.sub("", file_name) or file_name


def without_compression(file_name: str) -> str:
    return re.sub(f"{_COMPRESSION_SUFFIX}$", "", file_name, flags=re.I)


@lru_cache(_REMEMBERED_NAMES)
def numbered(name: str) -> tuple[ShardSet, int] | None:
    if not (match := _NUMBERED.fullmatch(name)):
        return None
    return ShardSet(match["stem"], int(match["total"]), match["suffix"]), int(match["number"])


@lru_cache(_REMEMBERED_NAMES)
def stem_of(file_name: str) -> str:
    """The name without its suffixes and its `0000i-of-N`."""
    if member := numbered(file_name):
        file_name = member[0].stem + member[0].suffix
    return _SUFFIX_ANYWHERE.sub("", file_name)


def sets_of(file_names: Iterable[str]) -> dict[ShardSet | None, list[str]]:
    """The files of each `-of-N` set, and under None the others.

    Sets that differ only in their suffix are one, unless they both have some shard.
    """
    sets: dict[ShardSet | None, list[str]] = defaultdict(list)
    numbers: dict[ShardSet | None, set[int]] = defaultdict(set)
    for name in file_names:
        shard_set, number = numbered(name) or (None, 0)
        sets[shard_set].append(name)
        numbers[shard_set].add(number)
    first: dict[tuple[str, int], ShardSet] = {}
    for shard_set in list(filter(None, sets)):
        twin = first.setdefault(shard_set[:2], shard_set)
        if not numbers[twin] & numbers[shard_set]:
            numbers[twin] |= numbers[shard_set]
            sets[twin] += sets.pop(shard_set)
    return sets


def word_pattern(words: Iterable[str]) -> re.Pattern[str]:
    return _word_pattern(tuple(words))


@lru_cache(64)
def _word_pattern(words: tuple[str, ...]) -> re.Pattern[str]:
    longest_first = sorted(words, key=len, reverse=True)
    return re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, longest_first))})(?![a-z])", re.I)


def split_of(name: str, declared: Collection[str] = ()) -> str | None:
    """The last of SPLITS that the name mentions. Those that a sidecar declares come first."""
    if declared and (found := word_pattern(declared).findall(name)):
        return str(found[-1])
    found = word_pattern(SPLITS).findall(name)
    return found[-1].lower() if found else None


def dotted(parts: Iterable[str | None]) -> str:
    return printable(".".join(filter(None, parts)))


def printable(name: str) -> str:
    """A file's name may hold bytes that no JSON or terminal should be given."""
    if name.isprintable():
        return name
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]
