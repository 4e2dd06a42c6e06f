"""Views: which records a dataset has, and in what order, before any shuffle."""

from collections.abc import Sequence

from shardserve.catalog.snapshot import Snapshot

from .ops import Indices, Op, Rename, Sample, Slice, Split, Where
from .selection import Selection
from .subset import Subset
from .tables import StoredTable

__all__ = ["Indices", "Op", "Rename", "Sample", "Selection", "Slice", "Split", "Where", "select"]


def select(snapshot: Snapshot, ops: Sequence[Op] | str) -> Selection:
    """The records that the ops, or one `where` expression, leave. Results are cached."""
    ops = [Where(expression=ops)] if isinstance(ops, str) else ops
    return Subset.whole(StoredTable(snapshot)).apply(ops).selection
