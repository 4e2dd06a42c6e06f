"""Indexes kept beside the data, so that a new replica need not read it.

Each is named by a hash of its shard's name and version, so a stale one is never found.
"""

import os
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

from shardserve.storage.cache import digest
from shardserve.storage.object_store import bucket_at
from shardserve_client.errors import DataError

if TYPE_CHECKING:
    from .files import ShardFile

FOLDER = "_shardserve"
VERSION = 1


def path_of(shard: Path, stamp: str) -> Path:
    name = digest(os.fsencode(f"{shard.name}:{stamp}"))
    return shard.parent / FOLDER / f"index-v{VERSION}" / name


def write(file: "ShardFile", index: bytes) -> None:
    path = path_of(file.path, file.stamp)
    if file.remote:
        key = Path(file.remote.key).parent / path.relative_to(file.path.parent)
        bucket_at(file.remote.bucket).write(key.as_posix(), index)
        return
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(index)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise DataError(f"Cannot publish to {path.parent}: {error.strerror}.") from None
