"""Warnings that a dataset's files may not be all of it, or may be more than one dataset."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from .naming import numbered, printable

_HINT = re.compile(r"(?<![a-zA-Z])(?i:train|test|valid|eval)|Train|Test|Valid|Eval")
_DIMENSIONS = re.compile(r"(?<![\da-z])\d{2,4}(x\d{2,4}|px|p)(?![\da-z])", re.I)
_LEVEL = re.compile(r"(?<![a-z])(r|res|resolution|size|lod|level|scale)[-_]?$", re.I)
_SHOWN = 4


def listed(names: Sequence[str]) -> str:
    shown = [*names[:_SHOWN], *([f"{len(names) - _SHOWN:,} more"] if names[_SHOWN:] else [])]
    return printable(" and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]])))


def gaps(file_names: Iterable[str]) -> list[str]:
    """A warning for each `-of-N` set that lacks some of its files."""
    sets: dict[tuple[str, int], set[int]] = defaultdict(set)
    for member in filter(None, map(numbered, file_names)):
        sets[member[0][:2]].add(member[1])
    warnings = []
    for (stem, total), numbers in sets.items():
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
    """A warning if names such as `trainers` and `oldTestRun` hint at splits that were joined."""
    hinted = {words[-1].lower(): name for name in file_names if (words := _HINT.findall(name))}
    if len(hinted) < 2:
        return []
    examples = listed(sorted(hinted.values()))
    return [f"{examples} look like different splits, but are one dataset; see NAME=PATH."]


def resolutions(sizes: Mapping[str, int]) -> list[str]:
    """A warning if the files, given with their sizes, seem to be one for each resolution."""
    stated = {found[0]: name for name in sizes if (found := _DIMENSIONS.search(name))}
    examples = list(stated.values()) if len(stated) > 1 else _growing(sizes)
    if not examples:
        return []
    return [
        f"{listed(examples)} look like the same data at different resolutions, but are one "
        "dataset; give the path of the one that you want."
    ]


def _growing(sizes: Mapping[str, int]) -> list[str]:
    """A file for each value of a number in the names, if the files grow with it as images do."""
    files: dict[tuple[str, ...], dict[str, list[int]]] = defaultdict(dict)
    for name in sizes:
        pieces = re.split(r"(\d+)", name)
        files[tuple(pieces[::2])][name] = list(map(int, pieces[1::2]))
    for words, numbers in files.items():
        for place, before in enumerate(words[:-1]):
            totals: Counter[int] = Counter()
            for name, values in numbers.items():
                totals[values[place]] += sizes[name]
            levels = sorted(totals)
            growth = min((totals[b] / max(totals[a], 1) for a, b in pairwise(levels)), default=0)
            is_side = all(level >= 16 and level % 8 == 0 for level in levels)
            if (growth > 1.5 and (is_side or _LEVEL.search(before))) or (growth > 3 and levels[2:]):
                examples = {values[place]: name for name, values in reversed(numbers.items())}
                return [examples[level] for level in levels]
    return []
