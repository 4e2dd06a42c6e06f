"""Records set aside on disk, for when their places depend on how many there are."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardserve_client.core.columns import offsets_of


class Spool:
    """Add every record, then read any. Its files have no names, so they cannot be left behind."""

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
