"""A 64-bit hash of each record's values, by which duplicates and shared records are found.

The hashes come from the columns that statistics read anyway. So the order of a record's keys, and
whether its numbers are packed, make no difference. A feature without values counts as absent.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardserve.catalog.snapshot import Snapshot
from shardserve.execution.executor import executor
from shardserve.formats import example
from shardserve.pipeline.permutation import mix_bits
from shardserve_client.core.columns import Array, Column, offsets_of, stored_values
from shardserve_client.core.schema import Feature

from ..stored import Steps, StoredColumn, column_of, stored_features
from .distributions import KEPT_BYTES, shortened

_MAX_RECORDS = 8_000_000
"""Of a larger dataset, only the smallest hashes are kept. Copies stay together in that sample."""
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)


class RecordHashes(NamedTuple):
    """The sorted hashes of about one record in `stride`."""

    values: Array
    stride: int

    @property
    def duplicates(self) -> int:
        return self.stride * int(np.count_nonzero(self.values[1:] == self.values[:-1]))

    def shared_with(self, other: "RecordHashes") -> int:
        """How many of these records the other dataset has too."""
        if not len(other.values):
            return 0
        stride = max(self.stride, other.stride)
        mine = sampled(self.values, stride)
        nearest = other.values.take(np.searchsorted(other.values, mine), mode="clip")
        return stride * int(np.count_nonzero(nearest == mine))


def stride_for(records: int) -> int:
    return max(1, -(-records // _MAX_RECORDS))


def sampled(hashes: Array, stride: int) -> Array:
    return hashes if stride == 1 else hashes[hashes < np.uint64(2**64 // stride)]


def hash_feature(feature: Feature, stored: StoredColumn, strings: list[bytes]) -> Array:
    """A feature's term in the hash of each record. `strings` are its bytes values, shortened."""
    hashes = _hash_column(feature, stored.column, strings)
    for row, left_out in stored.left_out.items():
        if isinstance(left_out, bytes):
            hashes[row] = _digest(ascii((feature.name, left_out)).encode())
        else:  # As it would be in a split where that type is the usual one.
            hashes[row] = _hash_steps(feature, left_out)
    return hashes


def hash_unlisted(snapshot: Snapshot, indices: Array) -> Array:
    """The term for the keys that a truncated schema leaves out."""
    listed, hashes = set(snapshot.keys.values()), np.zeros(len(indices), np.uint64)
    for row, index in enumerate(indices.tolist()):
        executor.checkpoint()
        entries = []
        try:
            for key, parts in sorted(stored_features(snapshot.reader.record(index)).items()):
                if key not in listed:
                    entries.append((key, _plain(Steps(key, parts))))
        except example.MalformedError:
            hashes[row] = _digest(snapshot.reader.record(index))
        else:
            hashes[row] = _digest(ascii(entries).encode())
    return hashes


def _hash_steps(feature: Feature, steps: Sequence[example.Values]) -> np.uint64:
    type, *others = {step.type for step in steps if len(step.items)}
    if others:
        return _digest(ascii((feature.name, _plain(steps))).encode())
    column = column_of([steps], type or "bytes", feature.feature_list)
    strings = shortened(stored_values(column, "bytes")) if type == "bytes" else []
    return np.uint64(_hash_column(feature, column, strings)[0])


def _plain(steps: Sequence[example.Values]) -> list[list[object]]:
    return [list(step.items) for step in steps]


def _hash_column(feature: Feature, column: Column, strings: list[bytes]) -> Array:
    values, counts, steps = column.values, column.counts, column.steps
    assert counts is not None
    if column.sizes is not None:
        kind, words = "bytes", _hash_strings(column, strings)
    elif values.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            kind, words = "float32", (values + np.float32(0)).view(np.uint32)  # -0.0 + 0 is 0.0.
    else:
        kind, words = "int64", values.astype(np.int64, copy=False).view(np.uint64)
    salt = _digest(ascii((feature.name, feature.feature_list, kind)).encode())
    hashes = _hash_runs(words, counts, salt)
    if steps is None:
        return hashes
    return _hash_runs(hashes, steps, _digest(ascii(feature.name).encode()))


def _hash_strings(column: Column, strings: list[bytes]) -> Array:
    """Eight bytes at a time, with no Python for each value unless some are long."""
    assert column.sizes is not None
    data, sizes = column.values, column.sizes.astype(np.int64)
    if sizes.max(initial=0) > KEPT_BYTES:
        data = np.frombuffer(b"".join(strings), np.uint8)
        sizes = np.fromiter(map(len, strings), np.int64, len(strings))
    padded = np.concatenate([data, np.zeros(8, np.uint8)])
    word_at = np.ndarray(len(data) + 1, "<u8", padded, 0, (1,))
    offsets = offsets_of(sizes)
    starts, ends, counts = offsets[:-1], offsets[1:], np.maximum((sizes + 7) >> 3, 1)
    if counts.max(initial=1) > 1:
        starts, ends = np.repeat(starts, counts) + 8 * _positions(counts), np.repeat(ends, counts)
    words = word_at[starts] & _MASKS[np.minimum(ends - starts, 8)]
    hashes: Array = _hash_runs(words, counts, _GOLDEN) + sizes.view(np.uint64)
    return hashes


def _hash_runs(words: Array, counts: Array, salt: np.uint64) -> Array:
    """A hash of each run of `counts` words, in their order. That of an empty run is 0."""
    longest = int(counts.max(initial=0))
    keys = mix_bits(salt + np.arange(longest, dtype=np.uint64) * _GOLDEN)
    if len(words) == longest * len(counts):
        terms = mix_bits(words.reshape(len(counts), longest) ^ keys)
        return terms.ravel() if longest == 1 else terms.sum(1, np.uint64)
    sums = np.zeros(len(words) + 1, np.uint64)
    np.cumsum(mix_bits(words ^ (keys[_positions(counts)] if longest > 1 else keys)), out=sums[1:])
    return np.diff(sums[offsets_of(counts)])


def _positions(counts: Array) -> Array:
    """Each item's place in its run."""
    offsets = offsets_of(counts)
    positions: Array = np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)
    return positions


def _digest(data: bytes) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.sha256(data).digest()[:8]))
