"""The files and labels of an image or video source: class folders, name patterns or lists."""

import csv
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from shardserve.catalog.naming import SPLITS, printable
from shardserve_client.core.arguments import whole_number
from shardserve_client.errors import DataError, RequestError

from ..options import Media, parse_list, require_known
from ..reading import Reading
from ..sources import class_folders
from .text import TextFile, is_garbled

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")

Result = TypeVar("Result")


class MediaFile(NamedTuple):
    """An image or video file, its label, and its place for messages."""

    path: Path
    name: str
    label: str | None
    place: str


def each_file(
    paths: Sequence[Path], options: Media, reading: Reading, load: Callable[[Path], Result]
) -> Iterator[tuple[dict[str, Any], Result]]:
    """Each file's `filename` and `label`, and what `load` makes of it on another thread."""
    whole_number("--quality", options.quality, 1, 100)
    items, folders = find(paths, options, reading)
    numbers = _number_classes(items, folders, options, reading)
    if numbers:
        for item in (item for item in items if item.label is None):
            reading.fault(item.place, "it has no label, though other files do")
        items = [item for item in items if item.label is not None]
    for item, result in reading.load_each(lambda item: load(item.path), items, attrgetter("place")):
        label = None if item.label is None else numbers[item.label]
        yield {"filename": item.name, "label": label}, result


def find(
    paths: Sequence[Path], options: Media, reading: Reading
) -> tuple[list[MediaFile], set[str]]:
    """The files, and the names of the class folders, of which some may be empty."""
    items: list[MediaFile] = []
    classes: set[str] = set()
    others: Counter[str] = Counter()
    for path in paths:
        if not path.is_dir():
            if path.suffix.lower() in LIST_SUFFIXES:
                items += _listed(path, options, reading)
            else:
                items.append(_item(path, path.parent, None))
            continue
        files = list(_walk(path, options, reading.out, others))
        nested = [file for file in files if file.parent != path]
        if not nested or options.label_pattern or not options.labels:
            items += [_item(file, path, None) for file in files]
            continue
        classes |= {n for n in class_folders(path) if (path / n).resolve() != reading.out}
        labelled = [_item(file, path, file.relative_to(path).parts[0]) for file in nested]
        items += sorted(labelled, key=lambda item: item.label or "")
        if loose := len(files) - len(nested):
            reading.note(f"Left out {loose:,} files in {path} that are in no class folder.")
    if others:
        kinds = ", ".join(f"{count:,} {suffix}" for suffix, count in others.most_common(8))
        reading.note(f"Left out files of other types: {kinds}.")
    if classes and {name.lower() for name in classes} <= set(SPLITS):
        reading.note("Warning: the class folders are named like splits; convert each by itself.")
    if not options.labels:
        return [item._replace(label=None) for item in items], set()
    if options.label_pattern:
        return list(_by_pattern(items, options.label_pattern, reading)), set()
    return items, classes


def _item(path: Path, root: Path, label: str | None) -> MediaFile:
    name = os.fsencode(path.relative_to(root).as_posix()).decode(errors="backslashreplace")
    return MediaFile(path, name, label, str(path))


def _walk(root: Path, options: Media, out: Path, others: Counter[str]) -> Iterator[Path]:
    """In Keras's order: by folder, then by name, as strings."""

    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot list {error.filename}: {error.strerror}.", "unreadable")

    found = []
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        closed = {out, here.resolve(), *(above.resolve() for above in here.parents)}
        subfolders[:] = [
            n for n in subfolders if n[0] != "." and (here / n).resolve() not in closed
        ]
        found.append((folder, sorted(names)))
    for folder, names in sorted(found):
        for name in names:
            if name.startswith(".") or name.lower() in _SYSTEM_FILES:
                continue
            if name.lower().endswith(options.suffixes):
                yield Path(folder, name)
            else:
                others[Path(name).suffix.lower() or "with no suffix"] += 1


