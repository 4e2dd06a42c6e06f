"""From the description of a view to something that can be read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from shardserve.catalog.snapshot import Snapshot
from shardserve_client.errors import RequestError, unknown_name

from .mix import Epochs, FirstEpoch, Mixture
from .ops import Indices, Op, Rename, Sample, Slice, Split, View
from .overlap import Piece, require_disjoint
from .subset import Subset
from .tables import StoredTable, key_of

Lookup = Callable[[str, str | None], Snapshot]
"""Finds a snapshot by name and fingerprint."""

_MAX_LISTED = 1 << 25


@dataclass(frozen=True)
class _Blend:
    """A mix whose sources may still be narrowed."""

    sources: Sequence["_Blend | Subset"]
    weights: Sequence[float]
    length: int | None
    seed: int


def resolve(view: View, lookup: Lookup) -> Epochs:
    return _finish(_evaluate(view, lookup))


def _evaluate(view: View, lookup: Lookup) -> _Blend | Subset:
    node: _Blend | Subset
    if mix := view.mix:
        sources = [_evaluate(source.view, lookup) for source in mix.sources]
        node = _Blend(sources, [source.weight for source in mix.sources], mix.length, mix.seed)
    else:
        node = Subset.whole(StoredTable(lookup(str(view.dataset), view.fingerprint), view.pins))
    for op in view.ops:
        if isinstance(node, _Blend) and isinstance(op, Slice | Indices):
            mixture = _mixture(node)
            cuts = frozenset().union(*(subset.cuts for subset in _subsets(node)))
            node = Subset(mixture.table, FirstEpoch(mixture), mixture.key, cuts, is_mixed=True)
        if isinstance(op, Rename):
            known = {name: None for subset in _subsets(node) for name in _names(subset)}
            for old in op.names.keys() - known.keys():
                raise RequestError(unknown_name("feature", old, known), "unknown_feature")
        whole, node = node, _apply(node, op)
        if isinstance(op, Split):
            pairs = list(zip(_subsets(whole, True), _subsets(node, True), strict=True))
            pieces = [Piece(one.table, one.selection, part.selection) for one, part in pairs]
            require_disjoint(key_of([part.key for _, part in pairs]), pieces)
    return node


def _apply(node: _Blend | Subset, op: Op) -> _Blend | Subset:
    """Ops that choose by content go to each source, so that a mix keeps its weights and goes on."""
    if isinstance(node, _Blend):
        sources = [_apply(source, op) for source in node.sources]
        length = node.length and round(node.length * _share_kept(op))
        return replace(node, sources=sources, length=length)
    if isinstance(op, Rename):  # Some of the names may be only another source's.
        known, schema = _names(node), node.table.schema
        names = {old: new for old, new in op.names.items() if old in known}
        # A feature that only a sibling split has come to have gives way to a new name.
        taken = (new for new in names.values() if new and new in schema and not schema[new].present)
        op = Rename(names={**dict.fromkeys(taken), **names})
    return node.apply([op])


def _finish(node: _Blend | Subset) -> Epochs:
    if isinstance(node, _Blend):
        return _mixture(node)
    return node.listed() if node.is_mixed and node.count <= _MAX_LISTED else node


def _mixture(blend: _Blend) -> Mixture:
    sources = [_finish(source) for source in blend.sources]
    return Mixture(sources, blend.weights, blend.length, blend.seed)


def _subsets(node: _Blend | Subset, only_drawn: bool = False) -> Iterator[Subset]:
    if isinstance(node, Subset):
        yield node
        return
    for source, weight in zip(node.sources, node.weights, strict=True):
        if weight or not only_drawn:
            yield from _subsets(source, only_drawn)


def _names(subset: Subset) -> dict[str, None]:
    return dict.fromkeys([*subset.table.schema, *subset.table.preset])


def _share_kept(op: Op) -> float:
    if isinstance(op, Split):
        return op.weights[op.part] / sum(op.weights)
    return op.fraction if isinstance(op, Sample) and op.among is None else 1
