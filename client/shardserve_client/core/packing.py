"""Packed batches. The server says which records share a row, and they are laid out here."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..errors import DataError, RequestError, RowError, unknown_name
from ..specs import Padded, Spec, VarLen
from . import wire
from .arguments import whole_number
from .batch import Batch, BatchBuilder
from .columns import Array, offsets_of
from .ragged import Ragged
from .schema import Schema

ROW_SIZES = ":row_sizes"
MAX_ROW_LENGTH = 1 << 26

Pack = int | Mapping[str, int]


def packed_lengths(pack: Pack, specs: Mapping[str, Spec]) -> dict[str, int]:
    """The row length of each output to pack. A bare number is for all whose length varies."""
    if not isinstance(pack, Mapping):
        pack = {name: pack for name, spec in specs.items() if isinstance(spec, VarLen | Padded)}
    if not pack:
        raise RequestError("There is nothing to pack: read a feature as VarLen() or Padded().")
    for name in pack:
        if name not in specs:
            raise RequestError(unknown_name("feature to pack called", name, specs))
        if not isinstance(specs[name], VarLen | Padded):
            raise RequestError(
                f"{name!r} is read as {specs[name]}; to pack it, read it as VarLen() or Padded()."
            )
    return {name: whole_number("pack", size, 1, MAX_ROW_LENGTH) for name, size in pack.items()}


class PackedBuilder(BatchBuilder):
    """A builder of batches whose rows each hold several records."""

    def __init__(
        self, pack: Pack, specs: Mapping[str, Spec], schema: Schema, *locators: Callable[[int], str]
    ) -> None:
        super().__init__(specs, schema, *locators)
        self.pack = packed_lengths(pack, specs)
        for name in self.pack:
            layout = self.bindings[name].layouts[0]
            if getattr(specs[name], "row_lengths", None):
                raise RequestError(f"{name!r} has nested rows; leave out row_lengths to pack it.")
            if layout.keep_steps and layout.width is None:
                raise RequestError(
                    f"The steps of {name!r} vary in length; flatten=True packs them."
                )

    def build(self, frame: wire.Frame) -> Batch:
        records = super().build(frame)
        edges = offsets_of(frame.tensors[ROW_SIZES])
        owners = np.repeat(np.arange(len(edges) - 1), np.diff(edges))

        def by_row(values: Any) -> Any:
            return Ragged(values, edges)

        batch = records.with_features({name: by_row(value) for name, value in records.items()})
        batch.indices = by_row(records.indices)
        batch.sources = None if records.sources is None else by_row(records.sources)
        batch.mask = np.logical_and.reduceat(records.mask, edges[:-1])
        batch.errors = {int(owners[row]): error for row, error in records.errors.items()}
        for extra in ("lengths", "present", "transforms", "starts"):
            setattr(batch, extra, {n: by_row(v) for n, v in getattr(records, extra).items()})
        batch.segment_ids, batch.positions = {}, {}
        for name, length in self.pack.items():
            items = self._items(name, records, frame)
            sizes, starts = items.lengths, items.offsets[:-1]
            rows = items.offsets[edges]
            fill = getattr(self.specs[name], "fill", 0)
            fill = fill.encode() if isinstance(fill, str) else fill
            batch[name] = Ragged(items.values, rows).to_dense(fill, length)
            batch.lengths[name] = np.diff(rows)
            segments = (np.arange(len(sizes)) - edges[owners] + 1) * batch.mask[owners]
            positions = np.arange(rows[-1]) - np.repeat(starts, sizes)
            batch.segment_ids[name] = Ragged(np.repeat(segments, sizes), rows).to_dense(0, length)
            batch.positions[name] = Ragged(positions, rows).to_dense(0, length)
        return batch

    def _items(self, name: str, records: Batch, frame: wire.Frame) -> Ragged:
        """Each record's items, none longer than a row."""
        value, length = records[name], self.pack[name]
        sizes = value.lengths if isinstance(value, Ragged) else records.lengths[name]
        if sizes.max() > length and getattr(self.specs[name], "overflow", None) != "cut":
            row = int(np.argmax(sizes > length))
            problem = (
                f"has {sizes[row]} items, but a packed row holds {length}; "
                'Padded(overflow="cut") would keep the first ones'
            )
            raise DataError(self._explain(name, RowError(row, problem), frame), "bad_feature")
        if isinstance(value, Ragged):
            return value
        sizes = sizes.clip(0, length)
        kept: Array = value[np.arange(value.shape[1]) < sizes[:, None]]
        return Ragged(kept, offsets_of(sizes))
