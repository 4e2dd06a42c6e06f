"""Writing shards: records framed in order into numbered, perhaps compressed, files."""

import contextlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from crc32c import crc32c
from isal import isal_zlib
from pydantic import ByteSize, TypeAdapter, ValidationError

from shardserve.formats.framing import FRAMING_SIZE, MAX_RECORD_SIZE
from shardserve_client.core.arguments import one_of, whole_number
from shardserve_client.core.wire import record_header
from shardserve_client.errors import RequestError

from .protobuf import by_size, cut

_DEFAULT_SIZE = 256 << 20
_SUFFIXES = {"none": ".tfrecord", "gzip": ".tfrecord.gz", "zlib": ".tfrecord.zlib"}
_WINDOW_BITS = {"gzip": 31, "zlib": 15}


@dataclass(frozen=True)
class Sharding:
    """Where shards are cut, and how they are compressed."""

    compression: str = "none"
    size: int | None = _DEFAULT_SIZE
    """The most bytes in a shard before compression, unless one record is larger."""
    records: int | None = None
    count: int | None = None

    @classmethod
    def of(
        cls, compression: str | None, size: int | str | None, records: int | None, count: int | None
    ) -> Self:
        compression = one_of("compression", str(compression or "none").lower(), *_SUFFIXES)
        if count is not None:
            if size is not None or records is not None:
                raise RequestError("Give either the number of shards or their size, not both.")
            return cls(compression, None, None, whole_number("The number of shards", count, 1))
        if records is not None:
            records = whole_number("The records in a shard", records, 1)
        if size is None:
            return cls(compression, None if records else _DEFAULT_SIZE, records)
        try:
            limit = int(TypeAdapter(ByteSize).validate_python(size))
        except ValidationError:
            raise RequestError(f"A shard's size is like 200MB, not {size!r}.") from None
        return cls(compression, whole_number("A shard's size", limit, 1), records)

    def quota(self, shard: int, total: int | None) -> int | None:
        """How many records that shard takes. A number of shards needs the total."""
        if self.count is None:
            return self.records
        assert total is not None
        return total // self.count + (shard < total % self.count)


def frame(records: Sequence[bytes]) -> bytes:
    sizes = list(map(len, records))
    if max(sizes, default=0) > MAX_RECORD_SIZE:
        raise RequestError(f"A record of {max(sizes):,} bytes is beyond protobuf's 2 GiB.")
    sums = np.fromiter(map(crc32c, records), np.uint32, len(records))
    masked = ((sums >> 15 | sums << 17) + np.uint32(0xA282EAD8)).astype("<u4")
    footers = cut(masked, np.full(len(records), 4))
    pieces = zip(by_size(record_header, sizes), records, footers, strict=True)
    return b"".join(chain.from_iterable(pieces))


def shard_name(name: str, number: int, count: int, suffix: str) -> str:
    return f"{name}-{number:05}-of-{count:05}{suffix}"


class ShardSet:
    """One split's shards. A thread compresses and writes while the caller makes more records."""

    def __init__(self, folder: Path, name: str, sharding: Sharding, total: int | None) -> None:
        self._folder, self._name, self._sharding, self._total = folder, name, sharding, total
        self._files: list[_ShardFile] = []
        self._records = self._bytes = 0
        self._thread = ThreadPoolExecutor(1, "shardserve-write")
        self._pending: list[Future[None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abandon()

    def add(self, records: Sequence[bytes]) -> None:
        while records:
            if not self._files or not (count := self._room_for(records)):
                self._next_file()
                continue
            data = frame(records[:count])
            self._records += count
            self._bytes += len(data)
            self._later(self._files[-1].write, data)
            records = records[count:]

    def finish(self) -> None:
        while len(self._files) < (self._sharding.count or 1):
            self._next_file()
        self._later(self._files[-1].finish)
        for job in self._pending:
            job.result()
        self._thread.shutdown()
        suffix, count = _SUFFIXES[self._sharding.compression], len(self._files)
        for number, file in enumerate(self._files):
            file.path.rename(self._folder / shard_name(self._name, number, count, suffix))

    def abandon(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        for file in self._files:
            with contextlib.suppress(OSError):
                file.close()

    def _room_for(self, records: Sequence[bytes]) -> int:
        quota = self._sharding.quota(len(self._files) - 1, self._total)
        count = len(records) if quota is None else min(len(records), quota - self._records)
        if self._sharding.size is not None:
            ends = np.cumsum(np.fromiter(map(len, records), np.int64, count) + FRAMING_SIZE)
            fitting = int(np.searchsorted(ends, self._sharding.size - self._bytes, "right"))
            count = max(fitting, not self._records)
        return int(count)

    def _next_file(self) -> None:
        if self._files:
            self._later(self._files[-1].finish)
        path = self._folder / f"{self._name}.{len(self._files)}.partial"
        self._files.append(_ShardFile(path, self._sharding.compression))
        self._records = self._bytes = 0

    def _later(self, job: Callable[..., None], *arguments: Any) -> None:
        while self._pending and (self._pending[0].done() or len(self._pending) > 8):
            self._pending.pop(0).result()
        self._pending.append(self._thread.submit(job, *arguments))


class _ShardFile:
    """One shard being written."""

    def __init__(self, path: Path, compression: str) -> None:
        self.path = path
        self._file: BinaryIO = path.open("wb")
        bits = _WINDOW_BITS.get(compression)
        self._deflater = isal_zlib.compressobj(wbits=bits) if bits else None

    def write(self, data: bytes) -> None:
        self._file.write(self._deflater.compress(data) if self._deflater else data)

    def finish(self) -> None:
        if self._deflater:
            self._file.write(self._deflater.flush())
            self._deflater = None
        self._file.flush()
        os.fsync(self._file.fileno())
        self.close()

    def close(self) -> None:
        self._file.close()
