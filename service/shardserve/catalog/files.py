"""Sorting a folder's files into shards and the rest."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from shardserve.formats.framing import find_header
from shardserve.formats.sniff import Content
from shardserve.storage.local import DISK, LocalFile
from shardserve.storage.protocol import File, ObjectError, Retry, Storage, Unlisted
from shardserve_client.errors import ShardserveError

from .collector import paused_collector
from .index import PUBLISHED_FOLDER, published_name
from .naming import is_named_like_a_shard, printable, without_compression
from .partitions import Partition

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
_UNFINISHED_FOLDER = re.compile(r"^incomplete\.|\.incomplete[A-Z\d]*$")
_MARKERS = re.compile(
    r"_(success|failure|(common_)?metadata|(inferred_)?schema|stats|statistics|manifest|started"
    r"|committed|temporary|te?mp)(?![a-z])",
    re.I,
)
_NEVER_DATA = {PUBLISHED_FOLDER, ".git", ".hg", ".svn", ".dvc", ".snapshot", ".zfs"}
"""Folders whose shards, if they have any, are copies of those outside."""
_EVENTS = re.compile(r"\.tfevents\.")
_UNREADABLE = "unreadable: "
_SEARCH_BYTES = 1 << 16
_SEARCH_FILES = 2000
_SNIFFED_FILES = 8


@dataclass(frozen=True)
class ShardFile:
    """A file that discovery takes for a shard."""

    source: File
    label: str
    """What users are shown: its path from the folder that was given."""
    is_empty: bool = False
    published: File | None = field(default=None, compare=False)
    """Its index, if one lies beside it."""
    partition: Partition = ()
    """Its keys, in a dataset that joins partitions."""

    @property
    def path(self) -> Path:
        return self.source.path

    @property
    def size(self) -> int:
        return self.source.size


@dataclass(frozen=True)
class Skipped:
    """A file or folder that is not served, and why."""

    file: str
    reason: str


class LeftOut(Skipped):
    """A skipped file or folder that holds valid records, or may. Users are warned of these."""


class _Examined(NamedTuple):
    """What is at a path. `content` is None if it cannot be read."""

    path: Path
    file: File | None
    content: Content | None
    published: File | None
    why_unreadable: str = ""


def walk(
    root: Path, skipped: list[Skipped], storage: Storage = DISK
) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder and its files. One that cannot be listed is an error, after all the others."""
    unlisted: Unlisted = {}
    left: dict[Path, str] = {}
    yield from walk_folders(storage, root, left, unlisted)
    skipped += [Skipped(label_of(folder, root), reason) for folder, reason in left.items()]
    for error in unlisted.values():
        raise error


def walk_folders(
    storage: Storage, root: Path, left: dict[Path, str], unlisted: Unlisted
) -> Iterator[tuple[Path, list[Path]]]:
    """Links are followed, but no folder is entered twice. `left` gains those not entered."""
    seen = set()
    for here, subfolders, names in storage.walk(root, unlisted):
        if (real := storage.identity(here)[0]) in seen:
            left[here] = "a second way into a folder"
            subfolders.clear()
            continue
        seen.add(real)
        reasons = {name: why for name in sorted(subfolders) if (why := reason_for_folder(name))}
        left |= {here / name: why for name, why in reasons.items() if name != PUBLISHED_FOLDER}
        entered = set(subfolders) - reasons.keys()
        subfolders[:] = sorted(entered, key=lambda name: (storage.identity(here / name)[1], name))
        yield here, [here / name for name in names]


def reason_for_folder(name: str) -> str | None:
    """Why a folder of this name is not entered, if it is not."""
    if name.startswith((".", "_")) or name == "lost+found":
        return "a hidden folder"
    return "an unfinished TFDS download" if is_unfinished(name) else None


def is_unfinished(folder_name: str) -> bool:
    return bool(_UNFINISHED_FOLDER.search(folder_name))


