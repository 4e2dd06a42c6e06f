"""Runs of records that have the same partition keys.

A run is a shard, but in the cache's copy of a Parquet tree. Its shards are cut by size alone,
since its fingerprint was released so, and a sidecar says which folder each record came from.
"""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from shardserve.formats import sidecar
from shardserve.storage.protocol import File, read_sidecar
from shardserve_client.errors import DataError

from .indexer import Shard
from .partitions import Partition, partition_of

NAME = f"partitions.{sidecar.NAME}"


class Run(NamedTuple):
    """Consecutive records of one partition."""

    records: int
    partition: Partition
    label: str
    """Where they are from, for messages."""
    is_shard: bool = True


def serialize(runs: Iterable[tuple[int, Sequence[str]]]) -> str:
    """From the number of records of each source file, and the folders that it is in."""
    return json.dumps([[records, folders] for records, folders in runs if records])


def runs_of(shards: Sequence[Shard], sidecars: Iterable[File], cache_folder: Path) -> list[Run]:
    """Only shards with records count, as in a fingerprint."""
    filled = [shard for shard in shards if shard.summary.records]
    copies = {
        file.path.parent: file
        for file in sidecars
        if file.path.name == NAME and file.path.resolve().is_relative_to(cache_folder.resolve())
    }
    if not copies:
        return list(map(_whole, filled))
    runs = []
    for folder, held in groupby(filled, lambda shard: shard.file.path.parent):
        if folder in copies:
            runs += _read(copies[folder], sum(shard.summary.records for shard in held))
        else:
            runs += map(_whole, held)
    return runs


def _whole(shard: Shard) -> Run:
    return Run(shard.summary.records, shard.file.partition, shard.file.label)


def _read(file: File, records: int) -> list[Run]:
    """`records` is a multiple of the copy's if one source is given several times."""
    try:
        runs = [
            Run(int(count), partition_of(folders), "/".join(folders) or "The top folder", False)
            for count, folders in json.loads(read_sidecar(file))
        ]
    except sidecar.PARSE_ERRORS:
        runs = []
    if not (total := sum(run.records for run in runs)) or records % total:
        raise DataError(
            f"The converted copy in {file.path.parent} is damaged, so its records' partition keys "
            "are unknown. Delete that folder, and it is made again.",
            "damaged",
        )
    return runs * (records // total)
