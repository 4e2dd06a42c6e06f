"""Indexes as bytes that mean the same on every machine: beside the data, or from a cluster."""

import contextlib
import io
import sys
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from shardserve.storage.cache import Cache
from shardserve.storage.protocol import ObjectError, read_whole
from shardserve.storage.threads import run_all
from shardserve_client.errors import DataError

from .files import ShardFile
from .index import convert_index, load_index, published_name
from .indexer import Indexer, Shard


def build_index(file: ShardFile) -> bytes:
    """Reads the shard through. A compressed file is inflated into the temporary folder."""
    with tempfile.TemporaryDirectory(prefix="shardserve-") as folder:
        return _as_bytes(Indexer(file, Cache(Path(folder), sys.maxsize)).run(force=True)[0])


def has_index(cache: Cache, file: ShardFile) -> bool:
    return load_index(cache.slot(file.path, file.source.stamp).indexed().index) is not None


def install_index(cache: Cache, file: ShardFile, data: bytes) -> None:
    """It is used for as long as the shard stays as it was when `file` was discovered."""
    if not Indexer(file, cache).install(data):
        raise DataError(f"The index that was given for {file.label} is damaged.")


def publish(shards: Iterable[Shard]) -> int:
    """Write beside each shard the index that it lacks there, and count those written."""
    # A file without records may not be a shard, and discovery trusts that a published one is.
    filled = {shard.file.path: shard for shard in shards if shard.summary.records}
    return sum(run_all("publish", (partial(_publish, shard) for shard in filled.values())))


def _publish(shard: Shard) -> bool:
    file, index = shard.file, _as_bytes(shard)
    with contextlib.suppress(ObjectError):  # An archived index is written again.
        if file.published and read_whole(file.published) == index:
            return False
    name = published_name(file.source)
    try:
        file.source.write_beside(name, index)
    except OSError as error:
        folder = file.path.parent / name.parent
        raise DataError(f"Cannot publish to {folder}: {error.strerror}.") from None
    return True


def _as_bytes(shard: Shard) -> bytes:
    if (found := load_index(shard.slot.index)) is None:
        shard.slot.index.unlink(missing_ok=True)  # Or a manifest would go on vouching for it.
        raise DataError(f"The cached index of {shard.file.label} has gone; run this again.")
    with shard.slot.index.open("rb") as index:
        convert_index(index, *found, out := io.BytesIO())
    return out.getvalue()
