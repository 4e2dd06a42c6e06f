"""A conversion's output: serialized records, split, shuffled and sharded into a folder."""

import contextlib
import math
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardserve.formats import sidecar
from shardserve.pipeline.permutation import permute
from shardserve_client.core.arguments import MAX_INT64, whole_number
from shardserve_client.core.columns import offsets_of
from shardserve_client.errors import RequestError
from shardserve_client.specs import Spec

from .shards import Sharding, ShardSet
from .staging import Staging

UNSPLIT = "data"
"""What shards are called when there are no splits."""

_CHUNK_BYTES = 4 << 20
_SPLIT_EPOCH = 2**62
"""Splits are drawn by a permutation that no shuffle will use."""


@dataclass(frozen=True)
class Arrangement:
    """How records are split and shuffled."""

    splits: Mapping[str, float] = field(default_factory=dict)
    shuffle: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        whole_number("seed", self.seed, -MAX_INT64 - 1, 2 * MAX_INT64 + 1)


def parse_splits(text: str | None) -> dict[str, float]:
    """From "train=0.8,test=0.2"."""
    splits: dict[str, float] = {}
    for part in text.split(",") if text is not None else ():
        match = re.fullmatch(r"\s*([A-Za-z][\w-]*)\s*=\s*(\d*\.?\d+)\s*", part)
        if not match or not float(match[2]):
            raise RequestError(f"--split is like train=0.8,test=0.2, so {part!r} will not do.")
        if match[1].lower() in map(str.lower, splits):
            raise RequestError(f"--split names {match[1]!r} twice.")
        splits[match[1]] = float(match[2])
    if splits and not math.isclose(total := sum(splits.values()), 1, abs_tol=1e-6):
        raise RequestError(f"The fractions of --split must add up to 1, not {total:g}.")
    return splits


class Spool:
    """Records set aside in temporary files: add them all, then read any."""

    def __init__(self, folder: Path) -> None:
        self._data = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._index = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._index.write(bytes(8))
        self._offsets: NDArray[np.int64] | None = None
        self.records = self.size = 0

    def add(self, records: Sequence[bytes]) -> None:
        offsets = offsets_of(np.fromiter(map(len, records), np.int64, len(records))) + self.size
        self._data.write(b"".join(records))
        self._index.write(offsets[1:].tobytes())
        self.records += len(records)
        self.size = int(offsets[-1])

    def read(self, numbers: NDArray[np.int64]) -> list[bytes]:
        if self._offsets is None:
            self._data.flush()
            self._index.flush()
            self._offsets = np.memmap(self._index, np.int64, "r")
        starts, ends = self._offsets[numbers].tolist(), self._offsets[numbers + 1].tolist()
        file = self._data.fileno()
        return [os.pread(file, end - start, start) for start, end in zip(starts, ends, strict=True)]

    def close(self) -> None:
        """What is still buffered is not wanted, and may not fit on the disk."""
        for file in (self._data, self._index):
            file.raw.close()


class Output:
    """A folder being written. Records go straight to shards, unless they must be counted first."""

    def __init__(self, staging: Staging, sharding: Sharding, arrangement: Arrangement) -> None:
        self._staging, self._sharding, self._arrangement = staging, sharding, arrangement
        self._records = 0
        self._resources = contextlib.ExitStack()
        self._resources.enter_context(staging)
        self._sink: Spool | ShardSet
        with self._guarded():
            if arrangement.splits or arrangement.shuffle or sharding.count:
                self._sink = Spool(staging.scratch)
                self._resources.callback(self._sink.close)
            else:
                self._sink = self._shard_set(UNSPLIT, None)

    def add(self, records: Sequence[bytes]) -> None:
        with self._guarded():
            self._sink.add(records)
        self._records += len(records)

    def commit(
        self, specs: Mapping[str, Spec], class_names: Mapping[str, Sequence[str]]
    ) -> dict[str, int]:
        """How many records each split has."""
        with self._guarded():
            if isinstance(self._sink, Spool):
                counts = self._write_splits(self._sink)
            else:
                counts = {UNSPLIT: self._records}
                self._sink.finish()
            document = sidecar.serialize(specs, class_names, self._arrangement.splits)
            (self._staging.folder / sidecar.NAME).write_bytes(document)
            self._staging.commit()
        self.discard()
        return counts

    def discard(self) -> None:
        self._resources.close()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._staging.writing():
                yield
        except BaseException:
            self.discard()
            raise

    def _shard_set(self, name: str, total: int | None) -> ShardSet:
        shards = ShardSet(self._staging.folder, name, self._sharding, total)
        return self._resources.enter_context(shards)

    def _write_splits(self, spool: Spool) -> dict[str, int]:
        splits = self._arrangement.splits or {UNSPLIT: 1.0}
        ends = np.rint(np.cumsum(list(splits.values())) * spool.records).astype(np.int64)
        ends[-1] = spool.records
        counts = dict(zip(splits, np.diff(ends, prepend=0).tolist(), strict=True))
        sets = [self._shard_set(name, count) for name, count in counts.items()]
        for numbers in self._in_order(spool):
            ranks = numbers.copy()
            if len(sets) > 1:
                ranks = permute(ranks, spool.records, self._arrangement.seed, _SPLIT_EPOCH)
            owners = np.searchsorted(ends, ranks, "right")
            for owner, shards in enumerate(sets):
                shards.add(spool.read(numbers[owners == owner]))
        for shards in sets:
            shards.finish()
        return counts

    def _in_order(self, spool: Spool) -> Iterator[NDArray[np.int64]]:
        step = max(1, min(8192, _CHUNK_BYTES * spool.records // (spool.size + 1)))
        for start in range(0, spool.records, step):
            numbers = np.arange(start, min(start + step, spool.records), dtype=np.int64)
            if self._arrangement.shuffle:
                numbers = permute(numbers, spool.records, self._arrangement.seed, 0)
            yield numbers
