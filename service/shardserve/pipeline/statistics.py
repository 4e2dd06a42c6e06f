"""The statistics of one feature of a view, for each place of its items."""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from pydantic import Field

from shardserve.catalog.snapshot import Snapshot
from shardserve.decode import Decoders
from shardserve.execution.memo import Memo
from shardserve.execution.memory import claim
from shardserve_client.core.columns import Array, Column, Layout, offsets_of
from shardserve_client.core.ragged import Ragged
from shardserve_client.core.rows import Span, rows_of
from shardserve_client.core.statistics import item_shape, stored_spec
from shardserve_client.errors import DataError, RequestError, RowError
from shardserve_client.specs import Output, Spec, bind, choose_specs, spec_from_json
from shardserve_client.specs.base import as_shape, memory_claim

from .plan import Strict, View
from .scan import Scan
from .shuffle import Shuffle
from .summary import MAX_PLACES, Summary
from .views.mix import Epochs, Mixture
from .views.ops import Chunks
from .views.ranges import cut, loosened, to_column, to_rows
from .views.resolve import Lookup, resolve
from .views.selection import Numbers

_COMPRESSED_COLUMNS = 1 << 16
"""A compressed feature counts as so many columns, which leaves a chunk few records to inflate."""
_MIN_SHARE = 1e-100
"""A source with less is never drawn, and the ratios of weights would overflow."""

_results: Memo[memoryview] = Memo(128 << 20)


class StatisticsRequest(Strict):
    """A request for the statistics of one feature of a view."""

    view: View
    feature: str
    spec: dict[str, Any] | None = Field(None, description="By default, the dataset's own.")
    shape: list[int] | None = Field(
        None, max_length=32, description="That of an item; by default, the spec's."
    )


def compute_statistics(request: StatisticsRequest, lookup: Lookup) -> bytes:
    """`VectorStatistics` as JSON. Equal requests share one pass over the view."""
    _refuse_chunks(request.view)
    view, name = resolve(request.view, partial(_undamaged, lookup)), request.feature
    schema, given = view.table.schema, request.spec and spec_from_json(request.spec)
    chosen = choose_specs({name: given} if given else [name], schema, view.table.preset)[name]
    bind(name, chosen, schema)  # In a mix, this says if the sources disagree.
    spec = stored_spec(name, chosen, schema)
    shape = item_shape(name, chosen, schema) if request.shape is None else as_shape(request.shape)
    if math.prod(shape) > MAX_PLACES:
        raise RequestError(
            f"Statistics allow {MAX_PLACES:,} places, but {name!r} has shape {shape}. "
            "Give a smaller shape, such as that of the last axis."
        )

    def compute() -> memoryview:
        summary = Summary(shape)
        for source, share in _sources(view, Fraction(1)):
            for items in _ItemReader(source, name, spec, shape).scan():
                summary.add(items, float(share / source.count))
        return memoryview(summary.report().model_dump_json().encode())

    return bytes(_results.get((view.key, name, repr(spec), shape), compute))


def _refuse_chunks(view: View) -> None:
    """Chunks repeat values and add separators, which would skew the result."""
    if any(isinstance(op, Chunks) for op in view.ops):
        raise RequestError(
            "Statistics are of records or windows, not of chunks: ask the dataset that they were "
            "made from."
        )
    for source in view.mix.sources if view.mix else ():
        _refuse_chunks(source.view)


def _undamaged(lookup: Lookup, name: str, fingerprint: str | None) -> Snapshot:
    snapshot = lookup(name, fingerprint)
    if refusal := snapshot.refusal():
        raise refusal
    return snapshot


def _sources(view: Epochs, share: Fraction) -> Iterator[tuple[Epochs, Fraction]]:
    """Each source, and its share of the rows. One epoch of a mix would be only a sample."""
    if isinstance(view, Mixture):
        total = sum(Fraction(str(weight)) for _, weight in view.weighted)
        for source, weight in view.weighted:
            yield from _sources(source, share * (Fraction(str(weight)) / total))
    elif share > _MIN_SHARE:
        yield view, share


