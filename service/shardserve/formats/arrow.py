"""NumPy and Ragged arrays as Arrow arrays. It needs the optional pyarrow."""

from typing import Any

import numpy as np
import pyarrow as pa

from shardserve_client import Ragged
from shardserve_client.core.columns import offsets_of
from shardserve_client.errors import DataError


def to_arrow(values: Any, is_text: bool, is_varying: bool = False, is_large: bool = True) -> Any:
    """Each axis is a list: of fixed size, unless the shape may vary from batch to batch.

    `is_large` chooses the types that have 64-bit offsets.
    """
    lists = pa.LargeListArray if is_large else pa.ListArray
    if isinstance(values, Ragged):
        items = to_arrow(values.values, is_text, is_varying, is_large)
        return lists.from_arrays(values.offsets, items)
    if values.ndim > 1:
        rows, width, *rest = values.shape
        items = to_arrow(values.reshape(rows * width, *rest), is_text, is_varying, is_large)
        if is_varying or not width:
            return lists.from_arrays(np.arange(rows + 1) * width, items)
        return pa.FixedSizeListArray.from_arrays(items, width)
    if values.dtype != object:
        return pa.array(values)
    if len(values) and isinstance(values[0], np.ndarray):
        return to_arrow(_as_ragged(values), is_text, True, is_large)
    return pa.array(values, ("large_" if is_large else "") + ("string" if is_text else "binary"))


def _as_ragged(arrays: Any) -> Any:
    """Arrays of differing shapes, as nested rows."""
    ranks = {array.ndim for array in arrays}
    if len(ranks) > 1:
        raise DataError(f"Arrow cannot hold arrays of ranks {sorted(ranks)} in one column.")
    nested: Any = np.concatenate([array.ravel() for array in arrays])
    shapes = np.array([array.shape for array in arrays], np.int64)
    for axis in reversed(range(ranks.pop())):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        nested = Ragged(nested, offsets_of(lengths))
    return nested