def skipped_folder(storage: Storage, folder: Path, root: Path, reason: str) -> Skipped:
    is_searched = reason == reason_for_folder(folder.name) and folder.name not in _NEVER_DATA
    kind = LeftOut if is_searched and _has_records_below(storage, folder) else Skipped
    return kind(label_of(folder, root), reason)


def _has_records_below(storage: Storage, folder: Path) -> bool:
    """Judged by a sample, since a hidden folder may be as large as a virtual environment."""
    with contextlib.suppress(ShardserveError):
        walked = islice(storage.walk(folder, {}), _SEARCH_FILES)
        files = islice((here / name for here, _, names in walked for name in names), _SEARCH_FILES)
        likely = sorted(
            (path for path in files if not _SIDECARS.search(path.name)),
            key=lambda path: not is_named_like_a_shard(path.name),
        )
        return any(_has_records(storage, path) for path in likely[:_SNIFFED_FILES])
    return False


def _has_records(storage: Storage, path: Path) -> bool:
    """Of a skipped file. Sidecars in a store are not opened, which would cost a request each."""
    found = storage.file(path)
    if not found or not found.size or (not found.local_path and _SIDECARS.search(path.name)):
        return False
    with contextlib.suppress(ShardserveError):  # A temporary object may be gone already.
        return bool(
            (content := _examine(storage, path).content)
            and content.is_shard
            and not content.is_empty
        )
    return False


def label_of(path: Path, root: Path) -> str:
    return printable("/".join(path.parts[len(root.parts) :]) or ".")


def named_file(storage: Storage, path: Path, root: Path) -> ShardFile:
    """A file that the user named is a shard, or else damage."""
    return _shard_file(_examine(storage, path), root)


@paused_collector()
def choose_shards(
    storage: Storage, paths: Iterable[Path], root: Path, skipped: list[Skipped]
) -> list[ShardFile]:
    """The shards among one folder's files, with those that ought to be shards and are not."""
    candidates = []
    for path in (paths := sorted(paths, key=str)):
        if reason := _reason_by_name(path.name):
            kind = LeftOut if _has_records(storage, path) else Skipped
            skipped.append(kind(label_of(path, root), reason))
        else:
            candidates.append(path)
    for key in storage.shadowed(paths[0].parent) if paths else ():
        skipped.append(
            Skipped(printable(key), _UNREADABLE + "its key is another's but for a slash")
        )
    first = storage.file(candidates[0]) if candidates else None
    _published(storage, first)  # Lists a store's published indexes once, not on each thread.
    has_indexes = not (first and first.local_path) or storage.is_dir(
        first.path.parent / PUBLISHED_FOLDER
    )
    examined = storage.map(partial(_examine, storage, has_indexes=has_indexes), candidates)

    filled = [e.path.name for e in examined if (c := e.content) and c.is_shard and not c.is_empty]
    data = {name for name in filled if not _EVENTS.search(name)} or set(filled)
    patterns = cache(lambda: {pattern for name in data for pattern in _patterns(name)})
    shards = []
    for file in examined:
        path, content, is_data = file.path, file.content, file.path.name in data
        if not is_data and _EVENTS.search(path.name):
            reason = "TensorBoard events"
        elif (
            is_data
            or _ought_to_be_a_shard(storage, path, content, patterns())
            or (file.why_unreadable and _is_another_id(path.name, data))
        ):
            shards.append(_shard_file(file, root))
            continue
        elif file.why_unreadable:
            reason = _UNREADABLE + file.why_unreadable
        elif content is None or content.is_empty:
            reason = "empty" if content else "unreadable"
        else:
            reason = f"not a TFRecord file: {content.looks_like or 'an unknown format'}"
        may_hold_records = (
            (content.is_shard and not content.is_empty)
            if content
            else (storage.file(path) and not _OTHER_FORMATS.search(path.name))
        )
        skipped.append((LeftOut if may_hold_records else Skipped)(label_of(path, root), reason))
    return shards