def _listed(path: Path, options: Media, reading: Reading) -> Iterator[MediaFile]:
    file = TextFile(path, options.encoding, reading)
    root = Path(options.root).expanduser() if options.root else path.parent
    is_first, seen, classes = True, set(), parse_list(options.classes)
    has_labels = options.labels and not options.label_pattern
    for number, line in enumerate(file.lines(counts=False), 1):
        if not line.strip(" ,;\t\r\n") or (line.startswith("#") and "." not in line):
            continue
        place = file.place(number)
        found = next((p for p in _path_label_pairs(line.strip()) if is_file(root / p[0])), None)
        if is_garbled(line):
            reading.fault(place, file.garbled)
        elif found:
            name, label = found
            # Unused columns do no harm, unless they give an image several rows.
            is_misread = label not in classes if has_labels else name in seen
            if is_misread and _is_several_values(line.strip(), name, label):
                raise _not_a_list(place, label)
            seen.add(name)
            yield MediaFile(root / name, name, label or None, f"{place} ({name})")
        elif is_first and re.search(r"\b(x_?min|bbox)\b", line, re.I) and "." not in line:
            raise _not_a_list(place, line.strip())
        elif not (is_first and "." not in line):  # That is a header.
            reading.fault(place, f"{line.strip()!r} names no file in {root} (see --root)")
        is_first = False


def _is_several_values(line: str, name: str, label: str) -> bool:
    """Whether what follows a path is several cells, or a list of numbers, rather than a label."""
    rest = line[len(name) + 2 * line.startswith('"') :].lstrip(" ")
    if rest.startswith((",", ";", "\t")):
        cells = next(csv.reader([rest[1:].strip()], delimiter=rest[0], skipinitialspace=True), [])
        if any(map(str.strip, cells[1:])):
            return True
    words = re.findall(r"[^\s,;()\[\]]+", label)
    numbers = sum(bool(_NUMBER.fullmatch(word)) for word in words)
    return numbers >= 4 or numbers == len(words) > 1


def _not_a_list(place: str, values: str) -> DataError:
    return DataError(
        f"{place}: {values[:60]!r} is several values, but a list has a path and one label on each "
        "line. For a table of boxes, use `shardserve convert boxes`. Otherwise keep only those two "
        "columns, or name the labels with --classes."
    )


def _path_label_pairs(line: str) -> Iterator[tuple[str, str]]:
    """Each way to split a line into a path and a label, either of which may hold spaces."""
    gaps = list(re.finditer(r"\s*[,;]\s*|\s+", line))
    ways = [(line, ""), *((line[: gap.start()], line[gap.end() :]) for gap in reversed(gaps))]
    if line.startswith('"'):
        rows = (next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in ",;\t ")
        ways = [(row[0], " ".join(row[1:])) for row in rows]
    for name, label in ways:
        for spelling in dict.fromkeys((name, name.replace("\\", "/"))):
            yield spelling, label.strip('" ,;\t')


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path's raises for a name that is too long.)


def _by_pattern(items: list[MediaFile], pattern: str, reading: Reading) -> Iterator[MediaFile]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise RequestError(f"--label-pattern is not a regular expression: {error}.") from None
    for item in items:
        match = compiled.search(item.path.name)
        if match and (label := match[min(1, compiled.groups)]):
            yield item._replace(label=label)
        else:
            reading.fault(item.place, "--label-pattern finds no label in its name")


def _number_classes(
    items: list[MediaFile], folders: set[str], options: Media, reading: Reading
) -> dict[str, int]:
    """Labels that are all numbers stand for themselves, unless they name folders."""
    labels = {item.label for item in items if item.label is not None}
    if not labels:
        return {}
    names = parse_list(options.classes)
    are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}", label) for label in labels)
    if are_numbers and not folders and not labels <= set(names):
        numbers = {label: int(label) for label in labels}
    else:
        names = names or sorted(folders | labels)
        numbers = {name: number for number, name in enumerate(names)}
        require_known("--classes", "class", sorted(labels - numbers.keys()), names)
    if names:
        reading.encoder.class_names["label"] = list(map(printable, names))
        reading.note_classes(dict(enumerate(names)))
    return numbers
