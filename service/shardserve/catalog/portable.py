"""A shard's index as bytes, which mean the same on every machine."""

import io
import sys
import tempfile
import threading
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from shardserve.storage.cache import Cache
from shardserve.storage.objects import in_background, results_of
from shardserve_client.errors import DataError

from . import published
from .files import ShardFile
from .index import load_index
from .indexer import Indexer, Shard
from .seals import copy_toggled


def build_index(file: ShardFile) -> bytes:
    """Reads the shard through. A compressed file is inflated into the temporary folder."""
    with tempfile.TemporaryDirectory(prefix="shardserve-") as folder:
        shard, _ = _indexer(Cache(Path(folder), sys.maxsize), file).run(force=True)
        return _unsealed(shard)


def has_index(cache: Cache, file: ShardFile) -> bool:
    return load_index(cache.slot(file.path, file.stamp).indexed().index) is not None


def install_index(cache: Cache, file: ShardFile, data: bytes) -> None:
    """It is used for as long as the shard stays as it was when `file` was discovered."""
    if not _indexer(cache, file).install(data):
        raise DataError(f"The index that was given for {file.label} is damaged.")


def publish(shards: Iterable[Shard]) -> int:
    """Write beside each shard the index that it lacks there, and count those written."""
    # A file without records may not be a shard, and discovery trusts that a published one is.
    filled = {shard.file.path: shard for shard in shards if shard.summary.records}
    return sum(results_of([in_background("publish", partial(_put, s)) for s in filled.values()]))


def _put(shard: Shard) -> bool:
    index = _unsealed(shard)
    if shard.file.published and shard.file.published.read() == index:
        return False
    published.write(shard.file, index)
    return True


def _unsealed(shard: Shard) -> bytes:
    if (found := load_index(shard.slot.index)) is None:
        raise DataError(f"The cached index of {shard.file.label} has gone; run this again.")
    copy_toggled(shard.slot.index, *found, out := io.BytesIO())
    return out.getvalue()


def _indexer(cache: Cache, file: ShardFile) -> Indexer:
    return Indexer(file, cache, threading.Event(), lambda done: None)