def restore_unreadable(
    storage: Storage, folders: dict[Path, list[ShardFile]], root: Path, skipped: list[Skipped]
) -> list[Skipped]:
    """Take for shards the unreadable objects that are named as those of other folders are.

    A whole day's folder is archived at once, which leaves no shard in it to compare them with.
    Gives what is still skipped.
    """
    lost = {s.file for s in skipped if isinstance(s, LeftOut) and s.reason.startswith(_UNREADABLE)}
    if not lost:
        return skipped
    names = {shard.path.name for shards in folders.values() for shard in shards}
    patterns = {pattern for name in names for pattern in _patterns(name)}
    restored = set()
    for folder, shards in folders.items():
        for name in storage.names(folder):
            if (label := label_of(folder / name, root)) not in lost:
                continue
            is_alike = _patterns(name) & patterns or (
                "=" in folder.name and _is_another_id(name, names)
            )
            if is_alike and (found := storage.file(folder / name)):
                shards.append(ShardFile(found, label))
                restored.add(label)
    return [s for s in skipped if s.file not in restored]


def _reason_by_name(name: str) -> str | None:
    # An id, such as AudioSet's shards are named after, may start with `_` too.
    is_marker = name.startswith("_") and (_MARKERS.match(name) or _OTHER_FORMATS.search(name))
    if is_marker or name.startswith("."):
        return "a hidden or marker file"
    if _UNFINISHED.search(name):
        return "a temporary or backup file"
    return "a sidecar" if _SIDECARS.search(name) else None


def _published(storage: Storage, found: File | None) -> File | None:
    return found and storage.file(found.path.parent / published_name(found))


def _examine(storage: Storage, path: Path, has_indexes: bool = True) -> _Examined:
    if (found := storage.file(path)) is None:
        return _Examined(path, None, None, None)
    published = _published(storage, found) if has_indexes else None
    if published and not found.local_path:  # This spares a request.
        return _Examined(path, found, Content("none", is_shard=True), published)
    try:
        return _Examined(path, found, found.sniff(), published)
    except ObjectError as error:
        return _Examined(path, found, None, published, error.why)


def _shard_file(examined: _Examined, root: Path) -> ShardFile:
    path, found, content, published, why_unreadable = examined
    if not content or not found:  # Indexing it will say why not.
        source = found if found and why_unreadable else LocalFile(path)
        return ShardFile(source, label_of(path, root))
    return ShardFile(found, label_of(path, root), content.is_empty, published)


def _patterns(name: str) -> set[str]:
    """What a shard's name has in common with its fellows': all but the digits, or the suffix."""
    suffix = Path(without_compression(name)).suffix
    return {re.sub(r"\d+", "0", name), *([f"*{suffix}"] if suffix else [])}


def _is_another_id(name: str, shards: set[str]) -> bool:
    """Shards that are named by hashes, without a suffix, share only the length of their names."""
    return "." not in name and any(len(other) == len(name) and "." not in other for other in shards)


def _ought_to_be_a_shard(
    storage: Storage, path: Path, content: Content | None, patterns: set[str]
) -> bool:
    """Skipping a shard whose first bytes are damaged would shorten the dataset in silence."""
    if path.name.startswith("_"):
        return is_named_like_a_shard(path.name)
    if re.sub(r"\d+", "0", path.name) in patterns:
        return True
    if _OTHER_FORMATS.search(path.name):
        return False
    if is_named_like_a_shard(path.name) or _patterns(path.name) & patterns:
        return True
    if content is None or content.looks_like or content.is_empty:
        return False
    found = storage.file(path)
    with contextlib.suppress(ObjectError):  # A log may have been rewritten since its first read.
        return found is not None and find_header(found.read(0, _SEARCH_BYTES, Retry(5))) >= 0
    return False
