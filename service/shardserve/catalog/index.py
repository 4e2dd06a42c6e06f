"""A shard's index file: an entry for each record, then a JSON summary, then a trailer.

The entries come first so that the file can be mapped and addressed as it is. The trailer
holds the summary's size and a checksum of everything before it.

An entry that had moved would still match its own record, and so give the wrong one. In the cache,
each offset is therefore masked with a multiple of the entry's number: anywhere else it points far
outside the shard. Published indexes are not masked. `shards_locate` is the twin of this in C.
"""

import contextlib
import hashlib
import json
import os
import struct
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from shardserve.formats.compression import Compression
from shardserve.formats.framing import ENTRY, ENTRY_DTYPE
from shardserve.formats.scanner import Damage
from shardserve.formats.tally import NO_RANGE, Range, Tally, widen
from shardserve.storage.cache import digest
from shardserve.storage.protocol import File

MAX_LISTED_DAMAGE = 1000
PUBLISHED_FOLDER = "_shardserve"
OFFSET_MASK = 0x9E3779B97F4A7C15

_TRAILER = struct.Struct("<QI")
_CHUNK_BYTES = 1 << 20


@dataclass
class Summary:
    """What an index says of its shard as a whole."""

    compression: Compression
    inflated_stamp: str | None = None
    records: int = 0
    record_sizes: Range = NO_RANGE
    digest: str = ""
    """A hash of each record's length and checksum, in order."""
    damage: list[Damage] = field(default_factory=list)
    damage_count: int = 0
    damaged_bytes: int = 0


Indexed = tuple[Summary, Tally]


class IndexWriter:
    """A writer of an index, which fills in `summary`. It masks offsets, or unmasks them."""

    def __init__(self, file: BinaryIO, summary: Summary) -> None:
        self._file = file
        self._summary = summary
        self._hash = hashlib.sha256()
        self._crc = 0

    def add_entries(self, entries: bytes) -> None:
        summary = self._summary
        rows = np.frombuffer(entries, ENTRY_DTYPE).copy()
        rows["offset"] ^= masks_of(summary.records + np.arange(len(rows)))
        lengths = rows["length"]
        summary.records += len(lengths)
        summary.record_sizes = widen(summary.record_sizes, (int(lengths.min()), int(lengths.max())))
        self._hash.update(np.frombuffer(entries, "<u8")[1::2].tobytes())
        self._write(rows.tobytes())

    def add_damage(self, damage: Damage) -> None:
        self._summary.damage_count += 1
        self._summary.damaged_bytes += damage.size
        if len(self._summary.damage) < MAX_LISTED_DAMAGE:
            self._summary.damage.append(damage)

    def finish(self, tally: Tally) -> None:
        self._summary.digest = self._hash.hexdigest()
        document = json.dumps({**asdict(self._summary), "tally": tally.to_json()}).encode()
        self._write(document)
        self._file.write(_TRAILER.pack(len(document), self._crc))

    def _write(self, data: bytes) -> None:
        self._crc = crc32c(data, self._crc)
        self._file.write(data)


def masks_of(numbers: NDArray[np.int64]) -> NDArray[np.uint64]:
    return (numbers + 1).astype(np.uint64) * np.uint64(OFFSET_MASK)


def published_name(shard: File) -> Path:
    """A published index's path from its shard's folder. That of a stale one is never found."""
    name = digest(os.fsencode(f"{shard.path.name}:{shard.stamp}"))
    return Path(PUBLISHED_FOLDER, "index-v1", name)


def convert_index(index: BinaryIO, summary: Summary, tally: Tally, out: BinaryIO) -> None:
    """Copy an index that has been loaded, from the cache's form to the published one or back."""
    size, summary.records = summary.records * ENTRY.size, 0
    writer = IndexWriter(out, summary)
    index.seek(0)
    for start in range(0, size, _CHUNK_BYTES):
        writer.add_entries(index.read(min(_CHUNK_BYTES, size - start)))
    writer.finish(tally)


def load_index(path: Path) -> Indexed | None:
    """None if the file is missing or damaged."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return read_index(file)
    return None


def read_index(file: BinaryIO) -> Indexed | None:
    try:
        end = file.seek(-_TRAILER.size, 2)
        size, expected = _TRAILER.unpack(file.read())
        file.seek(0)
        crc = 0
        for start in range(0, end, _CHUNK_BYTES):
            crc = crc32c(file.read(min(_CHUNK_BYTES, end - start)), crc)
        if crc != expected or size > end:
            return None
        file.seek(end - size)
        document = json.loads(file.read(size))
        tally = Tally.from_json(document.pop("tally"))
        summary = Summary(**{**document, "damage": [Damage(**d) for d in document["damage"]]})
    except (OSError, ValueError, KeyError, TypeError, struct.error):
        return None
    return (summary, tally) if summary.records * ENTRY.size == end - size else None
