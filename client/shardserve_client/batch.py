"""A batch, and how a frame becomes one."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import wire
from .errors import DataError, RowError
from .schema import Schema
from .specs import Spec, bind


class Batch(dict[str, Any]):
    """Features by name, each an array or a Ragged with a row for each record."""

    indices: NDArray[np.int64]
    """Each row's record number in its stored dataset; -1 on padding rows."""
    mask: NDArray[np.bool_]
    """False on rows that are only padding."""
    lengths: dict[str, NDArray[np.int64]]
    """For padded features, the items in each row before padding."""
    present: dict[str, NDArray[np.bool_]]
    """For features with a default, False where it stood in."""
    epoch: int
    state: dict[str, Any]
    """Resumes from just after this batch."""


class BatchBuilder:
    """Applies specs to the columns of each frame."""

    def __init__(
        self, specs: Mapping[str, Spec], schema: Schema, locate: Callable[[int], str]
    ) -> None:
        self.specs = specs
        self.bindings = {name: bind(name, spec, schema) for name, spec in specs.items()}
        self._locate = locate
        self._work = [
            (name, build, [wire.tensor_names(name, number) for number in range(len(layouts))])
            for name, (layouts, build) in self.bindings.items()
        ]

    def build(self, frame: wire.Frame) -> Batch:
        tensors = frame.tensors
        records = tensors[wire.INDICES].astype(np.int64, copy=False)
        batch = Batch()
        batch.mask = np.arange(len(records)) < int(frame.metadata["rows"])
        batch.indices = np.where(batch.mask, records, -1)
        batch.epoch = int(frame.metadata["epoch"])
        batch.lengths, batch.present = {}, {}
        for name, build, columns in self._work:
            try:
                output = build([wire.get_column(tensors, names) for names in columns])
            except RowError as error:
                place = self._locate(int(records[error.row]))
                key = self.bindings[name].layouts[0].key or name
                raise DataError(f"{place}: {key!r} {error.problem}.", "bad_feature") from None
            batch[name] = output.value
            if output.lengths is not None:
                batch.lengths[name] = output.lengths
            if output.present is not None:
                batch.present[name] = output.present
        return batch
