"""The datasets of the scale benchmark: five shapes, each at its full size and at a tenth of it."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import shardserve
import shardserve_client as ss
from harness import Options
from read_shardserve import CLICKS

_CLICKS_RECORDS = 200_000


@dataclass(frozen=True)
class Shape:
    """Each record has its number as its `id`, and `data_bytes` that repeat the number."""

    name: str
    records: int
    batch_size: int
    shard_records: int
    data_bytes: int = 0

    @property
    def features(self) -> dict[str, ss.Spec]:
        return {"id": ss.Fixed(), **({"data": ss.Raw("int64")} if self.data_bytes else {})}

    def folder(self, options: Options, records: int) -> Path:
        """Written first if it is not there yet."""
        folder = options.data / f"{self.name}_{records}"
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=options.data) as partial:
                self.write(Path(partial, folder.name), records, options)
                Path(partial, folder.name).rename(folder)
        return folder

    def write(self, folder: Path, records: int, options: Options) -> None:
        with shardserve.Writer(folder, shard_records=self.shard_records) as writer:
            for ids in _pieces(records, max(1, (8 << 20) // (self.data_bytes + 64))):
                data = (np.full(self.data_bytes // 8, number).tobytes() for number in ids)
                writer.write_batch({"id": ids, **({"data": list(data)} if self.data_bytes else {})})

    def is_right(self, batch: ss.Batch) -> bool:
        is_filled = not self.data_bytes or (
            batch["data"].nbytes == len(batch.indices) * self.data_bytes
            and (batch["data"] == batch.indices[:, None]).all()
        )
        return bool(is_filled) and np.array_equal(batch["id"], batch.indices)


class Clicks(Shape):
    """Copies of the standard shards."""

    @property
    def features(self) -> dict[str, ss.Spec]:
        return CLICKS

    def folder(self, options: Options, records: int) -> Path:
        options.require(["clicks"])
        is_standard = records == _CLICKS_RECORDS
        return options.data / "clicks" if is_standard else super().folder(options, records)

    def write(self, folder: Path, records: int, options: Options) -> None:
        folder.mkdir()
        shards = sorted((options.data / "clicks").iterdir()) * (records // _CLICKS_RECORDS)
        for number, shard in enumerate(shards):
            shutil.copyfile(shard, folder / f"clicks-{number:05}-of-{len(shards):05}.tfrecord")

    def is_right(self, batch: ss.Batch) -> bool:
        return np.array_equal(batch["id"], batch.indices % _CLICKS_RECORDS)


def _pieces(count: int, size: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


SHAPES = (
    Clicks("clicks", 10 * _CLICKS_RECORDS, batch_size=1000, shard_records=25_000),
    Shape("many_shards", 1_000_000, batch_size=1000, shard_records=50),
    Shape("tiny_records", 20_000_000, batch_size=1000, shard_records=250_000),
    Shape("large_shard", 70_000, batch_size=32, shard_records=70_000, data_bytes=1 << 16),
    Shape("large_records", 30, batch_size=1, shard_records=1, data_bytes=100_000_000),
)