class _ItemReader:
    """A reader of one feature's numbers, as `[items, places]`. A window gives one step."""

    def __init__(self, view: Epochs, name: str, spec: Spec, shape: tuple[int, ...]) -> None:
        self._view, self._name, self._spec, self._shape = view, name, spec, shape
        self._binding = binding = bind(name, spec, view.table.schema)
        self._decoders = Decoders({name: spec}, {name: binding.layouts}, 0, view.key)
        rows = rows_of(view.table.schema)
        spans = rows.spans if rows else {}
        self._spans = [spans.get(str(layout.key)) for layout in binding.layouts]
        pairs = zip(binding.layouts, self._spans, strict=True)
        self._read = view.table.reader([loosened(one) if span else one for one, span in pairs])

    def scan(self) -> Iterator[Array]:
        view, is_compressed = self._view, getattr(self._spec, "compression", None)
        scan = Scan(view.table, _COMPRESSED_COLUMNS if is_compressed else 1)
        return scan.map(self._items, view.count, lambda at: view.records(at, 0, Shuffle(False)))

    def _items(self, records: Numbers) -> Array:
        memory_claim.set(claim)  # Each chunk has a context of its own.
        if span := self._spans[0]:
            _, _, own, lengths = self._view.table.origins(records)
            assert own is not None and lengths is not None
            steps = own + _counted_offset(span)
            records = records[(steps >= 0) & (steps < lengths)]
            if not len(records):
                return np.empty((0, math.prod(self._shape)))
        columns = list(map(_one_step, self._read(records), self._binding.layouts, self._spans))
        if self._decoders:
            cursors = np.zeros((len(records), 2), np.int64)
            decoded = self._decoders.decode({self._name: columns}, cursors)
            columns = list(decoded[self._name].to_columns())
        try:
            return _as_items(self._binding.build(columns), self._shape)
        except RowError as error:
            table = self._view.table
            snapshots, record = table.snapshots, int(table.origins(records).records[error.row])
            starts = offsets_of(np.array([snapshot.records for snapshot in snapshots]))
            owner = int(np.searchsorted(starts, record, "right")) - 1
            place = snapshots[owner].reader.place(record - int(starts[owner]))
            raise DataError(f"{place}: {self._name!r} {error.problem}.", "bad_feature") from None


def _counted_offset(span: Span) -> int:
    """The offset of the step that stands for a window: its own, or the nearest in its range."""
    return min(max(0, span.start), span.stop - 1)


def _one_step(column: Column, layout: Layout, span: Span | None) -> Column:
    """Windows overlap and repeat their edges, so counting all their steps would skew the result."""
    if span is None:
        return column
    rows, size = to_rows(column, layout), span.step_size or 1
    first = np.full(len(rows), (_counted_offset(span) - span.start) * size)
    return to_column(cut(rows, first, first + size), layout)


def _as_items(output: Output, shape: tuple[int, ...]) -> Array:
    """The numbers of all rows but the masked ones. No item may span two rows."""
    values, places = output.value, math.prod(shape)
    rows = np.delete(np.arange(len(values)), [error.row for error in output.errors])
    values, edges = values[rows] if output.errors else values, np.arange(len(rows) + 1)
    while isinstance(values, Ragged):
        edges, values = values.offsets[edges], values.values
    values, edges = values.ravel(), edges * math.prod(values.shape[1:])
    arrays = [values]
    if values.dtype == object:
        arrays = [np.ravel(value) for value in values]
        edges = offsets_of(np.array([len(array) for array in arrays], np.int64))[edges]
    if any(array.dtype.kind in "OSc" for array in arrays):
        raise RequestError("Statistics need real numbers, rather than complex ones or bytes.")
    for row in np.flatnonzero((sizes := np.diff(edges)) % places)[:1]:
        problem = f"should have whole items of shape {shape}, but has {sizes[row]} values"
        raise RowError(rows[row], problem)
    return np.concatenate(arrays or [np.empty(0)]).reshape(-1, places)
