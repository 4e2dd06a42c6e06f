"""The resolution of a view, from its description to records that can be read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from shardserve.catalog.snapshot import Snapshot
from shardserve.execution.executor import executor
from shardserve_client.core.rows import rows_of
from shardserve_client.errors import RequestError, unknown_name

from .chunks import ChunkTable
from .mix import Epochs, FirstEpoch, Mixture
from .ops import (
    Chunks,
    Indices,
    Op,
    Rename,
    Sample,
    Slice,
    Split,
    Stage,
    View,
    ViewOp,
    Where,
    Windows,
    key_of,
)
from .overlap import Piece, require_disjoint
from .predicate import Predicate
from .subset import Subset
from .tables import StoredTable
from .windows import WindowTable

Lookup = Callable[[str, str | None], Snapshot]
"""Finds a snapshot by name and fingerprint."""

_MAX_LISTED = 1 << 25
_MAX_FEATURES = 1 << 22
_WIDE_MIX = 256


@dataclass(frozen=True)
class _OpenMix:
    """A mix whose sources may still be narrowed."""

    sources: Sequence["_OpenMix | Subset"]
    weights: Sequence[float]
    length: int | None
    seed: int
    stages: Sequence[Stage]


def resolve(view: View, lookup: Lookup) -> Epochs:
    if view.extent[0] > _WIDE_MIX:  # Or it might be restarted for each source that it waits for.
        executor.require_permit(resolve)
    lookup = cache(lookup)
    if _count_features(view, lookup)[1] > _MAX_FEATURES:
        raise RequestError(
            f"A view may have {_MAX_FEATURES:,} features in all its sources, counted again for "
            "each rename."
        )
    return _finish(_evaluate(view, lookup))


def _count_features(view: View, lookup: Lookup) -> tuple[int, int]:
    """Those of all stored datasets, and the same with the copies that renames make."""
    if view.mix:
        counts = [_count_features(source.view, lookup) for source in view.mix.sources]
        stored, total = map(sum, zip(*counts, strict=True))
    else:
        stored = total = len(lookup(str(view.dataset), view.fingerprint).schema)
    return stored, total + stored * sum(isinstance(op, Rename) for op in view.ops)


def _evaluate(view: View, lookup: Lookup) -> _OpenMix | Subset:
    executor.checkpoint()
    node: _OpenMix | Subset
    if mix := view.mix:
        sources = [_evaluate(source.view, lookup) for source in mix.sources]
        weights = [source.weight for source in mix.sources]
        node = _OpenMix(sources, weights, mix.length, mix.seed, mix.stages)
    else:
        node = Subset.whole(StoredTable(lookup(str(view.dataset), view.fingerprint), view.pins))
    for op in view.ops:
        if isinstance(node, _OpenMix) and isinstance(op, Slice | Indices | Windows | Chunks):
            mixture = _mixture(node)
            cuts = frozenset().union(*(subset.cuts for subset in _subsets(node)))
            node = Subset(mixture.table, FirstEpoch(mixture), mixture.key, cuts, is_mixed=True)
        if isinstance(op, Rename):
            known = {name: None for subset in _subsets(node) for name in _names(subset)}
            for old in op.names.keys() - known.keys():
                raise RequestError(unknown_name("feature", old, known), "unknown_feature")
        whole, node = node, _apply(node, op, {})
        if isinstance(op, Split):
            pairs = list(zip(_subsets(whole, True), _subsets(node, True), strict=True))
            pieces = [Piece(one.table, one.selection, part.selection) for one, part in pairs]
            require_disjoint(key_of([part.key for _, part in pairs]), pieces)
    return node


def _apply(node: _OpenMix | Subset, op: ViewOp, last: dict[str, Predicate]) -> _OpenMix | Subset:
    """Ops that choose by content go to each source, so that a mix keeps its weights and goes on."""
    if isinstance(node, _OpenMix):
        sources = [_apply(source, op, last) for source in node.sources]
        length = node.length and round(node.length * _share_kept(op))
        return replace(node, sources=sources, length=length)
    if isinstance(op, Windows | Chunks):
        table = WindowTable(node, op) if isinstance(op, Windows) else ChunkTable(node, op)
        return Subset(table, table.selection(), table.key, node.cuts)
    if (rows := rows_of(node.table.schema)) and rows.name == "chunks" and _reads_features(op):
        raise RequestError(
            f"A chunk holds parts of several records, so {op.op} cannot choose by their features. "
            "Do that before chunks."
        )
    if isinstance(op, Rename):  # Some of the names may be only another source's.
        known, schema = _names(node), node.table.schema
        names = {old: op.names[old] for old in known if old in op.names}
        # A feature that only a sibling split has come to have gives way to a new name.
        taken = (new for new in names.values() if new and new in schema and not schema[new].present)
        op = Rename(names={**dict.fromkeys(taken), **names})
    return node.apply([op], last)


def _reads_features(op: Op) -> bool:
    return isinstance(op, Where) or any(vars(op).get(name) is not None for name in ("by", "among"))


def _finish(node: _OpenMix | Subset) -> Epochs:
    if isinstance(node, _OpenMix):
        return _mixture(node)
    return node.listed() if node.is_mixed and node.count <= _MAX_LISTED else node


def _mixture(mix: _OpenMix) -> Mixture:
    sources = [_finish(source) for source in mix.sources]
    return Mixture(sources, mix.weights, mix.length, mix.seed, mix.stages)


def _subsets(node: _OpenMix | Subset, only_drawn: bool = False) -> Iterator[Subset]:
    if isinstance(node, Subset):
        yield node
        return
    stages = (stage.weights for stage in node.stages)
    for source, *weights in zip(node.sources, node.weights, *stages, strict=True):
        if any(weights) or not only_drawn:
            yield from _subsets(source, only_drawn)


def _names(subset: Subset) -> dict[str, None]:
    return dict.fromkeys([*subset.table.schema, *subset.table.preset])


def _share_kept(op: ViewOp) -> float:
    if isinstance(op, Split):
        return op.share
    return op.fraction if isinstance(op, Sample) and op.among is None else 1
