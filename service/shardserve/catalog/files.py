"""Sorting a folder's files into shards and the rest."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from shardserve.formats.framing import find_header
from shardserve.formats.sniff import Content, sniff
from shardserve_client.errors import DataError

from .naming import is_named_like_a_shard, printable

_SIDECARS = re.compile(
    r"\.(idx|index|tfindex|spec|json|pbtxt|crc|md5|sha\d+|dvc|md|rst|pdf|html?|ya?ml|toml|lock)$"
    r"|^(readme|licen[cs]e|notice|copying)(\.txt)?$|\.labels\.txt$",
    re.I,
)
_OTHER_FORMATS = re.compile(
    r"\.(parquet|arrow|avro|orc|[ct]sv|jsonl|txt|log|np[yz]|h(df)?5|pkl|zip|tar|tgz|py|sh|pb"
    r"|jpe?g|png|gif|bmp|webp|mp4|wav|flac|safetensors)(\.gz)?$|\.(array_record|data)-\d+-of-\d+$",
    re.I,
)
_UNFINISHED = re.compile(r"\.(tmp|temp|part|partial|crdownload|incomplete)$|~$", re.I)
_EVENTS = re.compile(r"\.tfevents\.")
_SEARCH_BYTES = 1 << 16


@dataclass(frozen=True)
class ShardFile:
    path: Path
    label: str
    """What users are shown: its path from the folder that was given."""
    size: int
    is_empty: bool


@dataclass(frozen=True)
class Skipped:
    file: str
    reason: str


def walk(root: Path, skipped: list[Skipped]) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder and its files. Links are followed, but no folder is entered twice."""

    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot list {error.filename}: {error.strerror}.", "unreadable")

    seen = set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        if (real := here.resolve()) in seen:
            skipped.append(Skipped(label_of(here, root), "a second way into a folder"))
            subfolders.clear()
            continue
        seen.add(real)
        left = {name for name in subfolders if _is_hidden(name) or name == "lost+found"}
        skipped += [
            Skipped(label_of(here / name, root), "a hidden folder") for name in sorted(left)
        ]
        subfolders[:] = sorted(set(subfolders) - left, key=lambda n: ((here / n).is_symlink(), n))
        yield here, [here / name for name in names]


def label_of(path: Path, root: Path) -> str:
    return printable(path.relative_to(root).as_posix())


def named_file(path: Path, root: Path) -> ShardFile:
    """A file that the user named is a shard, or else damage."""
    return _shard_file(path, root, _content(path))


def choose_shards(paths: Iterable[Path], root: Path, skipped: list[Skipped]) -> list[ShardFile]:
    """The shards among one folder's files, with those that ought to be shards and are not."""
    contents: dict[Path, Content | None] = {}
    for path in sorted(paths):
        if reason := _reason_by_name(path.name):
            skipped.append(Skipped(label_of(path, root), reason))
        else:
            contents[path] = _content(path)

    sound = [path for path, found in contents.items() if found and found.is_shard]
    filled = [path for path in sound if (found := contents[path]) and not found.is_empty]
    data = {path for path in filled if not _EVENTS.search(path.name)} or set(filled)
    patterns = {pattern for path in data for pattern in _patterns(path.name)}
    shards = []
    for path, content in contents.items():
        if path not in data and _EVENTS.search(path.name):
            reason = "TensorBoard events"
        elif path in data or _ought_to_be_a_shard(path, content, patterns):
            shards.append(_shard_file(path, root, content))
            continue
        elif content is None or content.is_empty:
            reason = "empty" if content else "unreadable"
        else:
            reason = f"not a TFRecord file: {content.looks_like or 'an unknown format'}"
        skipped.append(Skipped(label_of(path, root), reason))
    return shards


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))


def _reason_by_name(name: str) -> str | None:
    if _is_hidden(name):
        return "a hidden or marker file"
    if _UNFINISHED.search(name):
        return "a temporary or backup file"
    return "a sidecar" if _SIDECARS.search(name) else None


def _content(path: Path) -> Content | None:
    try:
        if not path.is_file():  # Opening a pipe would hang.
            return None
        with path.open("rb") as file:
            return sniff(file)
    except OSError:
        return None


def _shard_file(path: Path, root: Path, content: Content | None) -> ShardFile:
    size = path.stat().st_size if content else 0
    return ShardFile(path, label_of(path, root), size, bool(content and content.is_empty))


def _patterns(name: str) -> set[str]:
    """What a shard's name has in common with its fellows': all but the digits, or the suffix."""
    suffix = Path(name.removesuffix(".gz")).suffix
    return {re.sub(r"\d+", "0", name), *([f"*{suffix}"] if suffix else [])}


def _ought_to_be_a_shard(path: Path, content: Content | None, patterns: set[str]) -> bool:
    """Skipping a shard whose first bytes are damaged would shorten the dataset in silence."""
    if re.sub(r"\d+", "0", path.name) in patterns:
        return True
    if _OTHER_FORMATS.search(path.name):
        return False
    if is_named_like_a_shard(path.name) or _patterns(path.name) & patterns:
        return True
    if content is None or content.looks_like or content.is_empty:
        return False
    with path.open("rb") as file:
        return find_header(file.read(_SEARCH_BYTES)) >= 0
