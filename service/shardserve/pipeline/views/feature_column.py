"""One feature of many records, whatever its shape, for filters, splits and lengths."""

import copy
import hashlib
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardserve_client.core.columns import (
    Array,
    Column,
    Layout,
    offsets_of,
    packed_bytes,
    stored_values,
)
from shardserve_client.core.schema import Feature
from shardserve_client.errors import DataError

from ..permutation import mix_bits
from .selection import Numbers


def layout_of(feature: Feature) -> Layout:
    """A layout that any record fits."""
    return Layout(feature.name, feature.type or "int64", None, feature.feature_list, False)


def is_single(feature: Feature) -> bool:
    return feature.max_length <= 1 and not feature.feature_list


def number_type(stored_dtype: str) -> str:
    """The type in which raw numbers are compared."""
    dtype = np.dtype(stored_dtype)
    return dtype.name if dtype.kind == "f" or dtype.name == "uint64" else "int64"


class FeatureColumn:
    """A feature's column, read in `layout_of(feature)`."""

    def __init__(self, feature: Feature, column: Column) -> None:
        assert column.counts is not None
        self._feature, self._column = feature, column
        offsets = offsets_of(column.counts)
        self.offsets = offsets if column.steps is None else offsets[offsets_of(column.steps)]
        self.counts = np.diff(self.offsets)

    @cached_property
    def flat(self) -> Array:
        return stored_values(self._column, self._feature.type or "int64")

    @cached_property
    def numbers(self) -> "FeatureColumn":
        """The column whose values are the raw numbers in this one's bytes."""
        name, dtype = self._feature.name, np.dtype(self._feature.stored_dtype)
        data, sizes = packed_bytes(self._column)
        for size in sizes[sizes % dtype.itemsize > 0][:1]:
            problem = f"{name!r} is declared as {dtype}, but has a value of {size:,} bytes."
            raise DataError(problem, "bad_feature")
        values = data != 0 if dtype.kind == "b" else np.ascontiguousarray(data).view(dtype)
        numbers = copy.copy(self)
        numbers.flat = values.astype(number_type(dtype.str))
        numbers.offsets = offsets_of(sizes // dtype.itemsize)[self.offsets]
        numbers.counts = np.diff(numbers.offsets)
        return numbers

    def single(self) -> tuple[Array, NDArray[np.bool_]]:
        """Each record's one value, and whether it has one."""
        present = self.counts > 0
        if present.all():
            return self.flat, present
        values = np.full(len(present), b"" if self.flat.dtype == object else 0, self.flat.dtype)
        values[present] = self.flat
        return values, present

    def lengths(self) -> Numbers:
        """Steps of a feature list, bytes of a single string, or else values."""
        if self._column.steps is not None:
            return self._column.steps.astype(np.int64)
        if self._column.sizes is not None and is_single(self._feature):
            return self.total(self._column.sizes)
        return self.counts

    def total(self, numbers: Array) -> Numbers:
        """For each record, the sum of the numbers that stand for its values."""
        return np.diff(offsets_of(numbers)[self.offsets])

    def hashes(self, seed: int) -> NDArray[np.uint64]:
        """A hash of each record's values. Splits depend on it, so it may never change."""
        if self.flat.dtype == object:
            digests = {v: hashlib.blake2b(v, digest_size=8).digest() for v in set(self.flat)}
            words = np.frombuffer(b"".join(map(digests.__getitem__, self.flat)), "<u8")
        elif self.flat.dtype.kind == "f":  # Adding zero makes -0.0 and 0.0 one group.
            words = (self.flat + np.float32(0)).view(np.uint32).astype(np.uint64)
        else:
            words = self.flat.view(np.uint64)
        salt = hashlib.shake_128(f"shardserve groups 1 {seed}".encode()).digest(16)
        first, second = np.frombuffer(salt, "<u8")
        places = np.arange(len(words)) - np.repeat(self.offsets[:-1], self.counts)
        terms = mix_bits(words + mix_bits(places.view(np.uint64) + first))
        return mix_bits(self.total(terms.view(np.int64)).view(np.uint64) + second)
