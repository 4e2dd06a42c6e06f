"""A dataset's manifest: the summaries of all its shards in one file, which spares reading each.

It counts only while every shard has the stamp that it lists, and its cached files are there.
Those files are not read, but a reader checks every entry that it uses, and has it repaired.
"""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from crc32c import crc32c

from shardserve.formats.tally import Tally
from shardserve.storage.cache import FORMAT_VERSION, Cache, CacheError, digest, stamp_of

from .collector import paused_collector
from .discovery import Found
from .index import Summary
from .indexer import Shard, copy_stamp
from .schema import Contents

FOLDER = "manifests-v1"
MIN_SHARDS = 256

_TOUCH_SECONDS = 3600


@paused_collector()
def load(found: Found, cache: Cache) -> Contents | None:
    """None if it is missing, corrupt or out of date."""
    if not _is_wanted(found):
        return None
    with contextlib.suppress(OSError):
        data = (path := _path(found, cache)).read_bytes()
        if data[:4] == _checksum(found, data[4:]):
            contents = _contents(found, cache, json.loads(data[4:]))
            with contextlib.suppress(OSError):
                os.utime(path)
            return contents
    return None


def save(found: Found, contents: Contents, cache: Cache) -> None:
    """Unless a shard is damaged. A cache that cannot take it only makes the next start slower."""
    if not _is_wanted(found) or any(shard.summary.damage_count for shard in contents.shards):
        return
    with contextlib.suppress(OSError, CacheError):
        document = {
            "shards": list(map(_row, contents.shards)),
            "tallies": [
                (kind, contents.first_of_kind[kind], tally.to_json())
                for kind, tally in contents.tallies.items()
            ],
            "keys": [
                (label, [(key.hex(), is_list) for key, is_list in keys])
                for keys, label in contents.first_with_keys.items()
            ],
        }
        (path := _path(found, cache)).parent.mkdir(exist_ok=True)
        with cache.create(path) as file:
            data = json.dumps(document).encode()
            file.write(_checksum(found, data) + data)


def _is_wanted(found: Found) -> bool:
    files = found.shards
    return (
        len(files) >= MIN_SHARDS and not found.failure and all(f.source.local_path for f in files)
    )


def _path(found: Found, cache: Cache) -> Path:
    """One for a dataset, however it grows."""
    return cache.folder / FOLDER / digest(os.fsencode(f"{found.name} {found.shards[0].path}"))


def _checksum(found: Found, data: bytes) -> bytes:
    """It covers the shards' names too, so the manifest of other shards is not valid."""
    names = json.dumps([FORMAT_VERSION, [(str(file.path), file.label) for file in found.shards]])
    return crc32c(data, crc32c(names.encode())).to_bytes(4, "little")


def _row(shard: Shard) -> list[Any]:
    slot, summary = shard.slot, shard.summary
    files = [slot.name, slot.stamp, slot.index.stat().st_size]
    stored = [summary.compression, summary.inflated_stamp]
    return [*files, *stored, summary.records, *summary.record_sizes, summary.digest]


def _contents(found: Found, cache: Cache, document: dict[str, Any]) -> Contents | None:
    contents, now = Contents(), time.time_ns()
    for file, row in zip(found.shards, document["shards"], strict=True):
        name, stamp, size, compression, inflated, records, least, most, index_digest = row
        if not stamp == file.source.stamp == stamp_of(file.path):
            return None
        slot = cache.named_slot(name, stamp).with_index(index_digest)
        status = os.stat(index := slot.index_name)  # noqa: PTH116
        if status.st_size != size or (inflated and copy_stamp(slot.inflated) != inflated):
            return None
        if status.st_atime < now / 1e9 - _TOUCH_SECONDS:  # Eviction goes by the time of last use.
            for path in (index, slot.inflated) if inflated else (index,):
                with contextlib.suppress(OSError):
                    os.utime(path, ns=(now, os.stat(path).st_mtime_ns))  # noqa: PTH116
        summary = Summary(compression, inflated, records, (least, most), index_digest)
        contents.shards.append(Shard(file, slot, summary))
    for kind, label, tally in document["tallies"]:
        contents.first_of_kind[kind], contents.tallies[kind] = label, Tally.from_json(tally)
    for label, keys in document["keys"]:
        contents.first_with_keys[frozenset((bytes.fromhex(k), x) for k, x in keys)] = label
    return contents
