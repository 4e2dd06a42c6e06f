"""Arrays and images that are stored as a bytes value for each byte, as in DeepMind's datasets."""

import math
from collections.abc import Sequence

import numpy as np

from ..core.columns import Column, offsets_of, packed_bytes
from ..core.schema import Feature


def is_split(feature: Feature) -> bool:
    """Whether a feature is a list of single bytes."""
    is_list = feature.type == "bytes" and feature.max_length > 1 and not feature.feature_list
    return is_list and feature.min_bytes == feature.max_bytes == 1


def may_be_one_byte(shape: Sequence[int | str], dtype: str) -> bool:
    """Whether single bytes could be arrays of this shape, and so must be read as they are."""
    sizes = [size for size in shape if isinstance(size, int)]
    return len(sizes) == len(shape) and abs(math.prod(sizes)) * np.dtype(dtype).itemsize == 1


def join_bytes(column: Column) -> Column:
    """The column, with one value in place of each row of single bytes."""
    assert column.counts is not None
    (data, sizes), counts = packed_bytes(column), column.counts.astype(np.int64)
    offsets = offsets_of(counts)
    longer = np.diff(np.searchsorted(np.flatnonzero(sizes != 1), offsets))
    joins = (counts > 1) & (longer == 0)
    if not joins.any():
        return column
    is_kept = np.repeat(~joins, counts)
    is_kept[offsets[:-1][joins]] = True
    sizes, left = sizes[is_kept], np.where(joins, 1, counts)
    sizes[offsets_of(left)[:-1][joins]] = counts[joins]
    return Column(data, sizes, left)


def one_to_a_row(column: Column) -> Column:
    """A column of single bytes, as one of a value in each row."""
    assert column.counts is not None
    data, sizes = packed_bytes(column)
    ends = offsets_of(column.counts)
    return Column(data, np.diff(offsets_of(sizes)[ends]), present=column.counts > 0)
