"""A profile: all that one pass learns of a dataset, and that comparing it with another needs."""

import hashlib
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from .distributions import Points
from .hashes import RecordHashes
from .report import Statistics


class FeatureSample(BaseModel):
    """A feature's distributions, in more detail than is served."""

    weight: float
    """How many independent values it is worth: those of one record count as one."""
    points: dict[str, Points]
    """By distribution; "magnitudes" are the absolute values of the numbers other than zero."""
    strings: dict[str, int]
    """Counts of its commonest bytes values, in hex, commonest first."""
    is_partition_key: bool


class Described(BaseModel):
    """The part of a profile that is JSON."""

    records: int
    stride: int
    statistics: Statistics
    samples: dict[str, FeatureSample]


@dataclass(frozen=True)
class Profile:
    """A dataset's own statistics, its features' samples, and its records' hashes."""

    records: int
    statistics: Statistics
    samples: dict[str, FeatureSample]
    hashes: RecordHashes

    @property
    def nbytes(self) -> int:
        return self.hashes.values.nbytes + (64 << 10) * len(self.samples)

    def serialize(self) -> bytes:
        """A checksum, without which a flipped digit would be served as true; JSON; the hashes."""
        described = Described(
            records=self.records,
            stride=self.hashes.stride,
            statistics=self.statistics,
            samples=self.samples,
        )
        body = described.model_dump_json().encode() + b"\n" + self.hashes.values.tobytes()
        return _checksum(body) + b"\n" + body

    @classmethod
    def parse(cls, data: bytes) -> "Profile":
        """Raises ValueError unless the data is whole."""
        checksum, body = data.split(b"\n", 1)
        if checksum != _checksum(body):
            raise ValueError("the checksum does not match")
        document, hashes = body.split(b"\n", 1)
        found = Described.model_validate_json(document)
        sample = RecordHashes(np.frombuffer(hashes, np.uint64), found.stride)
        return cls(found.records, found.statistics, found.samples, sample)


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()
