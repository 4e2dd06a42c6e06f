"""Which files of a folder belong together, and what each dataset is called."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from . import lint
from .naming import SEPARATORS, ShardSet, dotted, numbered, sets_of, split_of, stem_of, word_pattern
from .splits import cores, is_training, own_splits, words_in

_FOLD = re.compile(r"fold[-_]?\d+", re.I)
_MAX_STRAYS = 2
_MAX_SERIES = 4
"""More differently named files than this are named after ids or classes, not sets."""


@dataclass
class Group:
    """The files of one dataset."""

    files: list[str]
    split: str | None
    shard_set: ShardSet | None = None
    label: str = ""
    """What its name has after the folder's."""
    warnings: list[str] = field(default_factory=list)

    @property
    def stem(self) -> str:
        return stem_of(self.files[0])


def group_files(
    folder: Sequence[str], file_names: Sequence[str], declared: Collection[str] = ()
) -> dict[str, Group]:
    """A folder's datasets, by name. `declared` are the splits that a sidecar lists."""
    stems = {name: stem_of(name) for name in file_names}
    splits, strays = _splits(stems, declared)
    by_split: dict[str | None, list[str]] = defaultdict(list)
    for name in file_names:
        by_split[splits[name]].append(name)
    groups = [
        Group(members, split, shard_set)
        for split, names in by_split.items()
        for shard_set, members in sets_of(names).items()
    ]
    if any(by_split):
        groups = _label_beside_splits(groups, has_strays=bool(strays))
    elif len(groups) > 1:
        for group in groups:
            group.label = group.stem.strip(SEPARATORS) if group.shard_set else ""
    split = groups[0].split
    if len(by_split) == 1 and split and word_pattern([split]).search(".".join(folder)):
        for group in groups:  # The folder says it already, as in `test/test-00000-of-00001`.
            group.label = f".{group.label}".removesuffix(f".{split}")[1:]
    loose = [group for group in groups if not group.shard_set]
    if strays:
        _warn_of_strays(loose, strays)
    _warn_of_joins(loose)
    return _named(folder, groups)


def _splits(
    stems: Mapping[str, str], declared: Collection[str]
) -> tuple[dict[str, str | None], list[str]]:
    """Each file's split, and the files whose split may be only a word of their names."""
    distinct = list(dict.fromkeys(stems.values()))
    own = own_splits(distinct, declared)
    loose = [name for name in stems if not numbered(name)]
    marked = [name for name in loose if stems[name] in own]
    plain = [stems[name] for name in loose if stems[name] not in own]
    counts = Counter(own[stems[name]] for name in marked)
    is_complete = any(map(is_training, counts)) and len(counts) > 1
    strays = []
    if len(plain) > max(len(marked), 2) and not (is_complete and len(_series(plain)) == 1):
        strays = [name for name in marked if counts[own[stems[name]]] <= _MAX_STRAYS]
        strays = [name for name in strays if own[stems[name]] not in declared]
    if len(_series(plain)) > _MAX_SERIES:  # One class of many, such as `weight_training`.
        core = cores(distinct)
        for name in strays:
            if (
                not split_of(core[stems[name]])
                and own.get(stems[name]) != core[stems[name]].lower()
            ):
                own.pop(stems[name], None)
    # What all the names share counts, unless it is only the name of a dataset that has splits.
    unmarked = [stem for stem in distinct if stem not in own]
    if len(set(own.values())) < 2 and unmarked and all(map(words_in, distinct)):
        shared = set.intersection(*(set(words_in(stem)) for stem in distinct))
        for stem in unmarked:
            if words := [word for word in words_in(stem) if word in shared]:
                own[stem] = released if (released := split_of(stem)) in words else words[-1]
    splits = {name: own.get(stem) for name, stem in stems.items()}
    return splits, strays if len(set(splits.values())) > 1 or None in splits.values() else []


def _series_of(stem: str) -> str:
    """What files that differ only in their numbers have in common."""
    return re.sub(rf"[{SEPARATORS}]*\d+", "", stem).strip(SEPARATORS)


def _series(stems: Collection[str]) -> set[str]:
    return set(map(_series_of, stems))


