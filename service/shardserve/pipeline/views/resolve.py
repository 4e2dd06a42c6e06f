"""From the description of a view to something that can be read."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from shardserve.catalog.snapshot import Snapshot

from .mix import Epochs, FirstEpoch, Mixture
from .ops import Indices, Op, Sample, Slice, Split, View
from .subset import Subset
from .tables import StoredTable

Lookup = Callable[[str, str | None], Snapshot]
"""Finds a snapshot by name and fingerprint."""

_MAX_LISTED = 1 << 25


def resolve(
    view: View, lookup: Lookup, wait: float | None = None, more: Sequence[Op] = ()
) -> Epochs:
    """After about `wait` seconds this raises UnavailableError, and the work goes on."""
    ops = [*view.ops, *more]
    if (mix := view.mix) is None:
        table = StoredTable(lookup(str(view.dataset), view.fingerprint))
        return Subset.whole(table).apply(ops, wait)

    # Ops that choose by content go to each source, so that the mix keeps its weights and goes on.
    passed = list(takewhile(lambda op: not isinstance(op, Slice | Indices), ops))
    sources = [resolve(source.view, lookup, wait, passed) for source in mix.sources]
    length = mix.length
    for op in passed:
        length = length and round(length * _share_kept(op))
    mixture = Mixture(sources, [source.weight for source in mix.sources], length, mix.seed)
    if len(passed) == len(ops):
        return mixture
    held = Subset(mixture.table, FirstEpoch(mixture), mixture.key).apply(ops[len(passed) :], wait)
    return held.listed(wait) if held.count <= _MAX_LISTED else held


def _share_kept(op: Op) -> float:
    if isinstance(op, Split):
        return op.weights[op.part] / sum(op.weights)
    return op.fraction if isinstance(op, Sample) and op.among is None else 1
