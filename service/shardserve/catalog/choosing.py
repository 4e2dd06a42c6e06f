"""Which of a path's datasets is meant, where only one can be read, and what is left out."""

from collections.abc import Iterator

from shardserve_client.errors import RequestError

from .catalog import Catalog
from .discovery import Found
from .files import LeftOut

_SHOWN = 10


def choose_dataset(catalog: Catalog, name: str | None, argument: str) -> str:
    """`name` is a full name or its last parts. `argument` is how the user would give it."""
    datasets = [entry.found for entry in catalog.entries.values()]
    if name is None:
        whole = _without_leaves(datasets)
        matches = [f.name for f in whole if f.leaves or not f.failure] or [f.name for f in whole]
    else:
        matches = _matches_with_trees(datasets, name) or [catalog.entry(name).name]
    if len(matches) > 1:
        raise RequestError(
            f"The path holds several datasets: {', '.join(matches)}. Choose one with {argument}, "
            "or join them all as NAME=PATH."
        )
    return matches[0]


def _without_leaves(datasets: list[Found]) -> list[Found]:
    leaves = {leaf.name for found in datasets for leaf in found.leaves}
    return [found for found in datasets if found.name not in leaves]


def _matches_with_trees(datasets: list[Found], name: str) -> list[str]:
    """A name that led to one dataset before there were trees still leads to its records."""
    before = _matches([found for found in datasets if not found.leaves], name)
    now = _matches(_without_leaves(datasets), name)
    if len(before) != 1:
        return now or before
    same = (f.name for f in datasets if [leaf.name for leaf in f.leaves] == before)
    return [tree for tree in same if tree in now and name != before[0]] or before


def _matches(datasets: list[Found], name: str) -> list[str]:
    """The best of: the full name, all of it but the path's own, its end, a former name."""
    names = [found.name for found in datasets]
    if name in names:
        return [name]
    ending = [full for full in names if full.endswith(f".{name}")]
    # `d.train` wins over `d.extra.train`, but `d.a.train` does not over `d.b.c.train`.
    heads = {full: full.removesuffix(name) for full in ending}
    exact = [full for full, head in heads.items() if all(n.startswith(head) for n in ending)]
    former = [found.name for found in datasets if name in found.former_names] or [
        found.name
        for found in datasets
        if any(old.endswith(f".{name}") for old in found.former_names)
    ]
    return exact or ending or former


def left_out(catalog: Catalog) -> Iterator[str]:
    """Warnings of skipped files that hold valid records."""
    files = [file for file in catalog.skipped if isinstance(file, LeftOut)]
    for file in files[:_SHOWN]:
        holds = "may hold" if file.reason.startswith("unreadable") else "holds"
        yield f"{file.file} {holds} valid records, but is left out: {file.reason}."
    if files[_SHOWN:]:
        yield f"So are {len(files) - _SHOWN:,} more; `shardserve ls --json` lists them."


def cautions(catalog: Catalog, chosen: str, asked: str | None) -> Iterator[str]:
    """Warnings for one who reads only the chosen dataset, beside that dataset's own."""
    yield from left_out(catalog)
    for entry in catalog.entries.values():
        if entry.found.failure and entry.name != chosen:
            yield f"{entry.name} is left out. {entry.found.failure}"
    if asked and len(catalog.entries) > 1 and asked in catalog.entry(chosen).found.former_names:
        yield f"{asked!r} is a former name of {chosen!r}, which is only one of the path's datasets."