def _label_beside_splits(groups: list[Group], has_strays: bool) -> list[Group]:
    """Files of no split are named by their own words, as they may be a held-out set."""
    with_split = [group for group in groups if group.split]
    has_training = any(is_training(group.split) for group in groups)
    core = cores({stem_of(name) for group in groups for name in group.files})
    labelled = list(with_split)
    for group in (group for group in groups if not group.split):
        if group.shard_set:
            group.label = core[group.stem] or (has_training and (group.stem or "other")) or ""
            labelled.append(group)
            continue
        series = defaultdict(list)
        for name in group.files:
            series[_series_of(core[stem_of(name)])].append(name)
        is_one_of_many = has_strays and (len(series) > 1 or not has_training)
        if is_one_of_many or not (has_training or any(series)):
            labelled.append(group)
        elif len(series) > _MAX_SERIES:
            labelled.append(Group(group.files, None, label="other"))
        else:
            labelled += [Group(files, None, label=s or "other") for s, files in series.items()]
    _label_splits(with_split)
    return labelled


def _label_splits(groups: list[Group]) -> None:
    """By the split alone, or where sets share one, by the words that differ too."""
    splits = {group.split or "" for group in groups}
    starts = {split.split("_")[0].lower() for split in splits}
    core = cores({g.stem for g in groups}, lambda token: any(s in token.lower() for s in starts))
    for group in groups:
        group.label = split = group.split or ""
        if group.shard_set and len(splits) < len(groups):
            text = core[group.stem]
            if (at := text.lower().rfind(split.lower())) < 0:
                group.label = text
            else:
                before, after = text[:at].strip(SEPARATORS), text[at + len(split) :]
                group.label = dotted([before, split + after])


def _warn_of_strays(loose: list[Group], strays: Sequence[str]) -> None:
    apart = [name for group in loose if group.split for name in group.files if name in strays]
    if any(len(group.files) <= _MAX_STRAYS for group in loose if group.split) and apart:
        strays, outcome = apart, "That makes a dataset apart; NAME=PATH joins them all."
    else:
        outcome = "That is not taken for a split; to read it apart, give its path."
    for group in loose:
        group.warnings.append(
            f"Of the folder's {sum(len(group.files) for group in loose):,} files, only "
            f"{lint.listed(strays)} {'has' if len(strays) == 1 else 'have'} a split's word in "
            f"the name, perhaps by chance. {outcome}"
        )


def _warn_of_joins(loose: list[Group]) -> None:
    variants = [(group, _variants(group)) for group in loose if group.split]
    for group, own in variants:
        is_repeated = sum(len(own.keys() & other.keys()) > 1 for _, other in variants) > 1
        if len(own) > 1 and ("" in own or is_repeated):
            group.warnings.append(
                f"{lint.listed(list(own.values()))} look like different sets, but are one "
                "dataset; give the paths of those that you want."
            )
    for group in loose:
        if not group.split:
            group.warnings += lint.hidden_splits(group.files)


def _variants(group: Group) -> dict[str, str]:
    """A file for each word that qualifies the split, as in `train_small`; none if they are ids."""
    stems = {stem_of(name): name for name in reversed(group.files)}
    folds = {found[0]: name for stem, name in stems.items() if (found := _FOLD.search(stem))}
    if len(folds) > 1:  # One fold's training records are another's held-out ones.
        return dict(sorted(folds.items()))
    if _are_ids(stems):
        return {}
    split = re.compile(re.escape(group.split or ""), re.I)
    words = {_series_of(split.sub("", core)): stems[stem] for stem, core in cores(stems).items()}
    return dict(sorted(words.items())) if len(words) <= _MAX_SERIES else {}


def _are_ids(stems: Collection[str]) -> bool:
    """Short ids have digits where others have letters, and long ones are hexadecimal."""
    forms = {tuple(map(str.isdigit, stem)) for stem in stems}
    if len(forms) > 1 and len(set(map(len, forms))) == 1:
        return True
    return any(re.search(r"(?=\d{0,7}[a-f])[\da-f]{8}", stem) for stem in stems)


def _named(folder: Sequence[str], groups: list[Group]) -> dict[str, Group]:
    """Sets whose labels are equal also get their size, then their suffix, then their stem."""

    def name(group: Group, detail: int) -> str:
        if not group.shard_set or not detail:
            return dotted([*folder, group.label])
        stem, total, suffix = group.shard_set
        details = [f"of-{total}", suffix.strip("."), stem][:detail]
        if group.split and f".{group.label}".endswith(f".{group.split}"):
            before = group.label.removesuffix(group.split).removesuffix(".")
            return dotted([*folder, before, *details, group.split])
        return dotted([*folder, group.label, *details])

    named: dict[str, Group] = {}
    for detail in range(4):
        counts = Counter(name(group, detail) for group in groups)
        pending = []
        for group in groups:
            chosen = name(group, detail)
            if group.shard_set and detail < 3 and (counts[chosen] > 1 or chosen in named):
                pending.append(group)
                continue
            while chosen in named:
                chosen += "_"
            named[chosen] = group
        groups = pending
    return named
