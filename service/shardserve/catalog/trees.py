"""Which datasets under `key=value` folders make one dataset together, and what that is called."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from . import former, lint
from .naming import SEPARATORS, dotted
from .partitions import is_partition, partition_of
from .splits import is_training, words_in

WAY_ROUND = (
    "One such partition stops the whole tree, whatever the filter. The others are still datasets "
    "of their own, and a glob of their folders gives a tree of just those."
)

_HAS_DIGIT = re.compile(r"\d")


class Leaf(NamedTuple):
    """A dataset of one folder."""

    name: str
    folders: Sequence[str]
    """From the given folder, which is the first, down to its own."""
    label: str
    """What its name has after the folder's."""
    stem: str
    """That of its `-of-N` set, if it is one."""


@dataclass
class Tree:
    """The leaves that are one dataset."""

    name: str
    family: str
    top: Sequence[str]
    """The folders above the first key."""
    leaves: list[Leaf]
    warnings: list[str]


def top_of(folders: Sequence[str]) -> tuple[str, ...] | None:
    """The folders above the first key, if there is one. The given folder's name is no key."""
    top = (folders[0], *takewhile(lambda name: not is_partition(name), folders[1:]))
    return top if len(top) < len(folders) else None


def find_trees(leaves: Iterable[Leaf]) -> Iterator[Tree]:
    """A tree for each top folder; or several, if its partitions hold several splits or sets."""
    by_top = defaultdict(list)
    for leaf in leaves:
        if top := top_of(leaf.folders):
            by_top[top].append(leaf)
    for top, below in by_top.items():
        labels = {leaf.label for leaf in below}
        stems = {leaf.stem.strip(SEPARATORS) for leaf in below}
        # A partition that was written twice has two sets of one stem, which renames no tree.
        is_one_set = len(stems) == 1 and labels <= {"", *stems} and not words_in(min(stems))
        by_words = defaultdict(list)
        for leaf in below:
            # A set has no label in a partition that holds no other.
            label = leaf.label or (stem if (stem := leaf.stem.strip(SEPARATORS)) in labels else "")
            label = "" if is_one_set else label
            inner = [name for name in leaf.folders[len(top) :] if not is_partition(name)]
            by_words[dotted(map(_lasting, [*inner, *label.split(".")]))].append(leaf)
        names = {words: dotted([*top, words]) for words in by_words}
        for words, members in by_words.items():
            warnings = _joined_splits(members) + _written_twice(members)
            if not words and len(names) > 1:
                apart = lint.listed(sorted(name for other, name in names.items() if other))
                warnings.append(f"Some of the partitions' files are not in it, but in {apart}.")
            family = former.family_of([*top, *words.split(".")], "", ())
            yield Tree(names[words], family, top, members, warnings)


def folders_of(path: Path, root: Path, with_root: bool = False) -> Sequence[str]:
    """Those between the root and a file; `with_root`, also the partitions that the root is in."""
    above = takewhile(is_partition, reversed(root.parts)) if with_root else ()
    return [*reversed(list(above)), *path.parts[len(root.parts) : -1]]


def _lasting(name: str) -> str:
    """What of a name is the same in every partition: times and the ids of runs are not."""
    return "_".join(words_in(name)) if _HAS_DIGIT.search(name) else name


def _written_twice(leaves: Sequence[Leaf]) -> list[str]:
    """A job that is run again with another number of shards leaves the first run's in place."""
    sets = Counter(("/".join(leaf.folders[1:]), leaf.stem) for leaf in leaves if leaf.stem)
    if not (folders := sorted({folder for (folder, _), count in sets.items() if count > 1})):
        return []
    return [
        f"This dataset joins several -of-N sets of one name in {lint.listed(folders)}. If a job "
        "was run again, their records are repeated: delete the older set."
    ]


def _joined_splits(leaves: Sequence[Leaf]) -> list[str]:
    """A warning for each key whose values are splits."""
    values = defaultdict(set)
    for leaf in leaves:
        for key, value in partition_of(leaf.folders[1:]):
            values[key].add(os.fsdecode(value or b""))
    warnings = []
    for key, texts in values.items():
        splits = {text: words[-1] for text in sorted(texts) if (words := words_in(text))}
        training = [text for text, split in splits.items() if is_training(split)]
        is_named_so = key.lower() in ("split", "subset")
        if len(texts) > 1 and (training or is_named_so or len(set(splits.values())) > 1):
            example = (training or sorted(texts))[0]
            warnings.append(
                f"This dataset joins the splits {lint.listed(sorted(texts))}; choose one with a "
                f"filter on {key!r}, or by its folder's name, which ends in {key}={example}."
            )
    return warnings
