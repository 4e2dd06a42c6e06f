"""A shard's index file: an entry for each record, then a JSON summary, then a trailer.

The entries come first so that the file can be mapped and addressed as it is. The trailer
holds the summary's size and a checksum of everything before it.
"""

import hashlib
import json
import struct
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
from crc32c import crc32c

from shardserve.formats.compression import Compression
from shardserve.formats.framing import ENTRY, ENTRY_DTYPE
from shardserve.formats.shard import Damage
from shardserve.formats.tally import NO_RANGE, Range, Tally, widen

MAX_LISTED_DAMAGE = 1000

_TRAILER = struct.Struct("<QI")
_CHUNK_BYTES = 1 << 20


@dataclass
class Summary:
    compression: Compression
    inflated_stamp: str | None = None
    records: int = 0
    record_sizes: Range = NO_RANGE
    digest: str = ""
    """A hash of each record's length and checksum, in order."""
    damage: list[Damage] = field(default_factory=list)
    damage_count: int = 0
    damaged_bytes: int = 0


class IndexWriter:
    def __init__(self, file: BinaryIO, summary: Summary) -> None:
        self._file = file
        self._summary = summary
        self._hash = hashlib.sha256()
        self._crc = 0

    def add_entries(self, entries: bytes) -> None:
        summary = self._summary
        lengths = np.frombuffer(entries, ENTRY_DTYPE)["length"]
        summary.records += len(lengths)
        summary.record_sizes = widen(summary.record_sizes, (int(lengths.min()), int(lengths.max())))
        self._hash.update(np.frombuffer(entries, "<u8")[1::2].tobytes())
        self._write(entries)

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


def load_index(path: Path) -> tuple[Summary, Tally] | None:
    """None if the file is missing or damaged."""
    try:
        with path.open("rb") as file:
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
