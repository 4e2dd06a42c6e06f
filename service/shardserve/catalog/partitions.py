"""Partition keys: the `key=value` folders that a shard lies in, read as features."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

import numpy as np
from numpy.typing import NDArray

from shardserve_client.core.arguments import MAX_INT64
from shardserve_client.core.schema import ValueType

Partition = tuple[tuple[str, bytes | None], ...]
"""A shard's keys and their values, from the top folder down. None is a null."""

_NULL = b"__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(rb"-?[0-9]{1,19}")


class Values(NamedTuple):
    """One key's values in some shards. Where there is none, it is 0 or empty."""

    type: ValueType | None
    """None if every value is null."""
    items: NDArray[np.int64 | np.object_]
    present: NDArray[np.bool_]

    def digest(self, counts: Sequence[int] = ()) -> str:
        """Of the values, and any `counts` of their records. States hold it: never change it."""
        listed = self.items.tolist(), self.present.tolist(), *counts
        return hashlib.sha256(ascii(listed).encode()).hexdigest()[:16]


def is_partition(folder_name: str) -> bool:
    return folder_name.find("=") > 0


def partition_of(folder_names: Iterable[str]) -> Partition:
    """The keys that these folders give, with Hive's escapes undone. Other folders give none."""
    keys: dict[str, bytes | None] = {}
    for name in filter(is_partition, folder_names):
        key, value = map(unquote_to_bytes, os.fsencode(name).split(b"=", 1))
        keys[key.decode(errors="backslashreplace")] = None if value == _NULL else value
    return tuple(keys.items())


def values_of(partitions: Sequence[Partition]) -> dict[str, Values]:
    """Each key's values in these partitions. One that lacks a key has a null."""
    rows = list(map(dict, partitions))
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: _typed([row.get(name) for row in rows]) for name in names}


def _typed(texts: Sequence[bytes | None]) -> Values:
    present = np.array([text is not None for text in texts], bool)
    distinct = {text for text in texts if text is not None}
    if all(
        _INTEGER.fullmatch(text) and -MAX_INT64 - 1 <= int(text) <= MAX_INT64 for text in distinct
    ):
        numbers = np.array([int(text or 0) for text in texts], np.int64)
        return Values("int64" if distinct else None, numbers, present)
    return Values(
        "bytes", np.fromiter((text or b"" for text in texts), object, len(texts)), present
    )
